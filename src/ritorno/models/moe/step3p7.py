"""Step 3.7: Step 3.5, and an encoder whose patches two convolutions thin out."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from ritorno.checkpoint.gguf.architecture import Projector
from ritorno.checkpoint.gguf.header import Settings, VisionHeader
from ritorno.checkpoint.model_config import Config, Count, ModelConfig, Positive, Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.core.errors import CheckpointError
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import (
    ACTIVATIONS,
    ActivationName,
    Layers,
    TurningEncoderConfig,
    respelled,
    text_settings,
)
from ritorno.layers.image_processor import (
    BILINEAR,
    ImageProcessor,
    ImageTokens,
    Layout,
    Sides,
    require_room,
    require_side,
    resampling,
    tiles_of,
)
from ritorno.layers.language_model import LanguageModel
from ritorno.layers.linear import linear, linear_of
from ritorno.layers.mlp import plain_mlp
from ritorno.layers.norms import LayerNorm
from ritorno.layers.rope import patch_frequencies
from ritorno.layers.row_maps import (
    NO_ROW,
    Grid,
    RowMap,
    counting,
    patch_places,
)
from ritorno.layers.vision import (
    CLIP_DEVIATION,
    CLIP_MEAN,
    EncoderBlock,
    EncoderInputs,
    EncoderShape,
    LearnedPositions,
    PatchEmbedding,
    PatchSide,
    PixelScaling,
    require_heads,
    scaled,
    turning_halves,
)
from ritorno.models.dense.llama import Llama, llama_with
from ritorno.models.family import Family, of_text
from ritorno.models.moe.step3p5 import RENAMES, StepConfig, mtp_head

if TYPE_CHECKING:
    from PIL.Image import Image

_MERGE = 4  # Each convolution halves a side.
_TAPS = 9
_THIN_PIXELS, _THIN_RATIO = 32, 4


class _VisionConfig(TurningEncoderConfig):
    hidden_size: Size = 1536
    num_hidden_layers: Layers = 47
    num_attention_heads: Size = 16
    mlp_ratio: Positive = 8960 / 1536
    hidden_act: ActivationName = "quick_gelu"
    layer_norm_eps: Positive = 1e-5
    image_size: Size = 728
    patch_size: PatchSide = 14
    use_cls_token: Literal[False] = False
    use_ln_post: Literal[False] = False
    use_ln_pre: Literal[True] = True
    use_abs_posemb: Literal[True] = True
    use_rope2d: Literal[True] = True

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        keys = {"num_hidden_layers": "layers", "num_attention_heads": "heads"}
        return super().respell(respelled(given, hidden_size="width", **keys))

    def check(self) -> None:
        require_heads(self, "num_attention_heads", self.hidden_size, multiple=4)
        side = self.patch_size * _MERGE
        self.require(self.image_size % side == 0, "image_size", f"a token's side is {side}")


class Step37Config(Config):
    text_config: StepConfig
    vision_config: _VisionConfig
    has_encoder: bool
    projector_bias: bool = False
    image_token_id: Count = 151_679

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        has_encoder = given.has("vision_config")
        return given.replace(text_config=text_settings(given), has_encoder=has_encoder)


@dataclass(frozen=True)
class _Windows(ImageProcessor):
    """A large or long image is cut into square windows. All of it follows as a larger square."""

    side: int
    window_side: int
    longest_edge: int

    def layout(self, size: Sides, options: Mapping[str, Any], most_tokens: int) -> Layout:
        is_thin = min(size) < _THIN_PIXELS and max(size) > _THIN_RATIO * min(size)
        scale = min(self.longest_edge / max(size), 1)
        own = max(int(size[0] * scale), 1), max(int(size[1] * scale), 1)
        whole = (max(own), max(own)) if is_thin else own
        window = self._window(whole)
        columns, rows = (_windows_along(length, window) for length in whole)
        cropped = (
            columns * window if whole[0] >= window else whole[0],
            rows * window if whole[1] >= window else whole[1],
        )
        small, large = ((one // self.token_side) ** 2 for one in (self.window_side, self.side))
        require_room(max(small, large), most_tokens)

        def text(token: str) -> str:
            line = f"<patch_start>{token * small}<patch_end>" * columns
            return "<patch_newline>".join([line] * rows) + f"<im_start>{token * large}<im_end>"

        def cut(image: "Image") -> list["Image"]:
            if is_thin:  # Black makes it a square.
                image = image.resize(own, self.resampling).crop((0, 0, *whole))
            tile = min(window, cropped[0]), min(window, cropped[1])
            windows = tiles_of(image.resize(cropped, self.resampling), tile) if window else []
            return [
                *(one.resize((self.window_side,) * 2, self.resampling) for one in windows),
                image.resize(whole, self.resampling).resize((self.side,) * 2, self.resampling),
            ]

        return Layout(text, columns * rows * small + large, own, cut)

    def _window(self, size: Sides) -> int:
        """Return the side of a window, or 0 for none."""
        short, long = sorted(size)
        if long <= self.side:
            return short if long > 1.5 * short else 0
        return min(short, self.window_side) if long > 4 * short else self.window_side


def _windows_along(length: int, window: int) -> int:
    """A rest of over a fifth of a window makes one more."""
    return max(length // window + (length % window > 0.2 * window), 1) if window else 0


def _images(config: Step37Config, settings: ModelConfig) -> _Windows | None:
    if not config.has_encoder:
        return None
    vision, window = config.vision_config, settings.size("patch_size", 504)
    require_side(settings, vision.image_size)
    if window % (side := vision.patch_size * _MERGE):
        raise CheckpointError(f"the processor's patch_size cannot be {window}: a token's is {side}")
    return _Windows(
        ImageTokens(config.image_token_id, config.image_token_id),
        patch=vision.patch_size,
        merge=_MERGE,
        resampling=resampling(settings, BILINEAR),
        side=vision.image_size,
        window_side=window,
        longest_edge=settings.size("max_image_size", 3024),
    )


def _taps(grid: Grid, merge: int, patches: Iterable[tuple[int, int]]) -> list[int]:
    """List what a kernel of 3 by 3 reads at every other place. A token has `merge` places on a
    side, and `patches` has the place of each row."""
    row_at = {place: row for row, place in enumerate(patches)}
    centres = (range(0, count * merge, 2) for count in grid)
    reads = itertools.product(*centres, (-1, 0, 1), (-1, 0, 1))
    return [row_at.get((y + down, x + across), NO_ROW) for y, x, down, across in reads]


def _first_taps(grid: Grid) -> list[int]:
    return _taps(grid, _MERGE, patch_places(grid, _MERGE))


def _second_taps(grid: Grid) -> list[int]:
    return _taps(grid, 2, patch_places((2 * grid[0], 2 * grid[1]), 1))


_MAPS = {
    "first_taps": RowMap(_first_taps, 4 * _TAPS, source=(_MERGE**2, 0)),
    "halved": counting(4),
    "second_taps": RowMap(_second_taps, _TAPS, source=(4, 0)),
}


class _Convolution:
    """It doubles the channels."""

    def __init__(self, weights: Weights, name: str, inputs: int) -> None:
        shape, length = (2 * inputs, inputs, 3, 3), inputs * _TAPS
        kernel = Tensor(f"{name}.weight", shape, row_length=length, taps=_TAPS)
        self._product = linear_of(weights, [kernel], [Tensor(f"{name}.bias", (2 * inputs,))])
        self._zeros = weights.activations([0] * inputs)

    def __call__(self, ops: Ops, source: Buffer, taps: Buffer, outputs: Buffer) -> Buffer:
        gathered = ops.gather(source, taps, otherwise=self._zeros)
        return self._product(ops, gathered.joined(_TAPS, outputs.live))


class _Encoder:
    def __init__(self, config: Step37Config, weights: Weights, settings: ModelConfig) -> None:
        vision, images, tower = config.vision_config, _images(config, settings), "vision_model"
        hidden, patch, heads = vision.hidden_size, vision.patch_size, vision.num_attention_heads
        side = vision.image_size // patch
        assert images
        most = (max(images.side, images.window_side) // images.token_side) ** 2
        self.outputs = config.text_config.hidden_size
        self.shape = EncoderShape(
            3 * patch**2,
            _MERGE,
            max_pixels=most,
            most_tokens=most,
            positions=LearnedPositions.BILINEAR,
            table_side=side,
            maps=_MAPS,
        )
        scaling = PixelScaling.read(settings, CLIP_MEAN, CLIP_DEVIATION)
        kernel = hidden, 3, patch, patch
        self._patches = PatchEmbedding(weights, f"{tower}.conv1", kernel, False, scaling)
        self._table = weights.vector(Tensor(f"{tower}.positional_embedding", (side**2, hidden)))
        self._norm = LayerNorm(weights, f"{tower}.ln_pre", hidden, vision.layer_norm_eps)
        theta = vision.rope.rope_theta or 1e4
        self._frequencies = patch_frequencies(weights, hidden // heads, theta, axes=(1, 0))
        self._blocks = [
            _block(vision, weights, f"{tower}.transformer.resblocks.{layer}")
            for layer in range(vision.num_hidden_layers)
        ]
        self._first = _Convolution(weights, f"{tower}.vit_downsampler1", hidden)
        self._second = _Convolution(weights, f"{tower}.vit_downsampler2", 2 * hidden)
        projector = {"vit_large_projector": self.outputs}
        self._projector = linear(weights, projector, 4 * hidden, config.projector_bias)

    def forward(self, ops: Ops, inputs: EncoderInputs) -> Buffer:
        angles, maps = ops.rope_angles(inputs.patch_positions, self._frequencies, 1), inputs.maps
        hidden = inputs.add_positions(ops, self._patches(ops, inputs.pixels), self._table)
        hidden = self._norm(ops, hidden)
        for block in self._blocks:
            hidden = block(ops, hidden, inputs.item_offsets, angles)
        hidden = self._first(ops, hidden, maps["first_taps"], maps["halved"])
        return self._projector(ops, self._second(ops, hidden, maps["second_taps"], inputs.tokens))


def _block(config: _VisionConfig, weights: Weights, name: str) -> EncoderBlock:
    hidden, heads = config.hidden_size, config.num_attention_heads
    norm = partial(LayerNorm, weights, size=hidden, epsilon=config.layer_norm_eps)

    def qkv(part: str, *inputs: int) -> list[Tensor]:
        whole = Tensor(f"{name}.attn.in_proj_{part}", (3 * hidden, *inputs))
        return turning_halves(whole.split(hidden, hidden, hidden), hidden // heads)

    sizes = hidden, int(hidden * config.mlp_ratio), ACTIVATIONS[config.hidden_act]
    mlp = plain_mlp(weights, f"{name}.mlp.c_fc", f"{name}.mlp.c_proj", *sizes, bias=True)
    output = linear(weights, {f"{name}.attn.out_proj": hidden}, hidden, bias=True)
    first, second = (weights.vector(Tensor(f"{name}.ls_{n}.gamma", (hidden,))) for n in (1, 2))
    return EncoderBlock(
        attention_norm=norm(f"{name}.ln_1"),
        qkv=linear_of(weights, qkv("weight", hidden), qkv("bias")),
        heads=heads,
        output=scaled(output, first),
        mlp_norm=norm(f"{name}.ln_2"),
        mlp=scaled(mlp, second),
    )


def _model(config: Step37Config, blueprint: Blueprint) -> LanguageModel:
    if config.has_encoder:
        return llama_with(_Encoder)(config, blueprint)
    return Llama(config.text_config, blueprint)


FAMILY = Family(Step37Config, _model, of_text(mtp_head), _images, RENAMES)


def _gguf_vision(vision: VisionHeader, text: Settings) -> Settings:
    return {"vision_config": vision.encoder() | {"mlp_ratio": vision.mlp_ratio()}}


GGUF = Projector(
    "step3p7",
    _gguf_vision,
    {"image_token_id": "<im_patch>"},
    names={
        r"(ln|ls)_(\d)": r"\1\2",
        r"attn\.in_proj": "attn_qkv",
        r"mlp\.c_fc": "ffn_up",
        r"mlp\.c_proj": "ffn_down",
        r".*conv1": "v.patch_embd",
        r".*positional_embedding": "v.position_embd",
        r".*downsampler1": "mm.0",
        r".*downsampler2": "mm.1",
        "vit_large_projector": "mm.model.fc",
    },
    image_settings=lambda vision: {"max_image_size": vision.keys.values.get("preproc_image_size")},
)
