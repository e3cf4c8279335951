"""The families, by the `model_type` of their config.json."""

from collections.abc import Callable

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.core.errors import CheckpointError
from ritorno.layers.blueprint import Blueprint
from ritorno.models import (
    ernie4_5_moe,
    granitemoehybrid,
    idefics3,
    llama,
    mamba2,
    mistral,
    qwen2,
    qwen2_5_vl,
    qwen3,
    qwen3_moe,
    zamba2,
)
from ritorno.models.interface import Model

Family = Callable[[ModelConfig, Blueprint], Model]

_GENERATORS = ("CausalLM", "ForConditionalGeneration")

FAMILIES: dict[str, Family] = {
    "ernie4_5_moe": ernie4_5_moe.build,
    "granitemoehybrid": granitemoehybrid.build,
    "idefics3": idefics3.build,
    "llama": llama.build,
    "mamba2": mamba2.build,
    "mistral": mistral.build,
    "qwen2": qwen2.build,
    "qwen2_5_vl": qwen2_5_vl.build,
    "qwen3": qwen3.build,
    "qwen3_moe": qwen3_moe.build,
    "zamba2": zamba2.build,
}
MTP_HEADS: dict[str, Family] = {"ernie4_5_moe": ernie4_5_moe.build_mtp_head}


def mtp_head_of(config: ModelConfig) -> Family:
    if (model_type := config.get("model_type", str)) not in MTP_HEADS:
        raise CheckpointError(
            f"the method mtp needs an MTP head, and {model_type} checkpoints have none; "
            f"those of {', '.join(MTP_HEADS)} may"
        )
    return MTP_HEADS[model_type]


def family_of(config: ModelConfig) -> Family:
    model_type = config.get("model_type", str)
    architectures = config.get("architectures", list[str], [])
    if model_type not in FAMILIES or not all(name.endswith(_GENERATORS) for name in architectures):
        raise CheckpointError(
            f"the architecture {', '.join(architectures) or model_type} (model_type {model_type}) "
            f"is not supported, only causal language models of the types {', '.join(FAMILIES)}"
        )
    return FAMILIES[model_type]
