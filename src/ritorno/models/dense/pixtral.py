"""Pixtral's encoder, which Mistral's models see through."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from ritorno.checkpoint.gguf.architecture import Projector
from ritorno.checkpoint.gguf.header import Settings, VisionHeader
from ritorno.checkpoint.model_config import Config, Count, ModelConfig, Size
from ritorno.checkpoint.tensors import evens_first
from ritorno.checkpoint.weights import Weights
from ritorno.layers.configs import (
    ACTIVATIONS,
    ActivationName,
    AttentionConfig,
    Layers,
    TurningEncoderConfig,
)
from ritorno.layers.image_processor import (
    BICUBIC,
    ImageProcessor,
    ImageTokens,
    Layout,
    Sides,
    require_room,
    resampling,
)
from ritorno.layers.linear import linear, linear_of
from ritorno.layers.mlp import gated_mlp
from ritorno.layers.norms import RmsNorm
from ritorno.layers.rope import by_axis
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
    activating,
    by_channel,
    in_turn,
    require_heads,
)

_EPSILON = 1e-5
_ROW_END, _IMAGE_END = "[IMG_BREAK]", "[IMG_END]"


class _VisionConfig(TurningEncoderConfig):
    hidden_size: Size = 1024
    intermediate_size: Size = 4096
    num_hidden_layers: Layers = 24
    num_attention_heads: Size = 16
    hidden_act: ActivationName = "gelu"
    patch_size: PatchSide = 16

    def check(self) -> None:
        require_heads(self, "num_attention_heads", self.hidden_size, multiple=4)


@dataclass(frozen=True)
class Lines(ImageProcessor):
    """An image is one item, whose sides are rounded up to whole tokens. A token ends each row."""

    row_gap = 1

    longest_edge: int

    def layout(self, size: Sides, options: Mapping[str, Any], most_tokens: int) -> Layout:
        ratio = max(max(size) / self.longest_edge, 1)
        columns, rows = (max(-(-math.floor(one / ratio) // self.token_side), 1) for one in size)
        require_room(columns * rows, most_tokens)
        return replace(
            self.as_one_item(columns, rows),
            text=lambda token: _ROW_END.join([token * columns] * rows) + _IMAGE_END,
        )


class PixtralConfig(Config):
    """The settings around the language model."""

    vision_config: _VisionConfig
    image_token_index: Count = 10
    spatial_merge_size: Size = 2
    projector_hidden_act: ActivationName = "gelu"
    multimodal_projector_bias: bool = False
    vision_feature_layer: Literal[-1] = -1

    def images(self, settings: ModelConfig) -> Lines:
        return Lines(
            ImageTokens(self.image_token_index, self.image_token_index),
            patch=self.vision_config.patch_size,
            merge=self.spatial_merge_size,
            resampling=resampling(settings, BICUBIC),
            longest_edge=settings.section("size", is_optional=True).size("longest_edge", 1024),
        )

    def encoder(
        self, weights: Weights, settings: ModelConfig, text: AttentionConfig
    ) -> VisionEncoder:
        vision, images, outputs = self.vision_config, self.images(settings), text.hidden_size
        hidden, patch, merge = vision.hidden_size, vision.patch_size, self.spatial_merge_size
        norm = partial(RmsNorm, weights, size=hidden, epsilon=_EPSILON)

        def block(name: str) -> EncoderBlock:
            inner, activation = vision.intermediate_size, ACTIVATIONS[vision.hidden_act]
            return EncoderBlock(
                attention_norm=norm(f"{name}.attention_norm"),
                qkv=linear(
                    weights, {f"{name}.attention.{one}_proj": hidden for one in "qkv"}, hidden
                ),
                heads=vision.num_attention_heads,
                output=linear(weights, {f"{name}.attention.o_proj": hidden}, hidden),
                mlp_norm=norm(f"{name}.ffn_norm"),
                mlp=gated_mlp(weights, f"{name}.feed_forward", hidden, inner, activation),
            )

        name, bias = "multi_modal_projector", self.multimodal_projector_bias
        merger = in_turn(
            linear_of(
                weights, [by_channel(f"{name}.patch_merger.merging_layer", hidden, hidden, merge)]
            ),
            linear(weights, {f"{name}.linear_1": outputs}, hidden, bias),
            activating(ACTIVATIONS[self.projector_hidden_act]),
            linear(weights, {f"{name}.linear_2": outputs}, outputs, bias),
        )
        # Rows take the even frequencies, and columns the odd ones.
        count, theta = hidden // vision.num_attention_heads // 2, vision.rope.rope_theta or 1e4
        order = evens_first(count)
        frequencies = [theta ** (-at / count) for at in order]
        scaling, side = PixelScaling.read(settings, CLIP_MEAN, CLIP_DEVIATION), images.token_side
        edge = images.longest_edge + -images.longest_edge % side
        return VisionTransformer(
            EncoderShape(3 * patch**2, merge, token_pixels=side**2, max_pixels=edge**2),
            PatchEmbedding(
                weights, "vision_tower.patch_conv", (hidden, 3, patch, patch), False, scaling
            ),
            [
                block(f"vision_tower.transformer.layers.{n}")
                for n in range(vision.num_hidden_layers)
            ],
            RmsNorm(weights, f"{name}.norm", hidden, text.rms_norm_eps),
            merger,
            outputs,
            frequencies=by_axis(weights, frequencies, [at % 2 for at in order], 2),
            first_norm=norm("vision_tower.ln_pre"),
        )


def _gguf_vision(vision: VisionHeader, text: Settings) -> Settings:
    activation = "silu" if vision.file.metadata.flag("clip.use_silu") else "gelu"
    return {
        "vision_config": vision.encoder() | {"hidden_act": activation},
        "spatial_merge_size": vision.keys.size("spatial_merge_size"),
        "multimodal_projector_bias": vision.file.has(r"^mm\.1\.bias"),
        # Mistral Small 3's files have Llama's architecture.
        "text_config": text | {"model_type": text["model_type"].replace("llama", "mistral")},
    }


def _gguf_images(vision: VisionHeader) -> Settings:
    edge = vision.keys.size("preproc_image_size", vision.keys.size("image_size"))
    return {"size": {"longest_edge": edge}}


GGUF = Projector(
    "mistral3",
    _gguf_vision,
    {"image_token_index": "[IMG]"},
    needed_token=_ROW_END,
    needed_tensor=r"^mm\.patch_merger",
    names={
        "attention_norm": "ln1",
        "ffn_norm": "ln2",
        r".*patch_conv": "v.patch_embd",
        r".*merging_layer": "mm.patch_merger",
    },
    image_settings=_gguf_images,
    head_order=evens_first,
)
