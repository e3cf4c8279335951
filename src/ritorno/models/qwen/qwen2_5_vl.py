"""Qwen2.5-VL: Qwen2 with three position axes, and an encoder that mostly attends in windows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from ritorno.checkpoint.gguf.architecture import Projector
from ritorno.checkpoint.gguf.header import Settings, VisionHeader
from ritorno.checkpoint.model_config import Config, Count, ModelConfig, Positive, Size
from ritorno.checkpoint.weights import Weights
from ritorno.core.errors import RequestError
from ritorno.core.request_limits import MAX_IMAGE_TOKENS
from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import Activation
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import (
    ACTIVATIONS,
    ActivationName,
    Layers,
    TurningEncoderConfig,
    text_settings,
)
from ritorno.layers.image_processor import (
    BICUBIC,
    ImageProcessor,
    ImageTokens,
    Layout,
    Sides,
    resampling,
)
from ritorno.layers.linear import linear
from ritorno.layers.mlp import Mlp, gated_mlp
from ritorno.layers.norms import RmsNorm
from ritorno.layers.rope import Rope, patch_frequencies, sectioned_axes
from ritorno.layers.vision import (
    CLIP_DEVIATION,
    CLIP_MEAN,
    EncoderBlock,
    EncoderShape,
    PatchEmbedding,
    PatchSide,
    PixelScaling,
    VisionEncoder,
    VisionTransformer,
    require_heads,
)
from ritorno.models.dense.llama import llama_with
from ritorno.models.family import Family
from ritorno.models.qwen.qwen2 import Qwen2Config
from ritorno.models.qwen.video import OneGrid

_ENCODER_EPSILON = 1e-6
_MAX_ASPECT_RATIO = 200


@dataclass(frozen=True)
class WholeImages(ImageProcessor):
    """An image is one item, whose sides are rounded to whole tokens."""

    option_types: ClassVar[Mapping[str, Any]] = {"min_pixels": Size, "max_pixels": Size}

    temporal_patch: int
    min_pixels: int
    max_pixels: int

    @property
    def frames(self) -> int:
        return self.temporal_patch

    def shape(self, patch_values: int) -> EncoderShape:
        return EncoderShape(
            patch_values, self.merge, token_pixels=self.token_side**2, max_pixels=self.max_pixels
        )

    def layout(self, size: Sides, options: Mapping[str, Any], most_tokens: int) -> Layout:
        side, area = self.token_side, math.prod(size)
        most = options.get("max_pixels", min(self.max_pixels, MAX_IMAGE_TOKENS * side**2))
        least = options.get("min_pixels", min(self.min_pixels, most))
        if least > most:
            raise RequestError(f"min_pixels is {least:,}, above the max_pixels of {most:,}")
        if max(size) > _MAX_ASPECT_RATIO * min(size):
            raise RequestError(
                f"it has {size[0]:,} x {size[1]:,} pixels; one side may be at most "
                f"{_MAX_ASPECT_RATIO} times the other"
            )
        grid = [round(length / side) for length in size]
        if math.prod(grid) * side**2 > most:
            grid = [max(1, math.floor(length / math.sqrt(area / most) / side)) for length in size]
        elif math.prod(grid) * side**2 < least:
            grid = [math.ceil(length * math.sqrt(least / area) / side) for length in size]
        if (tokens := math.prod(grid)) > most_tokens:
            raise RequestError(
                f"it takes {tokens:,} tokens; the limit is {most_tokens:,}; send a smaller one, "
                f"or set max_pixels in mm_processor_kwargs to {most_tokens * side**2}"
            )
        return self.as_one_item(*grid)


class QwenVlTextConfig(Qwen2Config):
    rms_norm_eps: Positive = 1e-5

    def rotary(self, blueprint: Blueprint) -> Rope:
        return Rope(blueprint, self, sectioned_axes(self.rope, (16, 24, 24), self.heads[2] // 2))


class QwenVisionConfig(TurningEncoderConfig):
    """What the encoders of the Qwen-VL line share."""

    hidden_size: Size
    intermediate_size: Size
    depth: Layers = 32
    num_heads: Size = 16
    hidden_act: ActivationName = "silu"
    patch_size: PatchSide = 14
    temporal_patch_size: PatchSide = 2
    spatial_merge_size: Size = 2

    @property
    def token_side(self) -> int:
        return self.patch_size * self.spatial_merge_size

    def check(self) -> None:
        require_heads(self, "num_heads", self.hidden_size, multiple=4)

    def patches(self, weights: Weights, settings: ModelConfig, bias: bool) -> PatchEmbedding:
        kernel = self.hidden_size, 3, self.temporal_patch_size, self.patch_size, self.patch_size
        scaling = PixelScaling.read(settings, CLIP_MEAN, CLIP_DEVIATION)
        return PatchEmbedding(weights, "visual.patch_embed.proj", kernel, bias, scaling)

    def merger(self, weights: Weights, outputs: int) -> Mlp:
        merged = self.hidden_size * self.spatial_merge_size**2
        up = linear(weights, {"visual.merger.mlp.0": merged}, merged, bias=True)
        return Mlp(
            up, Activation.GELU, linear(weights, {"visual.merger.mlp.2": outputs}, merged, True)
        )

    def frequencies(self, weights: Weights) -> Buffer:
        theta = self.rope.rope_theta or 10000.0
        return patch_frequencies(weights, self.hidden_size // self.num_heads, theta)

    def images(self, settings: ModelConfig, token: int) -> WholeImages:
        size = settings.section("size", is_optional=True)
        return WholeImages(
            ImageTokens(token, token),
            patch=self.patch_size,
            merge=self.spatial_merge_size,
            resampling=resampling(settings, BICUBIC),
            temporal_patch=self.temporal_patch_size,
            min_pixels=settings.size("min_pixels", size.size("shortest_edge", 56 * 56)),
            max_pixels=settings.size("max_pixels", size.size("longest_edge", 28 * 28 * 1280)),
        )


class _VisionConfig(QwenVisionConfig):
    window_size: Size = 112
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)
    tokens_per_second: Positive = 4

    def check(self) -> None:
        super().check()
        side = self.token_side
        self.require(self.window_size >= side, "window_size", f"one token's side is {side}")


class Qwen25VlConfig(Config):
    text_config: QwenVlTextConfig
    vision_config: _VisionConfig
    image_token_id: Count = 151_655

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        return given.replace(text_config=text_settings(given))


def _encoder(config: Qwen25VlConfig, weights: Weights, settings: ModelConfig) -> VisionEncoder:
    vision, outputs = config.vision_config, config.text_config.hidden_size
    hidden, merge = vision.hidden_size, vision.spatial_merge_size
    patches = vision.patches(weights, settings, bias=False)

    def block(layer: int) -> EncoderBlock:
        name, activation = f"visual.blocks.{layer}", ACTIVATIONS[vision.hidden_act]
        return EncoderBlock(
            attention_norm=RmsNorm(weights, f"{name}.norm1", hidden, _ENCODER_EPSILON),
            qkv=linear(weights, {f"{name}.attn.qkv": 3 * hidden}, hidden, bias=True),
            heads=vision.num_heads,
            output=linear(weights, {f"{name}.attn.proj": hidden}, hidden, bias=True),
            mlp_norm=RmsNorm(weights, f"{name}.norm2", hidden, _ENCODER_EPSILON),
            mlp=gated_mlp(
                weights, f"{name}.mlp", hidden, vision.intermediate_size, activation, True
            ),
            windowed=layer not in vision.fullatt_block_indexes,
        )

    return VisionTransformer(
        EncoderShape(
            patches.weight.inputs,
            merge,
            window_side=vision.window_size // vision.token_side,
            token_pixels=vision.token_side**2,
            max_pixels=_images(config, settings).max_pixels,
        ),
        patches,
        [block(layer) for layer in range(vision.depth)],
        RmsNorm(weights, "visual.merger.ln_q", hidden, _ENCODER_EPSILON),
        merger=vision.merger(weights, outputs),
        outputs=outputs,
        frequencies=vision.frequencies(weights),
    )


def _images(config: Qwen25VlConfig, settings: ModelConfig) -> WholeImages:
    return config.vision_config.images(settings, config.image_token_id)


def _video(config: Qwen25VlConfig, settings: ModelConfig) -> OneGrid:
    return OneGrid(settings, config.vision_config.tokens_per_second)


# As transformers 5 names them in memory.
RENAMES = [("model.", "model.language_model."), ("visual.", "model.visual.")]
FAMILY = Family(Qwen25VlConfig, llama_with(_encoder), images=_images, video=_video, renames=RENAMES)


def _gguf_vision(vision: VisionHeader, text: Settings) -> Settings:
    keys, own = vision.keys, vision.encoder("depth", "num_heads")
    own |= {"spatial_merge_size": keys.size("spatial_merge_size", 2)}
    if period := keys.get("n_wa_pattern", Count, 0):
        own["fullatt_block_indexes"] = [*range(period - 1, min(own["depth"], 1024), period)]
        own["window_size"] = keys.values.get("window_size")
        own["tokens_per_second"] = 2  # The files do not say, and every size is published so.
    else:
        own["num_position_embeddings"] = vision.file.tensor("v.position_embd.weight").rows
        own["deepstack_visual_indexes"] = vision.deepstack()
    return {"vision_config": own}


GGUF = Projector("qwen2_5_vl", _gguf_vision, {"image_token_id": "<|image_pad|>"}, (56**2, 3584**2))
