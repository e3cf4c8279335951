"""Qwen4, dense and with experts: Qwen3.5's layers over several residual streams, with hashed n-gram
embeddings and sparse attention."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Literal

from msgspec import Meta

from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Count, Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import Activation
from ritorno.ir.ops import Ops
from ritorno.ir.ops.causal_conv import MAX_CONV_TAPS
from ritorno.ir.ops.hash_ngrams import NgramHashing
from ritorno.ir.ops.rope import Rotation
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import ExpertCount, Taps
from ritorno.layers.convolution import CausalConv
from ritorno.layers.draft_heads import StreamsHead
from ritorno.layers.language_model import LanguageModel
from ritorno.layers.linear import exact_linear, linear
from ritorno.layers.norms import RmsNorm
from ritorno.layers.rope import Rope
from ritorno.layers.step_inputs import StepInputs
from ritorno.models.dense.llama import FeedForward, Mixer
from ritorno.models.family import Family
from ritorno.models.qwen import qwen3_5
from ritorno.models.qwen.qwen2_moe import SparseMlp
from ritorno.models.qwen.qwen3_5 import (
    GatedDeltaNet,
    Qwen35Attention,
    Qwen35Config,
    Qwen35MoeConfig,
)
from ritorno.models.qwen.qwen3_vl import WRAPPED
from ritorno.models.qwen.video import timed_pairs

_MOST_TABLE_ROWS = 2**31 - 1
_Few = Annotated[int, Meta(ge=2, le=16)]


class Qwen4MoeConfig(Qwen35MoeConfig):
    num_experts: ExpertCount = 512
    num_experts_per_tok: Size = 10
    norm_topk_prob: bool = True
    output_gate_type: Literal["silu", "sigmoid"] = "silu"
    eos_token_id: Count | list[Count] | None = None
    hc_count: _Few = 4
    hc_lowrank: Size = 320
    ple_layer_ids: tuple[Size, ...] = ()
    ple_embed_dim: Size | None = None
    ple_conv_kernel_size: Taps = 4
    ngram_size: _Few = 3
    heads_per_ngram: Annotated[int, Meta(ge=1, le=64)] = 8
    ngram_vocab_size_base: Size = 20_000_000
    make_ngram_vocab_size_divisible_by: Size = 128
    split_ngram_parts: Annotated[int, Meta(ge=1, le=2**16)] = 512
    indexer_n_heads: Annotated[int, Meta(ge=1, le=64)] = 4
    indexer_kv_heads: Literal[1] = 1
    indexer_head_dim: Annotated[int, Meta(ge=2, le=256)] = 256
    indexer_budget: Size = 2048
    indexer_compress_ratio: Taps = 4

    @property
    def kinds(self) -> list[str]:
        if self.layer_types is None:
            return super().kinds
        known = "linear_attention", "indexed_attention", "full_attention"
        return self.layer_kinds("layer_types", known)

    @property
    def delta_gate(self) -> Activation:
        return Activation[self.output_gate_type.upper()]

    def check(self) -> None:
        super().check()
        ratio, turned = self.indexer_compress_ratio, self.rope.partial_rotary_factor or 1
        self.require(
            self.indexer_budget % ratio == 0, "indexer_budget", f"groups have {ratio} keys"
        )
        size = int(self.head_dim * turned)
        self.require(self.indexer_head_dim >= size, "indexer_head_dim", f"{size} dimensions turn")
        layers = self.num_hidden_layers
        self.require(
            max(self.ple_layer_ids, default=0) <= layers,
            "ple_layer_ids",
            f"there are {layers} layers",
        )

    @property
    def usual_share(self) -> float:
        return 1

    def stream_norm(self, weights: Weights, name: str) -> Callable[[Ops, Buffer], Buffer]:
        norm = RmsNorm(weights, name, self.hc_count * self.hidden_size, self.rms_norm_eps, True)
        return lambda ops, streams: norm(ops, streams, self.hc_count)

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        self.require(self.num_experts, "num_experts", "every layer has experts")
        return SparseMlp(self, weights, name, self.norm_topk_prob)


class Qwen4Config(Qwen4MoeConfig):
    indexer_n_heads: Annotated[int, Meta(ge=1, le=64)] = 16

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        return Qwen35Config.feed_forward(self, weights, name, layer)


class _StreamReader:
    """Mixes the residual streams into one, each under a gate."""

    def __init__(self, config: Qwen4MoeConfig, weights: Weights, name: str) -> None:
        self._count, width = config.hc_count, config.hc_count * config.hidden_size
        self.norm = config.stream_norm(weights, f"{name}.hc_norm")
        self._down = linear(weights, {f"{name}.input_mix_weight_down": config.hc_lowrank}, width)
        self._up = linear(weights, {f"{name}.input_mix_weight_up": width}, config.hc_lowrank)

    def __call__(self, ops: Ops, normed: Buffer) -> Buffer:
        low = ops.activate(ops.scale(self._down(ops, normed), 1 / self._count), Activation.SILU)
        gated = ops.multiply(normed, ops.activate(self._up(ops, low), Activation.SIGMOID))
        return ops.scale(ops.sum_groups(gated, self._count), 1 / self._count)


class _HyperConnection:
    """A block reads a mix of the streams, and its output is added to each under a gate."""

    def __init__(self, config: Qwen4MoeConfig, weights: Weights, name: str) -> None:
        self._count, self._read = config.hc_count, _StreamReader(config, weights, name)
        shape = self._count, self._count * config.hidden_size
        self._gates = exact_linear(weights, Tensor(f"{name}.block_inject_weight.weight", shape))

    def __call__(self, ops: Ops, streams: Buffer, block: Callable[[Buffer], Buffer]) -> Buffer:
        normed = self._read.norm(ops, streams)
        logits = ops.scale(self._gates(ops, normed), 1 / self._count)
        gates = ops.scale(ops.activate(logits, Activation.SIGMOID), 2)
        output = block(self._read(ops, normed))
        return ops.add(streams, ops.multiply(ops.repeat(output, self._count), gates))


class _NgramEmbedding:
    def __init__(self, config: Qwen4MoeConfig, weights: Weights, name: str, number: int) -> None:
        """`number` counts the layers before it that have one. Each head has a prime of its own."""
        longest, eos = config.ngram_size, config.eos_token_id
        heads, self.width = (
            (longest - 1) * config.heads_per_ngram,
            config.ple_embed_dim or config.hidden_size,
        )
        config.require(self.width % heads == 0, "ple_embed_dim", f"there are {heads} n-gram heads")
        separator = next(iter(eos), None) if isinstance(eos, list) else eos
        config.require(separator is not None, "eos_token_id", "n-grams stop at it")
        primes = filter(_is_prime, itertools.count(config.ngram_vocab_size_base))
        sizes = list(itertools.islice(primes, number * heads, (number + 1) * heads))
        rows = sum(sizes) + -sum(sizes) % config.make_ngram_vocab_size_divisible_by
        config.require(rows <= _MOST_TABLE_ROWS, "ngram_vocab_size_base", "the table is too long")
        spans = zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
        multipliers = weights.integers(f"{name}.layer_multipliers", longest)
        constants = weights.long_integers([*multipliers, *itertools.chain(*spans)])
        self._hashing = NgramHashing(constants, longest, config.heads_per_ngram, separator or 0)

        table, columns = f"{name}.ngram_embedding", self.width // heads
        parts = [Tensor(f"{table}.weight", (rows, columns))]
        if not weights.has(parts[0].name):
            each = -(-rows // config.split_ngram_parts)
            parts = [
                Tensor(f"{table}.shard_{shard}.weight", (min(each, rows - first), columns))
                for shard, first in enumerate(range(0, rows, each))
            ]
        self._table = weights.table(*parts)

    def __call__(self, ops: Ops, step: StepInputs) -> Buffer:
        rows = ops.hash_ngrams(step.history, step.token_rows, step.positions, self._hashing)
        return ops.table_rows(rows, self._table)


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % divisor for divisor in range(2, math.isqrt(number) + 1))


class _NgramLayer:
    """Each stream takes a value from the last few tokens, as far as it matches their key."""

    def __init__(
        self, config: Qwen4MoeConfig, blueprint: Blueprint, name: str, number: int
    ) -> None:
        weights, hidden, self._count = blueprint.weights, config.hidden_size, config.hc_count
        self._embed = _NgramEmbedding(config, weights, f"{name}.ple_embedding", number)
        self._widths = width, _ = self._count * hidden, hidden
        outputs = {f"{name}.key_proj": width, f"{name}.value_proj": hidden}
        self._input = linear(weights, outputs, self._embed.width)
        self._key_norm, self._query_norm, self._conv_norm = (
            config.stream_norm(weights, f"{name}.norm_{part}") for part in ("key", "query", "conv")
        )
        taps, dilation = config.ple_conv_kernel_size, config.ngram_size
        reach = f"dilated by ngram_size, it may span {MAX_CONV_TAPS} tokens"
        config.require((taps - 1) * dilation < MAX_CONV_TAPS, "ple_conv_kernel_size", reach)
        self._conv = CausalConv(blueprint, f"{name}.conv1d", width, taps, dilation=dilation)

    def __call__(self, ops: Ops, streams: Buffer, step: StepInputs) -> Buffer:
        keys, value = self._input(ops, self._embed(ops, step)).split_columns(*self._widths)
        matches = ops.group_dots(
            self._key_norm(ops, keys), self._query_norm(ops, streams), self._count
        )
        roots = ops.activate(ops.scale(matches, value.columns**-0.5), Activation.SIGNED_ROOT)
        gated = ops.multiply(
            ops.repeat(value, self._count), ops.activate(roots, Activation.SIGMOID)
        )
        convolved = ops.activate(
            self._conv(ops, self._conv_norm(ops, gated), step), Activation.SILU
        )
        return ops.add(streams, ops.add(gated, convolved))


class _IndexedAttention:
    """A small head scores groups of keys by their means, and a token sees only its best groups."""

    def __init__(
        self, config: Qwen4MoeConfig, blueprint: Blueprint, name: str, rope: Rope, skipped_keys: int
    ) -> None:
        weights, size, ratio = (
            blueprint.weights,
            config.indexer_head_dim,
            config.indexer_compress_ratio,
        )
        self._config, self._rope = config, rope
        self._attention = Qwen35Attention(config, blueprint, name, skipped_keys)
        shape = (config.indexer_n_heads + 1) * size, config.hidden_size
        self._input = exact_linear(weights, Tensor(f"{name}.indexer.index_qk_proj.weight", shape))
        self._query_norm, self._key_norm = (
            RmsNorm(weights, f"{name}.indexer.{part}_layernorm", size, config.rms_norm_eps, True)
            for part in "qk"
        )
        # A convolution takes the means, since its state outlasts chunks, drafts and prefix hits.
        self._mean_taps = weights.constant(*[[1 / ratio] * size] * ratio)
        self._state = blueprint.add_state((ratio - 1 + blueprint.draft_tokens) * size)
        self._pooled = blueprint.add_pooled_cache(ratio, size)

    def __call__(self, ops: Ops, source: Buffer, step: StepInputs, angles: Buffer | None) -> Buffer:
        assert angles
        config, cache = self._config, step.pooled[self._pooled]
        heads, size = config.indexer_n_heads, config.indexer_head_dim
        queries, keys = self._input(ops, source).split_columns(heads * size, size)
        means = ops.causal_conv(keys, *step.states[self._state], self._mean_taps, None)
        at_start = Rotation(self._rope.angles_at(ops, cache.group_starts))
        cache.store(ops, ops.rope(self._key_norm(ops, means), at_start, size))
        selected = ops.select_keys(
            ops.rope(self._query_norm(ops, queries, heads), Rotation(angles), size),
            cache.keys,
            step.token_rows,
            step.positions,
            config.indexer_budget // self._pooled.group_keys,
        )
        return self._attention(ops, source, step, angles, selected)


class _Layer:
    def __init__(
        self, config: Qwen4MoeConfig, blueprint: Blueprint, layer: int, rope: Rope
    ) -> None:
        """The one after the last is the MTP head's, which starts at position 1."""
        weights, is_head = blueprint.weights, layer == config.num_hidden_layers
        name = "mtp.layers.0" if is_head else f"model.layers.{layer}"
        self._ngrams, with_ngrams = None, sorted({*config.ple_layer_ids})
        if layer + 1 in with_ngrams:
            self._ngrams = _NgramLayer(
                config, blueprint, f"{name}.ple", with_ngrams.index(layer + 1)
            )
        self._mixer: Mixer = (
            GatedDeltaNet(config, blueprint, f"{name}.linear_attn")
            if not is_head and config.kinds[layer] == "linear_attention"
            else _IndexedAttention(config, blueprint, f"{name}.self_attn", rope, int(is_head))
        )
        self._mlp = config.feed_forward(weights, f"{name}.mlp", layer)
        self._around_mixer = _HyperConnection(config, weights, f"{name}.attn_hyper_connection")
        self._around_mlp = _HyperConnection(config, weights, f"{name}.mlp_hyper_connection")

    def __call__(
        self, ops: Ops, streams: Buffer, step: StepInputs, angles: Buffer | None
    ) -> Buffer:
        if self._ngrams:
            streams = self._ngrams(ops, streams, step)
        streams = self._around_mixer(ops, streams, lambda mix: self._mixer(ops, mix, step, angles))
        return self._around_mlp(ops, streams, lambda mix: self._mlp(ops, mix))


