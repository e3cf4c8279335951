"""LFM2-VL: LFM2, and a SigLIP 2 encoder that takes an image whole or in tiles."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from msgspec import Meta

from ritorno.checkpoint.gguf.architecture import Projector
from ritorno.checkpoint.gguf.header import Settings, VisionHeader
from ritorno.checkpoint.model_config import Config, Count, ModelConfig, Positive, Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.core.errors import CheckpointError
from ritorno.layers.configs import (
    ACTIVATIONS,
    ActivationName,
    respelled,
    text_settings,
)
from ritorno.layers.image_processor import (
    BICUBIC,
    BILINEAR,
    LANCZOS,
    ImageProcessor,
    ImageTokens,
    Layout,
    Sides,
    TileCount,
    closest_grid,
    require_room,
    resampling,
    tiles_of,
)
from ritorno.layers.linear import Layer, linear
from ritorno.layers.mlp import Mlp
from ritorno.layers.norms import LayerNorm
from ritorno.layers.siglip import SiglipConfig, siglip_blocks
from ritorno.layers.vision import (
    HALF,
    EncoderShape,
    LearnedPositions,
    PixelScaling,
    VisionEncoder,
    VisionTransformer,
    in_turn,
)
from ritorno.models.dense.llama import llama_with
from ritorno.models.family import Family
from ritorno.models.hybrid.lfm2 import RENAMES, Lfm, Lfm2Config

if TYPE_CHECKING:
    from PIL.Image import Image


_PROJECTOR_EPSILON = 1e-5
_FENCES, _THUMBNAIL = ("<|image_start|>", "<|image_end|>"), "<|img_thumbnail|>"
_USUAL = {
    "do_image_splitting": True,
    "use_thumbnail": True,
    "min_tiles": 2,
    "max_tiles": 10,
    "min_image_tokens": 64,
    "max_image_tokens": 256,
    "max_pixels_tolerance": 2.0,
}


class _TextConfig(Lfm2Config):
    model_type: Literal["lfm2"] = "lfm2"


class _VisionConfig(SiglipConfig):
    num_patches: Annotated[int, Meta(ge=1, le=1024)] = 256

    def check(self) -> None:
        super().check()
        is_square = math.isqrt(self.num_patches) ** 2 == self.num_patches
        self.require(is_square, "num_patches", "it must be a square")


class Lfm2VlConfig(Config):
    text_config: _TextConfig
    vision_config: _VisionConfig
    image_token_id: Count = 396
    downsample_factor: Size = 2
    projector_hidden_size: Size = 2560
    projector_hidden_act: ActivationName = "gelu"
    projector_bias: bool = True
    projector_use_layernorm: bool = True
    vision_feature_layer: Literal[-1] = -1

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        given = respelled(given, tie_word_embeddings="tie_embedding")
        return given.replace(text_config=text_settings(given, is_tied=True))


@dataclass(frozen=True)
class TilesIfLarge(ImageProcessor):
    """A small image is one item. A large one is square tiles, and then all of it is one more."""

    option_types: ClassVar[Mapping[str, Any]] = {
        **dict.fromkeys(("do_image_splitting", "use_thumbnail"), bool),
        **dict.fromkeys(("min_tiles", "max_tiles"), TileCount),
        **dict.fromkeys(("min_image_tokens", "max_image_tokens"), Size),
        "max_pixels_tolerance": Positive,
    }
    is_colour_last = True

    tile: int
    defaults: Mapping[str, Any]

    def layout(self, size: Sides, options: Mapping[str, Any], most_tokens: int) -> Layout:
        options, side, tile = {**self.defaults, **options}, self.token_side, self.tile
        whole = self.as_one_item(*self._whole_grid(size, options))
        require_room(whole.tokens, most_tokens)
        area = math.prod(max(self.patch, round(one / side) * side) for one in size)
        is_large = area > options["max_image_tokens"] * side**2 * options["max_pixels_tolerance"]
        if not (is_large and options["do_image_splitting"] and options["max_tiles"] > 1):
            return replace(whole, arrange=lambda text: text.join(_FENCES))
        columns, rows = closest_grid(size, tile, options["min_tiles"], options["max_tiles"])
        places, resized = (
            [*itertools.product(range(rows), range(columns))],
            (columns * tile, rows * tile),
        )
        has_thumbnail, tile_tokens = (
            options["use_thumbnail"] and len(places) > 1,
            (tile // side) ** 2,
        )
        require_room(tile_tokens, most_tokens)

        def text(token: str) -> str:
            names = [
                f"<|img_row_{row + 1}_col_{at + 1}|>" * (len(places) > 1) for row, at in places
            ]
            tiles = "".join(name + token * tile_tokens for name in names)
            return (tiles + (_THUMBNAIL + whole.text(token)) * has_thumbnail).join(_FENCES)

        def cut(image: "Image") -> list["Image"]:
            tiles = tiles_of(image.resize(resized, self.resampling), (tile, tile))
            return tiles + (whole.cut(image) if has_thumbnail else [])

        return Layout(text, len(places) * tile_tokens + whole.tokens * has_thumbnail, resized, cut)

    def _whole_grid(self, size: Sides, options: Mapping[str, Any]) -> list[int]:
        side, area = self.token_side, math.prod(size)
        least, most = (options[f"{end}_image_tokens"] * side**2 for end in ("min", "max"))
        grid = [max(round(one / side), 1) for one in size]
        if math.prod(grid) * side**2 > most:
            return [max(math.floor(one / math.sqrt(area / most) / side), 1) for one in size]
        if math.prod(grid) * side**2 < least:
            return [math.ceil(one * math.sqrt(least / area) / side) for one in size]
        return grid


def _images(config: Lfm2VlConfig, settings: ModelConfig) -> TilesIfLarge:
    patch, merge, tile = (
        config.vision_config.patch_size,
        config.downsample_factor,
        settings.size("tile_size", 512),
    )
    if tile % (patch * merge):
        raise CheckpointError(f"tile_size cannot be {tile}: a token's side is {patch * merge}")
    types = TilesIfLarge.option_types
    defaults = {key: settings.get(key, types[key], value) for key, value in _USUAL.items()}
    tokens = ImageTokens(config.image_token_id, config.image_token_id)
    return TilesIfLarge(tokens, patch, merge, resampling(settings, BILINEAR), tile, defaults)


def _encoder(config: Lfm2VlConfig, weights: Weights, settings: ModelConfig) -> VisionEncoder:
    vision, images, outputs = (
        config.vision_config,
        _images(config, settings),
        config.text_config.hidden_size,
    )
    tower, name = "model.vision_tower.vision_model", "model.multi_modal_projector"
    hidden, values, inner = (
        vision.hidden_size,
        3 * vision.patch_size**2,
        config.projector_hidden_size,
    )
    with weights.exactly():
        embed = linear(weights, {f"{tower}.embeddings.patch_embedding": hidden}, values, bias=True)
    scale = PixelScaling.read(settings, HALF, HALF).layer(weights, [0, 1, 2] * (values // 3))
    merged, bias = hidden * images.merge**2, config.projector_bias
    merger: Layer = Mlp(
        linear(weights, {f"{name}.linear_1": inner}, merged, bias),
        ACTIVATIONS[config.projector_hidden_act],
        linear(weights, {f"{name}.linear_2": outputs}, inner, bias),
    )
    if config.projector_use_layernorm:
        merger = in_turn(
            LayerNorm(weights, f"{name}.layer_norm", merged, _PROJECTOR_EPSILON), merger
        )
    shape = EncoderShape(
        values,
        images.merge,
        max_pixels=max(
            images.defaults["max_image_tokens"], (images.tile // images.token_side) ** 2
        ),
        positions=LearnedPositions.SMOOTHED,
        table_side=math.isqrt(vision.num_patches),
    )
    return VisionTransformer(
        shape,
        in_turn(scale, embed),
        siglip_blocks(weights, tower, vision),
        LayerNorm(weights, f"{tower}.post_layernorm", hidden, vision.layer_norm_eps),
        merger,
        outputs,
        weights.vector(
            Tensor(f"{tower}.embeddings.position_embedding.weight", (vision.num_patches, hidden))
        ),
    )


_RENAMES = [*RENAMES, (".vision_model.", "."), ("model.", "model.language_model.")]
FAMILY = Family(Lfm2VlConfig, llama_with(_encoder, Lfm), images=_images, renames=_RENAMES)


def _gguf_vision(vision: VisionHeader, text: Settings) -> Settings:
    return {
        "vision_config": vision.encoder() | {"num_patches": vision.rows("v.position_embd")},
        "downsample_factor": vision.keys.size("projector.scale_factor", 2),
        "projector_hidden_size": vision.rows("mm.1"),
        "projector_bias": vision.file.has(r"^mm\.1\.bias"),
        "projector_use_layernorm": vision.file.has(r"^mm\.input_norm"),
    }


def _gguf_images(vision: VisionHeader) -> Settings:
    keys, ways = vision.keys, {"lanczos": LANCZOS, "bilinear": BILINEAR, "bicubic": BICUBIC}
    own = "min_tiles", "max_tiles", "tile_size", "max_pixels_tolerance"
    way = keys.get("image_resize_algo", Literal["lanczos", "bilinear", "bicubic"], "bilinear")
    return {key: keys.values.get(f"preproc_{key}") for key in own} | {"resample": ways[way]}


GGUF = Projector(
    "lfm2_vl",
    _gguf_vision,
    {"image_token_id": "<image>"},
    image_settings=_gguf_images,
    is_colour_last=True,
)
