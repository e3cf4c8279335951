"""Turns a GGUF file's metadata into the config.json of its family.

The converter leaves out what llama.cpp takes as given. Those settings get the family's defaults,
or follow from the tensors that the file has.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ritorno.checkpoint.gguf.file import GgufFile
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Count, Size
from ritorno.core.errors import CheckpointError

_SIGMOID_GATING = 2
# The width, the heads and the head size of Gemma 3 27B, which alone scales its queries by the width
# for each head. No file states the scale, and pruned or merged models have other depths.
_LARGEST_GEMMA3 = 5376, 32, 128


def _nothing_more(header: Header) -> Settings:
    return {}


def _llama(header: Header) -> Settings:
    if experts := header.get("expert_count", Count, 0):
        raise CheckpointError(f"{header.file.name} is a Mixtral of {experts} experts, not a Llama")
    rope = header.partial_rope()
    if header.file.has("^rope_freqs"):  # Llama 3's scaling, worked out for each frequency.
        divisors = dict.fromkeys(("short_factor", "long_factor"), header.floats("rope_freqs"))
        rope |= divisors | {"rope_type": "longrope", "attention_factor": 1}
    return {"rope_parameters": rope, "mlp_bias": header.file.has(r"ffn_up\.bias")}


def _mistral3(header: Header) -> Settings:
    rope = header.take(
        mscale_all_dim="rope.scaling.yarn_log_multiplier",
        llama_4_scaling_beta="attention.temperature_scale",
    )
    size = header.size("embedding_length") // header.size("attention.head_count")
    head_dim = header.size("attention.key_length", size)
    return {"rope_parameters": header.rope(mscale=1, **rope), "head_dim": head_dim}


def _qwen3_moe(header: Header) -> Settings:
    return header.take(num_experts="expert_count") | {"norm_topk_prob": True}


def _qwen3_5(header: Header) -> Settings:
    heads = header.size("ssm.time_step_rank")
    settings = header.take(
        linear_conv_kernel_dim="ssm.conv_kernel",
        linear_key_head_dim="ssm.state_size",
        linear_num_key_heads="ssm.group_count",
        full_attention_interval="full_attention_interval",
        num_experts="expert_count",
        shared_expert_intermediate_size="expert_shared_feed_forward_length",
    )
    if header.keys.has("attention.recurrent_layers"):
        recurs = header.each_layer("attention.recurrent_layers")
        settings["layer_types"] = [
            "linear_attention" if one else "full_attention" for one in recurs
        ]
    return settings | {
        "linear_num_value_heads": heads,
        "linear_value_head_dim": header.size("ssm.inner_size") // heads,
        "mtp_num_hidden_layers": header.mtp_layers,
        "rope_parameters": header.partial_rope(),
    }


def _qwen4(header: Header) -> Settings:
    settings = _qwen3_5(header) | header.take(
        hc_count="hyper_connection.count",
        hc_lowrank="hyper_connection.low_rank",
        indexer_n_heads="attention.indexer.head_count",
        indexer_head_dim="attention.indexer.key_length",
        indexer_budget="attention.indexer.top_k",
        ngram_size="ple.ngram_size",
        heads_per_ngram="ple.heads_per_ngram",
        ple_conv_kernel_size="ple.conv_kernel",
        eos_token_id="ple.eos_token_id",
    )
    settings["indexer_compress_ratio"] = max(header.each_layer("attention.compress_ratios")) or None
    if sizes := header.get("ple.head_vocab_sizes", list[Size], []):
        table = header.file.tensor("per_layer_token_embd.weight")
        settings |= {
            "ple_layer_ids": [layer + 1 for layer in header.get("ple.layers", list[int])],
            "ple_embed_dim": len(sizes) * table.columns,
            "ngram_vocab_size_base": sizes[0],
            "make_ngram_vocab_size_divisible_by": table.rows,
        }
    return settings | {"output_gate_type": "sigmoid"}


def _gemma3(header: Header) -> Settings:
    scalar = header.size("attention.key_length")
    width, heads = header.size("embedding_length"), header.size("attention.head_count")
    if (width, heads, scalar) == _LARGEST_GEMMA3:
        scalar = width // heads
    settings = {"query_pre_attn_scalar": scalar, "rope_parameters": header.ropes_by_kind()}
    if not header.get("attention.sliding_window", Count, 0):
        return settings | {"sliding_window_pattern": 1}
    if isinstance(header.keys.values.get(key := "attention.sliding_window_pattern"), list):
        return settings | {"layer_types": header.kinds()}
    return settings | header.take(sliding_window_pattern=key)


def _gemma4(header: Header) -> Settings:
    kinds, widths = header.kinds(), header.each_layer("feed_forward_length")
    heads = dict(zip(kinds, header.each_layer("attention.head_count_kv"), strict=True))
    own_inputs = header.get("embedding_length_per_layer_input", Count, 0)
    first_full = kinds.index("full_attention") if "full_attention" in kinds else 0
    settings = header.take(
        head_dim="attention.key_length_swa",
        global_head_dim="attention.key_length",
        num_kv_shared_layers="attention.shared_kv_layers",
        num_experts="expert_count",
        top_k_experts="expert_used_count",
    )
    if own_inputs:
        table = header.file.tensor("per_layer_token_embd.weight")
        settings["vocab_size_per_layer_input"] = table.rows
    return settings | {
        "layer_types": kinds,
        "rope_parameters": header.ropes_by_kind(),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_key_value_heads": heads.get("sliding_attention", heads[kinds[0]]),
        "num_global_key_value_heads": heads.get("full_attention"),
        "attention_k_eq_v": not header.file.has(rf"^blk\.{first_full}\.attn_v\."),
        "hidden_size_per_layer_input": own_inputs,
        "use_bidirectional_attention": None if own_inputs else "vision",
        "enable_moe_block": header.file.has("ffn_gate_inp"),
    }


def _gpt_oss(header: Header) -> Settings:
    return header.take(num_local_experts="expert_count") | {
        "rope_parameters": {"truncate": False} | header.rope(),
        "quantization_config": {"quant_method": "mxfp4"},  # Its experts lie so, in any type.
    }


def _gpt2(header: Header) -> Settings:
    keys = {"n_inner": "feed_forward_length", "layer_norm_epsilon": "attention.layer_norm_epsilon"}
    return header.take(**keys) | {"saves_outputs_first": True}


def _grouped_experts(header: Header) -> Settings:
    settings = header.take(
        n_routed_experts="expert_count",
        n_shared_experts="expert_shared_count",
        first_k_dense_replace="leading_dense_block_count",
    )
    usual = _SIGMOID_GATING if header.file.has("exp_probs_b") else 0
    is_sigmoid = header.get("expert_gating_func", int, usual) == _SIGMOID_GATING
    return settings | {
        "n_group": header.get("expert_group_count", Count, 0) or 1,
        "topk_group": header.get("expert_group_used_count", Count, 0) or 1,
        "routed_scaling_factor": header.get("expert_weights_scale", float, 1),
        "norm_topk_prob": header.keys.flag("expert_weights_norm"),
        "scoring_func": "sigmoid" if is_sigmoid else "softmax",
    }


def _deepseek(header: Header) -> Settings:
    def size(key: str) -> int:  # Older files have no latent cache, and so no other sizes.
        return header.size(f"attention.{key}_mla", header.size(f"attention.{key}"))

    turned = header.size("rope.dimension_count")
    growth = 10 * header.get("rope.scaling.yarn_log_multiplier", float, 0)
    return _grouped_experts(header) | {
        "q_lora_rank": header.get("attention.q_lora_rank", Count, 0) or None,
        "kv_lora_rank": header.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": size("key_length") - turned,
        "v_head_dim": size("value_length"),
        "rope_parameters": header.rope(mscale=growth, mscale_all_dim=growth),
    }


def _glm(header: Header) -> Settings:
    own = {"use_qk_norm": header.file.has("attn_q_norm"), "rope_parameters": header.partial_rope()}
    return _grouped_experts(header) | own


def _ernie(header: Header) -> Settings:
    shared = next((one for name, one in header.file.tensors.items() if "up_shexp" in name), None)
    return header.take(
        moe_num_experts="expert_count",
        moe_k="expert_used_count",
        moe_layer_interval="interleave_moe_layer_step",
        moe_layer_start_index="leading_dense_block_count",
    ) | {
        "moe_num_shared_experts": (shared.rows if shared else 0)
        // header.size("expert_feed_forward_length")
    }


def _minimax(header: Header) -> Settings:
    return header.take(num_local_experts="expert_count", rotary_dim="rope.dimension_count")


def _muse(header: Header) -> Settings:
    kinds, theta = header.kinds(), header.get("rope.freq_base", float)
    return header.take(output_multiplier="logit_scale") | {
        "layer_types": kinds,
        "layer_rope_theta": [theta * (kind == "sliding_attention") for kind in kinds],
        "qk_scale_factor": header.floats("blk.0.attn_q_norm")[0],
    }


def _phi3(header: Header) -> Settings:
    rope = header.partial_rope()
    if header.file.has("^rope_factors_long"):
        rope |= {f"{end}_factor": header.floats(f"rope_factors_{end}") for end in ("short", "long")}
        rope |= header.take(attention_factor="rope.scaling.attn_factor") | {"rope_type": "longrope"}
    return {"rope_parameters": rope}


def _lfm(header: Header) -> Settings:
    return header.take(
        conv_L_cache="shortconv.l_cache",
        num_dense_layers="leading_dense_block_count",
        num_experts="expert_count",
        routed_scaling_factor="expert_weights_scale",
    ) | {
        "layer_types": header.kinds("conv"),
        "block_auto_adjust_ff_dim": False,
        "use_expert_bias": header.file.has("exp_probs_b"),
    }


def _lfm3(header: Header) -> Settings:
    return _lfm(header) | {
        "rope_parameters": header.ropes_by_kind(),
        "use_sandwich_norm": header.file.has("post_ffw_norm"),
        "use_attention_gate": header.file.has("attn_gate"),
    }


def _granite(header: Header) -> Settings:
    return header.take(
        attention_multiplier="attention.scale",
        embedding_multiplier="embedding_scale",
        residual_multiplier="residual_scale",
        logits_scaling="logit_scale",
    ) | {"mlp_bias": header.file.has(r"ffn_up\.bias")}


def _mamba2(header: Header) -> Settings:
    return header.take(
        num_heads="ssm.time_step_rank",
        n_groups="ssm.group_count",
        state_size="ssm.state_size",
        conv_kernel="ssm.conv_kernel",
        layer_norm_epsilon="attention.layer_norm_rms_epsilon",
    ) | {
        "expand": header.size("ssm.inner_size") // header.size("embedding_length"),
        "use_conv_bias": header.file.has(r"ssm_conv1d\.bias"),
    }


def _granite_hybrid(header: Header) -> Settings:
    mamba, turns = _mamba2(header), header.keys.flag("rope.scaling.finetuned", True)
    keys = {"expand": "expand", "n_heads": "num_heads", "n_groups": "n_groups"}
    keys |= {"d_state": "state_size", "d_conv": "conv_kernel", "conv_bias": "use_conv_bias"}
    return _granite(header) | {
        **{f"mamba_{key}": mamba.get(other) for key, other in keys.items()},
        "layer_types": header.kinds("linear_attention"),
        "position_embedding_type": "rope" if turns else "nope",
        "num_local_experts": header.get("expert_count", Count, 0),
        "shared_intermediate_size": header.size("expert_shared_feed_forward_length"),
    }


def _nemotron(header: Header) -> Settings:
    has_experts, heads = header.keys.has("expert_count"), header.size("ssm.time_step_rank")
    layers = zip(
        header.kinds("linear_attention"), header.each_layer("feed_forward_length"), strict=True
    )
    settings = _mamba2(header) | (_grouped_experts(header) if has_experts else {})
    return (
        settings
        | header.take(
            layer_norm_epsilon="attention.layer_norm_epsilon",
            ssm_state_size="ssm.state_size",
            moe_shared_expert_intermediate_size="expert_shared_feed_forward_length",
            moe_latent_size="moe_latent_size",
        )
        | {
            "layers_block_type": [
                ("moe" if has_experts else "mlp") if width else kind for kind, width in layers
            ],
            "mamba_num_heads": heads,
            "mamba_head_dim": header.size("ssm.inner_size") // heads,
        }
    )


@dataclass(frozen=True)
class Architecture:
    model_type: str
    settings: Callable[[Header], Settings] = _nothing_more
    pairs_neighbours: bool = False
    """Whether the converter reorders queries and keys, so that rotation pairs neighbours."""
    centered_norms: str = "^$"
    """A pattern for the norms that multiply by 1 + w, to which the converter adds the 1."""
    deals_value_heads: bool = False


_QWEN_NORMS = r"(?<!linear_attn\.)norm\.weight$|pre_fc_norm|\.ple\.norm_"

ARCHITECTURES: Mapping[str, Architecture] = {
    "deepseek2": Architecture("deepseek_v3", _deepseek),
    "ernie4_5-moe": Architecture("ernie4_5_moe", _ernie),
    "gemma3": Architecture("gemma3_text", _gemma3, centered_norms=r"norm\.weight$"),
    "gemma4": Architecture("gemma4_text", _gemma4),
    "glm4moe": Architecture("glm4_moe", _glm),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss),
    "gpt2": Architecture("gpt2", _gpt2),
    "granite": Architecture("granite", _granite, pairs_neighbours=True),
    "granitehybrid": Architecture("granitemoehybrid", _granite_hybrid, pairs_neighbours=True),
    "lfm2": Architecture("lfm2", _lfm),
    "lfm2moe": Architecture("lfm2_moe", _lfm),
    "lfm3": Architecture("lfm3", _lfm3),
    "llama": Architecture("llama", _llama, pairs_neighbours=True),
    "mamba2": Architecture("mamba2", _mamba2),
    "minimax-m2": Architecture("minimax_m2", _minimax),
    "mistral3": Architecture("ministral3", _mistral3, pairs_neighbours=True),
    "muse-glimmer": Architecture("muse_glimmer", _muse, True, r"layernorm\.weight$"),
    "nemotron_h": Architecture("nemotron_h", _nemotron),
    "nemotron_h_moe": Architecture("nemotron_h", _nemotron),
    "phi3": Architecture("phi3", _phi3),
    "qwen2": Architecture("qwen2"),
    "qwen2vl": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen35": Architecture("qwen3_5_text", _qwen3_5, False, _QWEN_NORMS, True),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen3_5, False, _QWEN_NORMS, True),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe),
    "qwen3next": Architecture("qwen3_5_moe_text", _qwen3_5, centered_norms=_QWEN_NORMS),
    "qwen3vl": Architecture("qwen3"),
    "qwen3vlmoe": Architecture("qwen3_moe", _qwen3_moe),
    "qwen4exp": Architecture("qwen4_exp_text", _qwen4, False, _QWEN_NORMS, True),
}


def text_settings(file: GgufFile) -> tuple[Architecture, Settings]:
    """Without its vision file, a model that takes images is its language model alone."""
    name = file.metadata.get("general.architecture", str)
    if name == "clip":
        raise CheckpointError(f"{file.name} is a vision file; give the model's own, beside it")
    if name not in ARCHITECTURES:
        raise CheckpointError(
            f"the architecture {name!r:.100} of {file.name} is not supported, only "
            f"{', '.join(ARCHITECTURES)}"
        )
    if file.section("prism.hadamard.").values:
        raise CheckpointError(f"{file.name} has weights under a Hadamard transform")
    header, architecture = Header(file, name), ARCHITECTURES[name]
    own = architecture.settings(header)
    return architecture, header.usual() | own | {"model_type": architecture.model_type}