class Qwen4(LanguageModel):
    def __init__(self, config: Qwen4MoeConfig, blueprint: Blueprint) -> None:
        super().__init__(config, blueprint, "model.embed_tokens", rope := config.rotary(blueprint))
        if config.has_encoder and (settings := blueprint.image_settings):
            vision = config.vision_config
            self.encoder = vision.encoder(blueprint.weights, settings, self.hidden_size)
        self._streams, layers = config.hc_count, range(config.num_hidden_layers)
        self._layers = [_Layer(config, blueprint, layer, rope) for layer in layers]
        self._read = _StreamReader(config, blueprint.weights, "model.hyper_connection_mixer")

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        angles, streams = self.angles(ops, step), ops.repeat(self.embed(ops, step), self._streams)
        for layer in self._layers:
            streams = step.tap(layer(ops, streams, step, angles))
        return self._read(ops, self._read.norm(ops, streams))


class _MtpHead(StreamsHead):
    def __init__(self, config: Qwen4MoeConfig, blueprint: Blueprint) -> None:
        config.require_mtp_head()
        super().__init__(config, blueprint, "model.embed_tokens", rope := config.rotary(blueprint))
        weights, hidden = blueprint.weights, config.hidden_size
        self.state_size = config.hc_count * hidden
        self._embedding_norm = config.norm(weights, "mtp.pre_fc_norm_embedding")
        self._hidden_norm = config.stream_norm(weights, "mtp.pre_fc_norm_hidden")
        # A GGUF file has the two side by side.
        parts = {"fc": 2} if weights.has("mtp.fc.weight") else {"fc_embedding": 1, "fc_hidden": 1}
        self._inputs = [
            linear(weights, {f"mtp.{part}": hidden}, count * hidden)
            for part, count in parts.items()
        ]
        self._layer = _Layer(config, blueprint, config.num_hidden_layers, rope)
        self._read = _StreamReader(config, weights, "mtp.hyper_connection_mixer")

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        assert step.previous_hidden
        embedded, (first, *second) = self._embedding_norm(ops, self.embed(ops, step)), self._inputs
        embedded = first(ops, embedded) if second else embedded

        def joined(stream: Buffer) -> Buffer:
            if second:
                return ops.add(embedded, second[0](ops, stream))
            return first(ops, ops.concatenate(embedded, stream))

        streams = self.each_stream(ops, self._hidden_norm(ops, step.previous_hidden), joined)
        return self._layer(ops, streams, step, self.angles(ops, step))

    def logits(self, ops: Ops, hidden: Buffer) -> Buffer:
        return super().logits(ops, self._read(ops, self._read.norm(ops, hidden)))


