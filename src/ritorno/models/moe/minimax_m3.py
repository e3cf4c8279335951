"""MiniMax-M3: each KV head attends to the blocks of keys that an index picks for it."""

from functools import partial
from typing import Literal

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Count, ModelConfig, Positive, Size
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.ir.ops.clamped_glu import Clamping
from ritorno.ir.ops.rope import Rotation
from ritorno.layers.attention import Attention, AttentionSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import (
    ExpertCount,
    HeadSize,
    IndexHeads,
    respelled,
    text_settings,
    with_defaults,
)
from ritorno.layers.draft_heads import MtpHead, MtpNames
from ritorno.layers.linear import linear
from ritorno.layers.mlp import NUMBERED_MLPS, fused_mlp, gated_mlp
from ritorno.layers.norms import RmsNorm
from ritorno.layers.rope import Rope
from ritorno.layers.step_inputs import StepInputs
from ritorno.models.dense.llama import FeedForward, Llama, Mixer
from ritorno.models.family import Family
from ritorno.models.gemma.gemma3 import LLAVA_NAMES
from ritorno.models.moe.deepseek_v3 import DeepseekMoeConfig

_INDEX_KEYS = {
    "index_n_heads": "sparse_num_index_heads",
    "index_head_dim": "sparse_index_dim",
    "index_block_size": "sparse_block_size",
    "index_topk_blocks": "sparse_topk_blocks",
    "index_local_blocks": "sparse_local_block",
}
_KINDS = ("full_attention", "indexed_attention")


class MiniMaxM3Config(DeepseekMoeConfig):
    num_key_value_heads: Size = 4
    head_dim: Size = 128
    max_position_embeddings: Size = 524_288
    rope_theta: Positive = 5e6
    dense_intermediate_size: Size = 12_288
    shared_intermediate_size: Size = 3072
    n_routed_experts: ExpertCount = 128
    num_experts_per_tok: Size = 4
    routed_scaling_factor: Positive = 2
    first_k_dense_replace: Count = 0
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7
    layer_types: tuple[str, ...] | None = None
    index_n_heads: IndexHeads = 4
    index_head_dim: HeadSize = 128
    index_block_size: Size = 128
    index_topk_blocks: Size = 16
    index_local_blocks: Size = 1
    attention_output_gate: Literal[False] = False
    use_gemma_norm: Literal[True] = True
    qk_norm_type: Literal["per_head"] = "per_head"

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        given = text_settings(given)
        sparse = given.section("sparse_attention_config", is_optional=True)
        sparse.get("sparse_score_type", Literal["max"], "max")
        sparse.get("sparse_init_block", Literal[0], 0)
        if each := sparse.get("sparse_attention_freq", list[Literal[0, 1]], []):
            given = with_defaults(given, layer_types=[_KINDS[one] for one in each])
        own = {key: sparse.values[its] for key, its in _INDEX_KEYS.items() if sparse.has(its)}
        given = respelled(
            given,
            num_nextn_predict_layers="num_mtp_modules",
            n_routed_experts="num_local_experts",
            moe_intermediate_size="intermediate_size",
        )
        # Its gated unit is always the clamped one, under whatever name.
        return super().respell(given.replace(**own, hidden_act=None))

    @property
    def shared_size(self) -> int:
        return self.shared_intermediate_size

    def rotary(self, blueprint: Blueprint) -> Rope:
        return Rope(blueprint, self, partial_factor=1)

    def norm(self, weights: Weights, name: str) -> RmsNorm:
        return RmsNorm(weights, name, self.hidden_size, self.rms_norm_eps, zero_centered=True)

    def glu_of(self, layer: int, is_routed: bool) -> Clamping:
        return Clamping(self.swiglu_limit, self.swiglu_limit, self.swiglu_alpha, offset=1)

    def mlp(self, weights: Weights, name: str, inner: int, layer: int) -> FeedForward:
        make = gated_mlp if weights.has(f"{name}.gate_proj.weight") else fused_mlp
        return make(weights, name, self.hidden_size, inner, self.glu_of(layer, False))

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        if self.is_dense(layer):
            return self.mlp(weights, name, self.dense_intermediate_size, layer)
        return super().feed_forward(weights, name, layer)

    def attention(self, layer: int) -> AttentionSpec:
        return AttentionSpec(
            *self.heads,
            head_norm_epsilon=self.rms_norm_eps,
            norms="zero-centered",
            skipped_keys=self.skipped_keys(layer),
        )

    def mixer(self, blueprint: Blueprint, name: str, layer: int) -> Mixer:
        is_head = layer == self.num_hidden_layers
        if is_head or (
            self.layer_types and self.layer_kinds("layer_types", _KINDS)[layer] == _KINDS[1]
        ):
            return _IndexedAttention(self, blueprint, name, layer)
        return super().mixer(blueprint, name, layer)


