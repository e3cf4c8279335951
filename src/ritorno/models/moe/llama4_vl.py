"""Llama 4 with its encoder, which takes square tiles and has a class token."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from msgspec import Meta

from ritorno.checkpoint.gguf.architecture import Projector
from ritorno.checkpoint.gguf.header import Settings, VisionHeader
from ritorno.checkpoint.model_config import Config, Count, ModelConfig, Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.launch import Activation
from ritorno.layers.class_tokens import ClassTokens
from ritorno.layers.configs import Layers, TurningEncoderConfig, text_settings
from ritorno.layers.image_processor import (
    BILINEAR,
    ImageProcessor,
    ImageTokens,
    Layout,
    Sides,
    TileCount,
    grids_of,
    require_side,
    resampling,
    tiles_of,
)
from ritorno.layers.linear import exact_linear, linear, linear_of
from ritorno.layers.mlp import plain_mlp
from ritorno.layers.norms import LayerNorm
from ritorno.layers.rope import patch_frequencies
from ritorno.layers.vision import (
    HALF,
    EncoderBlock,
    EncoderShape,
    PatchEmbedding,
    PatchSide,
    PixelScaling,
    VisionEncoder,
    VisionTransformer,
    activating,
    in_turn,
    require_heads,
    turning_halves,
)
from ritorno.models.dense.llama import llama_with
from ritorno.models.family import Family
from ritorno.models.gemma.gemma3 import LLAVA_NAMES
from ritorno.models.moe.llama4 import Llama4Config

if TYPE_CHECKING:
    from PIL.Image import Image

_MARKER = "<|image|>"
_EPSILON = 1e-5  # Whatever the config says.


class _VisionConfig(TurningEncoderConfig):
    hidden_size: Size = 768
    intermediate_size: Size = 5632
    num_hidden_layers: Layers = 34
    num_attention_heads: Size = 16
    hidden_act: Literal["gelu"] = "gelu"
    image_size: Size = 448
    patch_size: PatchSide = 14
    pixel_shuffle_ratio: Annotated[float, Meta(ge=1 / 64, le=1)] = 0.5
    projector_input_dim: Size = 4096
    projector_output_dim: Size = 4096
    multi_modal_projector_bias: Literal[False] = False

    @property
    def merge(self) -> int:
        return round(1 / self.pixel_shuffle_ratio)

    def check(self) -> None:
        require_heads(self, "num_attention_heads", self.hidden_size, multiple=4)
        side = self.patch_size * self.merge
        self.require(self.image_size % side == 0, "image_size", f"a token's side is {side}")


class Llama4VlConfig(Config):
    text_config: Llama4Config
    vision_config: _VisionConfig
    image_token_index: Count = 200_092
    boi_token_index: Count = 200_080
    eoi_token_index: Count = 200_081

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        return given.replace(text_config=text_settings(given))


@dataclass(frozen=True)
class _Canvas(ImageProcessor):
    """An image keeps its shape on a black canvas of tiles. If there are several, all of it is one
    more tile."""

    option_types: ClassVar[Mapping[str, Any]] = {
        "max_patches": TileCount,
        "resize_to_max_canvas": bool,
    }

    side: int
    most_tiles: int
    fills_canvas: bool

    def layout(self, size: Sides, options: Mapping[str, Any], most_tokens: int) -> Layout:
        side, fills = self.side, options.get("resize_to_max_canvas", self.fills_canvas)
        columns, rows = self._grid(size, options.get("max_patches", self.most_tiles), fills)
        canvas = room = columns * side, rows * side
        if not fills:  # It is enlarged only as far as one tile.
            room = min(max(size[0], side), canvas[0]), min(max(size[1], side), canvas[1])
        resized, has_tiles = _fitted(size, room), columns * rows > 1
        tile_tokens = (side // self.token_side) ** 2

        def text(token: str) -> str:
            tile = token * tile_tokens
            line = "<|tile_x_separator|>".join([tile] * columns) + "<|tile_y_separator|>"
            return line * rows * has_tiles + _MARKER + tile

        def cut(image: "Image") -> list["Image"]:
            padded = image.resize(resized, self.resampling).crop((0, 0, *canvas))
            whole = [image.resize((side, side), self.resampling)] if has_tiles else []
            return tiles_of(padded, (side, side)) + whole

        tokens = (columns * rows + has_tiles) * tile_tokens
        return Layout(text, tokens, (max(resized[0], side), max(resized[1], side)), cut)

    def _grid(self, size: Sides, most_tiles: int, fills: bool) -> tuple[int, int]:
        """Of the canvases that suit it equally well, the smallest wins."""
        scales = {
            (columns, rows): min(columns * self.side / size[0], rows * self.side / size[1])
            for columns, rows in grids_of(1, most_tiles)
        }
        enlarging = [scale for scale in scales.values() if scale >= 1]
        best = min(enlarging) if enlarging and not fills else max(scales.values())
        return next(grid for grid, scale in scales.items() if scale == best)


def _fitted(size: Sides, room: Sides) -> Sides:
    across, down = room[0] / size[0], room[1] / size[1]
    if across < down:
        return room[0], max(min(int(size[1] * across), room[1]), 1)
    return max(min(int(size[0] * down), room[0]), 1), room[1]


def _images(config: Llama4VlConfig, settings: ModelConfig) -> _Canvas:
    vision, fences = config.vision_config, (config.boi_token_index, config.eoi_token_index)
    require_side(settings, vision.image_size)
    return _Canvas(
        ImageTokens(config.image_token_index, _MARKER, fences),
        patch=vision.patch_size,
        merge=vision.merge,
        resampling=resampling(settings, BILINEAR),
        side=vision.image_size,
        most_tiles=settings.get("max_patches", TileCount, 16),
        fills_canvas=settings.flag("resize_to_max_canvas"),
    )


def _encoder(config: Llama4VlConfig, weights: Weights, settings: ModelConfig) -> VisionEncoder:
    vision, outputs, tower = config.vision_config, config.text_config.hidden_size, "vision_model"
    hidden, heads, merge = vision.hidden_size, vision.num_attention_heads, vision.merge
    patches, values = (vision.image_size // vision.patch_size) ** 2, 3 * vision.patch_size**2
    norm = partial(LayerNorm, weights, size=hidden, epsilon=_EPSILON)

    def qkv(name: str, part: str, *inputs: int) -> list[Tensor]:
        saved = [Tensor(f"{name}.self_attn.{one}_proj.{part}", (hidden, *inputs)) for one in "qkv"]
        return turning_halves(saved, hidden // heads)

    def block(name: str) -> EncoderBlock:
        mlp = f"{name}.mlp.fc1", f"{name}.mlp.fc2", hidden, vision.intermediate_size
        return EncoderBlock(
            attention_norm=norm(f"{name}.input_layernorm"),
            qkv=linear_of(weights, qkv(name, "weight", hidden), qkv(name, "bias")),
            heads=heads,
            output=linear(weights, {f"{name}.self_attn.o_proj": hidden}, hidden, bias=True),
            mlp_norm=norm(f"{name}.post_attention_layernorm"),
            mlp=plain_mlp(weights, *mlp, Activation.GELU, bias=True),
        )

    adapter, inner, width = (
        f"{tower}.vision_adapter.mlp",
        vision.projector_input_dim,
        vision.projector_output_dim,
    )
    merger = in_turn(
        linear(weights, {f"{adapter}.fc1": inner}, hidden * merge**2),
        activating(Activation.GELU),
        linear(weights, {f"{adapter}.fc2": width}, inner),
        activating(Activation.GELU),
        linear(weights, {"multi_modal_projector.linear_1": outputs}, width),
    )
    table = Tensor(f"{tower}.positional_embedding_vlm", (patches + 1, hidden))
    of_patches, of_class = table.split(patches, 1)
    learned = exact_linear(weights, Tensor(f"{tower}.class_embedding", (hidden,))).weight
    classes = ClassTokens(learned, 1, merge, weights.vector(of_class))
    scaling = PixelScaling.read(settings, HALF, HALF)
    theta = vision.rope.rope_theta or 1e4
    return VisionTransformer(
        EncoderShape(values, merge, tile_tokens=patches // merge**2, maps=classes.maps()),
        PatchEmbedding(
            weights, f"{tower}.patch_embedding.linear", (hidden, values), False, scaling
        ),
        [block(f"{tower}.model.layers.{layer}") for layer in range(vision.num_hidden_layers)],
        norm(f"{tower}.layernorm_post"),
        merger,
        outputs,
        exact_linear(weights, of_patches).weight,
        patch_frequencies(weights, hidden // heads, theta, axes=(1, 0)),
        first_norm=norm(f"{tower}.layernorm_pre"),
        class_tokens=classes,
    )


FAMILY = Family(Llama4VlConfig, llama_with(_encoder), images=_images, renames=LLAVA_NAMES)


def _gguf_vision(vision: VisionHeader, text: Settings) -> Settings:
    own = {
        "pixel_shuffle_ratio": 1 / vision.keys.size("projector.scale_factor"),
        "projector_input_dim": vision.rows("mm.model.mlp.1"),
        "projector_output_dim": vision.rows("mm.model.mlp.2"),
    }
    return {"vision_config": vision.encoder() | own}


GGUF = Projector(
    "llama4",
    _gguf_vision,
    {
        "image_token_index": "<|patch|>",
        "boi_token_index": "<|image_start|>",
        "eoi_token_index": "<|image_end|>",
    },
    names={
        "post_attention_layernorm": "ln2 attn_post_norm",
        r".*positional_embedding_vlm": "v.position_embd",
        r".*class_embedding": "v.class_embd",
        r".*vision_adapter\.mlp\.fc(\d)": r"mm.model.mlp.\1",
        r"multi_modal_projector\.linear_1": "mm.model.fc",
    },
)
