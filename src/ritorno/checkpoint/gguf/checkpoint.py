"""A checkpoint that is a GGUF file, with its vision file if one lies beside it."""

import difflib
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.checkpoint.gguf.architecture import Architecture, Catalog
from ritorno.checkpoint.gguf.blocks import FLOATS, FORMATS
from ritorno.checkpoint.gguf.encoder_tokens import encoder_tokenizer
from ritorno.checkpoint.gguf.file import GgufFile
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.gguf.names import TextNames
from ritorno.checkpoint.gguf.source import GgufSource, View
from ritorno.checkpoint.gguf.vision import VisionFile
from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.schemes.registry import Quantization
from ritorno.checkpoint.tensors import Coding, TensorSource
from ritorno.checkpoint.vocabulary import Vocabulary
from ritorno.core.errors import CheckpointError
from ritorno.ir.buffers import DType

logger = logging.getLogger(__name__)

_POOLING, _POOLING_MODES = "pooling", {1: "mean", 2: "cls", 3: "lasttoken"}
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


class GgufCheckpoint(Checkpoint):
    def __init__(
        self,
        path: Path,
        catalog: Catalog,
        overrides: Mapping[str, Any] | None = None,
        root: Path | None = None,
    ) -> None:
        """A repository's vision file is in its `root`, and its shards may be in a folder."""
        self.name = str(path)
        self.overrides = overrides or {}
        self._file = file = GgufFile(path)
        self._catalog, self._folder = catalog, root or path.parent
        self._architecture_name = file.metadata.get("general.architecture", str)
        if self._architecture_name == "clip":
            raise CheckpointError(f"{file.name} is a vision file; give the model's own, beside it")
        sizes: Counter[Any] = Counter()
        for tensor in file.tensors.values():
            sizes[tensor.type] += tensor.nbytes
        self._usual_type: Any = max(
            sizes, key=lambda type: (type in FORMATS, sizes[type]), default=None
        )

    @cached_property
    def _architecture(self) -> Architecture:
        name, file = self._architecture_name, self._file
        known = [one for one in self._catalog if "+" not in one]
        if name not in known:
            raise CheckpointError(
                f"the architecture {name!r:.100} of {file.name} is not supported, only "
                f"{', '.join(known)}"
            )
        if file.section("prism.hadamard.").values:
            raise CheckpointError(f"{file.name} has weights under a Hadamard transform")
        return cast(Architecture, self._catalog[name]())

    @cached_property
    def _text(self) -> Settings:
        """Without its vision file, a model that takes images is its language model alone."""
        architecture, header = self._architecture, Header(self._file, self._architecture_name)
        own = architecture.settings(header)
        return header.usual() | {"model_type": architecture.model_type} | own

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        keys = self._file.section("tokenizer.ggml.")
        return Vocabulary(keys, self._file.name, self._architecture_name)

    @cached_property
    def _vision(self) -> VisionFile | None:
        return next(self._vision_files(self._folder), None)

    @cached_property
    def saved_config(self) -> ModelConfig:
        settings = self._text
        if self._vision:
            settings = self._vision.wrap(settings, self._vocabulary.added)
        dtype = FLOATS.get(self._usual_type, DType.BFLOAT16)
        return ModelConfig(settings | {"dtype": dtype.label}, self._file.name)

    @property
    def quantization(self) -> Quantization | None:
        format = FORMATS.get(self._usual_type)
        return Quantization((), Coding.of(format)) if format else None

    def open_tensors(self) -> TensorSource:
        text, vision = TextNames(self._file, self._architecture, self.config), self._vision

        def find(name: str) -> View | None:
            return vision.find(name) if vision and vision.owns(name) else text.find(name)

        if vision:
            logger.info("the vision file is %s", vision.file.name)
        key = f"{self._architecture_name}.ple.layer_multipliers"
        multipliers = self._file.metadata.get(key, list[int], [])
        files = [self._file, vision.file] if vision else [self._file]
        return GgufSource(files, find, text.factors(), multipliers)

    def tensor_files(self) -> list[Path]:
        return self._file.paths + (self._vision.file.paths if self._vision else [])

    def settings_files(self) -> list[Path]:
        return self._file.paths[:1]

    @property
    def _pooling_mode(self) -> str | None:
        key = f"{self._architecture_name}.pooling_type"
        return _POOLING_MODES.get(self._file.metadata.get(key, int, 0))

    def sentence_modules(self) -> list[tuple[str, str]]:
        """The files do not say whether vectors are normalized, and llama.cpp's are."""
        return [("Pooling", _POOLING), ("Normalize", "")] if self._pooling_mode else []

    def settings_in(self, name: str) -> ModelConfig:
        is_pooling = name == f"{_POOLING}/config.json"
        return ModelConfig({"pooling_mode": self._pooling_mode} if is_pooling else {}, name)

    def read_tokenizer(self) -> str:
        if self._file.metadata.flag(f"{self._architecture_name}.attention.causal", True):
            return self._vocabulary.tokenizer()
        return encoder_tokenizer(self._vocabulary, self._architecture_name)

    def read_token_names(self) -> dict[int, str]:
        return self._vocabulary.ordinary()

    @property
    def tokenizer_settings(self) -> ModelConfig:
        return ModelConfig({}, self._file.name)

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        return self._vocabulary.special_tokens()

    @property
    def chat_templates(self) -> dict[str, str]:
        keys = {
            "default": "tokenizer.chat_template",
            "tool_use": "tokenizer.chat_template.tool_use",
        }
        return {name: self._file.metadata.get(key, str, "") for name, key in keys.items()}

    @cached_property
    def generation_defaults(self) -> ModelConfig:
        saved = self._file.section("general.sampling.").values
        values = {ours: saved.get(key) for ours, key in _SAMPLING_KEYS.items()}
        return ModelConfig(
            values | {"eos_token_id": self._vocabulary.stop_tokens()}, self._file.name
        )

    @cached_property
    def image_settings(self) -> ModelConfig:
        return self._vision.image_settings() if self._vision else ModelConfig({}, self._file.name)

    def _vision_files(self, folder: Path) -> Iterator[VisionFile]:
        """Yield those that suit the model. Of several, the one with the nearest name is first."""

        def likeness(path: Path) -> float:
            return difflib.SequenceMatcher(None, path.name, self._file.name).ratio()

        for path in sorted(sorted(folder.glob("*mmproj*.gguf")), key=likeness, reverse=True):
            try:
                vision = VisionFile(GgufFile(path), self._architecture_name, self._catalog)
            except CheckpointError as problem:
                logger.warning("a vision file is left out: %s", problem)
                continue
            if vision.suits(self._text, self._vocabulary.added):
                yield vision
