"""Abuses a server on loopback, and fails unless it holds.

`crowd` has many clients, preemption, disconnects and bad requests. Each finished reply must equal
its solo run, all blocks must come back, and memory must stay flat. `heavy` runs each heavy request
beside ordinary clients under a memory cap. No reply may change, and their worst wait for a first
token may be at most three times what it is without them.
"""

import argparse
import asyncio
import json
import random
import time
from collections import Counter

import aiohttp
import isolation
import psutil
from harness import print_table, ritorno_command, server

BAD = [
    b"{",
    b'{"prompt": []}',
    b'{"prompt": [99999999]}',
    b'{"prompt": "a", "n": 1000000}',
    b'{"prompt": "a", "max_tokens": 1000000}',
    b'{"prompt": "a", "structured_outputs": {"regex": "("}}',
    b"[" * 10_000,
]
MOST_GROWTH = 0.02
PARTS = ["crowd", "heavy"]


def good_bodies(count: int, rng: random.Random) -> list[dict[str, object]]:
    shared = rng.choices(range(3, 300), k=16)
    kinds = [
        {"ignore_eos": True},
        {"n": 2},
        {"structured_outputs": {"regex": "[a-z ]{40}"}},
        {"stop": ["e "]},
    ]
    return [
        {
            "prompt": shared[: 16 * (seed % 2)] + rng.choices(range(3, 300), k=rng.randint(1, 10)),
            "max_tokens": rng.randint(1, 24),
            "seed": seed,
            "logprobs": 1,
            "stream": seed % 3 > 0,
            **kinds[seed % len(kinds)],
        }
        for seed in range(count)
    ]


class Clients:
    def __init__(self, session: aiohttp.ClientSession, rng: random.Random) -> None:
        self.counts: Counter[str] = Counter()
        self._session, self._rng = session, rng
        self._solo: list[tuple[dict[str, object], object]] = []
        self._usual_seconds = 1.0

    async def learn(self, bodies: list[dict[str, object]]) -> None:
        self._solo = [(body, await self._ask(body)) for body in bodies]

    async def send_one(self) -> None:
        if self._rng.random() < 0.1:
            async with self._session.post("/v1/completions", data=self._rng.choice(BAD)) as reply:
                self.counts["refused" if reply.status == 400 else "wrong"] += 1
            return
        (body, expected), started = self._rng.choice(self._solo), time.monotonic()
        # Late enough that many leave in the middle of a reply, and not only from the queue.
        leaves = self._rng.random() < 1 / 3
        patience = self._usual_seconds * self._rng.uniform(0.5, 1) if leaves else 3600
        try:
            reply = await asyncio.wait_for(self._ask(body), patience)
        except TimeoutError:
            self.counts["disconnected" if leaves else "wrong"] += 1
            return
        self._usual_seconds += (time.monotonic() - started - self._usual_seconds) / 20
        self.counts["equal to its solo run" if reply == expected else "wrong"] += 1

    async def metric(self, name: str) -> float:
        async with self._session.get("/metrics") as response:
            lines = (await response.text()).splitlines()
        return float(next(line for line in lines if line.startswith(f"vllm:{name}")).split()[-1])

    async def _ask(self, body: dict[str, object]) -> object:
        async with self._session.post("/v1/completions", json=body) as response:
            data = await response.read()
        frames = [frame[6:] for frame in data.split(b"\n\n")[:-2]] if body["stream"] else [data]
        choices = [choice for frame in frames for choice in json.loads(frame)["choices"]]
        return sorted(choices, key=lambda choice: choice["index"])


async def abuse(url: str, process: psutil.Process, options: argparse.Namespace) -> bool:
    rng, memory = random.Random(0), []
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
        clients, numbers = Clients(session, rng), iter(range(1, options.requests + 1))
        await clients.learn(good_bodies(60, rng))

        async def client() -> None:
            for number in numbers:
                await clients.send_one()
                if number % (options.requests // 5) == 0:
                    memory.append(process.memory_info().rss)

        await asyncio.gather(*(client() for _ in range(options.clients)))
        await asyncio.sleep(2)
        held = await clients.metric("kv_cache_usage_perc")
        preemptions = await clients.metric("num_preemptions_total")
    rows = [
        *clients.counts.items(),
        ("preemptions", f"{preemptions:.0f}"),
        ("blocks held at the end", f"{held:.0%}"),
        ("MB after each fifth", ", ".join(f"{size / 1e6:.0f}" for size in memory)),
    ]
    print_table(["requests", "count"], rows)
    is_flat = memory[-1] <= memory[1] * (1 + MOST_GROWTH)
    return not clients.counts["wrong"] and preemptions > 0 and held == 0 and is_flat


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--seconds", type=float, default=15, help="beside each heavy request")
    parser.add_argument("--memory-cap-mb", type=int, default=3000)
    options = parser.parse_args()
    if "crowd" in options.parts:
        flags = "--num-gpu-blocks-override", "64", "--block-size", "16", "--max-model-len", "256"
        with server(ritorno_command(options.model, "--speculate", *flags)) as (url, process):
            if not asyncio.run(abuse(url, psutil.Process(process.pid), options)):
                raise SystemExit("the server did not hold under the crowd")
    if "heavy" in options.parts:
        with server(ritorno_command(options.model, *isolation.FLAGS)) as (url, process):
            run = isolation.holds_beside_heavy_requests(
                url, psutil.Process(process.pid), options.seconds, options.memory_cap_mb * 10**6
            )
            if not asyncio.run(run):
                raise SystemExit("the server did not hold under the heavy requests")


if __name__ == "__main__":
    main()