class _IndexedAttention(Attention):
    def __init__(
        self, config: MiniMaxM3Config, blueprint: Blueprint, name: str, layer: int
    ) -> None:
        super().__init__(blueprint, name, config.hidden_size, config.attention(layer))
        weights, heads, size = blueprint.weights, config.index_n_heads, config.index_head_dim
        config.require(heads == config.heads[1], "index_n_heads", "each KV head has one")
        turned, most = (
            int(config.head_dim * (config.rope.partial_rotary_factor or 1)),
            config.index_topk_blocks,
        )
        config.require(size >= turned, "index_head_dim", f"{turned} dimensions turn")
        config.require(
            config.index_local_blocks <= most, "index_local_blocks", f"{most} are picked"
        )
        self._config, self._cache = config, blueprint.add_pooled_cache(1, size)
        with weights.at_least_8_bits():
            outputs = {f"{name}.indexer.q_proj": heads * size, f"{name}.indexer.k_proj": size}
            self._input = linear(weights, outputs, config.hidden_size)
        self._query_norm, self._key_norm = (
            RmsNorm(weights, f"{name}.indexer.{part}_norm", size, config.rms_norm_eps, True)
            for part in "qk"
        )

    def __call__(self, ops: Ops, source: Buffer, step: StepInputs, angles: Buffer | None) -> Buffer:
        assert angles
        config, cache, rotation = self._config, step.pooled[self._cache], Rotation(angles)
        heads, size = config.index_n_heads, config.index_head_dim
        queries, keys = self._input(ops, source).split_columns(heads * size, size)
        cache.store(ops, ops.rope(self._key_norm(ops, keys), rotation, size))
        selected = ops.select_blocks(
            ops.rope(self._query_norm(ops, queries, heads), rotation, size),
            cache.keys,
            step.token_rows,
            step.positions,
            config.index_topk_blocks,
            config.index_block_size,
            config.index_local_blocks,
        )
        return self.output(ops, self.heads(ops, self.qkv(ops, source), step, angles, selected))


class MiniMaxM3Head(MtpHead):
    """The first of the checkpoint's heads makes every draft, from its own state before the norm."""

    def __init__(self, config: MiniMaxM3Config, blueprint: Blueprint) -> None:
        has_head, name = config.num_nextn_predict_layers, "model.mtp.layers.0"
        config.require(has_head, "num_nextn_predict_layers", "the method mtp needs an MTP head")
        parts = "enorm", "hnorm", "eh_proj", "final_layernorm"
        names = MtpNames(*(f"{name}.{part}" for part in parts))
        layer = config.layer(blueprint, f"{name}.transformer_layer", config.num_hidden_layers)
        norm = partial(config.norm, blueprint.weights)
        super().__init__(config, blueprint, names, norm, [layer], config.rotary(blueprint))

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        return self.before_norm(ops, step)

    def logits(self, ops: Ops, hidden: Buffer) -> Buffer:
        return super().logits(ops, self.norm(ops, hidden))


RENAMES = [
    *LLAVA_NAMES,
    (".mlp.gate.e_score", ".block_sparse_moe.e_score"),
    (".mlp.", ".block_sparse_moe."),
    (".indexer.", ".index_"),
    *NUMBERED_MLPS,
]
FAMILY = Family(MiniMaxM3Config, Llama, MiniMaxM3Head, renames=RENAMES)


def _gguf_settings(header: Header) -> Settings:
    settings, key = header.grouped_experts(), "attention.indexer.types"
    layers, first = range(header.layers), settings.get("first_k_dense_replace", 0)
    has_index = header.each_layer(key) if header.keys.has(key) else [n >= first for n in layers]
    shared = f"blk.{header.layers - 1}.ffn_up_shexp.weight"
    return settings | {
        **{ours: header.size(f"attention.indexer.{its}") for ours, its in _GGUF_INDEX.items()},
        "layer_types": [_KINDS[one] for one in has_index],
        "intermediate_size": header.size("expert_feed_forward_length"),
        "dense_intermediate_size": header.size("feed_forward_length"),
        "shared_intermediate_size": header.file.tensor(shared).rows,
        "rope_parameters": header.partial_rope(),
    }


_GGUF_INDEX = dict(
    zip(
        _INDEX_KEYS,
        ("head_count", "key_length", "block_size", "top_k", "local_blocks"),
        strict=True,
    )
)
_GGUF_NAMES = {r"self_attn\.(indexer\.\w+)": r"\1"}
GGUF = Architecture(
    "minimax_m3", _gguf_settings, centered_norms=r"norm\.weight$", names=_GGUF_NAMES
)
