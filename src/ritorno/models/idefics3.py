"""Idefics3 and SmolVLM: Llama, and a SigLIP encoder over square tiles."""

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.weights import Weights
from ritorno.core.errors import CheckpointError
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.decoder import Decoder
from ritorno.layers.mlp import Mlp, hidden_activation
from ritorno.layers.projection import LayerNorm, Projection
from ritorno.layers.vision import (
    EncoderBlock,
    EncoderShape,
    PatchEmbedding,
    VisionEncoder,
    encoder_head_size,
)
from ritorno.models import llama

_NAME = "model.vision_model"
_HALF = (0.5, 0.5, 0.5)


def build(config: ModelConfig, blueprint: Blueprint) -> Decoder:
    text = config.section("text_config")
    if (model_type := text.get("model_type", str, "llama")) != "llama":
        raise CheckpointError(
            f"idefics3 with a {model_type} text model is not supported, only llama"
        )
    text = text.replace(tie_word_embeddings=config.flag("tie_word_embeddings"))
    model = llama.build(text, blueprint, "model.text_model")
    if settings := blueprint.image_settings:
        vision, merge = config.section("vision_config"), config.size("scale_factor", 2)
        with blueprint.weights.at_least_8_bits():
            model.encoder = _encoder(
                blueprint.weights, vision, settings, merge, text.size("hidden_size")
            )
    return model


def _encoder(
    weights: Weights, config: ModelConfig, settings: ModelConfig, merge: int, outputs: int
) -> VisionEncoder:
    hidden, inner = config.size("hidden_size", 1152), config.size("intermediate_size", 3072)
    heads, epsilon = config.size("num_attention_heads", 16), config.positive("layer_norm_eps", 1e-6)
    patch, side = config.size("patch_size", 32), config.size("image_size", 224)
    if side % (patch * merge):
        raise CheckpointError(
            f"image_size {side} is not a multiple of {patch * merge}, the side of one token"
        )
    encoder_head_size(hidden, heads)
    activation = hidden_activation(config, "gelu_pytorch_tanh")

    def block(name: str) -> EncoderBlock:
        parts = {f"{name}.self_attn.{part}_proj": hidden for part in "qkv"}
        return EncoderBlock(
            attention_norm=LayerNorm(weights, f"{name}.layer_norm1", hidden, epsilon),
            qkv=Projection(weights, parts, hidden, bias=True),
            heads=heads,
            output=Projection(weights, {f"{name}.self_attn.out_proj": hidden}, hidden, bias=True),
            mlp_norm=LayerNorm(weights, f"{name}.layer_norm2", hidden, epsilon),
            mlp=Mlp(
                Projection(
                    weights, {f"{name}.mlp.fc1": inner}, hidden, True, activation=activation
                ),
                Projection(weights, {f"{name}.mlp.fc2": hidden}, inner, True),
            ),
        )

    name, kernel = f"{_NAME}.embeddings", (hidden, 3, patch, patch)
    patches = PatchEmbedding(
        weights, f"{name}.patch_embedding", kernel, True, settings, _HALF, _HALF
    )
    layers, tile_patches = config.size("num_hidden_layers", 12), (side // patch) ** 2
    connector = {"model.connector.modality_projection.proj": outputs}
    return VisionEncoder(
        EncoderShape(patches.weight.inputs, merge, tile_tokens=tile_patches // merge**2),
        patches,
        [block(f"{_NAME}.encoder.layers.{layer}") for layer in range(layers)],
        LayerNorm(weights, f"{_NAME}.post_layernorm", hidden, epsilon),
        merger=[Projection(weights, connector, hidden * merge**2)],
        position_table=weights.unquantized(
            f"{name}.position_embedding.weight", tile_patches, hidden
        ),
    )
