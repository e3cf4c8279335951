"""Kimi Linear: a delta rule with a decay by channel, and latent attention with no rotation."""

from typing import Annotated, Literal

from msgspec import Meta

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Count, ModelConfig, Positive, Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer, DeltaShape
from ritorno.ir.launch import Activation
from ritorno.ir.ops import Ops
from ritorno.ir.ops.delta_rule import MAX_DELTA_KEY_SIZE, DeltaWeights
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import (
    Layers,
    Silu,
    Taps,
    respelled,
    with_defaults,
)
from ritorno.layers.convolution import CausalConv
from ritorno.layers.linear import Layer, exact_linear, linear
from ritorno.layers.mlp import NUMBERED_MLPS
from ritorno.layers.norms import RmsNorm
from ritorno.layers.step_inputs import StepInputs
from ritorno.models.dense.llama import Llama, Mixer
from ritorno.models.family import Family
from ritorno.models.moe.deepseek_v3 import (
    DeepseekConfig,
    gguf_settings,
)

KINDS = ("linear_attention", "full_attention")
KeySize = Annotated[int, Meta(ge=1, le=MAX_DELTA_KEY_SIZE)]


class DeltaLatentConfig(DeepseekConfig):
    """What Ling 3 has taken over."""

    hidden_act: Silu = "silu"
    q_lora_rank: Size | None = None
    layer_types: tuple[str, ...]
    linear_num_heads: Size = 32
    linear_head_dim: KeySize = 128
    linear_conv_kernel_dim: Taps = 4

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        given = respelled(given, n_routed_experts="num_local_experts")
        given = respelled(
            given,
            norm_topk_prob="moe_renormalize",
            n_group="num_expert_group",
            n_routed_experts="num_experts",
            num_experts_per_tok="num_experts_per_token",
            n_shared_experts="num_shared_experts",
            scoring_func="moe_router_activation_func",
            max_position_embeddings="model_max_length",
        )
        return super().respell(given)

    @property
    def decay_floor(self) -> float:
        return 0

    def gate(self, weights: Weights, name: str) -> Layer:
        """Make the layer that gives each channel's decay, or each output's gate."""
        size, width = self.linear_head_dim, self.linear_num_heads * self.linear_head_dim
        down = linear(weights, {f"{name}_a_proj": size}, self.hidden_size)
        up = linear(weights, {f"{name}_b_proj": width}, size)
        return lambda ops, source: up(ops, down(ops, source))

    def mixer(self, blueprint: Blueprint, name: str, layer: int) -> Mixer:
        if [*self.layer_kinds("layer_types", KINDS), "full_attention"][layer] == "full_attention":
            return super().mixer(blueprint, name, layer)
        return _DeltaAttention(self, blueprint, name)


class _DeltaAttention:
    def __init__(self, config: DeltaLatentConfig, blueprint: Blueprint, name: str) -> None:
        weights, hidden = blueprint.weights, config.hidden_size
        heads, size = config.linear_num_heads, config.linear_head_dim
        shape = DeltaShape(heads, heads, size, size, blueprint.draft_tokens, decays_by_channel=True)
        self._qkv = linear(weights, {f"{name}.{part}_proj": heads * size for part in "qkv"}, hidden)
        kernels = [f"{name}.{part}_conv1d" for part in "qkv"]
        kernels = kernels if weights.has(f"{kernels[0]}.weight") else [f"{name}.conv1d"]
        self._conv = CausalConv(blueprint, kernels, 3 * heads * size, config.linear_conv_kernel_dim)
        with weights.at_least_8_bits():
            self._decays, self._gates = (config.gate(weights, f"{name}.{part}") for part in "fg")
        rates = Tensor(f"{name}.b_proj.weight", (heads, hidden))
        self._rates = exact_linear(weights, rates, takes_adapters=True)
        is_column = weights.shape_of(f"{name}.A_log") == (1, 1, heads, 1)
        self._weights = DeltaWeights(
            shape,
            weights.vector(Tensor(f"{name}.dt_bias", (heads * size,))),
            weights.vector(Tensor(f"{name}.A_log", (1, 1, heads, 1) if is_column else (heads,))),
            config.decay_floor,
        )
        self._state = blueprint.add_state(blueprint.add_heads(heads, heads) * shape.head_floats)
        self._norm = RmsNorm(weights, f"{name}.o_norm", size, config.rms_norm_eps)
        self._output = linear(weights, {f"{name}.o_proj": hidden}, heads * size)

    def __call__(self, ops: Ops, source: Buffer, step: StepInputs, angles: Buffer | None) -> Buffer:
        qkv = ops.activate(self._conv(ops, self._qkv(ops, source), step), Activation.SILU)
        gates = self._decays(ops, source), self._rates(ops, source)
        recalled = ops.delta_rule(qkv, *gates, *step.states[self._state], self._weights)
        normed = self._norm(ops, recalled, self._weights.shape.value_heads)
        gate = ops.activate(self._gates(ops, source), Activation.SIGMOID)
        return self._output(ops, ops.multiply(normed, gate))


class KimiLinearConfig(DeltaLatentConfig):
    max_position_embeddings: Size = 1_048_576
    rms_norm_eps: Positive = 1e-5
    intermediate_size: Size = 9216
    moe_intermediate_size: Size = 1024
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: Positive = 2.446
    first_k_dense_replace: Count = 1
    mla_use_nope: Literal[True] = True

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        delta = given.section("linear_attn_config", is_optional=True)
        keys = {
            "num_heads": "num_heads",
            "head_dim": "head_dim",
            "conv_kernel_dim": "short_conv_kernel_size",
        }
        own = {f"linear_{key}": delta.values[its] for key, its in keys.items() if delta.has(its)}
        layers = range(given.get("num_hidden_layers", Layers))
        full = delta.get("full_attn_layers", list[int], [layer + 1 for layer in layers[4::4]])
        kinds = [KINDS[layer + 1 in full] for layer in layers]
        return super().respell(with_defaults(given, layer_types=kinds).replace(**own))

    def rotaries(self, blueprint: Blueprint) -> list[None]:
        return [None] * self.num_hidden_layers


FORGET_GATES = [(f".{name}", f".forget_gate.{name}") for name in ("f_", "dt_bias", "A_log")]
_RENAMES = [*FORGET_GATES, (".mlp.", ".block_sparse_moe."), *NUMBERED_MLPS]
FAMILY = Family(KimiLinearConfig, Llama, renames=_RENAMES)


def delta_latent_settings(header: Header) -> Settings:
    kinds = header.kinds(recurrent=KINDS[0])
    first = kinds.index(KINDS[0]) if KINDS[0] in kinds else 0
    return gguf_settings(header) | {
        "layer_types": kinds,
        "linear_num_heads": header.file.tensor(f"blk.{first}.ssm_beta.weight").rows,
        "linear_head_dim": header.size("kda.head_dim"),
        "linear_conv_kernel_dim": header.size("ssm.conv_kernel"),
        "norm_topk_prob": header.keys.flag("expert_weights_norm", True),
    }


DELTA_NAMES = {
    r"self_attn\.([qkv])_conv1d": r"ssm_conv1d_\1",
    r"self_attn\.([fg]_[ab])_proj": r"ssm_\1",
    r"self_attn\.b_proj": "ssm_beta",
    r"self_attn\.o_norm": "ssm_norm",
}
GGUF = Architecture("kimi_linear", delta_latent_settings, names=DELTA_NAMES)
