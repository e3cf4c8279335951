"""Rewrites a recorded list into fewer launches. On a CPU no pass changes a bit of any result."""

from collections.abc import Sequence

from ritorno.ir.launch import Launch
from ritorno.ir.passes.epilogues import fuse_epilogue
from ritorno.ir.passes.fusion import fuse
from ritorno.ir.passes.gates import fuse_gate
from ritorno.ir.passes.rotary import fuse_rotary
from ritorno.ir.passes.unused_rows import skip_unused_rows


def run_passes(launches: Sequence[Launch]) -> list[Launch]:
    return skip_unused_rows(fuse(launches, (fuse_epilogue, fuse_gate, fuse_rotary)))
