"""From the command to the first token, with the files in the page cache, in alternating rounds."""

import argparse
import asyncio
import os
import time
from functools import partial
from pathlib import Path
from statistics import median

from harness import Hardware, alternate, print_table, ratio, ritorno_command, server

from ritorno.bench.load import Load, request_body, send_requests
from ritorno.core.config import DEFAULT_MODEL
from ritorno.devices.base.host import usable_cores


def first_token_seconds(command: list[str], model: str) -> float:
    started = time.perf_counter()
    with server(command) as (url, _):
        body = request_body(model, "Hello", 1, False, {"ignore_eos": True})
        (timing,) = asyncio.run(send_requests(Load(f"{url}/v1/completions"), [body]))
        if timing.error:
            raise SystemExit(timing.error)
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--llama-bin", type=Path, help="holds llama-server")
    parser.add_argument("--gguf", help="the model, for llama-server")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    commands = {
        "Ritorno, from the weight cache": ritorno_command(options.model, "--speculate"),
        "Ritorno, without it": ritorno_command(
            options.model, "--speculate", "--weight-cache-bytes", "0"
        ),
    }
    if options.llama_bin:
        llama = [str(options.llama_bin / "llama-server"), "-m", options.gguf, "-fa", "on"]
        llama += ["-t", str(usable_cores()), "--no-warmup", "-c", "2048", "--fit", "off"]
        commands["llama-server"] = llama
    sides = {
        name: partial(first_token_seconds, one, options.model) for name, one in commands.items()
    }
    alternate(sides, 1)  # It fills both caches.
    results = alternate(sides, options.rounds)
    *_, last = results
    print(f"{options.model} on {Hardware().describe()}; {options.rounds} rounds\n")
    rows = (
        [name, f"{median(own):.2f}", ratio(own, results[last])] for name, own in results.items()
    )
    print_table(["side", "seconds", f"against {last}"], rows)


if __name__ == "__main__":
    main()
