"""Qwen2-VL: Qwen2.5-VL with a plainer encoder, which has no windows."""

from dataclasses import replace
from functools import partial

from ritorno.checkpoint.gguf.header import Settings, VisionHeader
from ritorno.checkpoint.model_config import Config, Count, ModelConfig, Positive
from ritorno.checkpoint.weights import Weights
from ritorno.layers.configs import (
    ACTIVATIONS,
    ActivationName,
    text_settings,
)
from ritorno.layers.linear import linear
from ritorno.layers.mlp import plain_mlp
from ritorno.layers.norms import LayerNorm
from ritorno.layers.vision import EncoderBlock, VisionEncoder, VisionTransformer
from ritorno.models.dense.llama import llama_with
from ritorno.models.family import Family
from ritorno.models.qwen import qwen2_5_vl
from ritorno.models.qwen.qwen2_5_vl import RENAMES, QwenVisionConfig, QwenVlTextConfig, WholeImages
from ritorno.models.qwen.video import OneGrid

_ENCODER_EPSILON = 1e-6


class _VisionConfig(QwenVisionConfig):
    hidden_act: ActivationName = "quick_gelu"

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        width = given.size("embed_dim", 1280)  # Its own hidden_size is the language model's.
        inner = int(width * given.get("mlp_ratio", Positive, 4))
        return super().respell(given.replace(hidden_size=width, intermediate_size=inner))


class Qwen2VlConfig(Config):
    text_config: QwenVlTextConfig
    vision_config: _VisionConfig
    image_token_id: Count = 151_655

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        return given.replace(text_config=text_settings(given))


def _encoder(config: Qwen2VlConfig, weights: Weights, settings: ModelConfig) -> VisionEncoder:
    vision, outputs = config.vision_config, config.text_config.hidden_size
    hidden, patches = vision.hidden_size, vision.patches(weights, settings, bias=False)
    norm = partial(LayerNorm, weights, size=hidden, epsilon=_ENCODER_EPSILON)

    def block(name: str) -> EncoderBlock:
        mlp = f"{name}.mlp.fc1", f"{name}.mlp.fc2", hidden, vision.intermediate_size
        return EncoderBlock(
            attention_norm=norm(f"{name}.norm1"),
            qkv=linear(weights, {f"{name}.attn.qkv": 3 * hidden}, hidden, bias=True),
            heads=vision.num_heads,
            output=linear(weights, {f"{name}.attn.proj": hidden}, hidden, bias=True),
            mlp_norm=norm(f"{name}.norm2"),
            mlp=plain_mlp(weights, *mlp, ACTIVATIONS[vision.hidden_act], bias=True),
        )

    return VisionTransformer(
        _images(config, settings).shape(patches.weight.inputs),
        patches,
        [block(f"visual.blocks.{layer}") for layer in range(vision.depth)],
        norm("visual.merger.ln_q"),
        vision.merger(weights, outputs),
        outputs,
        frequencies=vision.frequencies(weights),
    )


def _images(config: Qwen2VlConfig, settings: ModelConfig) -> WholeImages:
    return config.vision_config.images(settings, config.image_token_id)


def _video(config: Qwen2VlConfig, settings: ModelConfig) -> OneGrid:
    return OneGrid(settings, positions_per_second=None)


FAMILY = Family(Qwen2VlConfig, llama_with(_encoder), images=_images, video=_video, renames=RENAMES)


def _gguf_vision(vision: VisionHeader, text: Settings) -> Settings:
    own = vision.encoder("depth", "num_heads")
    return {
        "vision_config": own | {"embed_dim": own["hidden_size"], "mlp_ratio": vision.mlp_ratio()}
    }


GGUF = replace(qwen2_5_vl.GGUF, model_type="qwen2_vl", settings=_gguf_vision)
