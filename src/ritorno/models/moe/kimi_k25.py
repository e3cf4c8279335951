"""Kimi K2.5 to K2.7: Kimi K2, and the MoonViT encoder."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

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
    RopeConfig,
    respelled,
    rope_settings,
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
from ritorno.layers.linear import linear, linear_of
from ritorno.layers.mlp import Mlp, plain_mlp
from ritorno.layers.norms import LayerNorm
from ritorno.layers.rope import by_axis
from ritorno.layers.vision import (
    HALF,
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
    turning_halves,
)
from ritorno.models.dense.llama import (
    llama_with,
)
from ritorno.models.family import Family
from ritorno.models.gemma.gemma3 import LLAVA_NAMES
from ritorno.models.moe.deepseek_v3 import DeepseekConfig

if TYPE_CHECKING:
    from PIL.Image import Image


_EPSILON = 1e-5


class _VisionConfig(Config):
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    num_hidden_layers: Layers = 27
    num_attention_heads: Size = 16
    hidden_act: ActivationName = "gelu_pytorch_tanh"
    patch_size: PatchSide = 14
    merge_kernel_size: tuple[Size, Size] = (2, 2)
    pos_emb_height: Size = 64
    pos_emb_width: Size = 64
    mm_projector_type: Literal["patchmerger"] = "patchmerger"
    rope: RopeConfig

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        sizes = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
        published = {key: f"vt_{key}" for key in sizes}
        published |= {key: f"init_{key}" for key in ("pos_emb_height", "pos_emb_width")}
        return respelled(given, **published).replace(
            rope=rope_settings(given).replace(rope_type=None)
        )

    def check(self) -> None:
        require_heads(self, "num_attention_heads", self.hidden_size, multiple=4)
        side = self.pos_emb_height
        self.require(self.pos_emb_width == side, "pos_emb_width", f"pos_emb_height is {side}")
        self.require(
            len({*self.merge_kernel_size}) == 1, "merge_kernel_size", "it must be a square"
        )


class KimiK25Config(Config):
    text_config: DeepseekConfig
    vision_config: _VisionConfig
    image_token_id: Count = 163_605
    projection_layer_norm_eps: Positive = 1e-5

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        epsilon = given.section("vision_config", is_optional=True).unchecked("projector_ln_eps")
        given = respelled(given, image_token_id="media_placeholder_token_id")
        return with_defaults(given, projection_layer_norm_eps=epsilon).replace(
            text_config=text_settings(given)
        )


@dataclass(frozen=True)
class Padded(ImageProcessor):
    """An image is one item. It is never enlarged, and black fills its last tokens."""

    most_patches: int
    most_side_patches: int

    def layout(self, size: Sides, options: Mapping[str, Any], most_tokens: int) -> Layout:
        edge, side = self.most_side_patches * self.patch, self.token_side
        patches = math.prod(max(one // self.patch, 1) for one in size)
        scale = min(1, math.sqrt(self.most_patches / patches), edge / max(size))
        width, height = (min(max(int(one * scale), 1), edge) for one in size)
        box = 0, 0, width + -width % side, height + -height % side
        require_room(tokens := box[2] * box[3] // side**2, most_tokens)

        def cut(image: "Image") -> list["Image"]:
            return [image.resize((width, height), self.resampling).crop(box)]

        return Layout(lambda token: token * tokens, tokens, (width, height), cut)


def _published(settings: ModelConfig) -> ModelConfig:
    own = settings.section("media_proc_cfg") if settings.has("media_proc_cfg") else settings
    side = settings.section("size", is_optional=True).unchecked("max_height")
    return with_defaults(respelled(own, max_patches="in_patch_limit"), patch_limit_on_one_side=side)


def _images(config: KimiK25Config, settings: ModelConfig) -> Padded:
    vision, settings = config.vision_config, _published(settings)
    return Padded(
        ImageTokens(config.image_token_id, config.image_token_id),
        patch=vision.patch_size,
        merge=vision.merge_kernel_size[0],
        resampling=resampling(settings, BICUBIC),
        most_patches=settings.size("max_patches", 16_384),
        most_side_patches=settings.size("patch_limit_on_one_side", 512),
    )


def _encoder(config: KimiK25Config, weights: Weights, settings: ModelConfig) -> VisionEncoder:
    vision, images, outputs = (
        config.vision_config,
        _images(config, settings),
        config.text_config.hidden_size,
    )
    hidden, patch, side = vision.hidden_size, vision.patch_size, vision.pos_emb_height
    size, merged = hidden // vision.num_attention_heads, hidden * images.merge**2
    norm = partial(LayerNorm, weights, size=hidden, epsilon=_EPSILON)

    def qkv(name: str, *inputs: int) -> list[Tensor]:
        return turning_halves(Tensor(name, (3 * hidden, *inputs)).split(*[hidden] * 3), size)

    def block(name: str) -> EncoderBlock:
        mlp = f"{name}.mlp.fc0", f"{name}.mlp.fc1", hidden, vision.intermediate_size
        return EncoderBlock(
            attention_norm=norm(f"{name}.norm0"),
            qkv=linear_of(weights, qkv(f"{name}.wqkv.weight", hidden), qkv(f"{name}.wqkv.bias")),
            heads=vision.num_attention_heads,
            output=linear(weights, {f"{name}.wo": hidden}, hidden, bias=True),
            mlp_norm=norm(f"{name}.norm1"),
            mlp=plain_mlp(weights, *mlp, ACTIVATIONS[vision.hidden_act], bias=True),
        )

    theta, count = vision.rope.rope_theta or 1e4, size // 4
    frequencies = [theta ** (-(at // 2) / count) for at in range(2 * count)]
    scaling, embedding = (
        PixelScaling.read(_published(settings), HALF, HALF),
        "vision_tower.patch_embed",
    )
    shape = EncoderShape(
        3 * patch**2,
        images.merge,
        token_pixels=images.merge**2,
        max_pixels=images.most_patches,
        positions=LearnedPositions.BICUBIC,
        table_side=side,
    )
    return VisionTransformer(
        shape,
        PatchEmbedding(weights, f"{embedding}.proj", (hidden, 3, patch, patch), True, scaling),
        [block(f"vision_tower.encoder.blocks.{n}") for n in range(vision.num_hidden_layers)],
        in_turn(
            norm("vision_tower.encoder.final_layernorm"),
            LayerNorm(weights, "mm_projector.pre_norm", hidden, config.projection_layer_norm_eps),
        ),
        Mlp(
            linear(weights, {"mm_projector.proj.0": merged}, merged, bias=True),
            Activation.GELU,
            linear(weights, {"mm_projector.proj.2": outputs}, merged, bias=True),
        ),
        outputs,
        weights.vector(Tensor(f"{embedding}.pos_emb.weight", (side, side, hidden))),
        by_axis(weights, frequencies, [1, 0] * count, 2),
    )


_SAVED_BY_TRANSFORMERS = [
    (".layers.", ".blocks."),
    ("mm_projector.", "model.mm_projector."),
    ("vision_tower.patch_embed.", "vision_tower.encoder.patch_embed."),
]
_RENAMES = [*LLAVA_NAMES, *_SAVED_BY_TRANSFORMERS]
FAMILY = Family(KimiK25Config, llama_with(_encoder), images=_images, renames=_RENAMES)


def _gguf_vision(vision: VisionHeader, text: Settings) -> Settings:
    side, merge = vision.table_side(), vision.keys.size("projector.scale_factor", 2)
    own = vision.encoder() | {"pos_emb_height": side, "pos_emb_width": side}
    return {
        "vision_config": own | {"merge_kernel_size": [merge, merge]},
        "projection_layer_norm_eps": own["layer_norm_eps"],
    }


def _gguf_images(vision: VisionHeader) -> Settings:
    area = vision.keys.size("patch_size") ** 2
    return {"max_patches": vision.keys.size("image_max_pixels", 16_384 * area) // area}


def _gguf_head_order(size: int) -> list[int]:
    """Pairs take turns by axis as it is published. The converter gives each axis a half."""
    return [at // 2 % 2 * size // 2 + at // 4 * 2 + at % 2 for at in range(size)]


GGUF = Projector(
    "kimi_k25",
    _gguf_vision,
    {"image_token_id": "<|media_pad|>"},
    names={
        "norm0": "ln1",
        "norm1": "ln2",
        "wqkv": "attn_qkv",
        "wo": "attn_out",
        r"mlp\.fc0": "ffn_up",
        r"mlp\.fc1": "ffn_down",
        r".*pos_emb": "v.position_embd",
        r"mm_projector\.proj\.0": "mm.1",
        r"mm_projector\.proj\.2": "mm.2",
    },
    image_settings=_gguf_images,
    head_order=_gguf_head_order,
)
