"""The models that can draft for a target. Methods that only match text need none of these."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.checkpoint.draft_weights import DraftWeights, HeadWeights
from ritorno.checkpoint.locate import Hub, locate
from ritorno.checkpoint.weights import DeviceWeights, Weights
from ritorno.core.config import EngineConfig
from ritorno.core.errors import CheckpointError, ConfigError
from ritorno.core.speculation import DraftStyle, Method, Speculation
from ritorno.devices.base.interface import Backend
from ritorno.engine.building import (
    blueprint_for,
    build_model,
    build_target,
    device_weights,
    require_place_for_tensors,
    require_supported,
    weights_in,
)
from ritorno.ir.buffers import WeightFormat
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.language_model import LanguageModel
from ritorno.models.drafters.registry import drafter_family_of
from ritorno.models.drafters.target import DrafterFamily, Target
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
        own = HeadWeights(weights)
        return self._build(own), [own]

    def _build(self, weights: Weights) -> BuiltModel:
        config, checkpoint = self._config, self._checkpoint
        if not (head := family_of(checkpoint.config).mtp_head):
            model_type = checkpoint.config.get("model_type", str)
            raise CheckpointError(
                f"the method mtp needs an MTP head, and {model_type} checkpoints have none"
            )
        built = build_model(config, checkpoint, blueprint_for(config, checkpoint, weights), head)
        return replace(built, style=DraftStyle.CATCHING_UP)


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
        return replace(built, style=DraftStyle.SELF), [own]


class ModelDrafter(Drafter):
    """Another checkpoint: a language model with the same tokens, or a head that was trained for the
    target. It takes no media."""

    def check(self) -> None:
        with self._naming_it():
            self._locate(need_weights=False)

    def declare(
        self, backend: Backend, target: BuiltModel, weights: DeviceWeights
    ) -> tuple[BuiltModel, list[DeviceWeights]]:
        config = self._config
        with self._naming_it():
            checkpoint = self._locate(need_weights=config.load_format != "dummy")
            if family := self._family_of(checkpoint):
                dtype = checkpoint.config.dtype(config.dtype, unstated="bfloat16")
                own = weights_in(dtype, family.renames, backend, config, checkpoint, weights.place)
                built = self._build_head(checkpoint, target, own)
            else:
                own = device_weights(backend, config, checkpoint, weights.place)
                built = self._build(checkpoint, own, target.model.vocab_size)
                _require_same_tokens(built, checkpoint, target, self._checkpoint)
            require_place_for_tensors(checkpoint, own, built)
        return built, [own]

    def _family_of(self, checkpoint: Checkpoint) -> DrafterFamily[Any] | None:
        return drafter_family_of(checkpoint.config, self._speculation.method)

    def _locate(self, need_weights: bool) -> Checkpoint:
        def check(checkpoint: Checkpoint) -> None:
            if self._family_of(checkpoint):
                target = build_target(self._config, self._checkpoint, Weights())
                require_supported(checkpoint, partial(self._build_head, checkpoint, target))
            else:
                require_supported(checkpoint, partial(self._build, checkpoint))

        assert self._speculation.model is not None
        hub, catalog = Hub.of(self._config, self._speculation.revision), gguf_catalog()
        return locate(
            self._speculation.model, hub, need_weights, None, check, catalog, need_tokenizer=False
        )

    def _build(
        self, checkpoint: Checkpoint, weights: Weights, vocab_size: int | None = None
    ) -> BuiltModel:
        length = self._config.max_model_len
        blueprint = Blueprint(weights, max_model_len=length, vocab_size=vocab_size)
        built = build_model(self._config, checkpoint, blueprint)
        if built.model.is_bidirectional:
            raise CheckpointError("an encoder cannot draft")
        return replace(built, style=DraftStyle.CATCHING_UP)

    def _build_head(
        self, checkpoint: Checkpoint, target: BuiltModel, weights: Weights
    ) -> BuiltModel:
        """A block drafter's caches are added to the target's, whose steps fill them."""
        family, text = self._family_of(checkpoint), self._checkpoint.config.text()
        assert family and isinstance(target.model, LanguageModel)
        layers = text.get("num_hidden_layers", int, 0) or text.get("n_layer", int)
        blueprint = Blueprint(weights, max_model_len=self._config.max_model_len)
        seen = Target(target.model, layers, [*target.blueprint.caches])
        head = family.model(family.config.parse(checkpoint.config), blueprint, seen)
        if head.style is DraftStyle.ANCHORED and self._config.pipeline_parallel_size > 1:
            raise CheckpointError(
                "it reads the model's last caches, which another stage would keep"
            )
        if head.style is not DraftStyle.CATCHING_UP:
            target.blueprint.caches += blueprint.caches
            blueprint.caches = target.blueprint.caches
        return BuiltModel(head, blueprint, target.cache_dtype, style=head.style)

    @contextmanager
    def _naming_it(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as problem:
            raise CheckpointError(f"the drafter {self._speculation.model}: {problem}") from None


def drafter_of(config: EngineConfig, target: Checkpoint) -> Drafter | None:
    if not (speculation := config.speculation):
        return None
    if speculation.model is not None:
        return ModelDrafter(config, speculation, target)
    if speculation.method is Method.MTP:
        return MtpDrafter(config, speculation, target)
    return SelfDrafter(config, speculation, target) if speculation.method is Method.SELF else None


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
