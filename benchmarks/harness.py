"""What the benchmarks share: alternating rounds, the hardware's limits, and starting servers."""

import random
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ritorno.core.config import EngineConfig
from ritorno.core.messages import MediaItem
from ritorno.core.step import Encoding
from ritorno.engine.engine import Engine
from ritorno.engine.models import locate_checkpoint
from ritorno.engine.startup import load_engine
from ritorno.ir.buffers import DType

_PROBE_MEGABYTES = 1024
_START_SECONDS = 120

Table = tuple[Sequence[str], Iterable[Sequence[object]]]
"""Headings, and rows that are measured as they are asked for."""


def engine_for(model: str, **flags: Any) -> Engine:
    """It drafts only when asked to, since replies to random prompts repeat themselves."""
    usual = {"device": "cpu", "speculate": bool(flags.get("speculative_config"))}
    config = EngineConfig.from_flags(model, **usual | flags)
    return load_engine(config, locate_checkpoint(config))


def active_weight_bytes(engine: Engine) -> float:
    """What one token's step reads."""
    cost = engine.runner.target.cost()
    return cost.dense_bytes + cost.expert_bytes * cost.expert_share


def encoding_seconds(engine: Engine, side_tokens: int) -> float:
    """Of one random square image."""
    runner, tokens = engine.runner, side_tokens**2
    shape = runner.target.model.encoder.shape
    pixels = random.randbytes(tokens * shape.token_patches * shape.patch_values)
    encoding = Encoding(MediaItem(0, side_tokens, side_tokens, pixels, b""), tuple(range(tokens)))
    started = time.perf_counter()
    runner.encoders.encode([encoding], runner.executor)
    runner.backend.read(runner.encoders.cache.slice(0, 1))()
    return time.perf_counter() - started


def alternate(sides: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Measure each side once a round, reversing the order every other round."""
    results: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(rounds):
        for name in list(sides)[:: -1 if number % 2 else 1]:
            results[name].append(sides[name]())
    return results


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """The median of the rounds' own ratios, and their range."""
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, each row as soon as it is measured."""
    print("|", " | ".join(headings), "|\n|" + " --- |" * len(headings))
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)


class Hardware:
    """The limits of the cores that a back end uses."""

    def __init__(self, threads: int | None = None) -> None:
        from ritorno.devices.cpu.backend import CpuBackend  # A GPU machine may lack it.

        self.backend = CpuBackend(threads)
        if "read_probe" not in self.backend._packers:
            sys.exit("This build has no probes of the hardware; `make install-dev` adds them.")
        self._memory = self.backend.allocate(_PROBE_MEGABYTES, 2**20, DType.BYTE)
        self.backend.fill_with_nan(self._memory)

    def describe(self) -> str:
        info = Path("/proc/cpuinfo")
        name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        return f"{name[1] if name else 'unknown processor'}, {self.backend.description}"

    def bytes_per_second(self) -> float:
        """Reading 1 GiB in order, with the number of streams that this processor likes best."""
        seconds = min(
            self._time("read_probe", data=self._memory, megabytes=_PROBE_MEGABYTES, streams=streams)
            for streams in (1, 4, 8, 16)
        )
        return _PROBE_MEGABYTES * 2**20 / seconds

    def flops(self) -> float:
        millions = 20_000
        return 2e6 * millions / self._time("multiply_probe", millions=millions)

    def _time(self, kernel: str, **fields: object) -> float:
        started = time.perf_counter()
        self.backend.run_kernel(kernel, **fields)
        return time.perf_counter() - started


def ritorno_command(model: str, *flags: str) -> list[str]:
    plain = [] if {"--speculate", "--speculative-config"} & {*flags} else ["--no-speculate"]
    return [sys.executable, "-m", "ritorno", "serve", model, "--device", "cpu", *plain, *flags]


@contextmanager
def server(command: Sequence[str]) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """Start a server on a free loopback port, and give its URL once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    arguments = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(arguments, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_healthy(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{command[0]} did not start:\n{log.read().decode()[-2000:]}")
                time.sleep(0.02)
            yield url, process
        finally:
            process.terminate()


def _is_healthy(url: str) -> bool:
    try:
        with urllib.request.urlopen(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False
