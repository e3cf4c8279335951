"""Nemotron 3 Omni's text and images: Nemotron-H, and the RADIO encoder over whole images."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal

from msgspec import Meta

from ritorno.checkpoint.gguf.architecture import Projector
from ritorno.checkpoint.gguf.header import Settings, VisionHeader
from ritorno.checkpoint.model_config import Config, Count, ModelConfig, Positive, Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.launch import Activation
from ritorno.layers.class_tokens import ClassTokens
from ritorno.layers.configs import (
    ACTIVATIONS,
    ActivationName,
    Layers,
    text_settings,
    with_defaults,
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
from ritorno.layers.linear import Layer, exact_linear, linear
from ritorno.layers.mlp import Mlp, plain_mlp
from ritorno.layers.norms import LayerNorm, RmsNorm
from ritorno.layers.vision import (
    CLIP_DEVIATION,
    CLIP_MEAN,
    EncoderBlock,
    EncoderShape,
    LearnedPositions,
    PatchEmbedding,
    PatchSide,
    PixelScaling,
    VisionEncoder,
    VisionTransformer,
    in_turn,
    require_heads,
    scaled,
)
from ritorno.models.dense.llama import llama_with
from ritorno.models.family import Family, of_text
from ritorno.models.hybrid import nemotron_h
from ritorno.models.hybrid.mamba2 import MixerStack

_PROJECTOR_EPSILON = 1e-5
_FINAL_NORM = "vision_projector.vision_final_layernorm"  # Nano has none.
_FENCED = "<img>{}</img>"


class _RadioConfig(Config):
    hidden_size: Size = 1280
    num_hidden_layers: Layers = 32
    num_attention_heads: Size = 16
    mlp_ratio: Positive = 4
    hidden_act: ActivationName = "gelu"
    layer_norm_eps: Positive = 1e-6
    qkv_bias: bool = True
    use_swiglu_ffn: Literal[False] = False
    layerscale_value: float = 1
    patch_size: PatchSide = 16
    max_img_size: Size = 2048
    num_cls_tokens: Annotated[int, Meta(ge=1, le=64)] = 3
    num_registers: Annotated[int, Meta(ge=0, le=64)] = 7

    def check(self) -> None:
        require_heads(self, "num_attention_heads", self.hidden_size)


class NemotronOmniConfig(Config):
    text_config: nemotron_h.NemotronConfig
    vision_config: _RadioConfig
    image_token_id: Count
    downsample_ratio: Annotated[float, Meta(ge=1 / 64, le=1)] = 0.5
    projector_hidden_size: Size = 4096
    ps_version: Literal["v2"] = "v2"

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        given = with_defaults(given, image_token_id=given.unchecked("img_context_token_id"))
        return given.replace(text_config=text_settings(given))

    @property
    def merge(self) -> int:
        return round(1 / self.downsample_ratio)


@dataclass(frozen=True)
class _WithinBudget(ImageProcessor):
    """An image is one item, which keeps its size if that is between two numbers of patches."""

    least_patches: int
    most_patches: int

    def layout(self, size: Sides, options: Mapping[str, Any], most_tokens: int) -> Layout:
        least, most, merge = self.least_patches, self.most_patches, self.merge
        grid = [round(length / self.patch + 0.5) for length in size]
        factor = min(math.sqrt(most / math.prod(grid)), 1)
        grid = [max(math.floor(factor * count), 1) for count in grid]
        if math.prod(grid) < least < most:
            factor = math.sqrt(least / math.prod(grid))
            grid = [math.ceil(factor * count) for count in grid]
        for axis in (1, 0):  # Each side is rounded up to whole tokens if that fits, or else down.
            larger = grid[axis] + -grid[axis] % merge
            fits = larger * grid[1 - axis] <= most
            grid[axis] = larger if fits else max(grid[axis] - grid[axis] % merge, merge)
        layout = self.as_one_item(grid[0] // merge, grid[1] // merge)
        require_room(layout.tokens, most_tokens)
        return replace(layout, arrange=_FENCED.format)


def _images(config: NemotronOmniConfig, settings: ModelConfig) -> _WithinBudget:
    least = settings.size("min_num_patches", 1024)
    most = (settings.size("max_model_len", 16_384) - 4) * config.merge**2
    most = min(most, settings.get("max_num_patches", Count, 13_312) or most)
    return _WithinBudget(
        ImageTokens(config.image_token_id, config.image_token_id),
        patch=config.vision_config.patch_size,
        merge=config.merge,
        resampling=resampling(settings, BICUBIC),
        least_patches=least,
        most_patches=max(most, least),
    )


def _block(config: _RadioConfig, weights: Weights, name: str) -> EncoderBlock:
    hidden = config.hidden_size
    norm = partial(LayerNorm, weights, size=hidden, epsilon=config.layer_norm_eps)

    def with_scale(layer: Layer, number: int) -> Layer:
        """Some checkpoints have none."""
        if weights.has(saved := f"{name}.layer_scale{number}.lambda1"):
            return scaled(layer, weights.vector(Tensor(saved, (hidden,))))
        return lambda ops, source: ops.scale(layer(ops, source), config.layerscale_value)

    qkv = {f"{name}.attn.qkv": 3 * hidden}
    if not weights.has(f"{name}.attn.qkv.weight"):
        qkv = {f"{name}.attention.attention.{part}": hidden for part in ("query", "key", "value")}
    sizes = hidden, int(hidden * config.mlp_ratio), ACTIVATIONS[config.hidden_act]
    mlp = plain_mlp(weights, f"{name}.mlp.fc1", f"{name}.mlp.fc2", *sizes, bias=True)
    return EncoderBlock(
        attention_norm=norm(f"{name}.norm1"),
        qkv=linear(weights, qkv, hidden, config.qkv_bias),
        heads=config.num_attention_heads,
        output=with_scale(linear(weights, {f"{name}.attn.proj": hidden}, hidden, bias=True), 1),
        mlp_norm=norm(f"{name}.norm2"),
        mlp=with_scale(mlp, 2),
    )


def _encoder(config: NemotronOmniConfig, weights: Weights, settings: ModelConfig) -> VisionEncoder:
    vision, outputs, merge = config.vision_config, config.text_config.hidden_size, config.merge
    hidden, values, inner = (
        vision.hidden_size,
        3 * vision.patch_size**2,
        config.projector_hidden_size,
    )
    tower, side = "vision_model.radio_model.model", vision.max_img_size // vision.patch_size
    inputs, count = f"{tower}.patch_generator", vision.num_cls_tokens + vision.num_registers
    learned = exact_linear(weights, Tensor(f"{inputs}.cls_token.token", (count, hidden))).weight
    classes = ClassTokens(learned, count, merge)
    shape = EncoderShape(
        values,
        merge,
        token_pixels=merge**2,
        max_pixels=_images(config, settings).most_patches,
        positions=LearnedPositions.CROPPED,
        table_side=side,
        maps=classes.maps(),
    )
    colours = {
        "image_mean": settings.unchecked("norm_mean"),
        "image_std": settings.unchecked("norm_std"),
    }
    scaling = PixelScaling.read(with_defaults(settings, **colours), CLIP_MEAN, CLIP_DEVIATION)
    norm = in_turn()
    if weights.has(f"{_FINAL_NORM}.weight"):
        norm = LayerNorm(weights, _FINAL_NORM, hidden, vision.layer_norm_eps)
    merged = hidden * merge**2
    up, down = (
        linear(weights, {"mlp1.1": inner}, merged),
        linear(weights, {"mlp1.3": outputs}, inner),
    )
    return VisionTransformer(
        shape,
        PatchEmbedding(weights, f"{inputs}.embedder", (hidden, values), False, scaling),
        [_block(vision, weights, f"{tower}.blocks.{n}") for n in range(vision.num_hidden_layers)],
        norm,
        in_turn(
            RmsNorm(weights, "mlp1.0", merged, _PROJECTOR_EPSILON),
            Mlp(up, Activation.RELU_SQUARED, down),
        ),
        outputs,
        weights.vector(Tensor(f"{inputs}.pos_embed", (1, side**2, hidden))),
        class_tokens=classes,
    )


_LATER_NAMES = [  # Those of Super, where Nano has RADIO's own.
    ("radio_model.model.blocks.", "encoder.layer."),
    (".attn.proj.", ".attention.output.dense."),
    *(
        (f"radio_model.model.patch_generator.{ours}", f"embeddings.{theirs}")
        for ours, theirs in {
            "cls_token.token": "cls_register_token",
            "embedder": "patch_projection",
            "pos_embed": "position_embedding",
        }.items()
    ),
    *(
        (f"mlp1.{number}.", f"vision_projector.mlp1.{name}.")
        for number, name in {0: "norm", 1: "linear1", 3: "linear2"}.items()
    ),
]
_RENAMES = [*nemotron_h.FAMILY.renames, *_LATER_NAMES, ("", "language_model.")]
FAMILY = Family(
    NemotronOmniConfig,
    llama_with(_encoder, MixerStack),
    of_text(nemotron_h.mtp_head),
    _images,
    _RENAMES,
)


def _gguf_vision(vision: VisionHeader, text: Settings) -> Settings:
    own = vision.encoder()
    own |= {
        "mlp_ratio": vision.mlp_ratio(),
        "max_img_size": vision.table_side() * own["patch_size"],
        "num_cls_tokens": vision.file.tensor("v.class_embd").rows,
        "num_registers": 0,
    }
    return {
        "vision_config": own,
        "downsample_ratio": 1 / vision.keys.size("projector.scale_factor"),
        "projector_hidden_size": vision.rows("mm.model.mlp.1"),
    }


def _gguf_images(vision: VisionHeader) -> Settings:
    size, ends = vision.keys.size, ("min", "max")
    area = size("patch_size") ** 2
    return {f"{end}_num_patches": size(f"image_{end}_pixels") // area for end in ends}


GGUF = Projector(
    "nemotron_h_omni",
    _gguf_vision,
    {"image_token_id": "<image>"},
    names={
        r"layer_scale(\d)\.lambda1": r"ls\1",
        r".*cls_token\.token": "v.class_embd",
        r".*embedder": "v.patch_embd",
        r"mlp1\.(\d)": r"mm.model.mlp.\1",
    },
    image_settings=_gguf_images,
)
