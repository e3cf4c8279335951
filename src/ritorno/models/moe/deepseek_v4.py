"""DeepSeek-V4: a short window beside compressed keys, several residual streams, and first layers
whose experts follow from the token's id."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Literal

from msgspec import Meta

from ritorno.checkpoint.model_config import Config, Count, ModelConfig, Positive, Size
from ritorno.checkpoint.specs import MatrixSpec
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer, DType, PooledKeys
from ritorno.ir.launch import Activation
from ritorno.ir.ops import Ops
from ritorno.ir.ops.clamped_glu import Clamping
from ritorno.ir.ops.paged_attention import Visibility
from ritorno.ir.ops.route import RouterSpec
from ritorno.ir.ops.select_keys import Selection
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.caches import latent_cache
from ritorno.layers.configs import (
    ExpertCount,
    HeadSize,
    IndexHeads,
    Layers,
    RopeConfig,
    Silu,
    rope_settings,
    with_defaults,
)
from ritorno.layers.draft_heads import StreamsHead
from ritorno.layers.language_model import LanguageModel
from ritorno.layers.linear import exact_linear, linear
from ritorno.layers.mlp import NUMBERED_MLPS
from ritorno.layers.norms import RmsNorm
from ritorno.layers.rope import Rope
from ritorno.layers.step_inputs import StepInputs
from ritorno.models.family import Family
from ritorno.models.moe.deepseek_v3 import (
    DeepseekMoeConfig,
    SharedAndRouted,
)

_WINDOW, _SPARSE, _HEAVY = (
    "sliding_attention",
    "compressed_sparse_attention",
    "heavily_compressed_attention",
)
_USUAL_RATES = {_WINDOW: 0, _SPARSE: 4, _HEAVY: 128}
_Rate = Annotated[int, Meta(ge=1, le=1024)]


class _Ropes(Config):
    main: RopeConfig
    compress: RopeConfig


class DeepseekV4Config(DeepseekMoeConfig):
    max_position_embeddings: Size = 1_048_576
    hidden_act: Silu = "silu"
    intermediate_size: Size = 2048
    moe_intermediate_size: Size = 2048
    n_routed_experts: ExpertCount = 256
    num_experts_per_tok: Size = 6
    routed_scaling_factor: Positive = 1.5
    n_shared_experts: Literal[1] = 1
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"  # type: ignore[assignment]
    num_hash_layers: Count = 3
    swiglu_limit: Positive = 10
    mlp_bias: Literal[False] = False
    num_key_value_heads: Literal[1] = 1
    head_dim: Size = 512
    q_lora_rank: Size = 1024
    o_groups: Size = 8
    o_lora_rank: Size = 1024
    sliding_window: Size = 128
    layer_types: tuple[str, ...]
    compress_rates: dict[str, _Rate]
    ropes: _Ropes
    index_n_heads: IndexHeads = 64
    index_head_dim: HeadSize = 128
    index_topk: Size = 512
    hc_mult: Annotated[int, Meta(ge=1, le=16)] = 4
    hc_sinkhorn_iters: Annotated[int, Meta(ge=1, le=100)] = 20
    hc_eps: Positive = 1e-6

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        layers = range(given.get("num_hidden_layers", Layers))
        usual = [4 if layer > 2 and layer % 2 else 128 for layer in layers]
        by_rate = {rate: kind for kind, rate in _USUAL_RATES.items()}
        kinds = [
            by_rate[one] for one in given.get("compress_ratios", list[Literal[0, 4, 128]], usual)
        ]
        rates = {
            _SPARSE: given.size("compress_rate_csa", 4),
            _HEAVY: given.size("compress_rate_hca", 128),
        }
        rates |= given.get("compress_rates", dict[str, _Rate], {})
        given = with_defaults(given, layer_types=kinds).replace(compress_rates=rates)
        return super().respell(given.replace(ropes=_ropes(given), rope_parameters=None))

    def check(self) -> None:
        super().check()
        heads, experts = self.num_attention_heads, self.n_routed_experts
        self.require(heads % self.o_groups == 0, "o_groups", f"it must divide {heads} heads")
        self.require(
            self.num_experts_per_tok <= experts,
            "num_experts_per_tok",
            f"there are {experts} experts",
        )
        turned = int(self.head_dim * (self.ropes.compress.partial_rotary_factor or 1))
        self.require(self.index_head_dim >= turned, "index_head_dim", f"{turned} dimensions turn")

    def kind(self, layer: int) -> str:
        return [*self.layer_kinds("layer_types", _USUAL_RATES), _WINDOW][layer]

    def routes_by_hash(self, layer: int) -> bool:
        if self.mlp_layer_types is None:
            return layer < min(self.num_hash_layers, self.num_hidden_layers)
        return [*self.layer_kinds("mlp_layer_types", ("hash_moe", "moe")), "moe"][
            layer
        ] == "hash_moe"

    def rope_of(self, blueprint: Blueprint, rope: RopeConfig) -> Rope:
        return Rope(blueprint, replace(self, rope=rope), partial_factor=1)

    def glu_of(self, layer: int, is_routed: bool) -> Clamping:
        return Clamping(self.swiglu_limit, self.swiglu_limit)


def _ropes(given: ModelConfig) -> ModelConfig:
    """Only the layers with compressed keys stretch their rotation."""
    saved = given.section("rope_parameters", is_optional=True)
    if saved.has("main") and saved.has("compress"):
        return saved
    share = given.size("qk_rope_head_dim", 64) / given.size("head_dim", 512)
    stretched = rope_settings(with_defaults(given, partial_rotary_factor=share))
    main = {key: stretched.values[key] for key in ("rope_theta", "partial_rotary_factor")}
    stretched = stretched.replace(rope_theta=given.get("compress_rope_theta", Positive, 160_000))
    return ModelConfig({"main": main, "compress": with_defaults(stretched, attention_factor=1)})


class _Compressor:
    """Pools each group of tokens into one key. Where groups are short, it reads two."""

    def __init__(
        self,
        config: DeepseekV4Config,
        blueprint: Blueprint,
        name: str,
        kind: str,
        size: int,
        rope: Rope,
    ) -> None:
        weights, self._rope = blueprint.weights, rope
        self._groups, keys = 1 + (kind == _SPARSE), config.compress_rates[kind]
        width = self._groups * size
        with weights.at_least_8_bits():
            outputs = {f"{name}.kv_proj": width, f"{name}.gate_proj": width}
            self._input = linear(weights, outputs, config.hidden_size)
        self._biases = weights.vector(Tensor(f"{name}.position_bias", (keys, width)))
        self._norm = RmsNorm(weights, f"{name}.kv_norm", size, config.rms_norm_eps)
        self._state = blueprint.add_state(
            (self._groups * keys - 1 + blueprint.draft_tokens) * 2 * width
        )
        self._cache = blueprint.add_pooled_cache(keys, size)

    def __call__(self, ops: Ops, source: Buffer, step: StepInputs) -> PooledKeys:
        cache, spec = step.pooled[self._cache], self._cache
        own = step.positions, self._biases, spec.group_keys, self._groups
        recurrence, state = step.states[self._state]
        pooled = ops.pool_groups(self._input(ops, source), recurrence, state, *own)
        at_start = self._rope.angles_at(ops, cache.group_starts)
        cache.store(ops, ops.turn_pairs(self._norm(ops, pooled), at_start, spec.size))
        return cache.keys


class _Index:
    def __init__(
        self, config: DeepseekV4Config, blueprint: Blueprint, name: str, rope: Rope
    ) -> None:
        weights, heads, size = blueprint.weights, config.index_n_heads, config.index_head_dim
        self._size, self._most = size, config.index_topk
        self._keys = _Compressor(config, blueprint, name, _SPARSE, size, rope)
        with weights.at_least_8_bits():
            self._queries = linear(weights, {f"{name}.q_b_proj": heads * size}, config.q_lora_rank)
        head_weights = Tensor(f"{name}.scorer.weights_proj.weight", (heads, config.hidden_size))
        self._head_weights = exact_linear(weights, head_weights)

    def __call__(
        self, ops: Ops, source: Buffer, low_rank: Buffer, step: StepInputs, angles: Buffer
    ) -> Selection:
        keys, head_weights = self._keys(ops, source, step), self._head_weights(ops, source)
        queries = ops.turn_pairs(self._queries(ops, low_rank), angles, self._size)
        return ops.select_keys(
            queries, keys, step.token_rows, step.positions, self._most, head_weights
        )


class _Attention:
    """One key serves all the heads, and is their value too."""

    def __init__(
        self, config: DeepseekV4Config, blueprint: Blueprint, name: str, layer: int, rope: Rope
    ) -> None:
        weights, hidden, epsilon = blueprint.weights, config.hidden_size, config.rms_norm_eps
        (heads, _, size), rank, groups = config.heads, config.q_lora_rank, config.o_groups
        self._config, self._skipped = config, config.skipped_keys(layer)
        self._down = linear(weights, {f"{name}.q_a_proj": rank, f"{name}.kv_proj": size}, hidden)
        self._low_rank_norm = RmsNorm(weights, f"{name}.q_a_norm", rank, epsilon)
        self._queries = linear(weights, {f"{name}.q_b_proj": heads * size}, rank)
        self._query_norm = RmsNorm(weights, None, size, epsilon)
        self._key_norm = RmsNorm(weights, f"{name}.kv_norm", size, epsilon)
        self._sinks = weights.vector(Tensor(f"{name}.sinks", (heads,)))
        blueprint.add_heads(1, heads)
        self._cache = blueprint.add_cache(
            replace(latent_cache(size, size), window=config.sliding_window)
        )
        grouped = Tensor(
            f"{name}.o_a_proj.weight", (groups * config.o_lora_rank, heads * size // groups)
        )
        self._by_group = weights.matrix(MatrixSpec((grouped,), experts=groups))
        self._output = linear(weights, {f"{name}.o_b_proj": hidden}, grouped.rows)
        self._compressor = self._index = None
        if (kind := config.kind(layer)) != _WINDOW:
            self._compressor = _Compressor(
                config, blueprint, f"{name}.compressor", kind, size, rope
            )
        if kind == _SPARSE:
            self._index = _Index(config, blueprint, f"{name}.compressor.indexer", rope)

    def __call__(self, ops: Ops, source: Buffer, step: StepInputs, angles: Buffer) -> Buffer:
        heads, _, size = self._config.heads
        low_rank, key = self._down(ops, source).split_columns(self._config.q_lora_rank, size)
        step.store_kv(ops, self._cache, ops.turn_pairs(self._key_norm(ops, key), angles, size))
        low_rank = self._low_rank_norm(ops, low_rank)
        queries = self._query_norm(ops, self._queries(ops, low_rank), heads)
        visible = Visibility(
            skipped_keys=self._skipped,
            pooled=self._compressor(ops, source, step) if self._compressor else None,
            selected=self._index(ops, source, low_rank, step, angles) if self._index else None,
        )
        queries = ops.turn_pairs(queries, angles, size)
        attended = step.attend(ops, self._cache, queries, size**-0.5, visible, self._sinks)
        values = ops.turn_pairs(attended, angles, size, turns_back=True)
        return self._output(ops, ops.grouped_linear(values, None, self._by_group))


class _Experts:
    def __init__(self, config: DeepseekV4Config, weights: Weights, name: str, layer: int) -> None:
        count, top_k = config.n_routed_experts, config.num_experts_per_tok
        self._logits = exact_linear(
            weights, Tensor(f"{name}.gate.weight", (count, config.hidden_size))
        )
        self._spec = RouterSpec(top_k, config.norm_topk_prob, sum_epsilon=1e-20, takes_weights=True)
        self._bias = self._table = None
        if config.routes_by_hash(layer):
            chosen = weights.choices(f"{name}.gate.tid2eid", config.vocab_size * top_k, count)
            self._table = weights.indices(chosen, config.vocab_size)
        else:
            self._bias = weights.vector(Tensor(f"{name}.gate.e_score_correction_bias", (count,)))
        self._experts = SharedAndRouted(config, weights, name, layer)

    def __call__(self, ops: Ops, source: Buffer, step: StepInputs) -> Buffer:
        scores = ops.activate(self._logits(ops, source), Activation.SOFTPLUS)
        scores, tokens = ops.activate(scores, Activation.SIGNED_ROOT), self._table and step.tokens
        routing = ops.route(scores, self._spec, self._bias, table=self._table, tokens=tokens)
        return self._experts(ops, source, routing)


class _StreamGates:
    """Weighs the residual streams for a block that reads them, and may then write to them."""

    def __init__(
        self, config: DeepseekV4Config, weights: Weights, prefix: str, writes: bool
    ) -> None:
        self._config, count = config, config.hc_mult
        self._widths = widths = (count, count, count**2) if writes else (count,)
        self._norm = RmsNorm(weights, None, count * config.hidden_size, config.rms_norm_eps)
        mixing = Tensor(f"{prefix}fn", (sum(widths), count * config.hidden_size))
        self._logits = exact_linear(weights, mixing, dtype=DType.FLOAT32)
        scales = Tensor(f"{prefix}scale", (len(widths),)).split(*[1] * len(widths))
        biases = Tensor(f"{prefix}base", (sum(widths),)).split(*widths)
        self._scales, self._biases = ([*map(weights.vector, parts)] for parts in (scales, biases))
        self._least = weights.constant([config.hc_eps] * count)

    def read(self, ops: Ops, streams: Buffer) -> tuple[Buffer, list[Buffer]]:
        """Return the block's input, and the logits for writing."""
        parts = self._logits(ops, self._norm(ops, streams)).split_columns(*self._widths)
        first, *others = (
            ops.add(ops.multiply(part, scale), bias)
            for part, scale, bias in zip(parts, self._scales, self._biases, strict=True)
        )
        shares = ops.add(ops.activate(first, Activation.SIGMOID), self._least)
        return ops.mix_streams(streams, shares, self._config.hc_mult), others

    def around(self, ops: Ops, streams: Buffer, block: Callable[[Buffer], Buffer]) -> Buffer:
        config, (source, (written, kept)) = self._config, self.read(ops, streams)
        written = ops.scale(ops.activate(written, Activation.SIGMOID), 2)
        shares = ops.concatenate(
            ops.sinkhorn(kept, config.hc_sinkhorn_iters, config.hc_eps), written
        )
        return ops.mix_streams(ops.concatenate(streams, block(source)), shares, config.hc_mult + 1)


