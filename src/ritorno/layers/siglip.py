"""The SigLIP encoder, which takes square tiles of one size."""

from ritorno.checkpoint.model_config import Config, ModelConfig, Positive, Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.layers.configs import ACTIVATIONS, ActivationName, Layers
from ritorno.layers.linear import Linear, exact_linear, linear
from ritorno.layers.mlp import plain_mlp
from ritorno.layers.norms import LayerNorm
from ritorno.layers.vision import (
    HALF,
    Colour,
    EncoderBlock,
    EncoderShape,
    Layer,
    PatchEmbedding,
    PatchSide,
    PixelScaling,
    VisionTransformer,
    require_heads,
)


class SiglipConfig(Config):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Layers = 12
    num_attention_heads: Size = 12
    layer_norm_eps: Positive = 1e-6
    hidden_act: ActivationName = "gelu_pytorch_tanh"
    patch_size: PatchSide = 16
    image_size: Size = 224

    @property
    def side_patches(self) -> int:
        return self.image_size // self.patch_size

    def check(self) -> None:
        require_heads(self, "num_attention_heads", self.hidden_size)

    def shape(self, merge: int, is_seen_whole: bool = False) -> EncoderShape:
        tokens = (self.side_patches // merge) ** 2
        return EncoderShape(
            3 * self.patch_size**2, merge, tile_tokens=tokens, is_seen_whole=is_seen_whole
        )


def siglip_attention(weights: Weights, name: str, hidden: int) -> tuple[Linear, Linear]:
    """Return the products before and after it."""
    parts = {f"{name}.self_attn.{part}_proj": hidden for part in "qkv"}
    output = {f"{name}.self_attn.out_proj": hidden}
    return linear(weights, parts, hidden, bias=True), linear(weights, output, hidden, bias=True)


def siglip_blocks(weights: Weights, name: str, config: SiglipConfig) -> list[EncoderBlock]:
    hidden, epsilon = config.hidden_size, config.layer_norm_eps

    def block(name: str) -> EncoderBlock:
        mlp = f"{name}.mlp.fc1", f"{name}.mlp.fc2", hidden, config.intermediate_size
        qkv, output = siglip_attention(weights, name, hidden)
        return EncoderBlock(
            attention_norm=LayerNorm(weights, f"{name}.layer_norm1", hidden, epsilon),
            qkv=qkv,
            heads=config.num_attention_heads,
            output=output,
            mlp_norm=LayerNorm(weights, f"{name}.layer_norm2", hidden, epsilon),
            mlp=plain_mlp(weights, *mlp, ACTIVATIONS[config.hidden_act], bias=True),
        )

    return [block(f"{name}.encoder.layers.{layer}") for layer in range(config.num_hidden_layers)]


def siglip(
    weights: Weights,
    name: str,
    config: SiglipConfig,
    settings: ModelConfig,
    shape: EncoderShape,
    merger: Layer,
    outputs: int,
    colours: tuple[Colour, Colour] = (HALF, HALF),
) -> VisionTransformer:
    """`colours` is the processor's usual mean and deviation."""
    hidden, epsilon, patch = config.hidden_size, config.layer_norm_eps, config.patch_size
    inputs, scaling = f"{name}.embeddings", PixelScaling.read(settings, *colours)
    positions = Tensor(f"{inputs}.position_embedding.weight", (config.side_patches**2, hidden))
    return VisionTransformer(
        shape,
        PatchEmbedding(
            weights, f"{inputs}.patch_embedding", (hidden, 3, patch, patch), True, scaling
        ),
        siglip_blocks(weights, name, config),
        LayerNorm(weights, f"{name}.post_layernorm", hidden, epsilon),
        merger,
        outputs,
        weights.vector(positions)
        if shape.positions.is_blended
        else exact_linear(weights, positions).weight,
    )
