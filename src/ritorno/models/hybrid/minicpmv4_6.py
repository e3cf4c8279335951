"""MiniCPM-V 4.6: Qwen3.5, and a SigLIP encoder that merges its patches after a few blocks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from ritorno.checkpoint.gguf.architecture import Projector
from ritorno.checkpoint.gguf.header import Settings, VisionHeader
from ritorno.checkpoint.model_config import Config, Count, ModelConfig
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import Activation
from ritorno.ir.ops import Ops
from ritorno.layers.configs import (
    text_settings,
)
from ritorno.layers.image_processor import (
    BICUBIC,
    ImageProcessor,
    ImageTokens,
    Layout,
    Sides,
    TileCount,
    grids_of,
    require_room,
    resampling,
    tiles_of,
)
from ritorno.layers.linear import Layer, linear
from ritorno.layers.mlp import Mlp
from ritorno.layers.norms import LayerNorm
from ritorno.layers.row_maps import (
    Grid,
    RowMap,
    counting,
    item_offsets,
    patch_places,
)
from ritorno.layers.siglip import SiglipConfig, siglip, siglip_attention
from ritorno.layers.vision import (
    EncoderInputs,
    EncoderShape,
    LearnedPositions,
    in_turn,
)
from ritorno.models.dense.llama import llama_with
from ritorno.models.family import Family, of_text
from ritorno.models.qwen.qwen3_5 import Qwen35, Qwen35Config, mtp_head

if TYPE_CHECKING:
    from PIL.Image import Image

_MERGE = 4  # Two on a side within the encoder, and two again after it.
_MERGER_EPSILON = 1e-6


class MiniCpmVConfig(Config):
    text_config: Qwen35Config
    vision_config: SiglipConfig
    image_token_id: Count
    insert_layer_id: Count = 6
    downsample_mode: Literal["16x"] = "16x"
    merge_kernel_size: tuple[Literal[2], Literal[2]] = (2, 2)
    window_kernel_size: tuple[Literal[2], Literal[2]] = (2, 2)
    merger_times: Literal[1] = 1

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        window = given.section("vision_config", is_optional=True).unchecked("window_kernel_size")
        return given.replace(text_config=text_settings(given), window_kernel_size=window)

    def check(self) -> None:
        layers = self.vision_config.num_hidden_layers
        self.require(self.insert_layer_id < layers, "insert_layer_id", f"there are {layers} blocks")


@dataclass(frozen=True)
class _Slices(ImageProcessor):
    """All of an image comes first, at about the usual area. A larger one then comes in slices of
    that area each."""

    option_types: ClassVar[Mapping[str, Any]] = {
        "max_slice_nums": TileCount,
        "slice_mode": bool,
        "use_image_id": bool,
    }

    usual_side: int
    defaults: Mapping[str, Any]

    def label(self, number: int, options: Mapping[str, Any]) -> str:
        return f"<image_id>{number}</image_id>" * bool({**self.defaults, **options}["use_image_id"])

    def layout(self, size: Sides, options: Mapping[str, Any], most_tokens: int) -> Layout:
        options, area = {**self.defaults, **options}, self.token_side**2
        grid = self._grid(size, options["max_slice_nums"]) if options["slice_mode"] else None
        whole, (columns, rows) = self._usual_size(*size), grid or (0, 0)
        piece = whole
        if grid:
            even = (max(round(size[at] / grid[at]), 1) for at in (0, 1))
            piece = self._usual_size(*even)
        large, small = math.prod(whole) // area, math.prod(piece) // area
        require_room(max(large, small), most_tokens)
        sliced = piece[0] * columns, piece[1] * rows

        def text(token: str) -> str:
            lines = [f"<slice>{token * small}</slice>" * columns] * rows
            return f"<image>{token * large}</image>" + "\n".join(lines)

        def cut(image: "Image") -> list["Image"]:
            slices = tiles_of(image.resize(sliced, self.resampling), piece) if grid else []
            return [image.resize(whole, self.resampling), *slices]

        return Layout(text, large + columns * rows * small, sliced if grid else whole, cut)

    def _usual_size(self, width: int, height: int) -> Sides:
        aspect, side = width / height, self.token_side
        height = int(self.usual_side / math.sqrt(aspect))
        width = int(height * aspect)
        return max(round(width / side), 1) * side, max(round(height / side), 1) * side

    def _grid(self, size: Sides, most: int) -> tuple[int, int] | None:
        """Return the columns and rows nearest its shape, of about as many slices as it fills."""
        if (count := min(math.ceil(math.prod(size) / self.usual_side**2), most)) <= 1:
            return None
        shape = math.log(size[0] / size[1])
        grids = grids_of(max(count - 1, 2), min(count + 1, most))
        return min(grids, key=lambda one: (abs(shape - math.log(one[0] / one[1])), -one[1]))


def _images(config: MiniCpmVConfig, settings: ModelConfig) -> _Slices:
    usual = {"max_slice_nums": 9, "slice_mode": True, "use_image_id": True}
    settings.get("downsample_mode", Literal["16x"], "16x")
    return _Slices(
        ImageTokens(config.image_token_id, config.image_token_id),
        patch=config.vision_config.patch_size,
        merge=_MERGE,
        resampling=resampling(settings, BICUBIC),
        usual_side=settings.size("scale_resolution", 448),
        defaults={key: settings.get(key, _Slices.option_types[key], usual[key]) for key in usual},
    )


def _by_window(grid: Grid) -> list[int]:
    """A window is a quarter of a token's patches."""
    within = [row * _MERGE + column for row, column in patch_places((2, 2), 2)]
    return [token * _MERGE**2 + at for token in range(math.prod(grid)) for at in within]


