"""How llama.cpp's converter saves DeepSeek-V4."""

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.core.errors import CheckpointError

_KEYS = {
    "compress_ratios": "attention.compress_ratios",
    "compress_rope_theta": "attention.compress_rope_freq_base",
    "hc_eps": "hyper_connection.epsilon",
    "hc_mult": "hyper_connection.count",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
    "index_head_dim": "attention.indexer.key_length",
    "index_n_heads": "attention.indexer.head_count",
    "index_topk": "attention.indexer.top_k",
    "num_hash_layers": "hash_layer_count",
    "o_groups": "attention.output_group_count",
    "o_lora_rank": "attention.output_lora_rank",
    "q_lora_rank": "attention.q_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
}
_INDEX = r"self_attn\.compressor\.indexer\."
_NAMES = {
    r"hc_head\.(hc_\w+)": r"output_\1",
    r"(attn|ffn)_hc\.(\w+)": r"hc_\1_\2",
    r"mlp\.gate\.tid2eid": "ffn_gate_tid2eid",
    r"self_attn\.kv_proj": "attn_kv",
    r"self_attn\.kv_norm": "attn_kv_a_norm",
    r"self_attn\.o_([ab])_proj": r"attn_output_\1",
    rf"{_INDEX}q_b_proj": "indexer.attn_q_b",
    rf"{_INDEX}scorer\.weights_proj": "indexer.proj",
    **{
        ours + part: f"{its}_compressor_{saved}"
        for ours, its in ((r"self_attn\.compressor\.", "attn"), (_INDEX, "indexer"))
        for part, saved in (
            ("(kv|gate)_proj", r"\1"),
            ("position_bias", "ape"),
            ("kv_norm", "norm"),
        )
    },
}


def _settings(header: Header) -> Settings:
    keys = "swiglu_clamp_exp", "swiglu_clamp_shexp"
    limits = {limit for key in keys for limit in header.get(key, list[float])}
    if len(limits) != 1:
        raise CheckpointError(f"{header.file.name} must have one limit for all its experts")
    own = {"swiglu_limit": limits.pop(), "scoring_func": "sqrtsoftplus"}
    return header.grouped_experts() | header.take(**_KEYS) | own


GGUF = Architecture("deepseek_v4", _settings, names=_NAMES)
