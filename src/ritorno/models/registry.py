"""The families, by the `model_type` of their config.json."""

import pkgutil
from functools import partial
from typing import Any

from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.checkpoint.gguf.architecture import Catalog
from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.pooling import Pooling, read_pooling
from ritorno.core.config import EngineConfig
from ritorno.core.errors import CheckpointError
from ritorno.core.plugins import plugins
from ritorno.ir.buffers import DType
from ritorno.models.family import Family

_HEADS = (
    "CausalLM",
    "ForConditionalGeneration",
    "ForMaskedLM",
    "ForPreTraining",
    "ForSequenceClassification",
    "ForTokenClassification",
    "Model",
    "Omni_Reasoning_V3",
)

# Each is a module of this package and a name in it. Only the one that is used is imported.
FAMILIES = {
    "afmoe": "moe.afmoe:FAMILY",
    "bailing_hybrid": "hybrid.bailing_hybrid:FAMILY",
    "deepseek_v3": "moe.deepseek_v3:FAMILY",
    "deepseek_v32": "moe.deepseek_v32:FAMILY",
    "deepseek_v4": "moe.deepseek_v4:FAMILY",
    "ernie4_5_moe": "moe.ernie4_5_moe:FAMILY",
    "gemma2": "gemma.gemma2:FAMILY",
    "gemma3": "gemma.gemma3:FAMILY",
    "gemma3_text": "gemma.gemma3:FAMILY",
    "gemma4": "gemma.gemma4:FAMILY",
    "gemma4_text": "gemma.gemma4:FAMILY",
    "gemma4_unified": "gemma.gemma4:UNIFIED",
    "gemma4_unified_text": "gemma.gemma4:UNIFIED",
    "glm4": "dense.glm4:FAMILY",
    "glm4_moe": "moe.glm4_moe:FAMILY",
    "glm4_moe_lite": "moe.deepseek_v3:GLM_LITE",
    "glm4v": "dense.glm4v:DENSE",
    "glm4v_moe": "dense.glm4v:MOE",
    "glm_moe_dsa": "moe.deepseek_v32:GLM_5",
    "gpt2": "dense.gpt2:FAMILY",
    "gpt_oss": "moe.gpt_oss:FAMILY",
    "granite": "dense.granite:FAMILY",
    "granitemoehybrid": "hybrid.granitemoehybrid:FAMILY",
    "hunyuan_v1_moe": "moe.hunyuan_v1_moe:FAMILY",
    "hy_v3": "moe.hy_v3:FAMILY",
    "idefics3": "dense.idefics3:FAMILY",
    "internvl": "dense.internvl:FAMILY",
    "internvl_chat": "dense.internvl:FAMILY",
    "kimi_k2": "moe.deepseek_v3:FAMILY",
    "kimi_k25": "moe.kimi_k25:FAMILY",
    "kimi_linear": "hybrid.kimi_linear:FAMILY",
    "laguna": "moe.laguna:FAMILY",
    "lfm2": "hybrid.lfm2:DENSE",
    "lfm2_moe": "hybrid.lfm2:MOE",
    "lfm2_vl": "hybrid.lfm2_vl:FAMILY",
    "lfm3": "hybrid.lfm2:LFM3",
    "llama": "dense.llama:FAMILY",
    "llama4": "moe.llama4_vl:FAMILY",
    "llama4_text": "moe.llama4:FAMILY",
    "mamba2": "hybrid.mamba2:FAMILY",
    "mellum": "moe.mellum:FAMILY",
    "mimo_v2_flash": "moe.mimo_v2_flash:FAMILY",
    "minicpmv4_6": "hybrid.minicpmv4_6:FAMILY",
    "minimax_m2": "moe.minimax_m2:FAMILY",
    "minimax_m3": "moe.minimax_m3:FAMILY",
    "minimax_m3_vl": "moe.minimax_m3_vl:FAMILY",
    "ministral3": "dense.mistral3:FAMILY",
    "mistral": "dense.mistral:FAMILY",
    "mistral3": "dense.mistral3:FAMILY",
    "mistral4": "moe.mistral4:FAMILY",
    "mixtral": "moe.mixtral:FAMILY",
    "muse_glimmer": "dense.muse_glimmer:FAMILY",
    "nemotron_h": "hybrid.nemotron_h:FAMILY",
    "nemotron_h_omni": "hybrid.nemotron_h_omni:FAMILY",
    "NemotronH_Nano_Omni_Reasoning_V3": "hybrid.nemotron_h_omni:FAMILY",
    "olmo3": "dense.olmo3:FAMILY",
    "paddleocr_vl": "dense.paddleocr_vl:FAMILY",
    "phi3": "dense.phi3:FAMILY",
    "qwen2": "qwen.qwen2:FAMILY",
    "qwen2_5_vl": "qwen.qwen2_5_vl:FAMILY",
    "qwen2_moe": "qwen.qwen2_moe:FAMILY",
    "qwen2_vl": "qwen.qwen2_vl:FAMILY",
    "qwen3": "qwen.qwen3:FAMILY",
    "qwen3_5": "qwen.qwen3_5:DENSE",
    "qwen3_5_moe": "qwen.qwen3_5:MOE",
    "qwen3_5_moe_text": "qwen.qwen3_5:MOE",
    "qwen3_5_text": "qwen.qwen3_5:DENSE",
    "qwen3_asr": "speech.qwen3_asr:FAMILY",
    "qwen3_moe": "qwen.qwen3_moe:FAMILY",
    "qwen3_next": "qwen.qwen3_next:FAMILY",
    "qwen3_vl": "qwen.qwen3_vl:DENSE",
    "qwen3_vl_moe": "qwen.qwen3_vl:MOE",
    "qwen4": "qwen.qwen4:DENSE",
    "qwen4_exp": "qwen.qwen4:MOE",
    "qwen4_exp_text": "qwen.qwen4:MOE",
    "qwen4_moe": "qwen.qwen4:MOE",
    "qwen4_moe_text": "qwen.qwen4:MOE",
    "qwen4_text": "qwen.qwen4:DENSE",
    "seed_oss": "dense.seed_oss:FAMILY",
    "smollm3": "dense.smollm3:FAMILY",
    "smolvlm": "dense.idefics3:FAMILY",
    "step3p5": "moe.step3p5:FAMILY",
    "step3p7": "moe.step3p7:FAMILY",
    "zamba2": "hybrid.zamba2:FAMILY",
}
ENCODERS = {
    "bert": "encoders.bert:BERT",
    "distilbert": "encoders.bert:DISTILBERT",
    "modernbert": "encoders.modernbert:FAMILY",
    "mpnet": "encoders.bert:MPNET",
    "nomic_bert": "encoders.nomic_bert:FAMILY",
    "roberta": "encoders.bert:ROBERTA",
    "xlm-roberta": "encoders.bert:ROBERTA",
}
TRANSCRIBERS = {"whisper": "speech.whisper:FAMILY"}
# By a GGUF file's architecture, with that of its vision file's projector after a plus sign.
GGUF_FILES = {
    "afmoe": "moe.afmoe:GGUF",
    "bailingmoe3": "hybrid.bailing_hybrid:GGUF",
    "bert": "encoders.bert:GGUF",
    "deepseek2": "moe.deepseek_v3:GGUF",
    "deepseek2+kimik25": "moe.kimi_k25:GGUF",
    "deepseek32": "moe.deepseek_v32:GGUF",
    "deepseek4": "moe.deepseek_v4_gguf:GGUF",
    "ernie4_5-moe": "moe.ernie4_5_moe:GGUF",
    "gemma2": "gemma.gemma2:GGUF",
    "gemma3": "gemma.gemma3:GGUF",
    "gemma3+gemma3": "gemma.gemma3:GGUF_VISION",
    "gemma4": "gemma.gemma4:GGUF",
    "gemma4+gemma4uv": "gemma.gemma4_vision:GGUF_UNIFIED",
    "gemma4+gemma4v": "gemma.gemma4_vision:GGUF",
    "glm-dsa": "moe.deepseek_v32:GGUF_GLM_5",
    "glm4": "dense.glm4:GGUF",
    "glm4+glm4v": "dense.glm4v:GGUF",
    "glm4moe": "moe.glm4_moe:GGUF",
    "glm4moe+glm4v": "dense.glm4v:GGUF_MOE",
    "gpt-oss": "moe.gpt_oss:GGUF",
    "gpt2": "dense.gpt2:GGUF",
    "granite": "dense.granite:GGUF",
    "granitehybrid": "hybrid.granitemoehybrid:GGUF",
    "hunyuan-moe": "moe.hunyuan_v1_moe:GGUF",
    "hy_v3": "moe.hy_v3:GGUF",
    "kimi-linear": "hybrid.kimi_linear:GGUF",
    "laguna": "moe.laguna:GGUF",
    "lfm2": "hybrid.lfm2:GGUF",
    "lfm2+lfm2": "hybrid.lfm2_vl:GGUF",
    "lfm2moe": "hybrid.lfm2:GGUF_MOE",
    "lfm3": "hybrid.lfm2:GGUF_LFM3",
    "llama": "dense.llama:GGUF",
    "llama+idefics3": "dense.idefics3:GGUF",
    "llama+pixtral": "dense.pixtral:GGUF",
    "llama4": "moe.llama4:GGUF",
    "llama4+llama4": "moe.llama4_vl:GGUF",
    "mamba2": "hybrid.mamba2:GGUF",
    "mellum": "moe.mellum:GGUF",
    "mimo2": "moe.mimo_v2_flash:GGUF",
    "minimax-m2": "moe.minimax_m2:GGUF",
    "minimax-m3": "moe.minimax_m3:GGUF",
    "minimax-m3+minimax_m3": "moe.minimax_m3_vl:GGUF",
    "mistral3": "dense.mistral3:GGUF",
    "mistral3+pixtral": "dense.pixtral:GGUF",
    "mistral4": "moe.mistral4:GGUF",
    "mistral4+pixtral": "dense.pixtral:GGUF",
    "modern-bert": "encoders.modernbert:GGUF",
    "muse-glimmer": "dense.muse_glimmer:GGUF",
    "muse-glimmer+muse-glimmer": "dense.muse_vision:GGUF",
    "nemotron_h": "hybrid.nemotron_h:GGUF",
    "nemotron_h_moe": "hybrid.nemotron_h:GGUF",
    "nemotron_h_moe+nemotron_omni": "hybrid.nemotron_h_omni:GGUF",
    "nomic-bert": "encoders.nomic_bert:GGUF",
    "olmo2": "dense.olmo3:GGUF",
    "paddleocr": "dense.paddleocr_vl:GGUF",
    "paddleocr+paddleocr": "dense.paddleocr_vl:GGUF_VISION",
    "phi3": "dense.phi3:GGUF",
    "qwen2": "qwen.qwen2:GGUF",
    "qwen2+internvl": "dense.internvl:GGUF",
    "qwen2moe": "qwen.qwen2_moe:GGUF",
    "qwen2vl": "qwen.qwen2:GGUF",
    "qwen2vl+qwen2.5vl_merger": "qwen.qwen2_5_vl:GGUF",
    "qwen2vl+qwen2vl_merger": "qwen.qwen2_vl:GGUF",
    "qwen3": "qwen.qwen3:GGUF",
    "qwen3+internvl": "dense.internvl:GGUF",
    "qwen35": "qwen.qwen3_5:GGUF",
    "qwen35+minicpmv4_6": "hybrid.minicpmv4_6:GGUF",
    "qwen35+qwen3vl_merger": "qwen.qwen3_5:GGUF_VISION",
    "qwen35moe": "qwen.qwen3_5:GGUF_MOE",
    "qwen35moe+qwen3vl_merger": "qwen.qwen3_5:GGUF_MOE_VISION",
    "qwen3moe": "qwen.qwen3_moe:GGUF",
    "qwen3moe+internvl": "dense.internvl:GGUF",
    "qwen3next": "qwen.qwen3_next:GGUF",
    "qwen3vl": "qwen.qwen3:GGUF",
    "qwen3vl+qwen3a": "speech.qwen3_asr:GGUF",
    "qwen3vl+qwen3vl_merger": "qwen.qwen3_vl:GGUF",
    "qwen3vlmoe": "qwen.qwen3_moe:GGUF",
    "qwen3vlmoe+qwen3vl_merger": "qwen.qwen3_vl:GGUF_MOE",
    "qwen4exp": "qwen.qwen4:GGUF",
    "qwen4exp+qwen3vl_merger": "qwen.qwen4:GGUF_VISION",
    "seed_oss": "dense.seed_oss:GGUF",
    "smollm3": "dense.smollm3:GGUF",
    "step35": "moe.step3p5:GGUF",
    "step35+step3vl": "moe.step3p7:GGUF",
}


