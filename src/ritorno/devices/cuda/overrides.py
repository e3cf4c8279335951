"""Another library's kernels for an op, which take the place of ours where they can."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from ritorno.devices.cuda.calls import Call, Gpu, Resources
from ritorno.ir.launch import Launch


class Override(Protocol):
    library: str

    def obstacle(self, op: Any, gpu: Gpu) -> str | None:
        """Say why it cannot run this launch, if it cannot. No length may decide that."""

    def describe(self, op: Any, gpu: Gpu) -> str:
        """Name the kernels that run a launch that has no obstacle."""

    def lower(self, op: Any, device: Resources) -> list[Call]: ...


Overrides = Mapping[type[Launch], Override]


def notes_on(overrides: Overrides, launches: Sequence[Launch], gpu: Gpu) -> list[str]:
    """Say which of a step's launches use the library that was asked for, and why others do not."""
    verdicts: Counter[tuple[str, str]] = Counter()
    for op in launches:
        if override := overrides.get(type(op)):
            if obstacle := override.obstacle(op, gpu):
                verdicts[op.name, f"Triton, and not {override.library}, since {obstacle}"] += 1
            else:
                verdicts[op.name, override.describe(op, gpu)] += 1
    return [f"{name} x {count}: {verdict}" for (name, verdict), count in verdicts.items()]
