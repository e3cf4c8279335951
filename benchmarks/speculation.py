"""Speculation against plain decoding, and a draft model beside llama-server with the same pair."""

import argparse
import asyncio
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from harness import Hardware, alternate, print_table, ratio, ritorno_command, server

from ritorno.backends.host import usable_cores
from ritorno.bench.load import Load, request_body, send_requests
from ritorno.core.config import DEFAULT_MODEL

DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
METHODS = {
    "plain": (),
    "ngram": ("--speculative-config.method", "ngram"),
    "draft_model": ("--speculative-config.model", DRAFTER),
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


def stories(count: int, first: int) -> list[str]:
    numbers = range(first, first + count)
    return [
        f"Write a long story about {TOPICS[n % len(TOPICS)]} in the year {1900 + n}."
        for n in numbers
    ]


class Side:
    """Gives decoded tokens a second, from the first token of all to the last."""

    def __init__(self, url: str) -> None:
        self._load = Load(f"{url}/v1/chat/completions")
        self._rounds = self.drafted = self.accepted = 0

    def __call__(self, work: str) -> float:
        self._rounds += 1
        prompts, tokens, sampling = {
            "rewrite": ([REWRITE], 128, {"temperature": 0}),
            "prose": (stories(1, self._rounds), 128, {"temperature": 0}),
            "sampled": (stories(1, self._rounds), 128, {"temperature": 1, "seed": self._rounds}),
            "streams": (stories(32, 32 * self._rounds), 32, {"temperature": 0}),
        }[work]
        sampling |= {"ignore_eos": True, "top_k": 0, "top_p": 1, "min_p": 0}
        bodies = [request_body(DEFAULT_MODEL, text, tokens, True, sampling) for text in prompts]
        timings = asyncio.run(send_requests(self._load, bodies))
        if any(timing.error or timing.output_tokens != tokens for timing in timings):
            raise SystemExit(f"a server did other work: {timings[0].error}")
        self.drafted += sum(timing.draft_tokens for timing in timings)
        self.accepted += sum(timing.accepted_tokens for timing in timings)
        times = [at for timing in timings for at in timing.chunk_times]
        return len(prompts) * (tokens - 1) / (max(times) - min(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    works = ["rewrite", "prose", "sampled", "streams"]
    parser.add_argument("--only", nargs="+", choices=works, default=works)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--llama-bin", type=Path, help="holds llama-server")
    parser.add_argument("--gguf", type=Path, nargs=2, metavar=("360M", "135M"))
    options = parser.parse_args()
    commands = {name: ritorno_command(DEFAULT_MODEL, *flags) for name, flags in METHODS.items()}
    if options.llama_bin:
        llama = [str(options.llama_bin / "llama-server"), "-m", str(options.gguf[0]), "-fa", "on"]
        llama += ["-t", str(usable_cores()), "-np", "1", "-c", "2048"]
        commands["llama-server"] = llama
        for most in ("2", "4"):
            drafting = ["-md", str(options.gguf[1]), "--spec-type", "draft-simple"]
            commands[f"llama-server, {most} drafts"] = [
                *llama,
                *drafting,
                "--spec-draft-n-max",
                most,
            ]

    def rows(urls: dict[str, str]) -> Iterator[list[str]]:
        for work in options.only:
            sides = {
                name: Side(url)
                for name, url in urls.items()
                if name in METHODS or work != "streams"
            }
            results = alternate(
                {name: partial(side, work) for name, side in sides.items()}, options.rounds
            )
            for name, side in sides.items():
                accepted = f"{side.accepted} of {side.drafted}" if side.drafted else ""
                speeds = results[name]
                yield [
                    work,
                    name,
                    f"{median(speeds):.1f}",
                    ratio(speeds, results["plain"]),
                    accepted,
                ]

    print(f"{DEFAULT_MODEL} on {Hardware().describe()}; {options.rounds} rounds\n")
    with ExitStack() as stack:
        urls = {name: stack.enter_context(server(command))[0] for name, command in commands.items()}
        print_table(
            ["work", "side", "tokens a second", "against plain", "drafts accepted"], rows(urls)
        )


if __name__ == "__main__":
    main()
