"""One model on two ranks of one thread: on this host, and with a second host.

`shared` compares with one process of two threads. `hosts` compares with one rank alone and with
llama.cpp's RPC mode, and fits a model of the network to what it has measured.
"""

import argparse
import json
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from harness import alternate, engine_for, print_table, ratio

from ritorno import SamplingParams
from ritorno.bench.in_process import RandomBatches
from ritorno.engine.engine import Engine
from ritorno.graphs.plan import GraphKey, Kind
from ritorno.ir.ops.all_gather import AllGather
from ritorno.runner.inspection import time_launches

WORKS = {"decode": (1, 48), "prefill": (512, 0)}
"""The tokens in and out."""
CONTEXT = 2048
RPC_PORT = 50052
LINKS = {"10 Gb/s": 10e9 / 8, "100 Gb/s": 100e9 / 8}


def speed(engine: Engine, work: str) -> float:
    tokens_in, tokens_out = WORKS[work]
    params = SamplingParams(temperature=0, max_tokens=tokens_out + 1)
    taken = RandomBatches(engine).run(1, tokens_in, params)
    return tokens_out / taken.decode_seconds if tokens_out else tokens_in / taken.seconds


def shared(options: argparse.Namespace) -> None:
    flags = {"max_model_len": CONTEXT, "num_gpu_blocks_override": CONTEXT // 32}
    engines = {"one": engine_for(options.model, threads=2, **flags)}
    for name, threads in (("tensor", 1), ("pipeline", 2)):
        size = {f"{name}_parallel_size": 2}
        engines[name] = engine_for(options.model, threads=threads, **size, **flags)

    def rows() -> Iterator[list[str]]:
        for work in WORKS:
            sides = {name: partial(speed, one, work) for name, one in engines.items()}
            one, *others = alternate(sides, options.rounds).values()
            yield [work, f"{median(one):.1f}", *(ratio(other, one) for other in others)]

    print_table(["work", "one process", "two ranks", "two stages"], rows())


def memory(options: argparse.Namespace) -> None:
    """Each server fills its cache, and then each process's resident memory counts."""
    program = (
        "import sys; from ritorno import LLM, SamplingParams\n"
        f"llm = LLM(sys.argv[1], max_model_len={CONTEXT}, num_gpu_blocks_override={CONTEXT // 32}, "
        "**{sys.argv[2]: int(sys.argv[3])})\n"
        f"llm.generate([[7] * {CONTEXT - 1}], SamplingParams(max_tokens=1), use_tqdm=False)\n"
        "print(flush=True); input()"
    )
    rows, whole = [], 0
    for name, size in (("tensor", 1), ("tensor", 2), ("pipeline", 2)):
        command = [sys.executable, "-c", program, options.model, f"{name}_parallel_size", str(size)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            leader = psutil.Process(process.pid)
            each = [one.memory_info().rss for one in (leader, *leader.children())]
            process.communicate(b"\n")
        whole = whole or each[0]
        rows.append(
            [name, size, "; ".join(f"{one / 1e6:.0f}" for one in each), f"{max(each) / whole:.2f}x"]
        )
    print_table(["split", "ranks", "resident MB", "the most, against one process"], rows)


def hosts(options: argparse.Namespace) -> None:
    there = shlex.split(options.there)
    flags = {"threads": 1, "max_model_len": CONTEXT, "num_gpu_blocks_override": CONTEXT // 32}
    meeting = {"tensor_parallel_size": 2, "nnodes": 2, "master_addr": options.address}
    words = [f"--{name}={value}" for name, value in (flags | meeting | {"node_rank": 1}).items()]
    with ExitStack() as stack:

        def start(*command: object) -> None:
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            process = subprocess.Popen([*map(str, command)], **quiet)
            stack.callback(process.terminate)

        start(
            *there,
            sys.executable,
            "-m",
            "ritorno",
            "serve",
            options.model,
            "--no-speculate",
            *words,
        )
        engines = {"one": engine_for(options.model, **flags)}
        engines["two"] = engine_for(options.model, **flags, **meeting)
        if options.llama_bin:
            server = options.llama_bin / "ggml-rpc-server", "-p", RPC_PORT, "-t", 1, "-H"
            start(*server, options.address)
            start(*there, *server, options.other_address)
            time.sleep(1)
        seconds, rows = {}, []
        for work, (tokens_in, tokens_out) in WORKS.items():
            sides = {name: partial(speed, one, work) for name, one in engines.items()}
            if options.llama_bin:
                sides["rpc"] = partial(llama_speed, options, work)
            results = alternate(sides, options.rounds)
            seconds[work] = (1 if tokens_out else tokens_in) / median(results["one"])
            peer = results.get("rpc")
            rows.append([work, *(f"{median(results[one]):.1f}" for one in engines)])
            rows[-1] += [
                ratio(results["two"], results["one"]),
                ratio(results["two"], peer) if peer else "",
            ]
        print_table(["work", "one rank", "two hosts", "ratio", "against llama.cpp's RPC"], rows)
        print_model(engines["two"], seconds)


def llama_speed(options: argparse.Namespace, work: str) -> float:
    """It splits tensors over a server on each host, which is faster than splitting by layers."""
    tokens_in, tokens_out = WORKS[work]
    command = [options.llama_bin / "llama-bench", "-m", options.gguf, "-t", "1", "-fa", "on"]
    servers = ",".join(f"{host}:{RPC_PORT}" for host in (options.address, options.other_address))
    command += ["--rpc", servers, "-ngl", "999", "-sm", "tensor"]
    command += ["-p", "0" if tokens_out else str(tokens_in), "-n", str(tokens_out), "-r", "1"]
    command += [] if tokens_out else ["--no-warmup"]  # It would run the whole prompt twice.
    output = subprocess.run([*command, "-o", "json"], capture_output=True, check=True).stdout
    return float(json.loads(output)[0]["avg_ts"])


def print_model(engine: Engine, seconds: dict[str, float]) -> None:
    """On n ranks a step takes 1/n of one rank's seconds, and then a time for each message that a
    rank sends and for each byte. The collectives of the two works give those two times."""
    traffic, taken = [], []
    for tokens, _ in WORKS.values():
        key = GraphKey(Kind.MIXED, tokens)
        launches, times = (
            engine.runner.executor.graphs[key].launches,
            time_launches(engine.runner, key, 3),
        )
        # The launches over logits have few live rows, so only those over all tokens count.
        timed = [
            (launch.out.row_bytes * tokens, own)
            for launch, own in zip(launches, times, strict=True)
            if isinstance(launch, AllGather) and launch.out.live.total is launches[0].out.live.total
        ]
        traffic.append([len(timed), sum(nbytes for nbytes, _ in timed)])
        taken.append(sum(own for _, own in timed))
    message, byte = np.linalg.solve(np.array(traffic) * [1, 1 / 2], taken)
    print(f"\nA message takes {message * 1e6:.0f} us, and a GB {byte * 1e9:.2f} s.\n")
    rows = []
    for (work, one), (count, nbytes) in zip(seconds.items(), traffic, strict=True):
        each = (
            one / 8 + 7 * count * message + 7 / 8 * nbytes * max(byte, 1 / rate)
            for rate in LINKS.values()
        )
        rows.append([work, count, f"{nbytes / 1e6:.1f}", *(f"{one / step:.1f}x" for step in each)])
    print_table(["8 ranks against one", "collectives", "MB", *LINKS], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["shared", "memory", "hosts"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--there", help="the words that run a command on the other host")
    parser.add_argument("--address", help="this host's")
    parser.add_argument("--other-address")
    parser.add_argument("--llama-bin", type=Path, help="holds llama-bench and ggml-rpc-server")
    parser.add_argument("--gguf", help="the same model in 16 bits")
    options = parser.parse_args()
    globals()[options.work](options)


if __name__ == "__main__":
    main()
