"""Ministral 3, whose queries grow with position, and Mistral 3's wrapper, which gives Pixtral's
encoder to that, to Mistral or to Mistral Small 4."""

from typing import Literal, Self

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Config, ModelConfig
from ritorno.layers.attention import QueryGrowth, SharpeningAttention
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import text_settings, with_default_rope
from ritorno.models.dense.llama import Llama, Mixer
from ritorno.models.dense.mistral import MistralConfig
from ritorno.models.dense.pixtral import Lines, PixtralConfig
from ritorno.models.family import Family
from ritorno.models.gemma.gemma3 import WITH_TOWER
from ritorno.models.moe.mistral4 import Mistral4Config

_USUAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16_384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}


class _TextConfig(MistralConfig):
    model_type: Literal["ministral3", "mistral"] = "mistral"

    @classmethod
    def respell(cls, text: ModelConfig) -> ModelConfig:
        if text.get("model_type", str, "mistral") == "ministral3":
            usual = {"sliding_window": None, "head_dim": 128, "rms_norm_eps": 1e-5}
            usual |= {"num_key_value_heads": 8, "max_position_embeddings": 262_144}
            text = with_default_rope(text.replace(**usual | {**text.values}), **_USUAL_ROPE)
        return super().respell(text)

    def mixer(self, blueprint: Blueprint, name: str, layer: int) -> Mixer:
        if not (growth := QueryGrowth.of(self.rope)):
            return super().mixer(blueprint, name, layer)
        return SharpeningAttention(blueprint, name, self.hidden_size, self.attention(layer), growth)


class Mistral3Config(Config):
    text: _TextConfig | Mistral4Config
    vision: PixtralConfig | None

    @classmethod
    def parse(cls, given: ModelConfig) -> Self:
        text = text_settings(given, is_tied=given.has("text_config"))
        kind = Mistral4Config if text.get("model_type", str, "") == "mistral4" else _TextConfig
        vision = PixtralConfig.parse(given) if given.has("vision_config") else None
        return cls(text=kind.parse(text), vision=vision)


def _model(config: Mistral3Config, blueprint: Blueprint) -> Llama:
    model = Llama(config.text, blueprint)
    if config.vision and (settings := blueprint.image_settings):
        with blueprint.weights.at_least_8_bits():
            model.encoder = config.vision.encoder(blueprint.weights, settings, config.text)
    return model


def _images(config: Mistral3Config, settings: ModelConfig) -> Lines | None:
    return config.vision.images(settings) if config.vision else None


FAMILY = Family(Mistral3Config, _model, images=_images, renames=WITH_TOWER)


def _gguf_settings(header: Header) -> Settings:
    rope = header.take(
        mscale_all_dim="rope.scaling.yarn_log_multiplier",
        llama_4_scaling_beta="attention.temperature_scale",
    )
    size = header.size("embedding_length") // header.size("attention.head_count")
    head_dim = header.size("attention.key_length", size)
    return {"rope_parameters": header.rope(mscale=1, **rope), "head_dim": head_dim}


GGUF = Architecture("ministral3", _gguf_settings, pairs_neighbours=True)