class _Layer:
    def __init__(
        self, config: DeepseekV4Config, blueprint: Blueprint, name: str, layer: int, rope: Rope
    ) -> None:
        weights, self.rope = blueprint.weights, rope
        self._attention_norm = config.norm(weights, f"{name}.input_layernorm")
        self._attention = _Attention(config, blueprint, f"{name}.self_attn", layer, rope)
        self._mlp_norm = config.norm(weights, f"{name}.post_attention_layernorm")
        self._mlp = _Experts(config, weights, f"{name}.mlp", layer)
        self._attention_gates, self._mlp_gates = (
            _StreamGates(config, weights, f"{name}.{part}_hc.", writes=True)
            for part in ("attn", "ffn")
        )

    def __call__(self, ops: Ops, streams: Buffer, step: StepInputs, angles: Buffer) -> Buffer:
        streams = self._attention_gates.around(
            ops,
            streams,
            lambda mix: self._attention(ops, self._attention_norm(ops, mix), step, angles),
        )
        return self._mlp_gates.around(
            ops, streams, lambda mix: self._mlp(ops, self._mlp_norm(ops, mix), step)
        )


class DeepseekV4(LanguageModel):
    def __init__(self, config: DeepseekV4Config, blueprint: Blueprint) -> None:
        main, stretched = (
            config.rope_of(blueprint, one) for one in (config.ropes.main, config.ropes.compress)
        )
        super().__init__(config, blueprint, "model.embed_tokens", stretched)
        ropes = [
            main if config.kind(layer) == _WINDOW else stretched
            for layer in range(config.num_hidden_layers)
        ]
        self._layers = [
            _Layer(config, blueprint, f"model.layers.{layer}", layer, rope)
            for layer, rope in enumerate(ropes)
        ]
        self._gates = _StreamGates(config, blueprint.weights, "model.hc_head.hc_", writes=False)
        self._streams, self._norm = config.hc_mult, config.norm(blueprint.weights, "model.norm")

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        ropes = dict.fromkeys(layer.rope for layer in self._layers)
        angles = {rope: rope.angles(ops, step) for rope in ropes}
        streams = ops.repeat(self.embed(ops, step), self._streams)
        for layer in self._layers:
            streams = step.tap(layer(ops, streams, step, angles[layer.rope]))
        return self._norm(ops, self._gates.read(ops, streams)[0])


