"""InternVL: Qwen or Llama, and an encoder over square tiles."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from msgspec import Meta

from ritorno.checkpoint.gguf.architecture import Projector
from ritorno.checkpoint.gguf.header import Settings, VisionHeader
from ritorno.checkpoint.model_config import Config, Count, ModelConfig, Positive, Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.core.errors import CheckpointError
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.layers.class_tokens import ClassTokens
from ritorno.layers.configs import (
    ACTIVATIONS,
    ActivationName,
    Layers,
    respelled,
    text_settings,
    with_defaults,
)
from ritorno.layers.image_processor import (
    BICUBIC,
    ImageProcessor,
    ImageTokens,
    Layout,
    Sides,
    TileCount,
    closest_grid,
    require_side,
    resampling,
    tiles_of,
)
from ritorno.layers.linear import Layer, exact_linear, linear
from ritorno.layers.mlp import plain_mlp
from ritorno.layers.norms import LayerNorm, RmsNorm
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
    in_turn,
    require_heads,
    scaled,
)
from ritorno.models.dense.llama import LlamaCloneConfig, LlamaConfig, llama_with
from ritorno.models.family import Family
from ritorno.models.gemma.gemma3 import WITH_TOWER
from ritorno.models.qwen.qwen2 import Qwen2Config
from ritorno.models.qwen.qwen3 import Qwen3Config
from ritorno.models.qwen.qwen3_moe import Qwen3MoeConfig

if TYPE_CHECKING:
    from PIL.Image import Image

_LANGUAGE_MODELS: dict[str, type[LlamaCloneConfig]] = {
    "llama": LlamaConfig,
    "qwen2": Qwen2Config,
    "qwen3": Qwen3Config,
    "qwen3_moe": Qwen3MoeConfig,
}
_QK_EPSILON, _PROJECTOR_EPSILON = 1e-6, 1e-5
_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_ORIGINAL_TOKENS = ImageTokens("<IMG_CONTEXT>", "<image>")


class _VisionConfig(Config):
    hidden_size: Size = 1024
    intermediate_size: Size = 4096
    num_hidden_layers: Layers = 24
    num_attention_heads: Size = 16
    hidden_act: ActivationName = "gelu"
    attention_bias: bool = False
    use_qk_norm: bool = False
    norm_type: Literal["layer_norm", "rms_norm"] = "layer_norm"
    layer_norm_eps: Positive = 1e-6
    image_size: Size = 448
    patch_size: PatchSide = 14
    use_absolute_position_embeddings: Literal[True] = True
    use_mean_pooling: bool = True
    """If not, a norm follows the last block."""
    use_moe: Literal[False] = False

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        given = respelled(given, attention_bias="qkv_bias", use_qk_norm="qk_normalization")
        for key in ("image_size", "patch_size"):
            if (
                isinstance(sides := given.unchecked(key), list)
                and sides
                and sides == [sides[0]] * 2
            ):
                given = given.replace(**{key: sides[0]})
        return given

    def check(self) -> None:
        require_heads(self, "num_attention_heads", self.hidden_size)


class _Wrapping(Config):
    vision_config: _VisionConfig
    image_token_id: Count = 151_667
    downsample_ratio: Annotated[float, Meta(ge=1 / 64, le=1)] = 0.5
    projector_hidden_act: ActivationName = "gelu"
    vision_feature_layer: Literal[-1] = -1
    vision_feature_select_strategy: Literal["default"] = "default"

    @property
    def merge(self) -> int:
        return int(1 / self.downsample_ratio)

    def check(self) -> None:
        vision = self.vision_config
        side = vision.patch_size * self.merge
        vision.require(vision.image_size % side == 0, "image_size", f"a token's side is {side}")


class _OriginalWrapping(_Wrapping):
    """The authors' own layout has no processor, and so its config says how to make tiles."""

    select_layer: Literal[-1] = -1
    ps_version: Literal["v2"]
    dynamic_image_size: bool = False
    use_thumbnail: bool = False
    min_dynamic_patch: TileCount = 1
    max_dynamic_patch: TileCount = 6
    force_image_size: Size | None = None
    pad2square: Literal[False] = False
    use_backbone_lora: Literal[0] = 0
    use_llm_lora: Literal[0] = 0

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        vision = with_defaults(
            given.section("vision_config"), qkv_bias=False, qk_normalization=True
        )
        return given.replace(vision_config=with_defaults(vision, norm_type="rms_norm"))

    def check(self) -> None:
        super().check()
        side = self.vision_config.image_size
        self.require(
            self.force_image_size in (None, side), "force_image_size", f"a tile's is {side}"
        )
        self.require(
            self.use_thumbnail or not self.dynamic_image_size, "use_thumbnail", "tiles need it"
        )


