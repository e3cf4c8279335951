"""Zamba2: Mamba layers, some of which first consult one of a few shared transformer blocks."""

import functools
import math

from ritorno.checkpoint.model_config import ModelConfig, Positive, Size
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.layers.attention import Attention, AttentionSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import (
    ActivationName,
    AttentionConfig,
    Taps,
)
from ritorno.layers.language_model import LanguageModel
from ritorno.layers.linear import linear
from ritorno.layers.mamba import Mamba, MambaSpec
from ritorno.layers.norms import RmsNorm
from ritorno.layers.rope import Rope
from ritorno.layers.step_inputs import StepInputs
from ritorno.models.family import Family

_LONG_CONTEXT_POSITIONS = 16384


class Zamba2Config(AttentionConfig):
    max_position_embeddings: Size = 4096
    tie_word_embeddings: bool = True
    hidden_act: ActivationName = "gelu"
    rms_norm_eps: Positive = 1e-5
    add_bias_linear: bool = False
    layers_block_type: tuple[str, ...]
    num_mem_blocks: Size = 1
    use_mem_rope: bool = False
    use_shared_attention_adapter: bool = False
    adapter_rank: Size = 128
    intermediate_size: Size | None = None
    mamba_expand: Size = 2
    n_mamba_heads: Size = 8
    mamba_ngroups: Size = 1
    mamba_d_state: Size = 64
    mamba_d_conv: Taps = 4

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        if given.flag("use_long_context"):
            given = given.replace(max_position_embeddings=_LONG_CONTEXT_POSITIONS)
        # Attention reads the hidden state and the embedding together.
        head_size = 2 * given.size("hidden_size") // given.size("num_attention_heads")
        return super().respell(given.replace(head_dim=head_size))

    @property
    def mamba(self) -> MambaSpec:
        return MambaSpec(
            hidden=self.hidden_size,
            inner=self.hidden_size * self.mamba_expand,
            heads=self.n_mamba_heads,
            groups=self.mamba_ngroups,
            state_size=self.mamba_d_state,
            taps=self.mamba_d_conv,
            conv_bias=True,
            projection_bias=False,
            norm_epsilon=1e-5,
            dt_limits=(0, math.inf),  # As in Zyphra's code. Only transformers has a floor.
        )

    def check(self) -> None:
        super().check()
        self.require(not self.add_bias_linear, "add_bias_linear", "biases are not supported")
        self.mamba.check(self, "n_mamba_heads", "mamba_ngroups", "mamba_d_state")


class _Adapters:
    """Low-rank corrections to the parts of a fused projection, side by side."""

    def __init__(self, weights: Weights, outputs: dict[str, int], inputs: int, rank: int) -> None:
        self._ranks = [rank] * len(outputs)
        self._down = linear(weights, {f"{name}.0": rank for name in outputs}, inputs)
        self._ups = [linear(weights, {f"{name}.1": size}, rank) for name, size in outputs.items()]

    def __call__(self, ops: Ops, source: Buffer) -> Buffer:
        parts = zip(self._ups, self._down(ops, source).split_columns(*self._ranks), strict=True)
        return functools.reduce(ops.concatenate, [up(ops, part) for up, part in parts])


class _SharedBlockUse:
    """Each use has its own adapters, output projection and KV cache."""

    def __init__(
        self, config: Zamba2Config, blueprint: Blueprint, layer: str, shared: str, use: int
    ) -> None:
        weights, hidden, epsilon = blueprint.weights, config.hidden_size, config.rms_norm_eps
        inner, rank = config.intermediate_size or 4 * hidden, config.adapter_rank
        attention, mlp = f"{shared}.self_attn", f"{shared}.feed_forward"
        spec = AttentionSpec(*config.heads, scale=math.sqrt(2 / config.heads[2]))
        self._attention_norm = RmsNorm(weights, f"{shared}.input_layernorm", 2 * hidden, epsilon)
        self._attention = Attention(blueprint, attention, hidden, spec, inputs=2 * hidden)
        self._attention_adapters = None
        if config.use_shared_attention_adapter:
            parts = {
                f"{attention}.linear_{part}_adapter_list.{use}": size
                for part, size in zip("qkv", spec.widths, strict=True)
            }
            self._attention_adapters = _Adapters(weights, parts, 2 * hidden, rank)
        self._mlp_norm = RmsNorm(weights, f"{shared}.pre_ff_layernorm", hidden, epsilon)
        self._activation = config.activation
        self._up = linear(weights, {f"{mlp}.gate_up_proj": 2 * inner}, hidden, gated=True)
        halves = {f"{mlp}.gate_up_proj_adapter_list.{use}": 2 * inner}
        self._up_adapter = _Adapters(weights, halves, hidden, rank)
        self._down = linear(weights, {f"{mlp}.down_proj": hidden}, inner)
        self._output = linear(weights, {f"{layer}.linear": hidden}, hidden)

    def __call__(self, ops: Ops, source: Buffer, step: StepInputs, angles: Buffer | None) -> Buffer:
        attention, normed = self._attention, self._attention_norm(ops, source)
        projected = attention.qkv(ops, normed)
        if self._attention_adapters:
            projected = ops.add(projected, self._attention_adapters(ops, normed))
        attended = attention.output(ops, attention.heads(ops, projected, step, angles))
        normed = self._mlp_norm(ops, attended)
        halves = ops.add(self._up_adapter(ops, normed), self._up(ops, normed))
        return self._output(ops, self._down(ops, ops.glu(halves, self._activation)))


class Zamba2(LanguageModel):
    def __init__(self, config: Zamba2Config, blueprint: Blueprint) -> None:
        weights, hidden, epsilon = blueprint.weights, config.hidden_size, config.rms_norm_eps
        rope = Rope(blueprint, config) if config.use_mem_rope else None
        super().__init__(config, blueprint, "model.embed_tokens", rope)
        kinds = config.layer_kinds("layers_block_type", ("linear_attention", "hybrid"))
        hybrids = [layer for layer, kind in enumerate(kinds) if kind == "hybrid"]
        self._layers = []
        for layer in range(len(kinds)):
            name, block = f"model.layers.{layer}", None
            if layer in hybrids:
                use = hybrids.index(layer)
                # On disk, a shared block and its adapters are under the first layer that uses it.
                shared = f"model.layers.{hybrids[use % config.num_mem_blocks]}.shared_transformer"
                block = _SharedBlockUse(config, blueprint, name, shared, use)
                name += ".mamba_decoder"
            norm = RmsNorm(weights, f"{name}.input_layernorm", hidden, epsilon)
            self._layers.append((block, norm, Mamba(blueprint, f"{name}.mamba", config.mamba)))
        self._norm = RmsNorm(weights, "model.final_layernorm", hidden, epsilon)

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        angles = self.angles(ops, step)
        hidden = embeddings = self.embed(ops, step)
        for block, norm, mamba in self._layers:
            source = hidden
            if block:
                source = ops.add(
                    hidden, block(ops, ops.concatenate(hidden, embeddings), step, angles)
                )
            hidden = step.tap(ops.add(hidden, mamba(ops, norm(ops, source), step)))
        return self._norm(ops, hidden)


FAMILY = Family(Zamba2Config, Zamba2)
