"""Idefics3 and SmolVLM: Llama, and a SigLIP encoder over square tiles."""

from typing import Literal

from ritorno.checkpoint.model_config import Config, Count, ModelConfig, Size
from ritorno.checkpoint.weights import Weights
from ritorno.core.errors import CheckpointError
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.image_specs import LANCZOS, ImageTokens, TileSpec, resampling
from ritorno.layers.linear import linear
from ritorno.layers.siglip import SiglipConfig, siglip
from ritorno.layers.vision import (
    PatchSide,
    VisionEncoder,
)
from ritorno.models.dense.llama import Llama, LlamaConfig
from ritorno.models.family import Family

_MAX_TILED_EDGE = 4096


class _TextConfig(LlamaConfig):
    model_type: Literal["llama"] = "llama"


class _VisionConfig(SiglipConfig):
    hidden_size: Size = 1152
    num_attention_heads: Size = 16
    patch_size: PatchSide = 32


class Idefics3Config(Config):
    text_config: _TextConfig
    vision_config: _VisionConfig
    scale_factor: Size = 2
    image_token_id: Count = 128_257

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        is_tied = given.flag("tie_word_embeddings")
        return given.replace(text_config=given.text().replace(tie_word_embeddings=is_tied))

    def check(self) -> None:
        vision = self.vision_config
        token_side = vision.patch_size * self.scale_factor
        rule = f"it must be a multiple of {token_side}, which is patch_size times scale_factor"
        vision.require(vision.image_size % token_side == 0, "image_size", rule)


def _model(config: Idefics3Config, blueprint: Blueprint) -> Llama:
    model = Llama(config.text_config, blueprint, "model.text_model")
    if settings := blueprint.image_settings:
        with blueprint.weights.at_least_8_bits():
            model.encoder = _encoder(config, blueprint.weights, settings)
    return model


def _encoder(config: Idefics3Config, weights: Weights, settings: ModelConfig) -> VisionEncoder:
    vision, merge, outputs = (
        config.vision_config,
        config.scale_factor,
        config.text_config.hidden_size,
    )
    connector = {"model.connector.modality_projection.proj": outputs}
    merger = linear(weights, connector, vision.hidden_size * merge**2)
    name, shape = "model.vision_model", vision.shape(merge)
    return siglip(weights, name, vision, settings, shape, merger, outputs)


def _images(config: Idefics3Config, settings: ModelConfig) -> TileSpec:
    side = config.vision_config.image_size
    if settings.section("max_image_size", is_optional=True).size("longest_edge", side) != side:
        raise CheckpointError(f"max_image_size is not the encoder's image_size of {side}")
    edge = settings.section("size", is_optional=True).size("longest_edge", 4 * side)
    return TileSpec(
        ImageTokens(config.image_token_id, config.image_token_id),
        patch=config.vision_config.patch_size,
        merge=config.scale_factor,
        resampling=resampling(settings, LANCZOS),
        side=side,
        longest_edge=min(edge, _MAX_TILED_EDGE),
        splits=settings.flag("do_image_splitting", True),
    )


FAMILY = Family(Idefics3Config, _model, images=_images)
