"""Arcee's Trinity: gated attention that turns only in its sliding layers, four norms a layer."""

from typing import Literal

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import ModelConfig, Positive, Size
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.layers.attention import AttentionSpec, GatedAttention
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import ExpertCount, respelled
from ritorno.layers.language_model import DecoderLayer
from ritorno.layers.rope import Rope
from ritorno.layers.step_inputs import StepInputs
from ritorno.models.dense.llama import Llama
from ritorno.models.dense.sliding import KINDS
from ritorno.models.family import Family
from ritorno.models.moe.deepseek_v3 import DeepseekMoeConfig


class AfmoeConfig(DeepseekMoeConfig):
    head_dim: Size = 128
    max_position_embeddings: Size = 16_384
    rms_norm_eps: Positive = 1e-5
    moe_intermediate_size: Size = 1408
    n_routed_experts: ExpertCount = 64
    num_experts_per_tok: Size = 6
    n_shared_experts: Size = 2
    route_norm: Literal[True] = True
    global_attn_every_n_layers: Size = 4
    sliding_window: Size = 1024
    layer_types: tuple[str, ...] | None = None
    mup_enabled: bool = False

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        given = respelled(
            given,
            first_k_dense_replace="num_dense_layers",
            n_routed_experts="num_experts",
            n_shared_experts="num_shared_experts",
            routed_scaling_factor="route_scale",
            scoring_func="score_func",
        )
        return super().respell(given)

    def slides(self, layer: int) -> bool:
        if self.layer_types is None:
            return (layer + 1) % self.global_attn_every_n_layers > 0
        return self.layer_kinds("layer_types", KINDS)[layer] == "sliding_attention"

    def rotaries(self, blueprint: Blueprint) -> list[Rope | None]:
        rope = self.rotary(blueprint)
        return [rope if self.slides(layer) else None for layer in range(self.num_hidden_layers)]

    def layer(self, blueprint: Blueprint, name: str, layer: int) -> DecoderLayer:
        bias, window = self.attention_bias, self.sliding_window if self.slides(layer) else None
        spec = AttentionSpec(*self.heads, bias, bias, window, self.rms_norm_eps)
        attention = GatedAttention(
            blueprint, f"{name}.self_attn", self.hidden_size, spec, spec.outputs
        )
        mlp = self.feed_forward(blueprint.weights, f"{name}.mlp", layer)
        before, after, before_mlp, after_mlp = (
            self.norm(blueprint.weights, f"{name}.{part}_layernorm")
            for part in ("input", "post_attention", "pre_mlp", "post_mlp")
        )

        def run(ops: Ops, hidden: Buffer, step: StepInputs, angles: Buffer | None) -> Buffer:
            hidden = ops.add(hidden, after(ops, attention(ops, before(ops, hidden), step, angles)))
            return ops.add(hidden, after_mlp(ops, mlp(ops, before_mlp(ops, hidden))))

        return run


class Afmoe(Llama):
    def __init__(self, config: AfmoeConfig, blueprint: Blueprint) -> None:
        super().__init__(config, blueprint)
        self._scale = self.hidden_size**0.5 if config.mup_enabled else 1

    def embed(self, ops: Ops, step: StepInputs, scale: float = 1) -> Buffer:
        return super().embed(ops, step, scale * self._scale)


_RENAMES = [
    ("mlp.gate.weight", "mlp.router.gate.weight"),
    ("gate.e_score_correction_bias", "expert_bias"),
]
FAMILY = Family(AfmoeConfig, Afmoe, renames=_RENAMES)


def _gguf_settings(header: Header) -> Settings:
    """The files say neither which layers slide nor that embeddings are scaled."""
    own = {"layer_types": header.kinds_by_period(full_at=-1), "mup_enabled": True}
    own |= dict.fromkeys(
        ("route_norm", "norm_topk_prob"), header.keys.flag("expert_weights_norm", True)
    )
    return header.grouped_experts() | own


_GGUF_NAMES = {"pre_mlp_layernorm": "ffn_norm", "post_mlp_layernorm": "post_ffw_norm"}
GGUF = Architecture("afmoe", _gguf_settings, names=_GGUF_NAMES)
