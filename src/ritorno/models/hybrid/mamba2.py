"""Mamba-2: nothing but Mamba layers, so no KV cache and no positions."""

import math

from ritorno.checkpoint.model_config import Positive, Size
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import DecoderConfig, Silu, Taps
from ritorno.layers.language_model import LanguageModel
from ritorno.layers.mamba import Mamba, MambaSpec
from ritorno.layers.norms import RmsNorm
from ritorno.layers.step_inputs import StepInputs
from ritorno.models.family import Family


class Mamba2Config(DecoderConfig):
    max_position_embeddings: Size = 2**20  # The model has no limit of its own.
    hidden_act: Silu = "silu"
    layer_norm_epsilon: Positive = 1e-5
    expand: Size = 2
    num_heads: Size = 128
    n_groups: Size = 8
    state_size: Size = 128
    conv_kernel: Taps = 4
    use_conv_bias: bool = True
    use_bias: bool = False
    time_step_limit: tuple[float, float] = (0, math.inf)

    @property
    def mamba(self) -> MambaSpec:
        return MambaSpec(
            hidden=self.hidden_size,
            inner=self.hidden_size * self.expand,
            heads=self.num_heads,
            groups=self.n_groups,
            state_size=self.state_size,
            taps=self.conv_kernel,
            conv_bias=self.use_conv_bias,
            projection_bias=self.use_bias,
            norm_epsilon=self.layer_norm_epsilon,
            dt_limits=self.time_step_limit,
        )

    def check(self) -> None:
        self.mamba.check(self, "num_heads", "n_groups", "state_size")


class Mamba2(LanguageModel):
    def __init__(self, config: Mamba2Config, blueprint: Blueprint) -> None:
        weights, hidden, epsilon = blueprint.weights, config.hidden_size, config.layer_norm_epsilon
        super().__init__(config, blueprint, "backbone.embeddings", rope=None)
        self._layers = [
            (
                RmsNorm(weights, f"backbone.layers.{layer}.norm", hidden, epsilon),
                Mamba(blueprint, f"backbone.layers.{layer}.mixer", config.mamba),
            )
            for layer in range(config.num_hidden_layers)
        ]
        self._norm = RmsNorm(weights, "backbone.norm_f", hidden, epsilon)

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        hidden = self.embed(ops, step)
        for norm, mamba in self._layers:
            hidden = ops.add(hidden, mamba(ops, norm(ops, hidden), step))
        return self._norm(ops, hidden)


# Checkpoints from the original implementation have the singular.
FAMILY = Family(Mamba2Config, Mamba2, renames=[("backbone.embeddings", "backbone.embedding")])
