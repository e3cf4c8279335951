"""A checkpoint as transformers saves it: JSON files and safetensors in one folder."""

import copy
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import msgspec

from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.safetensors import SafetensorsSource, weight_files
from ritorno.checkpoint.schemes.registry import Quantization, quantization_of
from ritorno.checkpoint.schemes.scheme import QuantizedSource
from ritorno.checkpoint.tensors import TensorSource
from ritorno.core.errors import CheckpointError
from ritorno.core.fields import read_json_object, read_text

if TYPE_CHECKING:
    from ritorno.checkpoint.vocabulary import Vocabulary

MODELOPT_FILE = "hf_quant_config.json"
MODULES_FILE = "modules.json"
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json"]
WORD_PIECE_FILES = ["vocab.txt", "added_tokens.json"]
"""An older checkpoint of BERT's line has these in place of tokenizer.json."""
OTHER_TOKENIZER_FILES = ["tekken.json", "tiktoken.model", "tokenizer.model"]
"""Or one of these, of which the first that exists is read."""
OPTIONAL_FILES = [
    "additional_chat_templates/tool_use.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "config_sentence_transformers.json",
    "generation_config.json",
    MODULES_FILE,
    "preprocessor_config.json",
    "processor_config.json",
    "sentence_bert_config.json",
    "special_tokens_map.json",
    "video_preprocessor_config.json",
]


class _Module(msgspec.Struct):
    type: str
    path: Annotated[str, msgspec.Meta(pattern=r"^(\w[\w.-]*)?$")] = ""


