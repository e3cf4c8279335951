"""GLM-4.1V to 4.6V: GLM-4, dense or with experts, with an encoder and positions like Qwen's."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ritorno.checkpoint.gguf.architecture import Projector
from ritorno.checkpoint.gguf.header import Settings, VisionHeader
from ritorno.checkpoint.model_config import Config, Count, ModelConfig, Positive, Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.launch import Activation
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import (
    ACTIVATIONS,
    AttentionConfig,
    Layers,
    text_settings,
)
from ritorno.layers.image_processor import (
    Layout,
    Sides,
)
from ritorno.layers.linear import linear, linear_of
from ritorno.layers.mlp import gated_mlp
from ritorno.layers.norms import LayerNorm, RmsNorm
from ritorno.layers.rope import Rope, sectioned_axes
from ritorno.layers.vision import (
    EncoderBlock,
    LearnedPositions,
    VisionEncoder,
    VisionTransformer,
    activating,
    by_channel,
    in_turn,
)
from ritorno.models.dense.glm4 import Glm4Config
from ritorno.models.dense.llama import (
    llama_with,
)
from ritorno.models.family import Family
from ritorno.models.moe.glm4_moe import GlmConfig
from ritorno.models.qwen.qwen2_5_vl import RENAMES, QwenVisionConfig, WholeImages

_SECTIONS, _MERGER_EPSILON = (8, 12, 12), 1e-5


def _rotary(config: AttentionConfig, blueprint: Blueprint, usual_share: float) -> Rope:
    count = int(config.heads[2] * (config.rope.partial_rotary_factor or usual_share)) // 2
    return Rope(blueprint, config, sectioned_axes(config.rope, _SECTIONS, count), usual_share)


class _TextConfig(Glm4Config):
    max_position_embeddings: Size = 32_768
    rms_norm_eps: Positive = 1e-5

    def rotary(self, blueprint: Blueprint) -> Rope:
        return _rotary(self, blueprint, 1)


class _MoeTextConfig(GlmConfig):
    max_position_embeddings: Size = 65_536
    attention_bias: bool = True

    def rotary(self, blueprint: Blueprint) -> Rope:
        return _rotary(self, blueprint, 0.5)


class _VisionConfig(QwenVisionConfig):
    hidden_size: Size = 1536
    intermediate_size: Size = 13_696
    """The merger's."""
    out_hidden_size: Size = 4096
    """That of the blocks' MLPs too."""
    depth: Layers = 24
    num_heads: Size = 12
    attention_bias: bool = False
    image_size: Size = 336
    rms_norm_eps: Positive = 1e-5


class Glm4vConfig(Config):
    text_config: _TextConfig
    vision_config: _VisionConfig
    image_token_id: Count = 151_343

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        return given.replace(text_config=text_settings(given))

    def check(self) -> None:
        vision, hidden = self.vision_config, self.text_config.hidden_size
        vision.require(
            vision.out_hidden_size == hidden, "out_hidden_size", f"the text's is {hidden}"
        )


class Glm4vMoeConfig(Glm4vConfig):
    text_config: _MoeTextConfig  # type: ignore[assignment]
    image_token_id: Count = 151_363


def _encoder(config: Glm4vConfig, weights: Weights, settings: ModelConfig) -> VisionEncoder:
    vision, activation = config.vision_config, ACTIVATIONS[config.vision_config.hidden_act]
    hidden, outputs, merge = vision.hidden_size, vision.out_hidden_size, vision.spatial_merge_size
    norm = partial(RmsNorm, weights, size=hidden, epsilon=vision.rms_norm_eps)

    def block(name: str) -> EncoderBlock:
        return EncoderBlock(
            attention_norm=norm(f"{name}.norm1"),
            qkv=linear(weights, {f"{name}.attn.qkv": 3 * hidden}, hidden, vision.attention_bias),
            heads=vision.num_heads,
            output=linear(weights, {f"{name}.attn.proj": hidden}, hidden),
            mlp_norm=norm(f"{name}.norm2"),
            mlp=gated_mlp(weights, f"{name}.mlp", hidden, outputs, activation),
        )

    kernel = by_channel("visual.downsample", outputs, hidden, merge)
    kernel = replace(kernel, shape=(outputs, hidden, merge, merge), row_length=kernel.columns)
    merger = in_turn(
        linear_of(weights, [kernel], [Tensor("visual.downsample.bias", (outputs,))]),
        linear(weights, {"visual.merger.proj": outputs}, outputs),
        LayerNorm(weights, "visual.merger.post_projection_norm", outputs, _MERGER_EPSILON),
        activating(Activation.GELU),
        gated_mlp(weights, "visual.merger", outputs, vision.intermediate_size, activation),
    )
    patches, side = (
        vision.patches(weights, settings, bias=True),
        vision.image_size // vision.patch_size,
    )
    shape = _images(config, settings).shape(patches.weight.inputs)
    return VisionTransformer(
        replace(shape, positions=LearnedPositions.BICUBIC, table_side=side),
        in_turn(patches, norm("visual.post_conv_layernorm")),
        [block(f"visual.blocks.{layer}") for layer in range(vision.depth)],
        norm("visual.post_layernorm"),
        merger,
        outputs,
        weights.vector(Tensor("visual.embeddings.position_embedding.weight", (side**2, hidden))),
        vision.frequencies(weights),
    )


class _WholeImages(WholeImages):
    """Qwen's way, but an image that is narrower than a token is first enlarged."""

    def layout(self, size: Sides, options: Mapping[str, Any], most_tokens: int) -> Layout:
        if (scale := self.token_side / min(size)) > 1:
            size = int(size[0] * scale), int(size[1] * scale)
        return super().layout(size, options, most_tokens)


def _images(config: Glm4vConfig, settings: ModelConfig) -> WholeImages:
    size, frames = (
        settings.section("size", is_optional=True),
        config.vision_config.temporal_patch_size,
    )
    # Its limits count an image once for each frame of a patch.
    least, most = size.size("shortest_edge", 112**2), size.size("longest_edge", 28**2 * 15_000)
    own = settings.replace(min_pixels=max(least // frames, 1), max_pixels=max(most // frames, 1))
    return _WholeImages(**vars(config.vision_config.images(own, config.image_token_id)))


DENSE = Family(Glm4vConfig, llama_with(_encoder), images=_images, renames=RENAMES)
MOE = Family(Glm4vMoeConfig, llama_with(_encoder), images=_images, renames=RENAMES)


def _gguf_vision(vision: VisionHeader, text: Settings) -> Settings:
    own = vision.encoder("depth", "num_heads") | {
        "intermediate_size": vision.rows("mm.up"),
        "out_hidden_size": text["hidden_size"],
        "attention_bias": vision.file.has(r"attn_qkv\.bias"),
        "hidden_act": "gelu" if vision.file.metadata.flag("clip.use_gelu") else "silu",
    }
    return {"vision_config": own | {"rms_norm_eps": own["layer_norm_eps"]}}


GGUF = Projector(
    "glm4v",
    _gguf_vision,
    {"image_token_id": "<|image|>"},
    names={
        r"visual\.post_conv_layernorm": "v.norm_embd",
        r"visual\.downsample": "mm.patch_merger",
        r"visual\.merger\.proj": "mm.model.fc",
        r"visual\.merger\.post_projection_norm": "mm.post_norm",
        r"visual\.merger\.(gate|up|down)_proj": r"mm.\1",
    },
)
GGUF_MOE = replace(GGUF, model_type="glm4v_moe")
