"""Everything that the engine and the front end read of a model, however it is stored."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.schemes.registry import Quantization
from ritorno.checkpoint.tensors import TensorSource


class Checkpoint(ABC):
    """Each part is read when it is first needed, so a drafter's template is never looked at."""

    name: str
    """What messages call it."""
    may_lack_modules = False
    """Whether its repository may have sentence-transformers files that could not be fetched."""

    overrides: Mapping[str, Any]

    @property
    @abstractmethod
    def saved_config(self) -> ModelConfig: ...

    @cached_property
    def config(self) -> ModelConfig:
        return self.saved_config.overridden(self.overrides)

    @property
    @abstractmethod
    def quantization(self) -> Quantization | None:
        """It is known without the weights."""

    @abstractmethod
    def open_tensors(self) -> TensorSource: ...

    def has_weights(self) -> bool:
        """Whether at least one of its files of weights is here."""
        return True

    @abstractmethod
    def tensor_files(self) -> list[Path]:
        """List the files that the tensors' values depend on, beside the config."""

    @abstractmethod
    def settings_files(self) -> list[Path]:
        """List the files of its tokenizer, templates, defaults, images and pooling."""

    def sentence_modules(self) -> list[tuple[str, str]]:
        """The class and the folder of each of its sentence-transformers modules, in order."""
        return []

    def settings_in(self, name: str) -> ModelConfig:
        """Those of a JSON file beside the config. There are none if there is no such file."""
        return ModelConfig({}, name)

    @abstractmethod
    def read_tokenizer(self) -> str:
        """Return the tokenizer in the JSON of the tokenizers library."""

    @abstractmethod
    def read_token_names(self) -> dict[int, str]:
        """Return the ordinary tokens by id, or nothing if there is no tokenizer."""

    @property
    @abstractmethod
    def tokenizer_settings(self) -> ModelConfig: ...

    @property
    @abstractmethod
    def special_tokens(self) -> dict[str, str]:
        """By the names under which chat templates know them, such as `eos_token`."""

    @property
    @abstractmethod
    def chat_templates(self) -> dict[str, str]:
        """By name. The usual one is `default`, and one for requests with tools is `tool_use`."""

    @property
    @abstractmethod
    def generation_defaults(self) -> ModelConfig: ...

    @property
    @abstractmethod
    def image_settings(self) -> ModelConfig:
        """The settings of the image processor."""

    @property
    def video_settings(self) -> ModelConfig:
        """The settings of the video processor. Older checkpoints have none of its own."""
        return self._processor_part("video_processor", "video_preprocessor_config.json")

    @property
    def audio_settings(self) -> ModelConfig:
        """The settings of the feature extractor."""
        return self._processor_part("feature_extractor", "preprocessor_config.json")

    def _processor_part(self, key: str, older_file: str) -> ModelConfig:
        processor = self.settings_in("processor_config.json")  # Where transformers 5 puts them.
        return processor.section(key) if processor.has(key) else self.settings_in(older_file)
