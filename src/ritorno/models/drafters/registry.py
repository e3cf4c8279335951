"""The trained drafters, by what their config.json calls them."""

import pkgutil
from typing import Any

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.core.errors import CheckpointError
from ritorno.core.speculation import Method
from ritorno.models.drafters.target import DrafterFamily

# By a `speculators_model_type`, an architecture or a `model_type`.
_FAMILIES = {
    "DFlashDraftModel": "dflash:DFLASH",
    "Eagle3LlamaForCausalLM": "eagle3:FAMILY",
    "Eagle3Qwen3ForCausalLM": "eagle3:FAMILY",
    "LlamaForCausalLMEagle3": "eagle3:FAMILY",
    "Qwen3DSparkModel": "dflash:DSPARK",
    "dflash": "dflash:DFLASH",
    "dspark": "dflash:DSPARK",
    "eagle3": "eagle3:FAMILY",
    "gemma4_assistant": "gemma4_assistant:FAMILY",
    "gemma4_unified_assistant": "gemma4_assistant:FAMILY",
    "muse_glimmer_assistant": "dflash:MUSE",
}


def drafter_family_of(config: ModelConfig, method: Method) -> DrafterFamily[Any] | None:
    """Return None for a whole language model, which only the method draft_model takes."""
    names = [*config.get("architectures", list[str], []), config.get("model_type", str, "")]
    if config.has("speculators_model_type"):
        names = [config.get("speculators_model_type", str)]
    elif names[0] == "LlamaForCausalLM" and config.has("draft_vocab_size"):
        names = ["eagle3"]  # As its authors saved the first heads.
    if not (known := [name for name in names if name in _FAMILIES]):
        if method is Method.DRAFT_MODEL and not config.has("speculators_model_type"):
            return None
        taken = (name for name in _FAMILIES if method in (_load(name).method, Method.DRAFT_MODEL))
        raise CheckpointError(
            f"it is of the type {names[0]}, and the method {method} takes {', '.join(taken)}"
        )
    family = _load(known[0])
    if method not in (family.method, Method.DRAFT_MODEL):
        raise CheckpointError(f"it is for the method {family.method}, not {method}")
    return family


def _load(name: str) -> DrafterFamily[Any]:
    family: DrafterFamily[Any] = pkgutil.resolve_name(f"{__package__}.{_FAMILIES[name]}")
    return family