DENSE = Family(Qwen4Config, Qwen4, _MtpHead, qwen3_5.images, WRAPPED, video=timed_pairs)
MOE = Family(Qwen4MoeConfig, Qwen4, _MtpHead, qwen3_5.images, WRAPPED, video=timed_pairs)


def _gguf_settings(header: Header) -> Settings:
    settings = qwen3_5.GGUF.settings(header) | header.take(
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


_GGUF_NAMES = {
    r"hyper_connection_mixer\.(?:hc_|input_mix_weight_)(\w+)": r"output_hc_\1 nextn.hc_head_\1",
    r"attn_hyper_connection\.(?:hc|input_mix_weight|block)_([a-z]+)\w*": r"hc_attn_\1",
    r"mlp_hyper_connection\.(?:hc|input_mix_weight|block)_([a-z]+)\w*": r"hc_ffn_\1",
    r"self_attn\.indexer\.([qk])_layernorm": r"indexer.\1_norm",
    r"ple\.(key|value)_proj|ple\.(norm_\w+|conv1d)": r"ple_\1\2",
}
GGUF = replace(
    qwen3_5.GGUF, model_type="qwen4_exp_text", settings=_gguf_settings, names=_GGUF_NAMES
)
GGUF_VISION = replace(qwen3_5.GGUF_VISION, model_type="qwen4_exp")
