"""Qwen3-VL, dense and with experts. Its encoder also serves the Qwen3.5 line.

Some of the encoder's blocks have outputs of their own, the deepstack. The i-th is added to an
image's rows after the language model's i-th layer.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from ritorno.checkpoint.model_config import Config, Count, ModelConfig, Positive, Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import Activation
from ritorno.ir.ops import Ops
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import ACTIVATIONS, ActivationName, ExpertCount, Layers, text_settings
from ritorno.layers.linear import exact_linear, linear
from ritorno.layers.mlp import Mlp
from ritorno.layers.norms import LayerNorm
from ritorno.layers.rope import Rope, alternating_axes
from ritorno.layers.step_inputs import StepInputs
from ritorno.layers.vision import (
    EncoderBlock,
    EncoderShape,
    Layer,
    LearnedPositions,
    PatchSide,
    VisionEncoder,
    VisionTransformer,
)
from ritorno.models.dense.llama import Llama
from ritorno.models.family import Family
from ritorno.models.qwen import qwen2_5_vl
from ritorno.models.qwen.qwen2_5_vl import QwenVisionConfig, WholeImages
from ritorno.models.qwen.qwen3 import Qwen3Config
from ritorno.models.qwen.qwen3_moe import Qwen3MoeConfig
from ritorno.models.qwen.video import timed_pairs

_ENCODER_EPSILON = 1e-6
_SECTIONS = 24, 20, 20


class Qwen3VisionConfig(QwenVisionConfig):
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    depth: Layers = 27
    hidden_act: ActivationName = "gelu_pytorch_tanh"
    patch_size: PatchSide = 16
    num_position_embeddings: Size = 2304

    def check(self) -> None:
        super().check()
        is_square = math.isqrt(self.num_position_embeddings) ** 2 == self.num_position_embeddings
        self.require(is_square, "num_position_embeddings", "it must be a square")

    def encoder(
        self, weights: Weights, settings: ModelConfig, outputs: int, deepstack: Sequence[int] = ()
    ) -> VisionEncoder:
        hidden, merged = self.hidden_size, self.hidden_size * self.spatial_merge_size**2

        def mlp(name: str, inputs: int, inner: int, outputs: int, activation: Activation) -> Mlp:
            up = linear(weights, {f"{name}.linear_fc1": inner}, inputs, bias=True)
            return Mlp(
                up, activation, linear(weights, {f"{name}.linear_fc2": outputs}, inner, True)
            )

        def block(name: str) -> EncoderBlock:
            inner, activation = self.intermediate_size, ACTIVATIONS[self.hidden_act]
            return EncoderBlock(
                attention_norm=LayerNorm(weights, f"{name}.norm1", hidden, _ENCODER_EPSILON),
                qkv=linear(weights, {f"{name}.attn.qkv": 3 * hidden}, hidden, bias=True),
                heads=self.num_heads,
                output=linear(weights, {f"{name}.attn.proj": hidden}, hidden, bias=True),
                mlp_norm=LayerNorm(weights, f"{name}.norm2", hidden, _ENCODER_EPSILON),
                mlp=mlp(f"{name}.mlp", hidden, inner, hidden, activation),
            )

        def side_merger(name: str) -> Layer:
            norm = LayerNorm(weights, f"{name}.norm", merged, _ENCODER_EPSILON)
            merge = mlp(name, merged, merged, outputs, Activation.GELU)
            return lambda ops, tokens: merge(ops, norm(ops, tokens))

        patches = self.patches(weights, settings, bias=True)
        positions = Tensor("visual.pos_embed.weight", (self.num_position_embeddings, hidden))
        shape = EncoderShape(
            patches.weight.inputs,
            self.spatial_merge_size,
            token_pixels=self.token_side**2,
            max_pixels=self.images(settings, 0).max_pixels,
            positions=LearnedPositions.RESIZED,
            table_side=math.isqrt(self.num_position_embeddings),
        )
        with weights.at_least_8_bits():
            return VisionTransformer(
                shape,
                patches,
                [block(f"visual.blocks.{layer}") for layer in range(self.depth)],
                LayerNorm(weights, "visual.merger.norm", hidden, _ENCODER_EPSILON),
                mlp("visual.merger", merged, merged, outputs, Activation.GELU),
                outputs * (1 + len(deepstack)),
                exact_linear(weights, positions).weight,
                self.frequencies(weights),
                {
                    layer: side_merger(f"visual.deepstack_merger_list.{number}")
                    for number, layer in enumerate(deepstack)
                },
            )


class _VisionConfig(Qwen3VisionConfig):
    deepstack_visual_indexes: tuple[Count, ...] = (8, 16, 24)

    def check(self) -> None:
        super().check()
        layers = self.deepstack_visual_indexes
        is_sound = len({*layers}) == len(layers) and max(layers, default=0) < self.depth
        self.require(is_sound, "deepstack_visual_indexes", f"there are {self.depth} blocks")


class _TextConfig(Qwen3Config):
    max_position_embeddings: Size = 128_000
    rope_theta: Positive = 500_000

    def rotary(self, blueprint: Blueprint) -> Rope:
        return Rope(blueprint, self, alternating_axes(self.rope, _SECTIONS))


class _MoeTextConfig(Qwen3MoeConfig):
    max_position_embeddings: Size = 128_000
    rope_theta: Positive = 500_000
    intermediate_size: Size = 5632
    moe_intermediate_size: Size = 1408
    num_experts: ExpertCount = 60
    num_experts_per_tok: Count = 4
    norm_topk_prob: bool = True

    def check(self) -> None:
        super().check()
        self.require(self.norm_topk_prob, "norm_topk_prob", "this family always renormalizes")

    def rotary(self, blueprint: Blueprint) -> Rope:
        return Rope(blueprint, self, alternating_axes(self.rope, _SECTIONS))


class Qwen3VlConfig(Config):
    text_config: _TextConfig
    vision_config: _VisionConfig
    image_token_id: Count = 151_655

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        return given.replace(text_config=text_settings(given))


class Qwen3VlMoeConfig(Qwen3VlConfig):
    text_config: _MoeTextConfig  # type: ignore[assignment]


class Qwen3Vl(Llama):
    def __init__(self, config: Qwen3VlConfig, blueprint: Blueprint) -> None:
        super().__init__(config.text_config, blueprint)
        if settings := blueprint.image_settings:
            vision, weights = config.vision_config, blueprint.weights
            deepstack = vision.deepstack_visual_indexes
            self.encoder = vision.encoder(weights, settings, self.hidden_size, deepstack)

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        angles, hidden, sides = self.angles(ops, step), self.embed(ops, step), []
        if step.media:
            cache, rows = step.media
            _, *sides = cache.split_columns(
                *[self.hidden_size] * (cache.columns // self.hidden_size)
            )
        for layer in self._layers:
            hidden = step.tap(layer(ops, hidden, step, angles))
            if sides:
                zeros = ops.scale(hidden, 0)
                hidden = ops.add(hidden, ops.gather(sides.pop(0), rows, otherwise=zeros))
        return self._norm(ops, hidden)


def _images(config: Qwen3VlConfig, settings: ModelConfig) -> WholeImages:
    return config.vision_config.images(settings, config.image_token_id)


WRAPPED = [("model.", "model.language_model."), ("visual.", "model.visual.")]
DENSE = Family(Qwen3VlConfig, Qwen3Vl, images=_images, video=timed_pairs, renames=WRAPPED)
MOE = Family(Qwen3VlMoeConfig, Qwen3Vl, images=_images, video=timed_pairs, renames=WRAPPED)


GGUF = replace(qwen2_5_vl.GGUF, model_type="qwen3_vl", pixels=(256**2, 4096**2))
GGUF_MOE = replace(GGUF, model_type="qwen3_vl_moe")
