"""Rotary position frequencies, and the ways of stretching them to longer contexts."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.ir.ops.rope import MAX_HEAD_SIZE
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import AttentionConfig, RopeByKind, RopeConfig
from ritorno.layers.step_inputs import StepInputs


class Rope:
    """Each scaling keeps some share of a frequency as trained, and divides the rest by a factor."""

    def __init__(
        self,
        blueprint: Blueprint,
        config: AttentionConfig,
        axis_of: Sequence[int] = (),
        partial_factor: float | None = None,
    ) -> None:
        """For M-RoPE, `axis_of` says which of three axes each of the first frequencies follows. A
        family that turns only the start of a head gives its default share as `partial_factor`."""
        rope, kind = config.rope, config.rope.rope_type
        share = rope.partial_rotary_factor or partial_factor or 1
        size = config.heads[2] if kind == "proportional" else int(config.heads[2] * share)
        is_supported = partial_factor or share == 1 or kind == "proportional"
        rope.require(is_supported, "partial_rotary_factor", "only 1 is supported")
        rope.require(
            size and size % 2 == 0, "partial_rotary_factor", f"{size} dimensions would turn"
        )
        rope.require(axis_of or kind != "mrope", "rope_type", "the family has one position axis")

        self.max_positions = config.max_position_embeddings
        trained = rope.original_max_position_embeddings or self.max_positions
        theta = rope.rope_theta or config.rope_theta
        frequencies = [theta ** (-2 * index / size) for index in range(size // 2)]
        factor, kept, self._scale = 1.0, [0.0] * len(frequencies), 1.0
        long_frequencies: list[float] = []
        if kind in ("linear", "llama3", "yarn"):
            factor = rope.factor or self.max_positions / trained
        if kind == "dynamic":
            # Past that length, every frequency would change with each token that a sequence gains.
            is_within = (blueprint.max_model_len or 0) <= self.max_positions
            rope.require(is_within, "rope_type", f"it runs up to {self.max_positions:,} tokens")
        elif kind == "linear":
            self.max_positions = int(self.max_positions * factor)
        elif kind == "llama3":
            low, high = rope.low_freq_factor or 0, rope.high_freq_factor or 0
            kept = [_ramp(trained * frequency / math.tau, low, high) for frequency in frequencies]
        elif kind == "yarn":
            self.max_positions = max(self.max_positions, int(trained * factor))
            kept = _yarn_kept(rope, size, theta, trained)
            self._scale = _yarn_scale(rope, factor)
        elif kind == "proportional":
            factor, turning = rope.factor or 1, int(share * size // 2)
            frequencies[turning:] = [0] * (size // 2 - turning)
        elif kind == "longrope":
            if (blueprint.max_model_len or self.max_positions) > trained:
                is_alone = not axis_of and blueprint.short_rope_length in (None, trained)
                rope.require(is_alone, "rope_type", "it needs one axis and one trained length")
                blueprint.short_rope_length = trained
                long_frequencies = _divided(frequencies, rope, "long_factor")
            frequencies = _divided(frequencies, rope, "short_factor")
            stretch = max(rope.factor or self.max_positions / trained, 1)
            self._scale = rope.attention_factor or math.sqrt(1 + math.log(stretch, max(trained, 2)))
        frequencies = [
            frequency * (share + (1 - share) / factor)
            for frequency, share in zip(frequencies, kept, strict=True)
        ]
        self.axes = 3 if axis_of else 1
        axis_of = [*axis_of, *[0] * len(frequencies)][: len(frequencies)]
        self._has_two_sets = bool(long_frequencies)
        if long_frequencies:
            self._frequencies = blueprint.weights.constant(frequencies, long_frequencies)
        else:
            self._frequencies = by_axis(blueprint.weights, frequencies, axis_of, self.axes)

    def angles(self, ops: Ops, step: StepInputs) -> Buffer:
        positions = step.long_rope_positions if self._has_two_sets else step.positions
        positions = step.grid_positions if self.axes > 1 else positions
        assert positions is not None
        return self.angles_at(ops, positions)

    def angles_at(self, ops: Ops, positions: Buffer) -> Buffer:
        return ops.rope_angles(positions, self._frequencies, self._scale)


def rope_of_kind(
    blueprint: Blueprint,
    config: AttentionConfig,
    ropes: RopeByKind,
    kind: str,
    partial_factor: float | None = None,
) -> Rope:
    return Rope(blueprint, replace(config, rope=getattr(ropes, kind)), (), partial_factor)


def alternating_axes(rope: RopeConfig, usual: tuple[int, int, int]) -> list[int]:
    """Time, row and column take turns, until each of the last two has had its section."""
    sections = rope.mrope_section or usual
    is_sound = len(sections) == 3 and max(sections) <= MAX_HEAD_SIZE
    rope.require(is_sound, "mrope_section", "it must share a head among three axes")
    return [
        axis * (turn < sections[axis]) for turn in range(max(*sections, 1)) for axis in range(3)
    ]


def sectioned_axes(rope: RopeConfig, usual: tuple[int, ...], count: int) -> list[int]:
    """Time, row and column each have a run of the frequencies."""
    sections = rope.mrope_section or usual
    rope.require(sum(sections) == count, "mrope_section", f"it must add up to {count}")
    return [number % 3 for number, size in enumerate(sections) for _ in range(size)]


def patch_frequencies(
    weights: Weights, head_size: int, theta: float, axes: Sequence[int] = (0, 1)
) -> Buffer:
    """For an encoder: half of a head turns by each of a patch's two axes, where 0 is its row."""
    count = head_size // 4
    frequencies = [theta ** (-index / count) for index in range(count)]
    return by_axis(weights, frequencies * 2, [axis for axis in axes for _ in range(count)], 2)


def by_axis(
    weights: Weights, frequencies: Sequence[float], axis_of: Sequence[int], axes: int
) -> Buffer:
    """A row for each axis, with zeros for the frequencies that follow another."""
    pairs = list(zip(frequencies, axis_of, strict=True))
    return weights.constant(
        *([value * (own == axis) for value, own in pairs] for axis in range(axes))
    )


def _divided(frequencies: list[float], rope: RopeConfig, key: str) -> list[float]:
    factors, count = getattr(rope, key), len(frequencies)
    rope.require(len(factors) == count, key, f"there are {count} frequencies")
    return [frequency / factor for frequency, factor in zip(frequencies, factors, strict=True)]


def _ramp(value: float, start: float, end: float) -> float:
    return min(max((value - start) / ((end - start) or 1e-3), 0), 1)


def _yarn_kept(rope: RopeConfig, size: int, theta: float, trained: int) -> list[float]:
    def index_that_turns(turns: float) -> float:
        return size / 2 * math.log(trained / (turns * math.tau), theta)

    fast = index_that_turns(rope.beta_fast)
    slow = index_that_turns(rope.beta_slow)
    if rope.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, size - 1)
    return [1 - _ramp(index, fast, slow) for index in range(size // 2)]


def _yarn_scale(rope: RopeConfig, factor: float) -> float:
    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    above, below = rope.mscale, rope.mscale_all_dim
    usual = growth(above) / growth(below) if above and below else growth(1)
    return rope.attention_factor or usual
