"""Each method of speculation against plain decoding, over HTTP, and beside llama-server.

Every measurement has a `cache_salt` of its own, so no round drafts from an earlier one's replies.
"""

import argparse
import asyncio
import json
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from harness import Hardware, alternate, print_table, ratio, ritorno_command, server

from ritorno import LLM, SamplingParams
from ritorno.bench.load import Load, request_body, send_requests
from ritorno.core.config import DEFAULT_MODEL
from ritorno.devices.base.host import usable_cores

METHODS = {
    "plain": None,
    "default": None,
    "ngram": {"method": "ngram"},
    "ngram-16": {"method": "ngram", "num_speculative_tokens": 16},
    "suffix": {"method": "suffix"},
    "self": {"method": "self"},
    "draft_model": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"},
}
PASSAGE = (
    "The harbour town wakes before sunrise, when the first boats come back with the night's catch. "
    "Workers in rubber boots sort the fish into crates of ice, and buyers from the inland markets "
    "walk between the rows with there notebooks open. By seven the auction is over, and the quay "
    "is washed down with sea water. The bakery on the corner opens its shutters, and the smell of "
    "bread drifts up the hill towards the school. Children wait for the bus beside the old "
    "lighthouse, wich has not been lit for thirty years. In the afternoon the wind "
    "usually turns, and the fishermen mend their nets in the shelter of the wall while they argue "
    "about the weather."
)
REWRITE = f"Copy this passage, correcting its spelling mistakes and nothing else.\n\n{PASSAGE}"
TOPICS = "a lighthouse keeper", "a lost dog", "a chess match", "a long train ride"

TURNS = 20
TOOLS = (
    "You run a warehouse. Answer each message with one JSON tool call. The tools are "
    "ship_order(order_id, city, carrier, notify_customer) and "
    "refund_order(order_id, reason, method, notify_customer)."
)
CITIES = "Lisbon", "Oslo", "Nairobi", "Quito", "Osaka", "Perth", "Tunis"
FAULTS = "damaged", "late", "incomplete"
EXAMPLE_CALLS = [
    {
        "name": "ship_order",
        "arguments": {
            "order_id": 4100,
            "city": "Lisbon",
            "carrier": "post",
            "notify_customer": True,
        },
    },
    {
        "name": "refund_order",
        "arguments": {
            "order_id": 4137,
            "reason": "late",
            "method": "card",
            "notify_customer": True,
        },
    },
]

Body = dict[str, Any]


def stories(count: int, first: int) -> list[str]:
    numbers = range(first, first + count)
    return [
        f"Write a long story about {TOPICS[n % len(TOPICS)]} in the year {1900 + n}."
        for n in numbers
    ]


def tool_loop(model: str) -> list[Body]:
    """Let the model work through a queue of orders once, and return each turn's request. Replies
    are the same under every method, so all sides can be sent the same conversations."""
    llm, bodies = LLM(model, device="cpu"), []
    messages = [{"role": "system", "content": TOOLS}]
    for turn in range(len(EXAMPLE_CALLS) + TURNS):
        order = 4100 + 37 * turn
        task = f"Order {order} is packed for {CITIES[turn % len(CITIES)]}."
        if turn % 3 == 1 or turn % 7 == 5:
            task = f"Order {order} arrived {FAULTS[turn // 2 % len(FAULTS) - 2]}; refund it."
        result = '{"status": "ok"}\n' if turn else ""
        messages.append({"role": "user", "content": result + task})
        if turn < len(EXAMPLE_CALLS):
            reply = json.dumps(EXAMPLE_CALLS[turn])
        else:
            (output,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=96))[0].outputs
            body = request_body(model, "", len(output.token_ids), True, {"temperature": 0})
            bodies.append(body | {"messages": [*messages]})
            reply = output.text
        messages.append({"role": "assistant", "content": reply})
    return bodies


