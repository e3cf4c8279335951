"""The models that can draft for a target. Methods that only match text need none of these."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.checkpoint.draft_weights import DraftWeights
from ritorno.checkpoint.locate import Hub, locate
from ritorno.checkpoint.weights import DeviceWeights, Weights
from ritorno.core.config import EngineConfig
from ritorno.core.errors import CheckpointError, ConfigError
from ritorno.core.speculation import Method, Speculation
from ritorno.devices.base.interface import Backend
from ritorno.engine.building import (
    blueprint_for,
    build_model,
    build_target,
    device_weights,
    require_place_for_tensors,
    require_supported,
)
from ritorno.ir.buffers import WeightFormat
from ritorno.layers.blueprint import Blueprint
from ritorno.models.registry import family_of, gguf_catalog
from ritorno.runner.components.component import BuiltModel


class Drafter(ABC):
    def __init__(self, config: EngineConfig, speculation: Speculation, target: Checkpoint) -> None:
        self._config, self._speculation, self._checkpoint = config, speculation, target

    def check(self) -> None:  # noqa: B027
        """Refuse what the settings alone show to be wrong. No weights may be downloaded."""

    @abstractmethod
    def declare(
        self, backend: Backend, target: BuiltModel, weights: DeviceWeights
    ) -> tuple[BuiltModel, list[DeviceWeights]]:
        """Return the model, and any weights that it needs beside the target's `weights`."""


class MtpDrafter(Drafter):
    """The head that the target's own checkpoint carries."""

    def check(self) -> None:
        self._build(Weights())

    def declare(
        self, backend: Backend, target: BuiltModel, weights: DeviceWeights
    ) -> tuple[BuiltModel, list[DeviceWeights]]:
        return self._build(weights), []

    def _build(self, weights: Weights) -> BuiltModel:
        config, checkpoint = self._config, self._checkpoint
        if not (head := family_of(checkpoint.config).mtp_head):
            model_type = checkpoint.config.get("model_type", str)
            raise CheckpointError(
                f"the method mtp needs an MTP head, and {model_type} checkpoints have none"
            )
        built = build_model(config, checkpoint, blueprint_for(config, checkpoint, weights), head)
        return replace(built, is_drafter=True)


class SelfDrafter(Drafter):
    """The target in fewer bits."""

    def declare(
        self, backend: Backend, target: BuiltModel, weights: DeviceWeights
    ) -> tuple[BuiltModel, list[DeviceWeights]]:
        own = DraftWeights(weights, _draft_format(backend))
        built = build_target(self._config, self._checkpoint, own)
        if not own.is_worth_running:
            raise ConfigError(
                "the method self drafts with a smaller copy of the weights, and these are about as "
                "small already" + "; use the method suffix" * (not self._speculation.is_default)
            )
        return replace(built, is_drafter=True, borrows_caches=True), [own]


class ModelDrafter(Drafter):
    """Another checkpoint with the same tokens. It sees no images."""

    def check(self) -> None:
        with self._naming_it():
            self._locate(need_weights=False)

    def declare(
        self, backend: Backend, target: BuiltModel, weights: DeviceWeights
    ) -> tuple[BuiltModel, list[DeviceWeights]]:
        with self._naming_it():
            checkpoint = self._locate(need_weights=self._config.load_format != "dummy")
            own = device_weights(backend, self._config, checkpoint, weights.place)
            built = self._build(checkpoint, own, target.model.vocab_size)
            require_place_for_tensors(checkpoint, own, built)
            _require_same_tokens(built, checkpoint, target, self._checkpoint)
        return built, [own]

    def _locate(self, need_weights: bool) -> Checkpoint:
        def check(checkpoint: Checkpoint) -> None:
            require_supported(checkpoint, partial(self._build, checkpoint))

        assert self._speculation.model is not None
        hub = Hub.of(self._config, self._speculation.revision)
        return locate(
            self._speculation.model, hub, need_weights, check=check, gguf_catalog=gguf_catalog()
        )

    def _build(
        self, checkpoint: Checkpoint, weights: Weights, vocab_size: int | None = None
    ) -> BuiltModel:
        length = self._config.max_model_len
        blueprint = Blueprint(weights, max_model_len=length, vocab_size=vocab_size)
        built = build_model(self._config, checkpoint, blueprint)
        if built.model.is_bidirectional:
            raise CheckpointError("an encoder cannot draft")
        return replace(built, is_drafter=True)

    @contextmanager
    def _naming_it(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as problem:
            raise CheckpointError(f"the drafter {self._speculation.model}: {problem}") from None


_DRAFTERS: dict[Method, Callable[[EngineConfig, Speculation, Checkpoint], Drafter]] = {
    Method.MTP: MtpDrafter,
    Method.SELF: SelfDrafter,
    Method.DRAFT_MODEL: ModelDrafter,
}


def drafter_of(config: EngineConfig, target: Checkpoint) -> Drafter | None:
    speculation = config.speculation
    kind = speculation and _DRAFTERS.get(speculation.method)
    return kind(config, speculation, target) if speculation and kind else None


def _draft_format(backend: Backend) -> WeightFormat:
    """Q4_K's drafts were accepted no more often than int4's, and took longer. A GPU can round
    weights to nothing smaller than FP8."""
    return WeightFormat.INT4 if "int4" in backend.quantizations else WeightFormat.FP8


def _require_same_tokens(
    drafter: BuiltModel, own: Checkpoint, target: BuiltModel, checkpoint: Checkpoint
) -> None:
    """Special tokens are not compared, since the models of one family often add their own."""
    own_names, names = own.read_token_names(), checkpoint.read_token_names()
    ours, theirs = drafter.model.saved_vocab_size, target.model.vocab_size
    # The sizes may differ in rows of padding, which are no tokens.
    if ours != theirs and not (names and own_names.keys() == names.keys() and max(names) < ours):
        raise CheckpointError(f"its vocabulary has {ours:,} tokens, and the model's {theirs:,}")
    for token in sorted(own_names.keys() & names.keys()):
        if own_names[token] != names[token]:
            raise CheckpointError(
                f"its vocabulary differs: the token {token} is {own_names[token]!r}, and in the "
                f"model's {names[token]!r}"
            )