class FolderCheckpoint(Checkpoint):
    def __init__(self, folder: Path, overrides: Mapping[str, Any] | None = None) -> None:
        self.name = str(folder)
        self.folder = self.tensor_folder = folder
        self.overrides = overrides or {}

    @cached_property
    def saved_config(self) -> ModelConfig:
        return ModelConfig(read_json_object(self.folder / "config.json", CheckpointError))

    @cached_property
    def quantization(self) -> Quantization | None:
        return quantization_of(self.config, self.settings_in(MODELOPT_FILE))

    def with_tensors_in(self, folder: Path) -> Self:
        """Return the same model with other files of weights, as after training."""
        trained = copy.copy(self)
        trained.tensor_folder = folder
        return trained

    def open_tensors(self) -> TensorSource:
        quantization, files = self.quantization, SafetensorsSource(self.tensor_folder)
        for folder, file in self._dense_files().items():
            files.include(file, f"{folder}/")
        return QuantizedSource(files, quantization.schemes) if quantization else files

    def has_weights(self) -> bool:
        return any(file.is_file() for file in weight_files(self.tensor_folder))

    def tensor_files(self) -> list[Path]:
        return [
            *weight_files(self.tensor_folder),
            *self.folder.glob(MODELOPT_FILE),
            *self._dense_files().values(),
        ]

    def settings_files(self) -> list[Path]:
        older = WORD_PIECE_FILES * self._has_only_word_pieces()
        older += [self._other_tokenizer.name] if self._other_tokenizer else []
        files = [self.folder / name for name in (*TOKENIZER_FILES, *older, *OPTIONAL_FILES)]
        return [file for file in (*files, *self.module_files()) if file.is_file()]

    def module_files(self) -> list[Path]:
        """List those that its sentence-transformers modules need, whether or not they exist."""
        folders = (one for kind, one in self.sentence_modules() if one and kind != "Normalize")
        return [self.folder / folder / "config.json" for folder in folders]

    def sentence_modules(self) -> list[tuple[str, str]]:
        if not (path := self.folder / MODULES_FILE).is_file():
            return []
        try:
            modules = msgspec.json.decode(read_text(path, CheckpointError), type=list[_Module])
        except msgspec.DecodeError as problem:
            raise CheckpointError(f"{path} is not a list of modules: {problem}") from None
        return [(module.type.rpartition(".")[2], module.path) for module in modules]

    def _dense_files(self) -> dict[str, Path]:
        folders = (folder for kind, folder in self.sentence_modules() if kind == "Dense")
        return {folder: weight_files(self.folder / folder)[0] for folder in folders}

    def has_tokenizer(self) -> bool:
        has_whole, has_settings = ((self.folder / name).is_file() for name in TOKENIZER_FILES)
        if (other := self._other_tokenizer) and other.name == OTHER_TOKENIZER_FILES[0]:
            return True
        return has_settings and (has_whole or self._has_only_word_pieces() or bool(other))

    @property
    def _other_tokenizer(self) -> Path | None:
        files = (self.folder / name for name in (TOKENIZER_FILES[0], *OTHER_TOKENIZER_FILES))
        found = next(filter(Path.is_file, files), None)
        return found if found and found.name in OTHER_TOKENIZER_FILES else None

    @cached_property
    def _vocabulary(self) -> "Vocabulary | None":
        if not (path := self._other_tokenizer):
            return None
        from ritorno.checkpoint.tokenizer_files import read_vocabulary  # It would delay a start.

        model_type = self.settings_in("config.json").get("model_type", str, "")
        return read_vocabulary(path, self.tokenizer_settings, self._named_tokens, model_type)

    def _has_only_word_pieces(self) -> bool:
        has_whole, has_pieces = (
            (self.folder / files[0]).is_file() for files in (TOKENIZER_FILES, WORD_PIECE_FILES)
        )
        return has_pieces and not has_whole

    def read_tokenizer(self) -> str:
        if self._vocabulary:
            return self._vocabulary.tokenizer()
        if self._has_only_word_pieces():
            from ritorno.checkpoint.word_pieces import word_piece_tokenizer

            return word_piece_tokenizer(
                read_text(self.folder / WORD_PIECE_FILES[0], CheckpointError),
                self.tokenizer_settings,
                self.special_tokens,
                self.settings_in(WORD_PIECE_FILES[1]),
                self.settings_in("config.json").get("model_type", str, ""),
            )
        return read_text(self.folder / "tokenizer.json", CheckpointError)

    def read_token_names(self) -> dict[int, str]:
        if self._vocabulary:
            return self._vocabulary.ordinary()
        tokenizer = self.settings_in("tokenizer.json")
        if not tokenizer.has("model"):
            return {}
        names = tokenizer.section("model").get("vocab", dict[str, int] | list[tuple[str, float]])
        if isinstance(names, dict):
            return {token: name for name, token in names.items()}
        return {token: name for token, (name, _) in enumerate(names)}

    @cached_property
    def tokenizer_settings(self) -> ModelConfig:
        return self.settings_in("tokenizer_config.json")

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        return (self._vocabulary.special_tokens() if self._vocabulary else {}) | self._named_tokens

    @property
    def _named_tokens(self) -> dict[str, str]:
        older = self.settings_in("special_tokens_map.json")
        return _special_tokens(older) | _special_tokens(self.tokenizer_settings)

    @cached_property
    def chat_templates(self) -> dict[str, str]:
        files = {
            "default": self.folder / "chat_template.jinja",
            "tool_use": self.folder / "additional_chat_templates" / "tool_use.jinja",
        }
        if files["default"].is_file():
            found = {name: path for name, path in files.items() if path.is_file()}
            return {name: read_text(path, CheckpointError) for name, path in found.items()}
        separate = self.settings_in("chat_template.json")
        holder = separate if separate.has("chat_template") else self.tokenizer_settings
        source = holder.get("chat_template", str | list[dict[str, str]], "")
        if isinstance(source, list):
            return {one.get("name", ""): one.get("template", "") for one in source}
        return {"default": source}

    @cached_property
    def generation_defaults(self) -> ModelConfig:
        return self.settings_in("generation_config.json")

    @cached_property
    def image_settings(self) -> ModelConfig:
        return self._processor_part("image_processor", "preprocessor_config.json")

    def settings_in(self, name: str) -> ModelConfig:
        path = self.folder / name
        return ModelConfig(read_json_object(path, CheckpointError) if path.is_file() else {}, name)


def _special_tokens(settings: ModelConfig) -> dict[str, str]:
    tokens = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in settings.values.items()
        if key.endswith("_token")
    }
    return {key: value for key, value in tokens.items() if isinstance(value, str)}