class Side:
    """Gives decoded tokens a second, from the first token of a batch to its last."""

    def __init__(self, url: str, model: str, turns: Sequence[Body]) -> None:
        self._load, self._model, self._turns = Load(f"{url}/v1/chat/completions"), model, turns
        self._rounds = self.drafted = self.accepted = 0

    def __call__(self, work: str) -> float:
        self._rounds += 1
        salt, tokens, seconds = {"cache_salt": uuid.uuid4().hex}, 0, 0.0
        for batch in self._batches(work):
            timings = asyncio.run(send_requests(self._load, [body | salt for body in batch]))
            for timing, body in zip(timings, batch, strict=True):
                if timing.error or timing.output_tokens != body["max_tokens"]:
                    raise SystemExit(f"a server did other work: {timing.error}")
                self.drafted += timing.draft_tokens
                self.accepted += timing.accepted_tokens
                tokens += timing.output_tokens - 1
            times = [at for timing in timings for at in timing.chunk_times]
            seconds += max(times) - min(times)
        return tokens / seconds

    def _batches(self, work: str) -> list[list[Body]]:
        if work == "tools":
            return [[turn] for turn in self._turns]
        prompts, tokens, temperature = {
            "rewrite": ([REWRITE], 128, 0),
            "prose": (stories(1, self._rounds), 128, 0),
            "sampled": (stories(1, self._rounds), 128, 0.7),
            "noise": (stories(1, self._rounds), 128, 2),
            "streams": (stories(32, 32 * self._rounds), 32, 0),
        }[work]
        sampling = {"temperature": temperature, "seed": self._rounds, "ignore_eos": True}
        sampling |= {"top_k": 0, "top_p": 1, "min_p": 0}
        return [[request_body(self._model, text, tokens, True, sampling) for text in prompts]]


def commands_of(options: argparse.Namespace) -> dict[str, list[str]]:
    commands = {}
    for name in options.methods:
        flags = ["--speculative-config", json.dumps(METHODS[name])] if METHODS[name] else []
        flags += ["--speculate"] * (name == "default")
        commands[name] = ritorno_command(options.model, *flags)
    if options.llama_bin:
        llama = [str(options.llama_bin / "llama-server"), "-m", options.gguf, "-fa", "on"]
        commands["llama-server"] = llama = [
            *llama,
            "-t",
            str(usable_cores()),
            "-np",
            "1",
            "-c",
            "4096",
        ]
        for most in ("2", "4") if options.draft_gguf else ():
            drafting = ["-md", options.draft_gguf, "--spec-type", "draft-simple"]
            commands[f"llama-server, {most} drafts"] = [
                *llama,
                *drafting,
                "--spec-draft-n-max",
                most,
            ]
    return commands


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    works = ["rewrite", "prose", "sampled", "noise", "tools", "streams"]
    parser.add_argument("--only", nargs="+", choices=works, default=works)
    parser.add_argument(
        "--methods",
        nargs="+",
        choices=METHODS,
        default=[*METHODS],
        help="ratios are against the first",
    )
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--idle-seconds", type=int, default=8, help="for the default drafter")
    parser.add_argument("--llama-bin", type=Path, help="holds llama-server")
    parser.add_argument("--gguf", help="the model, for llama-server")
    parser.add_argument("--draft-gguf", help="its drafter")
    options = parser.parse_args()
    turns, first = tool_loop(options.model) if "tools" in options.only else [], options.methods[0]

    def rows(urls: dict[str, str]) -> Iterator[list[str]]:
        for work in options.only:
            sides = {
                name: Side(url, options.model, turns)
                for name, url in urls.items()
                if name in METHODS or work not in ("streams", "tools")
            }
            results = alternate(
                {name: partial(side, work) for name, side in sides.items()}, options.rounds
            )
            for name, side in sides.items():
                accepted = f"{side.accepted} of {side.drafted}" if side.drafted else ""
                speeds = results[name]
                yield [work, name, f"{median(speeds):.1f}", ratio(speeds, results[first]), accepted]

    print(f"{options.model} on {Hardware().describe()}; {options.rounds} rounds\n")
    with ExitStack() as stack:
        commands = commands_of(options).items()
        urls = {name: stack.enter_context(server(command))[0] for name, command in commands}
        time.sleep(options.idle_seconds)
        headings = ["work", "side", "tokens a second", f"against {first}", "drafts accepted"]
        print_table(headings, rows(urls))


if __name__ == "__main__":
    main()