class _MtpHead(StreamsHead):
    def __init__(self, config: DeepseekV4Config, blueprint: Blueprint) -> None:
        config.require(
            config.num_nextn_predict_layers,
            "num_nextn_predict_layers",
            "the method mtp needs an MTP head",
        )
        weights, hidden, rope = (
            blueprint.weights,
            config.hidden_size,
            config.rope_of(blueprint, config.ropes.main),
        )
        super().__init__(config, blueprint, "model.embed_tokens", rope)
        self._streams, self.state_size = config.hc_mult, config.hc_mult * hidden
        self.max_positions = config.rope_of(blueprint, config.ropes.compress).max_positions
        self._embedding_norm, self._hidden_norm, self._norm = (
            config.norm(weights, f"mtp.0.{name}") for name in ("enorm", "hnorm", "norm")
        )
        self._of_embedding, self._of_stream = (
            linear(weights, {f"mtp.0.{part}_proj": hidden}, hidden) for part in "eh"
        )
        self._layer = _Layer(config, blueprint, "mtp.0", config.num_hidden_layers, rope)
        self._gates = _StreamGates(config, weights, "mtp.0.hc_head.hc_", writes=False)

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        assert step.previous_hidden
        embedded = self._of_embedding(ops, self._embedding_norm(ops, self.embed(ops, step)))
        earlier = self._hidden_norm(ops, step.previous_hidden, self._streams)
        streams = self.each_stream(
            ops, earlier, lambda stream: ops.add(embedded, self._of_stream(ops, stream))
        )
        return self._layer(ops, streams, step, self._layer.rope.angles(ops, step))

    def logits(self, ops: Ops, hidden: Buffer) -> Buffer:
        return super().logits(ops, self._norm(ops, self._gates.read(ops, hidden)[0]))


# From transformers' names to the published ones.
_RENAMES = [
    ("model.", ""),
    ("embed_tokens.", "embed."),
    ("lm_head.", "head."),
    ("hc_head.hc_", "hc_head_"),
    (".attn_hc.", ".hc_attn_"),
    (".ffn_hc.", ".hc_ffn_"),
    (".input_layernorm.", ".attn_norm."),
    (".post_attention_layernorm.", ".ffn_norm."),
    (".self_attn.", ".attn."),
    (".mlp.", ".ffn."),
    (".compressor.indexer.scorer.", ".indexer."),
    (".compressor.indexer.q_b_proj.", ".indexer.wq_b."),
    (".compressor.indexer.", ".indexer.compressor."),
    *((f".{ours}_proj.", f".w{ours}.") for ours in ("q_a", "q_b", "kv", "gate", "o_a", "o_b")),
    (".q_a_norm.", ".q_norm."),
    (".kv_norm.", ".norm."),
    (".sinks", ".attn_sink"),
    (".position_bias", ".ape"),
    (".e_score_correction_bias", ".bias"),
    *NUMBERED_MLPS,
]
FAMILY = Family(DeepseekV4Config, DeepseekV4, _MtpHead, renames=_RENAMES)
