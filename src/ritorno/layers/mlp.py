"""The gated feed-forward block."""

from dataclasses import dataclass

from ritorno.backends.buffers import Buffer
from ritorno.backends.launches import Activation
from ritorno.backends.ops import Ops
from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.weights import Weights
from ritorno.core.errors import CheckpointError
from ritorno.layers.projection import Projection

_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
}


def hidden_activation(config: ModelConfig, default: str = "silu") -> Activation:
    name = config.get("hidden_act", str, default)
    if name not in _ACTIVATIONS:
        raise CheckpointError(
            f"hidden_act {name!r} is not supported, only {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name]


@dataclass(frozen=True)
class Mlp:
    up: Projection
    down: Projection

    def __call__(self, ops: Ops, source: Buffer, residual: Buffer, scale: float = 1) -> Buffer:
        return self.down(ops, self.up(ops, source), residual, scale)


def gated_mlp(
    weights: Weights, name: str, config: ModelConfig, bias: bool = False, inner: int | None = None
) -> Mlp:
    hidden, inner = config.size("hidden_size"), inner or config.size("intermediate_size")
    halves = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
    return Mlp(
        Projection(weights, halves, hidden, bias, gated=True, activation=hidden_activation(config)),
        Projection(weights, {f"{name}.down_proj": hidden}, inner, bias),
    )
