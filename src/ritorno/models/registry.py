"""The families, by the `model_type` of their config.json."""

import pkgutil
from typing import Any

from ritorno.backends.buffers import DType
from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.pooling import Pooling, read_pooling
from ritorno.core.config import EngineConfig
from ritorno.core.errors import CheckpointError
from ritorno.models.family import Family

_HEADS = (
    "CausalLM",
    "ForConditionalGeneration",
    "ForMaskedLM",
    "ForPreTraining",
    "ForSequenceClassification",
    "Model",
)

# Each is a module of this package and a name in it. Only the one that is used is imported.
FAMILIES = {
    "deepseek_v3": "deepseek_v3:FAMILY",
    "ernie4_5_moe": "ernie4_5_moe:FAMILY",
    "gemma3": "gemma3:FAMILY",
    "gemma3_text": "gemma3:FAMILY",
    "gemma4": "gemma4:FAMILY",
    "gemma4_text": "gemma4:FAMILY",
    "gemma4_unified": "gemma4:UNIFIED",
    "gemma4_unified_text": "gemma4:UNIFIED",
    "glm4_moe": "glm4_moe:FAMILY",
    "glm4_moe_lite": "deepseek_v3:GLM_LITE",
    "gpt2": "gpt2:FAMILY",
    "gpt_oss": "gpt_oss:FAMILY",
    "granite": "granite:FAMILY",
    "granitemoehybrid": "granitemoehybrid:FAMILY",
    "idefics3": "idefics3:FAMILY",
    "lfm2": "lfm2:DENSE",
    "lfm2_moe": "lfm2:MOE",
    "lfm3": "lfm2:LFM3",
    "llama": "llama:FAMILY",
    "mamba2": "mamba2:FAMILY",
    "minimax_m2": "minimax_m2:FAMILY",
    "ministral3": "mistral3:FAMILY",
    "mistral": "mistral:FAMILY",
    "mistral3": "mistral3:FAMILY",
    "muse_glimmer": "muse_glimmer:FAMILY",
    "nemotron_h": "nemotron_h:FAMILY",
    "phi3": "phi3:FAMILY",
    "qwen2": "qwen2:FAMILY",
    "qwen2_5_vl": "qwen2_5_vl:FAMILY",
    "qwen3": "qwen3:FAMILY",
    "qwen3_5": "qwen3_5:DENSE",
    "qwen3_5_moe": "qwen3_5:MOE",
    "qwen3_5_moe_text": "qwen3_5:MOE",
    "qwen3_5_text": "qwen3_5:DENSE",
    "qwen3_moe": "qwen3_moe:FAMILY",
    "qwen3_next": "qwen3_next:FAMILY",
    "qwen3_vl": "qwen3_vl:DENSE",
    "qwen3_vl_moe": "qwen3_vl:MOE",
    "qwen4": "qwen4:DENSE",
    "qwen4_exp": "qwen4:MOE",
    "qwen4_exp_text": "qwen4:MOE",
    "qwen4_moe": "qwen4:MOE",
    "qwen4_moe_text": "qwen4:MOE",
    "qwen4_text": "qwen4:DENSE",
    "zamba2": "zamba2:FAMILY",
}
ENCODERS = {
    "bert": "bert:BERT",
    "modernbert": "modernbert:FAMILY",
    "mpnet": "bert:MPNET",
    "roberta": "bert:ROBERTA",
    "xlm-roberta": "bert:ROBERTA",
}


def family_of(config: ModelConfig) -> Family[Any]:
    model_type = config.get("model_type", str)
    architectures = config.get("architectures", list[str], [])
    place = FAMILIES.get(model_type) or ENCODERS.get(model_type)
    if not place or not all(name.endswith(_HEADS) for name in architectures):
        raise CheckpointError(
            f"the architecture {', '.join(architectures) or model_type} (model_type {model_type}) "
            f"is not supported, only causal language models of the types {', '.join(FAMILIES)}, "
            f"and encoders of the types {', '.join(ENCODERS)}"
        )
    family: Family[Any] = pkgutil.resolve_name(f"{__package__}.{place}")
    return family


def dtype_of(config: ModelConfig, requested: str) -> DType:
    return config.dtype(requested, family_of(config).unstated_dtype)


def pooling_of(config: EngineConfig, checkpoint: Checkpoint) -> Pooling | None:
    """None for a model that is to generate."""
    return read_pooling(config, checkpoint, checkpoint.config.get("model_type", str) in ENCODERS)
