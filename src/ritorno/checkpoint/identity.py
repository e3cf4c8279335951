"""Says whether two models are the same: by their contents, and never by their paths."""

import os
from functools import cached_property
from pathlib import Path

from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.checkpoint.digests import digest, file_digest
from ritorno.checkpoint.locate import texts_of
from ritorno.core.config import EngineConfig

# The flags that can change a reply, other than by naming files.
_SETTINGS = (
    *("chat_template_content_format", "convert", "default_chat_template_kwargs", "dtype"),
    *("kv_cache_dtype", "load_format", "mm_processor_kwargs", "override_generation_config"),
    *("pooler_config", "quantization", "reasoning_parser", "runner", "structured_outputs_config"),
    "logprobs_mode",
)


class ModelIdentity:
    """Each part is found when it is first needed. None depends on the machine or the release."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self._config, self.checkpoint = config, checkpoint

    @cached_property
    def weights(self) -> bytes:
        """The digest of the tensors, and of the config that says what they mean."""
        files = () if self._config.load_format == "dummy" else self.checkpoint.tensor_files()
        return digest([*map(file_digest, files)], self.checkpoint.config.values)

    @cached_property
    def whole(self) -> bytes:
        """The digest of all that a reply depends on, but for an adapter and the kernels."""
        config, checkpoint = self._config, self.checkpoint
        files = {
            *checkpoint.settings_files(),
            *texts_of(config, checkpoint).settings_files(),
        }
        template: str | bytes | None = config.chat_template
        if config.chat_template and os.path.isfile(config.chat_template):
            template = file_digest(Path(config.chat_template))
        defaults: str | bytes = config.generation_config
        if defaults not in ("auto", "vllm"):
            folder = Path(config.generation_config).expanduser()
            defaults = file_digest(folder / "generation_config.json")
        # Only flags that were given count, so that a new one leaves stored digests valid.
        values = {flag: getattr(config, flag) for flag in _SETTINGS}
        usual = None, "auto", "raw_logprobs"
        given = {flag: value for flag, value in values.items() if value not in usual}
        contents = sorted(map(file_digest, files))
        return digest(self.weights, contents, ascii([template, defaults, given]))
