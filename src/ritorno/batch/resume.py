"""Decides which records of an earlier run still answer the input's requests."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ritorno.api.checkpoints import check_text_flags
from ritorno.batch.lines import Line, Result
from ritorno.batch.output import StoredRecord
from ritorno.checkpoint.digests import digest
from ritorno.checkpoint.identity import ModelIdentity
from ritorno.checkpoint.locate import Hub, locate_adapter
from ritorno.checkpoint.lora import adapter_digest
from ritorno.core.errors import ConfigError
from ritorno.engine.models import locate_checkpoint
from ritorno.server.options import NamedConfig

# The flags that can only lift a refusal.
_REFUSAL_FLAGS = (
    *("allowed_local_media_path", "allowed_media_domains", "enable_auto_tool_choice"),
    *("kv_cache_memory_bytes", "limit_mm_per_prompt", "max_logprobs", "max_model_len"),
    *("num_gpu_blocks_override", "scheduling_policy", "tool_call_parser"),
    "trust_request_mm_kwargs",
)


class _Model(NamedTuple):
    identity: bytes
    tool_call_parser: str | None


class Digests:
    """A record's digest covers its request and the contents of the model that answers it."""

    def __init__(self, models: Sequence[NamedConfig]) -> None:
        """It must be made where the models' files are."""
        self._by_name: dict[str, _Model] = {}
        self._bases, refusals = [], []
        for config, names in models:
            check_text_flags(config)
            identity = ModelIdentity(config, locate_checkpoint(config)).whole
            self._bases.append(base := _Model(identity, config.tool_call_parser))
            self._by_name |= dict.fromkeys(names or [config.model], base)
            for name, path in config.adapters.items():
                own = adapter_digest(locate_adapter(path, Hub.of(config, None)))
                self._by_name[name] = base._replace(identity=digest(identity, own))
            refusals.append([getattr(config, flag) for flag in _REFUSAL_FLAGS])
        self._refusal = ascii([[*self._by_name], refusals])

    def of_request(self, entry: Line | Result) -> str:
        if isinstance(entry, Result):
            return _short(entry.body)
        body: Mapping[str, object] = entry.body
        named = self._by_name.get(str(body.get("model")))
        models = [
            (model.identity, model.tool_call_parser if body.get("tools") else None)
            for model in ([named] if named else self._bases)
        ]
        # The order of keys matters inside a schema or a tool, but not at the top of a body.
        return _short(models, entry.route, sorted(body.items()))

    def of_record(self, request_digest: str, status: int) -> str:
        return request_digest if status == 200 else _short(request_digest, self._refusal)


def records_to_keep(
    stored: Sequence[StoredRecord], entries: Iterable[Line | Result], digests: Digests
) -> dict[StoredRecord, int]:
    """Each with the number that its line has now. A record of our own failure is not kept."""
    answers = {record.custom_id: record for record in stored if record.status == 200}
    refusals = {record.line: record for record in stored if 400 <= record.status < 500}
    kept, shares_an_id = {}, False
    for entry in entries:
        own = digests.of_request(entry)
        answer, refusal = answers.get(entry.custom_id), refusals.get(entry.number)
        shares_an_id |= answer is not None
        if answer and answer.digest == own:
            kept[answer] = entry.number
        elif (
            refusal
            and refusal.custom_id == entry.custom_id
            and refusal.digest == digests.of_record(own, refusal.status)
        ):
            kept[refusal] = entry.number
    if answers and not shares_an_id:
        example = next(iter(answers))
        raise ConfigError(
            f"the output is that of another input: this one has none of its ids, like {example!r}"
        )
    return kept


def _short(*parts: object) -> str:
    return digest(*parts).hex()[:32]
