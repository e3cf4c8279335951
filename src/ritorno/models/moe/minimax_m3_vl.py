"""MiniMax-M3 with its encoder, which takes whole images as Qwen's does."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ritorno.checkpoint.gguf.architecture import Projector
from ritorno.checkpoint.gguf.header import Settings, VisionHeader
from ritorno.checkpoint.model_config import Config, Count, ModelConfig, Positive, Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.launch import Activation
from ritorno.layers.configs import (
    ACTIVATIONS,
    ActivationName,
    Layers,
    TurningEncoderConfig,
    text_settings,
)
from ritorno.layers.image_processor import BICUBIC, ImageTokens, Layout, Sides, resampling
from ritorno.layers.linear import linear, linear_of
from ritorno.layers.mlp import Mlp, plain_mlp
from ritorno.layers.norms import LayerNorm
from ritorno.layers.rope import by_axis
from ritorno.layers.vision import (
    CLIP_DEVIATION,
    CLIP_MEAN,
    EncoderBlock,
    PatchEmbedding,
    PatchSide,
    PixelScaling,
    VisionEncoder,
    VisionTransformer,
    require_heads,
)
from ritorno.models.dense.llama import llama_with
from ritorno.models.family import Family, of_text
from ritorno.models.moe.minimax_m3 import RENAMES, MiniMaxM3Config, MiniMaxM3Head
from ritorno.models.qwen.qwen2_5_vl import WholeImages

_FENCED = "]<]start of image[>[{}]<]end of image[>["


class _VisionConfig(TurningEncoderConfig):
    hidden_size: Size = 1280
    intermediate_size: Size = 5120
    num_hidden_layers: Layers = 32
    num_attention_heads: Size = 16
    hidden_act: ActivationName = "gelu"
    layer_norm_eps: Positive = 1e-5
    patch_size: PatchSide = 14
    temporal_patch_size: PatchSide = 2
    spatial_merge_size: Size = 2

    def check(self) -> None:
        require_heads(self, "num_attention_heads", self.hidden_size, multiple=2)


class MiniMaxM3VlConfig(Config):
    text_config: MiniMaxM3Config
    vision_config: _VisionConfig
    image_token_index: Count = 200_025
    projector_hidden_size: Size = 6144

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        return given.replace(text_config=text_settings(given))


@dataclass(frozen=True)
class _FencedImages(WholeImages):
    def layout(self, size: Sides, options: Mapping[str, Any], most_tokens: int) -> Layout:
        return replace(super().layout(size, options, most_tokens), arrange=_FENCED.format)


def _images(config: MiniMaxM3VlConfig, settings: ModelConfig) -> WholeImages:
    vision, token = config.vision_config, config.image_token_index
    if isinstance(settings.unchecked("size"), list):  # As published. transformers ignores it.
        settings = settings.replace(size=None)
    size = settings.section("size", is_optional=True)
    return _FencedImages(
        ImageTokens(token, token),
        patch=vision.patch_size,
        merge=vision.spatial_merge_size,
        resampling=resampling(settings, BICUBIC),
        temporal_patch=vision.temporal_patch_size,
        min_pixels=settings.size("min_pixels", size.size("shortest_edge", 56**2)),
        max_pixels=settings.size("max_pixels", size.size("longest_edge", 672**2)),
    )


def _encoder(config: MiniMaxM3VlConfig, weights: Weights, settings: ModelConfig) -> VisionEncoder:
    vision, outputs = config.vision_config, config.text_config.hidden_size
    hidden, patch, tower = vision.hidden_size, vision.patch_size, "vision_tower.vision_model"
    norm = partial(LayerNorm, weights, size=hidden, epsilon=vision.layer_norm_eps)
    # Time, row and column have a run of frequencies each, and the rest of a head does not turn.
    # That rest is shared out between its halves here, since all of a head is paired.
    size = hidden // vision.num_attention_heads
    count = size // 6
    turning, still = 3 * count, size // 2 - 3 * count
    halves = (
        (*range(half * turning, (half + 1) * turning), *range(2 * turning + half, size, 2))
        for half in (0, 1)
    )
    order = tuple(at for half in halves for at in half)
    each = [(vision.rope.rope_theta or 1e4) ** (-at / count) for at in range(count)]
    frequencies = [0.0] * count + each * 2 + [0.0] * still

    def qkv(name: str, part: str, *inputs: int) -> list[Tensor]:
        saved = (Tensor(f"{name}.self_attn.{one}_proj.{part}", (hidden, *inputs)) for one in "qkv")
        *turned, values = (one.split(hidden)[0] for one in saved)
        return [*(replace(one, order=order) for one in turned), values]

    def block(name: str) -> EncoderBlock:
        mlp = f"{name}.mlp.fc1", f"{name}.mlp.fc2", hidden, vision.intermediate_size
        return EncoderBlock(
            attention_norm=norm(f"{name}.layer_norm1"),
            qkv=linear_of(weights, qkv(name, "weight", hidden), qkv(name, "bias")),
            heads=vision.num_attention_heads,
            output=linear(weights, {f"{name}.self_attn.out_proj": hidden}, hidden, bias=True),
            mlp_norm=norm(f"{name}.layer_norm2"),
            mlp=plain_mlp(weights, *mlp, ACTIVATIONS[vision.hidden_act], bias=True),
        )

    def projector(name: str, inputs: int) -> Mlp:
        inner = config.projector_hidden_size
        up = linear(weights, {f"{name}.linear_1": inner}, inputs, bias=True)
        return Mlp(up, Activation.GELU, linear(weights, {f"{name}.linear_2": outputs}, inner, True))

    kernel = hidden, 3, vision.temporal_patch_size, patch, patch
    scaling = PixelScaling.read(settings, CLIP_MEAN, CLIP_DEVIATION)
    patches = PatchEmbedding(weights, f"{tower}.embeddings.patch_embedding", kernel, False, scaling)
    return VisionTransformer(
        _images(config, settings).shape(patches.weight.inputs),
        patches,
        [block(f"{tower}.encoder.layers.{n}") for n in range(vision.num_hidden_layers)],
        projector("multi_modal_projector", hidden),
        projector("patch_merge_mlp", outputs * vision.spatial_merge_size**2),
        outputs,
        frequencies=by_axis(weights, frequencies, [0] * 2 * count + [1] * (count + still), 2),
        first_norm=norm(f"{tower}.pre_layrnorm"),
    )


FAMILY = Family(MiniMaxM3VlConfig, llama_with(_encoder), of_text(MiniMaxM3Head), _images, RENAMES)


def _gguf_vision(vision: VisionHeader, text: Settings) -> Settings:
    own = vision.encoder() | {"spatial_merge_size": vision.keys.size("spatial_merge_size", 2)}
    return {"vision_config": own, "projector_hidden_size": vision.rows("mm.1")}


def _gguf_head_order(size: int) -> list[int]:
    """The converter brings the two halves of each axis together."""
    count = size // 6
    runs = (2 * axis + half for half in range(2) for axis in range(3))
    return [*(run * count + at for run in runs for at in range(count)), *range(6 * count, size)]


GGUF = Projector(
    "minimax_m3_vl",
    _gguf_vision,
    {"image_token_index": "]<]image[>["},
    names={r"patch_merge_mlp\.linear_(\d)": r"mm.merger.fc\1"},
    head_order=_gguf_head_order,
)
