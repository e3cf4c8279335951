"""PaddleOCR-VL: ERNIE 4.5 with three position axes, and a SigLIP encoder over whole images."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ritorno.checkpoint.gguf.architecture import Architecture, Projector
from ritorno.checkpoint.gguf.header import Settings, VisionHeader
from ritorno.checkpoint.model_config import Config, Count, ModelConfig, Positive, Size
from ritorno.checkpoint.weights import Weights
from ritorno.ir.launch import Activation
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import Layers, TurningEncoderConfig, text_settings
from ritorno.layers.image_processor import BICUBIC, ImageTokens, Layout, Sides, resampling
from ritorno.layers.linear import linear
from ritorno.layers.mlp import Mlp
from ritorno.layers.norms import LayerNorm
from ritorno.layers.rope import Rope, patch_frequencies, sectioned_axes
from ritorno.layers.siglip import SiglipConfig, siglip
from ritorno.layers.vision import (
    CLIP_DEVIATION,
    CLIP_MEAN,
    LearnedPositions,
    PatchSide,
    VisionEncoder,
    in_turn,
    require_heads,
)
from ritorno.models.dense.llama import LlamaConfig, llama_with
from ritorno.models.family import Family
from ritorno.models.qwen.qwen2_5_vl import RENAMES, WholeImages

_PROJECTOR_EPSILON = 1e-5


class _TextConfig(LlamaConfig):
    num_key_value_heads: Size | None = 2
    head_dim: Size | None = 128
    max_position_embeddings: Size = 131_072
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 5e5

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        bias = given.flag("use_bias")
        return super().respell(given.replace(attention_bias=bias, mlp_bias=bias))

    def rotary(self, blueprint: Blueprint) -> Rope:
        return Rope(blueprint, self, sectioned_axes(self.rope, (16, 24, 24), self.heads[2] // 2))


class _VisionConfig(SiglipConfig, TurningEncoderConfig):
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    num_hidden_layers: Layers = 27
    num_attention_heads: Size = 16
    patch_size: PatchSide = 14
    image_size: Size = 384
    spatial_merge_size: Size = 2

    def check(self) -> None:
        require_heads(self, "num_attention_heads", self.hidden_size, multiple=4)


class PaddleOcrConfig(Config):
    text_config: _TextConfig
    vision_config: _VisionConfig
    image_token_id: Count = 100_295

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        return given.replace(text_config=text_settings(given, is_tied=True))


@dataclass(frozen=True)
class _AtLeastOneToken(WholeImages):
    def layout(self, size: Sides, options: Mapping[str, Any], most_tokens: int) -> Layout:
        (width, height), side = size, self.token_side
        if height < side:
            width, height = round(width * side / height), side
        if width < side:
            width, height = side, round(height * side / width)
        return super().layout((width, height), options, most_tokens)


def _images(config: PaddleOcrConfig, settings: ModelConfig) -> WholeImages:
    vision, size = config.vision_config, settings.section("size", is_optional=True)
    return _AtLeastOneToken(
        ImageTokens(config.image_token_id, config.image_token_id),
        patch=vision.patch_size,
        merge=vision.spatial_merge_size,
        resampling=resampling(settings, BICUBIC),
        temporal_patch=1,
        min_pixels=settings.size("min_pixels", size.size("shortest_edge", 384**2)),
        max_pixels=settings.size("max_pixels", size.size("longest_edge", 1536**2)),
    )


def _encoder(config: PaddleOcrConfig, weights: Weights, settings: ModelConfig) -> VisionEncoder:
    vision, outputs = config.vision_config, config.text_config.hidden_size
    hidden, merged = vision.hidden_size, vision.hidden_size * vision.spatial_merge_size**2
    shape = replace(
        _images(config, settings).shape(3 * vision.patch_size**2),
        positions=LearnedPositions.BILINEAR,
        table_side=vision.side_patches,
    )
    merger = Mlp(
        linear(weights, {"mlp_AR.linear_1": merged}, merged, bias=True),
        Activation.GELU,
        linear(weights, {"mlp_AR.linear_2": outputs}, merged, bias=True),
    )
    name, colours = "visual.vision_model", (CLIP_MEAN, CLIP_DEVIATION)
    tower = siglip(weights, name, vision, settings, shape, merger, outputs, colours)
    size, theta = hidden // vision.num_attention_heads, vision.rope.rope_theta or 1e4
    return replace(
        tower,
        norm=in_turn(tower.norm, LayerNorm(weights, "mlp_AR.pre_norm", hidden, _PROJECTOR_EPSILON)),
        frequencies=patch_frequencies(weights, size, theta),
    )


_RENAMES = [*RENAMES, ("mlp_AR.", "model.projector.")]
FAMILY = Family(PaddleOcrConfig, llama_with(_encoder), images=_images, renames=_RENAMES)


def _gguf_vision(vision: VisionHeader, text: Settings) -> Settings:
    own = vision.encoder()
    return {"vision_config": own | {"image_size": vision.table_side() * own["patch_size"]}}


GGUF = Architecture("llama")
GGUF_VISION = Projector(
    "paddleocr_vl", _gguf_vision, {"image_token_id": "<|IMAGE_PLACEHOLDER|>"}, (384**2, 1536**2)
)
