from collections.abc import Callable, Sequence

from ritorno.devices.cpu.binding import FieldType

class Program:
    def scratch_bytes(self, threads: int, /) -> int: ...
    def split(self) -> list[Program]: ...

class InstructionSet:
    name: str
    base: str
    is_proven: bool
    multiplies_per_byte: float
    packs_by_default: bool
    def argument_types(self) -> dict[str, FieldType]: ...
    def size_in_bytes(self, name: str, arguments: bytes, /) -> int: ...
    def compile(self, calls: list[tuple[str, bytes]], /) -> Program: ...

class Channel:
    address: int
    failure: int
    def __init__(
        self,
        rank: int,
        size: int,
        file: int,
        timeout_seconds: float,
        transport: Callable[..., bool] | None,
        /,
    ) -> None: ...
    def close(self) -> None: ...

class StageTimes:
    kernel: str
    claim_in_runs: bool
    open_seconds: float
    tile_seconds: list[float]

class ThreadPool:
    threads: int
    def __init__(self, threads: int, nodes: Sequence[Sequence[int]], /) -> None: ...
    def run(self, programs: Sequence[Program], /) -> None: ...
    def time(self, programs: Sequence[Program], /) -> list[float]: ...
    def time_tiles(self, programs: Sequence[Program], /) -> list[StageTimes]: ...

def supported_instruction_sets() -> list[InstructionSet]: ...