def gguf_catalog() -> Catalog:
    return {name: plugin.load for name, plugin in plugins("gguf").items()} | {
        name: partial(pkgutil.resolve_name, f"{__package__}.{place}")
        for name, place in GGUF_FILES.items()
    }


def family_of(config: ModelConfig) -> Family[Any]:
    model_type = config.get("model_type", str)
    architectures = config.get("architectures", list[str], [])
    place = (FAMILIES | ENCODERS | TRANSCRIBERS).get(model_type)
    if not place and (plugin := plugins("families").get(model_type)):
        added: Family[Any] = plugin.load()
        return added
    if not place or not all(name.endswith(_HEADS) for name in architectures):
        raise CheckpointError(
            f"the architecture {', '.join(architectures) or model_type} (model_type {model_type}) "
            f"is not supported, only causal language models of the types {', '.join(FAMILIES)}, "
            f"encoders of the types {', '.join(ENCODERS)}, and {', '.join(TRANSCRIBERS)}"
        )
    family: Family[Any] = pkgutil.resolve_name(f"{__package__}.{place}")
    return family


def dtype_of(config: ModelConfig, requested: str) -> DType:
    return config.dtype(requested, family_of(config).unstated_dtype)


def pooling_of(config: EngineConfig, checkpoint: Checkpoint) -> Pooling | None:
    """None for a model that is to generate."""
    return read_pooling(config, checkpoint, checkpoint.config.get("model_type", str) in ENCODERS)
