"""Real models' shapes, lowered for a GPU that is not there."""

import contextlib
from dataclasses import replace

import torch

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.pooling import Pooling
from ritorno.checkpoint.random_source import RandomSource
from ritorno.checkpoint.tensors import Coding
from ritorno.checkpoint.weights import DeviceWeights
from ritorno.core.limits import Limits, MediaLimits
from ritorno.core.speculation import DraftStyle
from ritorno.devices.cuda.backend import CudaBackend
from ritorno.devices.cuda.calls import Gpu
from ritorno.graphs.arena import allocate_arenas
from ritorno.ir.buffers import DType
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.pooler import Pooler
from ritorno.models.registry import family_of
from ritorno.runner.components.component import BuiltModel
from ritorno.runner.runner import Runner, memory_costs

# By compute capability, or by AMD's name. The first has the least shared memory of all that run
# sm_80's code.
GPUS = {
    80: Gpu("A10", 72, 99 * 1024, 80),
    90: Gpu("H100", 132, 227 * 1024, 90),
    100: Gpu("B200", 148, 227 * 1024, 100),
    "gfx942": Gpu("MI300X", 304, 64 * 1024, 0, "gfx942"),
    "gfx950": Gpu("MI355X", 256, 160 * 1024, 0, "gfx950"),
}


def text(hidden, heads, kv_heads, inner, vocabulary, **more):
    return {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": inner,
        "vocab_size": vocabulary,
        "num_hidden_layers": 2,
        **more,
    }


SHAPES = {
    "Qwen3-30B-A3B": text(
        2048,
        32,
        4,
        6144,
        151936,
        model_type="qwen3_moe",
        head_dim=128,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    ),
    "Gemma-2-9B": text(3584, 16, 8, 14336, 256000, model_type="gemma2"),
    "Llama-4-Scout": text(5120, 40, 8, 8192, 202048, model_type="llama4_text"),
    "MiniMax-M3": text(
        6144, 64, 4, 3072, 200064, model_type="minimax_m3", layer_types=["indexed_attention"] * 2
    ),
    "Mistral-7B": text(4096, 32, 8, 14336, 32000, model_type="mistral"),
    "ERNIE-4.5-21B-A3B": text(
        2560,
        20,
        4,
        12288,
        103424,
        model_type="ernie4_5_moe",
        moe_intermediate_size=1536,
        num_nextn_predict_layers=1,
    ),
    "Granite-4.0-H-Tiny": text(
        1536,
        12,
        4,
        512,
        100352,
        model_type="granitemoehybrid",
        layer_types=["mamba", "attention"],
        mamba_n_heads=48,
        mamba_d_state=128,
        num_local_experts=64,
        num_experts_per_tok=6,
        residual_multiplier=0.22,
    ),
    "Qwen3.5-35B-A3B": text(
        2048,
        16,
        2,
        512,
        248320,
        model_type="qwen3_5_moe",
        layer_types=["linear_attention", "full_attention"],
    ),
    "Zamba2-7B": text(
        3584,
        32,
        32,
        14336,
        32000,
        model_type="zamba2",
        layers_block_type=["mamba", "hybrid"],
        n_mamba_heads=112,
        mamba_ngroups=2,
        use_mem_rope=True,
    ),
    "Qwen2.5-VL-3B": text(
        2048,
        16,
        2,
        11008,
        151936,
        model_type="qwen2_5_vl",
        vision_config={"depth": 1, "hidden_size": 1280, "intermediate_size": 3420},
    ),
    "all-mpnet-base-v2": {"model_type": "mpnet", "vocab_size": 30527, "num_hidden_layers": 1},
    "ModernBERT-base": {"model_type": "modernbert", "vocab_size": 50368, "num_hidden_layers": 2},
    "gpt-oss-20B": {"model_type": "gpt_oss", "num_hidden_layers": 2, "num_local_experts": 32},
    "DeepSeek-V3": text(7168, 128, 128, 18432, 129280, model_type="deepseek_v3")
    | {"first_k_dense_replace": 1},
    "DeepSeek-V3.2": text(7168, 128, 128, 18432, 129280, model_type="deepseek_v32")
    | {"first_k_dense_replace": 1},
    "DeepSeek-V4-Flash": text(4096, 64, 1, 2048, 129280, model_type="deepseek_v4")
    | {"compress_ratios": [4, 128], "num_hash_layers": 0},
    "Ministral-3-8B": text(4096, 32, 8, 14336, 131072, model_type="ministral3"),
    "Qwen4-35B-A3B": text(2048, 16, 2, 512, 248320, model_type="qwen4_moe")
    | {
        "layer_types": ["linear_attention", "full_attention"],
        "ple_layer_ids": [1],
        "eos_token_id": 1,
    },
    "Gemma-4-E2B": {
        "model_type": "gemma4",
        "text_config": text(1536, 8, 1, 6144, 262144, use_bidirectional_attention="vision"),
        "vision_config": {"num_hidden_layers": 1, "use_clipped_linears": True},
    },
    "SmolVLM-256M": {
        "model_type": "idefics3",
        "scale_factor": 4,
        "text_config": text(576, 9, 3, 1536, 49280),
        "vision_config": {
            "num_hidden_layers": 1,
            "hidden_size": 768,
            "num_attention_heads": 12,
            "patch_size": 16,
            "image_size": 512,
        },
    },
}


