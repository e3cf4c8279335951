"""ritorno check."""

from typing import TYPE_CHECKING

import typer

from ritorno.cli.engine_options import loads_model
from ritorno.core.config import EngineConfig
from ritorno.core.units import readable_bytes

if TYPE_CHECKING:
    from ritorno.checkpoint.checkpoint import Checkpoint


@loads_model(log_level="error")
def check(config: EngineConfig) -> None:
    """Say whether a model will run here, from its config and its files' headers."""
    from ritorno.api.checkpoints import check_text_flags
    from ritorno.engine.models import locate_checkpoint

    def report_and_exit(checkpoint: "Checkpoint") -> None:
        lines = _findings(config, checkpoint)
        print(f"{config.model} will run")
        for topic, finding in lines.items():
            print(f"  {topic + ':':<9} {finding}")
        raise typer.Exit

    check_text_flags(config)
    report_and_exit(locate_checkpoint(config, before_weights=report_and_exit))


def _findings(config: EngineConfig, checkpoint: "Checkpoint") -> dict[str, str]:
    from ritorno.api.text_model import TextModel
    from ritorno.checkpoint.folder import FolderCheckpoint
    from ritorno.checkpoint.locate import texts_of
    from ritorno.engine.forecast import forecast

    found = forecast(config, checkpoint)
    declared, limits, weights = found.declared, found.limits, found.declared.weights[0]
    sizes = declared.weight_bytes, declared.costs.total_bytes(limits), found.step_bytes
    memory = "{} for weights, {} for caches and {} for a step, of {} available".format(
        *map(readable_bytes, (*sizes, found.memory_bytes))
    )
    formats = weights.formats()
    if weights.mapped_bytes:
        formats += f"; {readable_bytes(weights.mapped_bytes)} of experts are served from the disk"
    if not found.has_tensors:
        formats += ", as the config implies; the tensors were not checked"
    texts, text = texts_of(config, checkpoint), "there is no tokenizer here to check"
    if not isinstance(texts, FolderCheckpoint) or texts.has_tokenizer():
        model = TextModel(config, checkpoint)
        text = (model.pooling or model.speech or model.chat).describe()
    return {
        "device": declared.backend.description,
        "weights": formats,
        "memory": memory + " to each rank" * (config.ranks > 1),
        "context": f"{limits.max_model_len:,} tokens of {declared.target.model.max_positions:,}",
        "text": text,
        "drafter": found.drafter(),
    }
