"""Gemma 3: a norm on each side of every branch, mostly sliding windows, and a SigLIP encoder."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from msgspec import Meta

from ritorno.checkpoint.gguf.architecture import Architecture, Projector
from ritorno.checkpoint.gguf.header import Header, Settings, VisionHeader
from ritorno.checkpoint.model_config import Config, Count, ModelConfig, Positive, Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import Activation
from ritorno.ir.ops import Ops
from ritorno.layers.attention import Attention, AttentionSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import (
    ACTIVATIONS,
    ActivationName,
    AttentionConfig,
    Layers,
    RopeByKind,
    rope_by_kind,
    text_settings,
)
from ritorno.layers.image_processor import (
    BILINEAR,
    ImageProcessor,
    ImageTokens,
    Layout,
    Sides,
    resampling,
)
from ritorno.layers.language_model import LanguageModel
from ritorno.layers.linear import linear_of
from ritorno.layers.mlp import gated_mlp
from ritorno.layers.norms import RmsNorm
from ritorno.layers.rope import rope_of_kind
from ritorno.layers.siglip import SiglipConfig, siglip
from ritorno.layers.step_inputs import StepInputs
from ritorno.layers.vision import VisionEncoder
from ritorno.models.dense.llama import FeedForward, Mixer
from ritorno.models.family import Family

if TYPE_CHECKING:
    from PIL.Image import Image

KINDS = ("full_attention", "sliding_attention")

_CROPS = "Here is the original image {} and here are some crops to help you see better {}"
"""The wording that the model was trained with, around an image and its crops."""


class GemmaConfig(AttentionConfig):
    """What Gemma 3 and Gemma 4 share."""

    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_attention_heads: Size = 8
    num_key_value_heads: Size = 4
    head_dim: Size = 256
    max_position_embeddings: Size = 131_072
    hidden_activation: ActivationName = "gelu_pytorch_tanh"
    attention_bias: bool = False
    layer_types: tuple[str, ...] | None = None
    sliding_window_pattern: Size = 6
    sliding_window: Size
    final_logit_softcapping: Positive | None = None
    ropes: RopeByKind

    @property
    def activation(self) -> Activation:
        return ACTIVATIONS[self.hidden_activation]

    @property
    def kinds(self) -> list[str]:
        if self.layer_types is not None:
            return self.layer_kinds("layer_types", KINDS)
        layers = range(1, self.num_hidden_layers + 1)
        return [KINDS[layer % self.sliding_window_pattern > 0] for layer in layers]

    def window(self, kind: str) -> int | None:
        return self.sliding_window if kind == "sliding_attention" else None


class _TextConfig(GemmaConfig):
    vocab_size: Size = 262_208
    num_hidden_layers: Layers = 26
    sliding_window: Size = 4096
    query_pre_attn_scalar: Positive = 256
    attn_logit_softcapping: Positive | None = None
    use_bidirectional_attention: bool = False

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        full = {"rope_theta": given.get("rope_theta", Positive, 1e6)}
        sliding = {"rope_theta": given.get("rope_local_base_freq", Positive, 1e4)}
        return given.replace(ropes=rope_by_kind(given, full, sliding))

    def check(self) -> None:
        super().check()
        self.require(
            not self.attn_logit_softcapping, "attn_logit_softcapping", "scores are not capped"
        )
        is_causal = not self.use_bidirectional_attention
        self.require(is_causal, "use_bidirectional_attention", "that is for an embedding model")


class Gemma3Config(Config):
    text_config: _TextConfig
    vision_config: SiglipConfig
    has_encoder: bool
    mm_tokens_per_image: Size = 256
    boi_token_index: Count = 255_999
    eoi_token_index: Count = 256_000
    image_token_index: Count = 262_144

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        text = text_settings(given, is_tied=True)
        return given.replace(text_config=text, has_encoder=given.has("vision_config"))

    @property
    def merge(self) -> int:
        side, patches = math.isqrt(self.mm_tokens_per_image), self.vision_config.side_patches
        is_even = side**2 == self.mm_tokens_per_image and patches and patches % side == 0
        self.require(is_even, "mm_tokens_per_image", f"an image has {patches} patches on a side")
        return patches // side


class SandwichLayer:
    """Its norms multiply by 1 + w."""

    def __init__(
        self,
        weights: Weights,
        name: str,
        config: AttentionConfig,
        attention: Mixer,
        mlp: FeedForward,
        output_epsilon: float,
    ) -> None:
        def norm(part: str, epsilon: float) -> RmsNorm:
            return RmsNorm(weights, f"{name}.{part}_layernorm", config.hidden_size, epsilon, True)

        self._before_attention = norm("input", config.rms_norm_eps)
        self._after_attention = norm("post_attention", output_epsilon)
        self._before_mlp = norm("pre_feedforward", config.rms_norm_eps)
        self._after_mlp = norm("post_feedforward", output_epsilon)
        self._attention, self._mlp = attention, mlp

    def __call__(self, ops: Ops, hidden: Buffer, step: StepInputs, angles: Buffer | None) -> Buffer:
        attended = self._attention(ops, self._before_attention(ops, hidden), step, angles)
        hidden = ops.add(hidden, self._after_attention(ops, attended))
        fed = self._mlp(ops, self._before_mlp(ops, hidden))
        return ops.add(hidden, self._after_mlp(ops, fed))


def _layer(config: _TextConfig, blueprint: Blueprint, name: str, kind: str) -> SandwichLayer:
    weights, hidden = blueprint.weights, config.hidden_size
    spec = AttentionSpec(
        *config.heads,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        window=config.window(kind),
        head_norm_epsilon=config.rms_norm_eps,
        norms="zero-centered",
        scale=config.query_pre_attn_scalar**-0.5,
        sees_whole_images=True,
    )
    attention = Attention(blueprint, f"{name}.self_attn", hidden, spec)
    mlp = gated_mlp(weights, f"{name}.mlp", hidden, config.intermediate_size, config.activation)
    return SandwichLayer(weights, name, config, attention, mlp, config.rms_norm_eps)


class Gemma3(LanguageModel):
    def __init__(self, config: Gemma3Config, blueprint: Blueprint) -> None:
        text, weights = config.text_config, blueprint.weights
        super().__init__(text, blueprint, "model.embed_tokens", rope=None)
        self._ropes = {kind: rope_of_kind(blueprint, text, text.ropes, kind) for kind in text.kinds}
        self._layers = [
            (_layer(text, blueprint, f"model.layers.{layer}", kind), kind)
            for layer, kind in enumerate(text.kinds)
        ]
        self._norm = RmsNorm(weights, "model.norm", self.hidden_size, text.rms_norm_eps, True)
        self._logit_cap = text.final_logit_softcapping
        if config.has_encoder and (settings := blueprint.image_settings):
            with weights.at_least_8_bits():
                self.encoder = _encoder(config, weights, settings)

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        angles = {kind: rope.angles(ops, step) for kind, rope in self._ropes.items()}
        hidden = self.embed(ops, step, math.sqrt(self.hidden_size))
        for layer, kind in self._layers:
            hidden = step.tap(layer(ops, hidden, step, angles[kind]))
        return self._norm(ops, hidden)

    def logits(self, ops: Ops, hidden: Buffer) -> Buffer:
        logits = super().logits(ops, hidden)
        return ops.soft_cap(logits, self._logit_cap) if self._logit_cap else logits


def _encoder(config: Gemma3Config, weights: Weights, settings: ModelConfig) -> VisionEncoder:
    vision, outputs, name = (
        config.vision_config,
        config.text_config.hidden_size,
        "multi_modal_projector",
    )
    shape, hidden = vision.shape(config.merge, is_seen_whole=True), vision.hidden_size
    norm = RmsNorm(weights, f"{name}.mm_soft_emb_norm", hidden, vision.layer_norm_eps, True)
    projection = Tensor(f"{name}.mm_input_projection_weight", (hidden, outputs))
    project = linear_of(weights, [projection.transposed()])

    def merger(ops: Ops, patches: Buffer) -> Buffer:
        count = shape.token_patches
        return project(ops, norm(ops, ops.scale(ops.sum_groups(patches, count), 1 / count)))

    return siglip(weights, "vision_tower.vision_model", vision, settings, shape, merger, outputs)


@dataclass(frozen=True)
class Squares(ImageProcessor):
    """An image is stretched to one square. With pan-and-scan, so is each of a long one's crops."""

    option_types: ClassVar[Mapping[str, Any]] = {
        "do_pan_and_scan": bool,
        "pan_and_scan_min_crop_size": Size,
        "pan_and_scan_max_num_crops": Annotated[int, Meta(ge=1, le=64)],
        "pan_and_scan_min_ratio_to_activate": Positive,
    }

    side: int
    defaults: Mapping[str, Any]

    def layout(self, size: Sides, options: Mapping[str, Any], most_tokens: int) -> Layout:
        whole = self.as_one_item(self.side // self.token_side, self.side // self.token_side)
        if not (boxes := _crops(size, {**self.defaults, **options})):
            return whole

        def cut(image: "Image") -> list["Image"]:
            # A very large image has been shrunk as it was decoded.
            scales = [own / its for own, its in zip(image.size, size, strict=True)] * 2
            own = (
                [round(at * scale) for at, scale in zip(box, scales, strict=True)] for box in boxes
            )
            crops = [image.crop((left, top, right, bottom)) for left, top, right, bottom in own]
            return [item for one in (image, *crops) for item in whole.cut(one)]

        def arrange(one: str) -> str:
            crops = " ".join([one] * len(boxes))
            return _CROPS.format(one, crops)

        longest = (self.side * len(boxes),) * 2
        return Layout(whole.text, whole.tokens * (1 + len(boxes)), longest, cut, arrange)


def _crops(size: Sides, options: Mapping[str, Any]) -> list[tuple[int, ...]]:
    """List each one's left, top, right and bottom."""
    long, short, least = max(size), min(size), options["pan_and_scan_min_crop_size"]
    if (
        not options["do_pan_and_scan"]
        or long / short < options["pan_and_scan_min_ratio_to_activate"]
    ):
        return []
    count = max(min(math.floor(long / short + 0.5), long // least), 2)
    length = math.ceil(long / (count := min(count, options["pan_and_scan_max_num_crops"])))
    spans = [(first, min(first + length, long)) for first in range(0, count * length, length)]
    if min(length, short) < least or spans[-1][0] >= long:
        return []
    return [(a, 0, b, short) if size[0] == long else (0, a, short, b) for a, b in spans]


def _images(config: Gemma3Config, settings: ModelConfig) -> Squares | None:
    if not config.has_encoder:
        return None
    usual = zip(Squares.option_types.items(), (False, 256, 4, 1.2), strict=True)
    fences, vision = (config.boi_token_index, config.eoi_token_index), config.vision_config
    return Squares(
        ImageTokens(config.image_token_index, fences[0], fences, margin="\n\n"),
        patch=vision.patch_size,
        merge=config.merge,
        resampling=resampling(settings, BILINEAR),
        side=vision.image_size,
        defaults={key: settings.get(key, kind, value) for (key, kind), value in usual},
    )


LLAVA_NAMES = [
    ("model.", "language_model.model."),
    ("language_model.model.", "model.language_model."),
    ("lm_head", "language_model.lm_head"),
]
WITH_TOWER = [
    *LLAVA_NAMES,
    ("vision_tower.vision_model.", "vision_tower."),
    ("vision_tower.", "model.vision_tower."),
    ("multi_modal_projector.", "model.multi_modal_projector."),
]
FAMILY = Family(Gemma3Config, Gemma3, images=_images, renames=WITH_TOWER)


# The width, the heads and the head size of Gemma 3 27B, which alone scales its queries by the width
# for each head. No file states the scale, and pruned or merged models have other depths.
_LARGEST_GEMMA3 = 5376, 32, 128
_GGUF_IMAGE_TOKEN = 262_144


def _gguf_settings(header: Header) -> Settings:
    scalar = header.size("attention.key_length")
    width, heads = header.size("embedding_length"), header.size("attention.head_count")
    if (width, heads, scalar) == _LARGEST_GEMMA3:
        scalar = width // heads
    settings = {"query_pre_attn_scalar": scalar, "rope_parameters": header.ropes_by_kind()}
    if not header.get("attention.sliding_window", Count, 0):
        return settings | {"sliding_window_pattern": 1}
    if isinstance(header.keys.values.get(key := "attention.sliding_window_pattern"), list):
        return settings | {"layer_types": header.kinds()}
    return settings | header.take(sliding_window_pattern=key)


def _gguf_vision(vision: VisionHeader, text: Settings) -> Settings:
    size = vision.keys.size
    side = size("image_size") // size("patch_size") // size("projector.scale_factor", 4)
    return {
        "vision_config": vision.encoder(),
        "mm_tokens_per_image": side**2,
        # Older files end just before that token, and any rare one can stand in for it.
        "image_token_index": min(_GGUF_IMAGE_TOKEN, text["vocab_size"] - 1),
    }


_GGUF_TOKENS = {"boi_token_index": "<start_of_image>", "eoi_token_index": "<end_of_image>"}
GGUF = Architecture("gemma3_text", _gguf_settings, centered_norms=r"norm\.weight$")
GGUF_VISION = Projector("gemma3", _gguf_vision, _GGUF_TOKENS)
