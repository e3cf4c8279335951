"""Ministral 3, whose queries grow with their position, and Mistral 3's wrapper around it or around
Mistral. The wrapper's Pixtral encoder is not loaded."""

from typing import Literal

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import ModelConfig
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.layers.attention import Attention
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import text_settings, with_default_rope
from ritorno.layers.step_inputs import StepInputs
from ritorno.models.dense.llama import Llama, Mixer
from ritorno.models.dense.mistral import MistralConfig
from ritorno.models.family import Family
from ritorno.models.gemma.gemma3 import LLAVA_NAMES

_USUAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16_384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}


class Mistral3Config(MistralConfig):
    model_type: Literal["ministral3", "mistral"] = "mistral"

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        text = text_settings(given, is_tied=given.has("text_config"))
        if text.get("model_type", str, "mistral") == "ministral3":
            usual = {"sliding_window": None, "head_dim": 128, "rms_norm_eps": 1e-5}
            usual |= {"num_key_value_heads": 8, "max_position_embeddings": 262_144}
            text = with_default_rope(text.replace(**usual | {**text.values}), **_USUAL_ROPE)
        return super().respell(text)

    def mixer(self, blueprint: Blueprint, name: str, layer: int) -> Mixer:
        attention, rope = (
            Attention(blueprint, name, self.hidden_size, self.attention(layer)),
            self.rope,
        )
        if not rope.llama_4_scaling_beta:
            return attention
        period, heads = rope.original_max_position_embeddings or 0, attention.heads
        rope.require(period, "original_max_position_embeddings", "llama_4_scaling_beta needs it")

        def attend(ops: Ops, source: Buffer, step: StepInputs, angles: Buffer | None) -> Buffer:
            queries, keys, values = attention.qkv(ops, source).split_columns(*heads.spec.widths)
            scales = ops.position_scales(step.positions, period, rope.llama_4_scaling_beta)
            queries = heads.turn(ops, "q", ops.multiply(queries, scales), angles)
            step.store_kv(ops, heads.cache, heads.turn(ops, "k", keys, angles), values)
            return attention.output(ops, heads.attend(ops, queries, step))

        return attend


FAMILY = Family(Mistral3Config, Llama, renames=LLAVA_NAMES)


def _gguf_settings(header: Header) -> Settings:
    rope = header.take(
        mscale_all_dim="rope.scaling.yarn_log_multiplier",
        llama_4_scaling_beta="attention.temperature_scale",
    )
    size = header.size("embedding_length") // header.size("attention.head_count")
    head_dim = header.size("attention.key_length", size)
    return {"rope_parameters": header.rope(mscale=1, **rope), "head_dim": head_dim}


GGUF = Architecture("ministral3", _gguf_settings, pairs_neighbours=True)
