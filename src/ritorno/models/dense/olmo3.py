"""Olmo 3: norms after the branches and not before, and mostly sliding windows."""

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import ModelConfig, Positive, Size
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.layers.attention import AttentionSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.language_model import DecoderLayer
from ritorno.layers.step_inputs import StepInputs
from ritorno.models.dense.llama import Llama
from ritorno.models.dense.sliding import KINDS, SlidingConfig, with_ropes
from ritorno.models.family import Family


class Olmo3Config(SlidingConfig):
    rms_norm_eps: Positive = 1e-5
    sliding_window: Size | None = 4096
    attention_bias: bool = False

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        usual = {"rope_theta": given.get("rope_theta", Positive, 5e5)}
        return super().respell(with_ropes(given, usual, usual))

    def kind(self, layer: int) -> str:
        return KINDS[(layer + 1) % 4 > 0] if self.layer_types is None else super().kind(layer)

    def attention(self, layer: int) -> AttentionSpec:
        return AttentionSpec(
            *self.heads,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            window=self.window(layer),
            head_norm_epsilon=self.rms_norm_eps,
            norms="across heads",
        )

    def layer(self, blueprint: Blueprint, name: str, layer: int) -> DecoderLayer:
        weights = blueprint.weights
        attention = self.mixer(blueprint, f"{name}.self_attn", layer)
        after_attention = self.norm(weights, f"{name}.post_attention_layernorm")
        mlp = self.feed_forward(weights, f"{name}.mlp", layer)
        after_mlp = self.norm(weights, f"{name}.post_feedforward_layernorm")

        def run(ops: Ops, hidden: Buffer, step: StepInputs, angles: Buffer | None) -> Buffer:
            hidden = ops.add(hidden, after_attention(ops, attention(ops, hidden, step, angles)))
            return ops.add(hidden, after_mlp(ops, mlp(ops, hidden)))

        return run


FAMILY = Family(Olmo3Config, Llama)


def _gguf_settings(header: Header) -> Settings:
    """Olmo 2 is the same, with no windows."""
    ropes = header.ropes_by_kind(shares_base=True)
    return {"rope_parameters": ropes, "layer_types": header.kinds_by_period(-1)}


GGUF = Architecture("olmo3", _gguf_settings)
