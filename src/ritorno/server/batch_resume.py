"""Decides which records of an earlier run still answer the input's requests."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError
from ritorno.server.batch_lines import Line, Result
from ritorno.server.batch_output import StoredRecord, error_message

logger = logging.getLogger(__name__)

# Beside the model, the flags that can change an answer, and those that can only lift a refusal.
_ANSWER_FLAGS = (
    *("chat_template", "dtype", "hf_overrides", "load_format", "mm_processor_kwargs"),
    *("quantization", "reasoning_parser", "revision", "default_chat_template_kwargs"),
    *("convert", "lora_modules", "pooler_config", "runner", "kv_cache_dtype"),
    *("tokenizer", "tokenizer_revision", "generation_config", "override_generation_config"),
    "chat_template_content_format",
)
_REFUSAL_FLAGS = (
    *("allowed_local_media_path", "allowed_media_domains", "kv_cache_memory_bytes"),
    *("limit_mm_per_prompt", "max_model_len", "num_gpu_blocks_override", "tool_call_parser"),
)


class Digests:
    """A record's digest covers its request and the flags that its result depends on."""

    def __init__(self, config: EngineConfig, names: Sequence[str]) -> None:
        folder = Path(config.model).expanduser()
        model = str(folder.resolve()) if folder.exists() else config.model
        self._model = _digest(ascii(model), _given(config, _ANSWER_FLAGS))
        self._parser = config.tool_call_parser
        self._refusal = _digest(ascii(list(names)), _given(config, _REFUSAL_FLAGS))

    def of_request(self, entry: Line | Result) -> str:
        if isinstance(entry, Result):
            return _digest(entry.body)
        # The order of keys matters inside a schema or a tool, but not at the top of a body.
        parser = self._parser if entry.body.get("tools") else None
        return _digest(self._model, parser, entry.route, sorted(entry.body.items()))

    def of_record(self, request_digest: str, status: int) -> str:
        return request_digest if status == 200 else _digest(request_digest, self._refusal)


def records_to_keep(
    stored: Sequence[StoredRecord], entries: Iterable[Line | Result], digests: Digests
) -> dict[StoredRecord, int]:
    """Each with the number that its line has now. A record of our own failure is not kept."""
    answers = {record.custom_id: record for record in stored if record.status == 200}
    refusals = {record.line: record for record in stored if 400 <= record.status < 500}
    kept, shares_an_id = {}, False
    for entry in entries:
        digest = digests.of_request(entry)
        answer, refusal = answers.get(entry.custom_id), refusals.get(entry.number)
        shares_an_id |= answer is not None
        if answer and isinstance(entry, Line) and answer.digest in (digest, None):
            kept[answer] = entry.number
        elif refusal and refusal.custom_id == entry.custom_id:
            is_same = refusal.digest == digests.of_record(digest, refusal.status)
            if refusal.digest is None and isinstance(entry, Result):
                # The list of urls at the end of a message has grown.
                is_same = error_message(entry.number, entry.body).startswith(refusal.message or "?")
            if is_same:
                kept[refusal] = entry.number
    if answers and not shares_an_id:
        example = next(iter(answers))
        raise ConfigError(
            f"the output is that of another input: this one has none of its ids, like {example!r}"
        )
    if unchecked := sum(record.status == 200 and record.digest is None for record in kept):
        logger.warning(
            "%d answers have no request_digest, so they are kept by custom_id alone; if their "
            "requests have changed, name a new output file",
            unchecked,
        )
    return kept


def _given(config: EngineConfig, flags: Sequence[str]) -> str:
    """Only flags that were given count, so that a new one leaves stored digests valid."""
    values = {flag: getattr(config, flag) for flag in flags}
    return ascii({flag: value for flag, value in values.items() if value not in (None, "auto")})


def _digest(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:32]
