"""Muse Glimmer's encoder, which mostly attends in windows."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from ritorno.checkpoint.gguf.architecture import Projector
from ritorno.checkpoint.gguf.header import Settings, VisionHeader
from ritorno.checkpoint.model_config import Config, Count, ModelConfig, Positive, Size
from ritorno.checkpoint.tensors import Tensor, evens_first
from ritorno.checkpoint.weights import Weights
from ritorno.layers.configs import (
    ACTIVATIONS,
    ActivationName,
    Layers,
    TurningEncoderConfig,
)
from ritorno.layers.image_processor import (
    LANCZOS,
    ImageProcessor,
    ImageTokens,
    Layout,
    Sides,
    require_room,
    resampling,
)
from ritorno.layers.linear import exact_linear, linear, linear_of
from ritorno.layers.mlp import plain_mlp
from ritorno.layers.norms import LayerNorm
from ritorno.layers.rope import patch_frequencies
from ritorno.layers.vision import (
    HALF,
    EncoderBlock,
    EncoderShape,
    LearnedPositions,
    PatchSide,
    PixelScaling,
    VisionEncoder,
    VisionTransformer,
    activating,
    by_channel,
    in_turn,
    require_heads,
)

_BLOCK_EPSILON = 1e-5
_FENCES = "<|image_start|>", "<|image_end|>"


class _VisionConfig(TurningEncoderConfig):
    hidden_size: Size = 1536
    intermediate_size: Size = 8960
    num_hidden_layers: Layers = 50
    num_attention_heads: Size = 16
    hidden_act: ActivationName = "gelu"
    layer_norm_eps: Positive = 1e-5
    layer_types: tuple[Literal["full_attention", "window_attention"], ...] = ()
    patch_size: PatchSide = 14
    patch_temporal: PatchSide = 2
    merge_size: Size = 2
    pos_emb_height: Size = 32
    pos_emb_width: Size = 32

    def check(self) -> None:
        require_heads(self, "num_attention_heads", self.hidden_size, multiple=4)
        side, layers = self.pos_emb_height, self.num_hidden_layers
        self.require(self.pos_emb_width == side, "pos_emb_width", f"pos_emb_height is {side}")
        self.require(side % self.merge_size == 0, "merge_size", f"a window's side is {side}")
        self.require(
            len(self.layer_types) in (0, layers), "layer_types", f"there are {layers} layers"
        )

    def is_windowed(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "window_attention"
        return (layer + 1) % 4 > 0 and layer + 1 < self.num_hidden_layers


@dataclass(frozen=True)
class NearestShapes(ImageProcessor):
    """An image is one item, with its sides rounded up or down, as keeps its shape best."""

    option_types: ClassVar[Mapping[str, Any]] = {"max_image_tokens": Size}

    max_image_tokens: int

    def layout(self, size: Sides, options: Mapping[str, Any], most_tokens: int) -> Layout:
        most, (width, height) = options.get("max_image_tokens", self.max_image_tokens), size
        rows, columns = height / self.token_side, width / self.token_side
        if rows * columns > most:
            rows = (most / (ratio := columns / rows)) ** 0.5
            columns = rows * ratio
        # Ties go as they do in transformers, by the order of this set.
        near = {*itertools.product(*((math.floor(one), math.ceil(one)) for one in (rows, columns)))}
        grids = [(down, across) for down, across in near if 0 < down * across <= most]
        usual = max(round(rows), 1), max(round(columns), 1)
        rows, columns = min(
            grids, key=lambda one: abs(one[0] / one[1] - height / width), default=usual
        )
        require_room(rows * columns, most_tokens)
        whole = self.as_one_item(columns, rows)
        return replace(whole, arrange=lambda text: text.join(_FENCES))


class MuseWrapper(Config):
    has_encoder: bool
    vision_config: _VisionConfig
    image_token_id: Count = 200_092
    projector_hidden_size: Size = 4096
    projector_hidden_act: ActivationName = "gelu"

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        return given.replace(has_encoder=given.has("vision_config"))

    def images(self, settings: ModelConfig) -> NearestShapes:
        return NearestShapes(
            ImageTokens(self.image_token_id, self.image_token_id),
            patch=self.vision_config.patch_size,
            merge=self.vision_config.merge_size,
            resampling=resampling(settings, LANCZOS),
            max_image_tokens=settings.size("max_image_tokens", 4096),
        )

    def encoder(self, weights: Weights, settings: ModelConfig, outputs: int) -> VisionEncoder:
        """Its outputs are not normalised, since the language model does that to every token."""
        vision, images, tower = self.vision_config, self.images(settings), "model.vision_tower"
        hidden, merge, side = vision.hidden_size, vision.merge_size, vision.pos_emb_height

        def block(layer: int) -> EncoderBlock:
            name = f"{tower}.layers.{layer}"
            mlp = f"{name}.mlp.fc1", f"{name}.mlp.fc2", hidden, vision.intermediate_size
            return EncoderBlock(
                attention_norm=LayerNorm(weights, f"{name}.norm1", hidden, _BLOCK_EPSILON),
                qkv=linear(
                    weights, {f"{name}.attn.{one}_proj": hidden for one in "qkv"}, hidden, True
                ),
                heads=vision.num_attention_heads,
                output=linear(weights, {f"{name}.attn.proj": hidden}, hidden, bias=True),
                mlp_norm=LayerNorm(weights, f"{name}.norm2", hidden, _BLOCK_EPSILON),
                mlp=plain_mlp(weights, *mlp, ACTIVATIONS[vision.hidden_act], bias=True),
                windowed=vision.is_windowed(layer),
            )

        area, frames, embedder = (
            vision.patch_size**2,
            vision.patch_temporal,
            f"{tower}.patch_embedder",
        )
        colours = [colour for colour in range(3) for _ in range(area)]
        patches = in_turn(
            PixelScaling.read(settings, HALF, HALF).layer(weights, colours),
            lambda ops, pixels: ops.repeat(pixels, frames),
            exact_linear(
                weights, Tensor(f"{embedder}.patch_embedding.weight", (hidden, frames * 3 * area))
            ),
        )
        inner, activate = (
            self.projector_hidden_size,
            activating(ACTIVATIONS[self.projector_hidden_act]),
        )
        merger = in_turn(
            linear_of(weights, [by_channel("model.vision_adapter.fc1", inner, hidden, merge)]),
            activate,
            linear(weights, {"model.vision_adapter.fc2": inner}, inner),
            activate,
            linear(weights, {"model.vision_projection": outputs}, inner),
        )
        shape = EncoderShape(
            3 * area,
            merge,
            window_side=side // merge,
            max_pixels=images.max_image_tokens,
            positions=LearnedPositions.ACROSS,
            table_side=side,
        )
        size, theta = hidden // vision.num_attention_heads, vision.rope.rope_theta or 1e4
        return VisionTransformer(
            shape,
            patches,
            [*map(block, range(vision.num_hidden_layers))],
            LayerNorm(weights, f"{tower}.ln_post", hidden, vision.layer_norm_eps),
            merger,
            outputs,
            weights.vector(
                Tensor(f"{embedder}.position_embedding_table.weight", (side**2, hidden))
            ),
            patch_frequencies(weights, size, theta, axes=(1, 0)),
            first_norm=LayerNorm(weights, f"{tower}.ln_pre", hidden, vision.layer_norm_eps),
        )


def _gguf_vision(vision: VisionHeader, text: Settings) -> Settings:
    side, merge = vision.table_side(), vision.keys.size("spatial_merge_size")
    # The converter adds up the products of a patch's frames, which are all the same.
    own = {"pos_emb_height": side, "pos_emb_width": side, "merge_size": merge, "patch_temporal": 1}
    return {"vision_config": vision.encoder() | own, "projector_hidden_size": vision.rows("mm.0")}


GGUF = Projector(
    "muse_glimmer",
    _gguf_vision,
    {"image_token_id": "<|patch|>"},
    names={r".*adapter\.fc1": "mm.0", r".*adapter\.fc2": "mm.1", r".*vision_projection": "mm.2"},
    head_order=evens_first,
)