_MAPS = {
    "by_window": RowMap(_by_window, _MERGE**2, source=(_MERGE**2, 0)),
    "windows": counting(4),
    "each_window": RowMap(lambda grid: [4] * (4 * math.prod(grid)), 4, are_lengths=True),
    "merged_offsets": item_offsets(4),
}


class _WindowMerger:
    def __init__(self, config: SiglipConfig, weights: Weights, name: str) -> None:
        hidden, inner, epsilon = config.hidden_size, config.intermediate_size, config.layer_norm_eps
        self._heads = config.num_attention_heads
        self._norm = LayerNorm(weights, f"{name}.layer_norm1", hidden, epsilon)
        self._qkv, self._output = siglip_attention(weights, name, hidden)
        self._merge = _merger(
            weights, name, 4 * hidden, 4 * inner, hidden, Activation.GELU_TANH, epsilon
        )

    def __call__(self, ops: Ops, hidden: Buffer, maps: Mapping[str, Buffer]) -> Buffer:
        hidden = ops.gather(hidden, maps["by_window"])
        projected, precision = self._qkv(ops, self._norm(ops, hidden)), self._qkv.weight.dtype
        attended = ops.segment_attention(
            projected, None, maps["each_window"], self._heads, precision
        )
        windows = ops.add(hidden, self._output(ops, attended)).joined(4, maps["windows"].live)
        return ops.add(self._merge(ops, windows), ops.scale(ops.sum_groups(windows, 4), 1 / 4))


def _merger(
    weights: Weights,
    name: str,
    inputs: int,
    inner: int,
    outputs: int,
    activation: Activation,
    epsilon: float,
) -> Layer:
    up = linear(weights, {f"{name}.linear_1": inner}, inputs, bias=True)
    down = linear(weights, {f"{name}.linear_2": outputs}, inner, bias=True)
    return in_turn(
        LayerNorm(weights, f"{name}.pre_norm", inputs, epsilon), Mlp(up, activation, down)
    )


class _Encoder:
    def __init__(self, config: MiniCpmVConfig, weights: Weights, settings: ModelConfig) -> None:
        vision, images, name = config.vision_config, _images(config, settings), "model.vision_tower"
        self.outputs, merged = config.text_config.hidden_size, 4 * vision.hidden_size
        self.shape = EncoderShape(
            3 * vision.patch_size**2,
            _MERGE,
            token_pixels=images.token_side**2,
            max_pixels=2 * images.usual_side**2,  # Rounding may add to a long image's area.
            positions=LearnedPositions.NEAREST,
            table_side=vision.side_patches,
            maps=_MAPS,
        )
        sizes = merged, merged, self.outputs
        merger = _merger(weights, "model.merger.mlp.0", *sizes, Activation.GELU, _MERGER_EPSILON)
        self._tower = siglip(weights, name, vision, settings, self.shape, merger, self.outputs)
        self._window_merger = _WindowMerger(vision, weights, f"{name}.vit_merger")
        self._early_blocks = config.insert_layer_id + 1

    def forward(self, ops: Ops, inputs: EncoderInputs) -> Buffer:
        tower = self._tower
        assert tower.position_table
        hidden = inputs.add_positions(ops, tower.patches(ops, inputs.pixels), tower.position_table)
        for block in tower.blocks[: self._early_blocks]:
            hidden = block(ops, hidden, inputs.item_offsets)
        hidden = self._window_merger(ops, hidden, inputs.maps)
        for block in tower.blocks[self._early_blocks :]:
            hidden = block(ops, hidden, inputs.maps["merged_offsets"])
        return tower.merger(ops, inputs.by_token(tower.norm(ops, hidden)))


_RENAMES = [("model.", "model.language_model.")]
FAMILY = Family(MiniCpmVConfig, llama_with(_Encoder, Qwen35), of_text(mtp_head), _images, _RENAMES)


def _gguf_vision(vision: VisionHeader, text: Settings) -> Settings:
    own = vision.encoder()
    (layer,) = vision.keys.get("wa_layer_indexes", tuple[Count], (6,))
    own["image_size"] = vision.table_side() * own["patch_size"]
    return {"vision_config": own, "insert_layer_id": layer}


def _gguf_images(vision: VisionHeader) -> Settings:
    keys = vision.keys.values
    return {
        "scale_resolution": keys.get("image_size"),
        "max_slice_nums": keys.get("max_slice_nums"),
    }


GGUF = Projector(
    "minicpmv4_6",
    _gguf_vision,
    {"image_token_id": "<|image_pad|>"},
    needed_tensor=r"^v\.vit_merger",
    names={
        r".*vit_merger\.layer_norm1": "v.vit_merger.ln1",
        r".*vit_merger\.self_attn\.(\w+)_proj": r"v.vit_merger.attn_\1",
        r".*vit_merger\.pre_norm": "v.vit_merger.ds_ln",
        r".*vit_merger\.linear_1": "v.vit_merger.ds_ffn_up",
        r".*vit_merger\.linear_2": "v.vit_merger.ds_ffn_down",
        r"model\.merger\.mlp\.0\.pre_norm": "mm.input_norm",
        r"model\.merger\.mlp\.0\.linear_1": "mm.up",
        r"model\.merger\.mlp\.0\.linear_2": "mm.down",
    },
    image_settings=_gguf_images,
)
