"""Mamba-2: a stack of single mixers, all of them Mamba, so no KV cache and no positions."""

import math
from abc import ABC, abstractmethod

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Positive, Size
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import DecoderConfig, Silu, Taps
from ritorno.layers.language_model import DecoderLayer, LanguageModel
from ritorno.layers.mamba import Mamba, MambaSpec
from ritorno.layers.norms import RmsNorm
from ritorno.layers.step_inputs import StepInputs
from ritorno.models.family import Family

EMBEDDING = "backbone.embeddings"


class MixerStackConfig(DecoderConfig, ABC):
    """What Mamba-2 shares with Nemotron-H, whose stack has other mixers too."""

    layer_norm_epsilon: Positive = 1e-5
    n_groups: Size = 8
    conv_kernel: Taps = 4
    use_conv_bias: bool = True
    use_bias: bool = False
    time_step_limit: tuple[float, float] = (0, math.inf)

    def mamba(self, inner: int, heads: int, state_size: int) -> MambaSpec:
        return MambaSpec(
            hidden=self.hidden_size,
            inner=inner,
            heads=heads,
            groups=self.n_groups,
            state_size=state_size,
            taps=self.conv_kernel,
            conv_bias=self.use_conv_bias,
            projection_bias=self.use_bias,
            norm_epsilon=self.layer_norm_epsilon,
            dt_limits=self.time_step_limit,
        )

    def norm(self, weights: Weights, name: str) -> RmsNorm:
        return RmsNorm(weights, name, self.hidden_size, self.layer_norm_epsilon)

    def layer(self, weights: Weights, name: str, mixer: DecoderLayer) -> DecoderLayer:
        norm = self.norm(weights, f"{name}.norm")
        return lambda ops, hidden, *rest: ops.add(hidden, mixer(ops, norm(ops, hidden), *rest))

    @abstractmethod
    def mixer(self, blueprint: Blueprint, name: str, layer: int) -> DecoderLayer: ...


class Mamba2Config(MixerStackConfig):
    max_position_embeddings: Size = 2**20  # The model has no limit of its own.
    hidden_act: Silu = "silu"
    expand: Size = 2
    num_heads: Size = 128
    state_size: Size = 128

    @property
    def spec(self) -> MambaSpec:
        return self.mamba(self.hidden_size * self.expand, self.num_heads, self.state_size)

    def check(self) -> None:
        self.spec.check(self, "num_heads", "n_groups", "state_size")

    def mixer(self, blueprint: Blueprint, name: str, layer: int) -> DecoderLayer:
        return Mamba(blueprint, name, self.spec)


class MixerStack(LanguageModel):
    def __init__(self, config: MixerStackConfig, blueprint: Blueprint) -> None:
        super().__init__(config, blueprint, EMBEDDING, rope=None)
        names = [f"backbone.layers.{layer}" for layer in range(config.num_hidden_layers)]
        self._layers = [
            config.layer(blueprint.weights, name, config.mixer(blueprint, f"{name}.mixer", layer))
            for layer, name in enumerate(names)
        ]
        self._norm = config.norm(blueprint.weights, "backbone.norm_f")

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        hidden = self.embed(ops, step)
        for layer in self._layers:
            hidden = step.tap(layer(ops, hidden, step, None))
        return self._norm(ops, hidden)


# Checkpoints from the original implementation have the singular.
SINGULAR = EMBEDDING, "backbone.embedding"
FAMILY = Family(Mamba2Config, MixerStack, renames=[SINGULAR])


def gguf_settings(header: Header) -> Settings:
    return header.take(
        num_heads="ssm.time_step_rank",
        n_groups="ssm.group_count",
        state_size="ssm.state_size",
        conv_kernel="ssm.conv_kernel",
        layer_norm_epsilon="attention.layer_norm_rms_epsilon",
    ) | {
        "expand": header.size("ssm.inner_size") // header.size("embedding_length"),
        "use_conv_bias": header.file.has(r"ssm_conv1d\.bias"),
    }


GGUF = Architecture("mamba2", gguf_settings)