class NoDevice:
    """Its tensors have shapes and no memory."""

    device, active = torch.device("meta"), contextlib.nullcontext

    def __init__(self, gpu):
        self.gpu = gpu

    def available_bytes(self):
        return 2**40

    def upload(self, target, values):
        pass


def recorders_of(shape, capability=90, quantization=None, passes=True, adapters=0, overridden=()):
    """The target's comes first. The limits are the defaults, with three drafts for an MTP head.
    The `overridden` ops go to FlashInfer."""
    backend = CudaBackend(NoDevice(GPUS[capability]), DType.BFLOAT16, overridden)
    family = family_of(ModelConfig(shape))
    config = family.config.parse(ModelConfig(shape))
    source, cache_dtype = RandomSource(), DType.BFLOAT16
    if backend.has_fp8_cache and quantization == "fp8":
        cache_dtype = DType.FLOAT8
    if isinstance(quantization, Coding):
        source, quantization = RandomSource(quantization, "proj|embed_tokens"), None
        cache_dtype = DType.INT8  # So that it is compiled too.
    weights = DeviceWeights(backend, source, DType.BFLOAT16, quantization)
    weights.allows_fp8_inputs = True
    if adapters:
        weights.make_room_for_adapters(adapters, 16, ())
    drafts, scored_tokens = 3 * bool(family.mtp_head), backend.defaults.scored_tokens

    def built(model, style=None):
        blueprint = Blueprint(weights, ModelConfig({}), draft_tokens=drafts)
        return BuiltModel(model(config, blueprint), blueprint, cache_dtype, style=style)

    target = built(family.model)
    if target.model.is_bidirectional:
        target = replace(target, pooler=Pooler(Pooling("embed", ("mean",)), target.model, weights))
    head = family.mtp_head and built(family.mtp_head, DraftStyle.CATCHING_UP)
    for matrix in weights._matrices.values():
        backend.place_matrix(matrix)
    images = MediaLimits(2048, 2048, 8192, (64, 2048), 32) if target.model.encoder else None
    windows = memory_costs(backend, target, head, 32).windows
    limits = Limits(32768, 256, 8192, 32, 9999, 4, images, drafts, windows, scored_tokens)
    recorders = [*dict.fromkeys(Runner(backend, target, head, limits, passes).recorders.values())]
    allocate_arenas(backend, [recorder.arena for recorder in recorders])
    return recorders


def calls_of(recorder, tokens):
    lowered = recorder.backend.lower(recorder.eager(tokens).launches, recorder.arena.scratch)
    return [call for calls in lowered for call in calls]
