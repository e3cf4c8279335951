"""What the prefix cache's tiers save and cost, and what sleep gives back."""

import argparse
import json
import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, pairwise
from pathlib import Path
from statistics import median
from threading import Event
from typing import Any
from urllib.request import Request, urlopen

from harness import Hardware, Table, alternate, print_table, ratio, ritorno_command, server

from ritorno.core.config import DEFAULT_MODEL

PROMPT_TOKENS = 4096
_SEEDS = count()


def new_prompt(length: int) -> list[int]:
    return random.Random(next(_SEEDS)).choices(range(100, 40_000), k=length)


def post(url: str, **body: Any) -> Any:
    headers = {"Content-Type": "application/json"}
    return urlopen(Request(url, json.dumps(body).encode(), headers))


def complete(url: str, **body: Any) -> Any:
    with post(f"{url}/v1/completions", temperature=0, ignore_eos=True, **body) as reply:
        return json.load(reply)


def restarts(models: list[str], rounds: int) -> Table:
    """Each request meets a new server. The files are dropped from the page cache before it."""

    def row(model: str) -> list[object]:
        prompt, replies = new_prompt(PROMPT_TOKENS), set()

        def first_token_seconds(*flags: str) -> float:
            os.sync()
            for file in Path(folder).glob("*/*"):
                with file.open("rb") as opened:
                    os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            with server(ritorno_command(model, *flags)) as (url, _):
                started = time.perf_counter()
                reply = complete(url, prompt=prompt, max_tokens=1, logprobs=5)
                replies.add(json.dumps(reply["choices"]))
                return time.perf_counter() - started

        with tempfile.TemporaryDirectory(dir=".") as folder:
            restored = partial(first_token_seconds, "--prefix-cache-dir", folder)
            restored()
            times = alternate({"cold": first_token_seconds, "restored": restored}, rounds)
        seconds = (f"{median(one):.2f}" for one in times.values())
        return [Path(model).name, *seconds, ratio(*times.values()), len(replies) == 1]

    return ["model", "cold, s", "after a restart, s", "sooner", "same bits"], map(row, models)


def writing(models: list[str], rounds: int) -> Table:
    def seconds(url: str) -> float:
        started = time.perf_counter()
        complete(url, prompt=[new_prompt(128) for _ in range(32)], max_tokens=128)
        return time.perf_counter() - started

    with (
        tempfile.TemporaryDirectory(dir=".") as folder,
        server(ritorno_command(models[0])) as (plain, _),
        server(ritorno_command(models[0], "--prefix-cache-dir", folder)) as (writer, _),
    ):
        times = alternate({url: partial(seconds, url) for url in (plain, writer)}, rounds)
    return ["32 streams with a folder, against none"], [[ratio(*times.values())]]


def stalls(models: list[str], rounds: int) -> Table:
    """Both sides have the same two cores."""

    def worst_gap(decoder: str, prefiller: str | None) -> float:
        def stream() -> float:
            body = {"prompt": new_prompt(16), "max_tokens": 4000, "ignore_eos": True}
            with post(f"{decoder}/v1/completions", stream=True, **body) as lines:
                times = []
                for _ in lines:
                    times.append(time.perf_counter())
                    if is_done.is_set():
                        break
            return max(later - earlier for earlier, later in pairwise(times))

        is_done, body = Event(), {"prompt": new_prompt(PROMPT_TOKENS), "max_tokens": 1}
        with ThreadPoolExecutor() as pool:
            streams = [pool.submit(stream) for _ in range(4)]
            time.sleep(2)
            if prefiller:
                first = complete(prefiller, kv_transfer_params={"do_remote_decode": True}, **body)
                body["kv_transfer_params"] = first["kv_transfer_params"]
            complete(decoder, **body)
            is_done.set()
        return max(one.result() for one in streams)

    def on_core(core: int, role: str) -> list[str]:
        transfer = {"kv_role": role, "kv_connector_extra_config": {"shared_storage_path": folder}}
        flags = "--kv-transfer-config", json.dumps(transfer)
        return ["taskset", "-c", str(core), *ritorno_command(models[0], *flags)]

    cores = sorted(os.sched_getaffinity(0))[:2]
    with (
        tempfile.TemporaryDirectory(dir=".") as folder,
        server(ritorno_command(models[0], "--threads", "2")) as (alone, _),
        server(on_core(cores[0], "kv_producer")) as (prefiller, _),
        server(on_core(cores[1], "kv_consumer")) as (decoder, _),
    ):
        sides = {"one engine": partial(worst_gap, alone, None)}
        gaps = alternate(sides | {"split": partial(worst_gap, decoder, prefiller)}, rounds)
    row = [*(f"{median(one):.2f}" for one in gaps.values()), ratio(*gaps.values())]
    return ["worst gap with one engine, s", "with prefill split off, s", "shorter"], [row]


def sleeping(models: list[str], rounds: int) -> Table:
    def row(model: str) -> list[object]:
        def resident_megabytes() -> float:
            pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
            return pages * os.sysconf("SC_PAGE_SIZE") / 1e6

        command = ["env", "VLLM_SERVER_DEV_MODE=1", *ritorno_command(model, "--enable-sleep-mode")]
        with server(command) as (url, process):
            complete(url, prompt=[new_prompt(128) for _ in range(8)], max_tokens=16)
            awake = resident_megabytes()
            post(f"{url}/sleep").close()
            asleep = resident_megabytes()
        return [Path(model).name, round(awake), round(asleep), f"{1 - asleep / awake:.0%}"]

    return ["model", "awake, MB", "asleep, MB", "given back"], map(row, models)


def main() -> None:
    parts = {one.__name__: one for one in (restarts, writing, stalls, sleeping)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[DEFAULT_MODEL])
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(Hardware().describe())
    for name in options.parts:
        print()
        print_table(*parts[name](options.models, options.rounds))


if __name__ == "__main__":
    main()
