"""The memory that a model keeps from step to step, for each unit of what the limits count."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ritorno.core.limits import Limits
from ritorno.runner.tables import table_bytes


@dataclass(frozen=True)
class Costs:
    block_bytes: Mapping[int | None, int] = field(default_factory=dict)
    """For a block of each cache group, by its window."""
    state_bytes: int = 0
    drafter_state_bytes: int = 0
    """For one request: the drafter's state, and a second one to draft on."""
    vocab_size: int = 0
    """That of the request tables, or 0 to leave them out."""
    clip_bytes: int = 0
    """For a slot of the cross-attention caches."""

    def __add__(self, other: "Costs") -> "Costs":
        return Costs(
            Counter(self.block_bytes) + Counter(other.block_bytes),
            self.state_bytes + other.state_bytes,
            self.drafter_state_bytes + other.drafter_state_bytes,
            self.vocab_size or other.vocab_size,
            self.clip_bytes + other.clip_bytes,
        )

    @classmethod
    def most_of(cls, each: Sequence["Costs"]) -> "Costs":
        """Limits that fit these fit every rank."""
        block_bytes: Counter[int | None] = Counter()
        for one in each:
            block_bytes |= Counter(one.block_bytes)
        states = max(one.state_bytes for one in each), max(one.drafter_state_bytes for one in each)
        return cls(block_bytes, *states, each[0].vocab_size, max(one.clip_bytes for one in each))

    @property
    def windows(self) -> tuple[int | None, ...]:
        """With no attention there is still a group, whose blocks only name prefixes."""
        widest_first = sorted(self.block_bytes, key=lambda one: (one is not None, -(one or 0)))
        return tuple(widest_first) or (None,)

    def cache_bytes(self, limits: Limits) -> int:
        return sum(limits.pool_blocks(window) * one for window, one in self.block_bytes.items())

    def table_bytes(self, limits: Limits) -> int:
        return table_bytes(limits, self.vocab_size) if self.vocab_size else 0

    def total_bytes(self, limits: Limits) -> int:
        states = (
            limits.state_slots * self.state_bytes + limits.max_num_seqs * self.drafter_state_bytes
        )
        clips = limits.clip_slots * self.clip_bytes
        return self.cache_bytes(limits) + states + clips + self.table_bytes(limits)

    def describe(self, limits: Limits) -> str:
        parts = [
            f"KV cache of {limits.pool_blocks(window) * limits.block_size} tokens"
            + (f" for windows of {window}" if window else "")
            for window in self.windows
            if self.block_bytes
        ]
        if self.state_bytes:
            parts.append(
                f"{limits.max_num_seqs} recurrent states and {limits.state_snapshots} snapshots "
                f"of {self.state_bytes / 1e6:.1f} MB"
            )
        if self.clip_bytes:
            parts.append(f"{limits.clip_slots} clips of {self.clip_bytes / 1e6:.1f} MB")
        if limits.adapter_slots:
            parts.append(f"{limits.adapter_slots} adapter slots")
        return ", ".join([*parts, f"context of {limits.max_model_len}"])