class InternVlConfig(Config):
    text_config: LlamaCloneConfig
    wrapping: _Wrapping

    @classmethod
    def parse(cls, given: ModelConfig) -> Self:
        is_original = given.get("model_type", str) == "internvl_chat"
        text = text_settings(given, is_tied=not is_original)
        if (name := text.get("model_type", str, "qwen2")) not in _LANGUAGE_MODELS:
            raise CheckpointError(
                f"InternVL's language model cannot be {name[:100]!r}, "
                f"only {', '.join(_LANGUAGE_MODELS)}"
            )
        wrapping = (_OriginalWrapping if is_original else _Wrapping).parse(given)
        return cls(text_config=_LANGUAGE_MODELS[name].parse(text), wrapping=wrapping)

    def image_settings(self, saved: ModelConfig) -> ModelConfig:
        if not isinstance(own := self.wrapping, _OriginalWrapping):
            return saved
        tiles = (own.min_dynamic_patch, own.max_dynamic_patch) if own.dynamic_image_size else (1, 1)
        colours = {"image_mean": _IMAGENET_MEAN, "image_std": _IMAGENET_DEVIATION}
        return ModelConfig(colours | {"min_patches": tiles[0], "max_patches": tiles[1]})


@dataclass(frozen=True)
class _Tiles(ImageProcessor):
    """An image is stretched over the grid of tiles nearest its shape. If there are several, all of
    it is one more tile."""

    option_types: ClassVar[Mapping[str, Any]] = {
        "crop_to_patches": bool,
        "min_patches": TileCount,
        "max_patches": TileCount,
    }

    side: int
    least_tiles: int
    most_tiles: int

    def layout(self, size: Sides, options: Mapping[str, Any], most_tokens: int) -> Layout:
        side, most = self.side, options.get("max_patches", self.most_tiles)
        columns, rows = 1, 1
        if options.get("crop_to_patches", True) and most > 1:
            least = options.get("min_patches", self.least_tiles)
            columns, rows = closest_grid(size, side, least, most)
        resized, has_tiles = (columns * side, rows * side), columns * rows > 1
        tokens = (columns * rows + has_tiles) * (side // self.token_side) ** 2

        def cut(image: "Image") -> list["Image"]:
            whole = [image.resize((side, side), self.resampling)] if has_tiles else []
            return tiles_of(image.resize(resized, self.resampling), (side, side)) + whole

        return Layout(lambda token: f"<img>{token * tokens}</img>", tokens, resized, cut)


def _images(config: InternVlConfig, settings: ModelConfig) -> _Tiles:
    """Its processor makes tiles whatever the image processor's crop_to_patches says."""
    vision, token = config.wrapping.vision_config, config.wrapping.image_token_id
    require_side(settings := config.image_settings(settings), vision.image_size)
    is_original = isinstance(config.wrapping, _OriginalWrapping)
    return _Tiles(
        _ORIGINAL_TOKENS if is_original else ImageTokens(token, token),
        patch=vision.patch_size,
        merge=config.wrapping.merge,
        resampling=resampling(settings, BICUBIC),
        side=vision.image_size,
        least_tiles=settings.get("min_patches", TileCount, 1),
        most_tiles=settings.get("max_patches", TileCount, 12),
    )


def _qk_norm(weights: Weights, name: str, hidden: int) -> Layer:
    """Each is over all the heads at once."""
    norms = [RmsNorm(weights, f"{name}.{part}_norm", hidden, _QK_EPSILON) for part in "qk"]

    def run(ops: Ops, qkv: Buffer) -> Buffer:
        queries, keys, values = qkv.split_columns(hidden, hidden, hidden)
        both = ops.concatenate(norms[0](ops, queries), norms[1](ops, keys))
        return ops.concatenate(both, values)

    return run


def _block(config: _VisionConfig, weights: Weights, name: str) -> EncoderBlock:
    hidden, attention = config.hidden_size, f"{name}.attention"
    kind = RmsNorm if config.norm_type == "rms_norm" else LayerNorm
    norm = partial(kind, weights, size=hidden, epsilon=config.layer_norm_eps)
    parts = {f"{attention}.{part}_proj": hidden for part in "qkv"}
    if not weights.has(f"{attention}.q_proj.weight"):
        parts = {f"{attention}.qkv": 3 * hidden}
    output = linear(weights, {f"{attention}.projection_layer": hidden}, hidden, bias=True)
    sizes = hidden, config.intermediate_size, ACTIVATIONS[config.hidden_act]
    mlp = plain_mlp(weights, f"{name}.mlp.fc1", f"{name}.mlp.fc2", *sizes, bias=True)
    first, second = (weights.vector(Tensor(f"{name}.lambda_{n}", (hidden,))) for n in (1, 2))
    return EncoderBlock(
        attention_norm=norm(f"{name}.layernorm_before"),
        qkv=linear(weights, parts, hidden, config.attention_bias),
        heads=config.num_attention_heads,
        output=scaled(output, first),
        mlp_norm=norm(f"{name}.layernorm_after"),
        mlp=scaled(mlp, second),
        qkv_norm=_qk_norm(weights, attention, hidden) if config.use_qk_norm else None,
    )


def _encoder(config: InternVlConfig, weights: Weights, settings: ModelConfig) -> VisionEncoder:
    wrapping, outputs = config.wrapping, config.text_config.hidden_size
    vision, merge, tower = wrapping.vision_config, wrapping.merge, "vision_tower"
    hidden, patch, name = vision.hidden_size, vision.patch_size, "multi_modal_projector"
    patches, merged = (vision.image_size // patch) ** 2, hidden * merge**2
    table = Tensor(f"{tower}.embeddings.position_embeddings", (1, patches + 1, hidden))
    of_class, of_patches = (
        replace(table, kept=rows, period=patches + 1) for rows in (range(1), range(1, patches + 1))
    )
    learned = exact_linear(weights, Tensor(f"{tower}.embeddings.cls_token", (1, 1, hidden))).weight
    classes = ClassTokens(learned, 1, merge, weights.vector(of_class))
    merger = in_turn(
        LayerNorm(weights, f"{name}.layer_norm", merged, _PROJECTOR_EPSILON),
        linear(weights, {f"{name}.linear_1": outputs}, merged, bias=True),
        activating(ACTIVATIONS[wrapping.projector_hidden_act]),
        linear(weights, {f"{name}.linear_2": outputs}, outputs, bias=True),
    )
    norm = in_turn()
    if not vision.use_mean_pooling:
        norm = LayerNorm(weights, f"{tower}.layernorm", hidden, vision.layer_norm_eps)
    embedding, scaling = (
        f"{tower}.embeddings.patch_embeddings.projection",
        PixelScaling.read(config.image_settings(settings), CLIP_MEAN, CLIP_DEVIATION),
    )
    layers = range(vision.num_hidden_layers)
    return VisionTransformer(
        EncoderShape(3 * patch**2, merge, tile_tokens=patches // merge**2, maps=classes.maps()),
        PatchEmbedding(weights, embedding, (hidden, 3, patch, patch), True, scaling),
        [_block(vision, weights, f"{tower}.encoder.layer.{layer}") for layer in layers],
        norm,
        merger,
        outputs,
        exact_linear(weights, of_patches).weight,
        class_tokens=classes,
    )


_ORIGINAL_NAMES = [
    ("vision_tower.encoder.layer.", "vision_model.encoder.layers."),
    (".attention.projection_layer", ".attn.proj"),
    (".attention.", ".attn."),
    (".layernorm_before", ".norm1"),
    (".layernorm_after", ".norm2"),
    (".lambda_", ".ls"),
    *(
        (f"vision_tower.embeddings.{ours}", f"vision_model.embeddings.{theirs}_embedding")
        for ours, theirs in {
            "cls_token": "class",
            "patch_embeddings.projection": "patch",
            "position_embeddings": "position",
        }.items()
    ),
    *(
        (f"multi_modal_projector.{name}", f"mlp1.{number}")
        for number, name in {0: "layer_norm", 1: "linear_1", 3: "linear_2"}.items()
    ),
]
_RENAMES = WITH_TOWER + _ORIGINAL_NAMES
FAMILY = Family(InternVlConfig, llama_with(_encoder), images=_images, renames=_RENAMES)


def _gguf_vision(vision: VisionHeader, text: Settings) -> Settings:
    has = vision.file.has
    own = vision.encoder() | {
        "qkv_bias": has(r"attn_q\.bias"),
        "qk_normalization": has("attn_q_norm"),
        "norm_type": "layer_norm" if has(r"ln1\.bias") else "rms_norm",
        "hidden_act": "silu" if vision.file.metadata.flag("clip.use_silu") else "gelu",
    }
    return {
        "vision_config": own,
        "downsample_ratio": 1 / vision.keys.size("projector.scale_factor"),
        "min_dynamic_patch": vision.keys.size("preproc_min_tiles", 1),
        "max_dynamic_patch": vision.keys.size("preproc_max_tiles", 12),
        "ps_version": "v2",
        **dict.fromkeys(("dynamic_image_size", "use_thumbnail"), True),
    }


GGUF = Projector(
    "internvl_chat",
    _gguf_vision,
    {},
    needed_token="<IMG_CONTEXT>",
    names={
        r"(ls\d)": r"\1",
        r"attn\.([qk]_norm)": r"attn_\1",
        r".*class_embedding": "v.class_embd",
        r"mlp1\.(\d)": r"mm.model.mlp.\1",
    },
)
