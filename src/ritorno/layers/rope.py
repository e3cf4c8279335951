"""Rotary position frequencies, and the ways of stretching them to longer contexts."""

import math
from collections.abc import Sequence

from ritorno.backends.buffers import Buffer
from ritorno.backends.ops import Ops
from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.weights import Weights
from ritorno.core.errors import CheckpointError

_TYPES = ("default", "linear", "llama3", "yarn")


class Rope:
    """Each scaling keeps some share of a frequency as trained, and divides the rest by a factor."""

    def __init__(
        self, weights: Weights, config: ModelConfig, head_size: int, sections: Sequence[int] = ()
    ) -> None:
        """With `sections`, so many frequencies in turn follow each of three axes: M-RoPE."""
        rope = config.rope()
        kind = rope.get("rope_type", str, "default")
        if sections and kind == "mrope":
            kind = "default"
        if sections and sum(sections) != head_size // 2:
            raise CheckpointError(
                f"mrope_section {list(sections)} does not add up to {head_size // 2}"
            )
        if kind not in _TYPES:
            raise CheckpointError(f"rope type {kind!r} is not supported, only {', '.join(_TYPES)}")
        if rope.positive("partial_rotary_factor", 1) != 1:
            raise CheckpointError("a partial_rotary_factor other than 1 is not supported")

        self.max_positions = config.size("max_position_embeddings", 2048)
        trained = rope.size("original_max_position_embeddings", self.max_positions)
        theta = rope.positive("rope_theta", 10000)
        frequencies = [theta ** (-2 * index / head_size) for index in range(head_size // 2)]
        factor, kept, self._scale = 1.0, [0.0] * len(frequencies), 1.0
        if kind == "linear":
            factor = rope.positive("factor")
            self.max_positions = int(self.max_positions * factor)
        elif kind == "llama3":
            factor = rope.positive("factor")
            low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
            kept = [_ramp(trained * frequency / math.tau, low, high) for frequency in frequencies]
        elif kind == "yarn":
            factor = rope.positive("factor", self.max_positions / trained)
            self.max_positions = max(self.max_positions, int(trained * factor))
            kept = _yarn_kept(rope, head_size, theta, trained)
            self._scale = _yarn_scale(rope, factor)
        frequencies = [
            frequency * (share + (1 - share) / factor)
            for frequency, share in zip(frequencies, kept, strict=True)
        ]
        self.axes = 3 if sections else 1
        axis_of = [number % 3 for number, size in enumerate(sections) for _ in range(size)]
        self._frequencies = by_axis(
            weights, frequencies, axis_of or [0] * len(frequencies), self.axes
        )

    def angles(self, ops: Ops, positions: Buffer) -> Buffer:
        return ops.rope_angles(positions, self._frequencies, self._scale)


def by_axis(
    weights: Weights, frequencies: Sequence[float], axis_of: Sequence[int], axes: int
) -> Buffer:
    """A row for each axis, with zeros for the frequencies that follow another."""
    pairs = list(zip(frequencies, axis_of, strict=True))
    return weights.constant(
        *([value * (own == axis) for value, own in pairs] for axis in range(axes))
    )


def _ramp(value: float, start: float, end: float) -> float:
    return min(max((value - start) / ((end - start) or 1e-3), 0), 1)


def _yarn_kept(rope: ModelConfig, head_size: int, theta: float, trained: int) -> list[float]:
    def index_that_turns(turns: float) -> float:
        return head_size / 2 * math.log(trained / (turns * math.tau), theta)

    fast = index_that_turns(rope.positive("beta_fast", 32))
    slow = index_that_turns(rope.positive("beta_slow", 1))
    if rope.flag("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, head_size - 1)
    return [1 - _ramp(index, fast, slow) for index in range(head_size // 2)]


def _yarn_scale(rope: ModelConfig, factor: float) -> float:
    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    above, below = rope.get("mscale", float, 0.0), rope.get("mscale_all_dim", float, 0.0)
    usual = growth(above) / growth(below) if above and below else growth(1)
    return rope.positive("attention_factor", usual)
