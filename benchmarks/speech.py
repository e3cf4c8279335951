"""Whisper against whisper.cpp and faster-whisper, from an English WAV file to its text.

All sides decode greedily, with the language given. Each peer first tries all its settings, and then
counts with its fastest and with its fewest errors. A FILE.txt beside a recording has its words.
"""

import argparse
import contextlib
import json
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import requests
from harness import Hardware, alternate, print_table, ratio, server
from transformers import WhisperTokenizer

from ritorno import LLM

Transcriber = Callable[[Path, dict[str, Any]], tuple[float, str]]

# Each has Ritorno's flags, and for each peer that has it, the peer's name for it.
PRECISIONS = {
    "float32": ({}, {"faster-whisper": "float32"}),
    "float16": ({"dtype": "float16"}, {"whisper.cpp": ""}),
    "int8": (
        {"dtype": "float16", "quantization": "int8"},
        {"faster-whisper": "int8", "whisper.cpp": "-q8_0"},
    ),
}
# With the earlier text as context, both peers are slower and often loop.
_NO_CONTEXT = {"condition_on_previous_text": False}
SETTINGS = {
    "faster-whisper": [_NO_CONTEXT, _NO_CONTEXT | {"without_timestamps": True}, {"batch_size": 16}],
    "whisper.cpp": [{"max_context": "0"}, {"max_context": "0", "no_timestamps": "true"}],
}


def ours(llm: LLM, file: Path, settings: dict[str, Any]) -> tuple[float, str]:
    llm.reset_prefix_cache()  # Or it would not encode the same clips again.
    started = time.perf_counter()
    (transcript,) = llm.transcribe(file, language="en")
    return time.perf_counter() - started, transcript.text


@contextlib.contextmanager
def faster_whisper(options: argparse.Namespace, size: str, precision: str) -> Iterator[Transcriber]:
    script, folder = Path(__file__).with_name("speech_worker.py"), f"faster-whisper-{size}"
    command = [options.python, script, options.models / folder, precision, str(options.threads)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as own:

        def transcribe(file: Path, settings: dict[str, Any]) -> tuple[float, str]:
            print(json.dumps([str(file), settings]), file=own.stdin, flush=True)
            return json.loads(own.stdout.readline())

        yield transcribe


@contextlib.contextmanager
def whisper_cpp(options: argparse.Namespace, size: str, suffix: str) -> Iterator[Transcriber]:
    model = str(options.models / f"ggml-{size}{suffix}.bin")
    with server([options.whisper_server, "-m", model, "-t", str(options.threads)]) as (url, _):

        def transcribe(file: Path, settings: dict[str, Any]) -> tuple[float, str]:
            fields = {"language": "en", "token_timestamps": "false", "best_of": "1", **settings}
            started, files = time.perf_counter(), {"file": file.read_bytes()}
            reply = requests.post(f"{url}/inference", data=fields, files=files)
            return time.perf_counter() - started, reply.json()["text"]

        yield transcribe


def word_error_rate(texts: list[str], file: Path) -> str:
    """The lowest among the texts, after Whisper's own normalizing of English."""
    if not (reference := file.with_suffix(".txt")).is_file():
        return ""
    normalize = WhisperTokenizer.from_pretrained("openai/whisper-base").normalize
    said, *each = (normalize(one).split() for one in (reference.read_text(), *texts))
    return f"{min(edits(said, heard) for heard in each) / len(said):.1%}"


def edits(said: list[str], heard: list[str]) -> int:
    counts = errors = np.arange(len(heard) + 1)
    for row, word in enumerate(said, 1):
        kept = np.minimum(errors[:-1] + (np.array(heard) != word), errors[1:] + 1)
        errors = np.minimum.accumulate(np.append(row, kept) - counts) + counts
    return int(errors[-1])


def rows_of(options: argparse.Namespace, size: str, precision: str) -> Iterator[list[object]]:
    flags, peers = PRECISIONS[precision]
    llm = LLM(f"openai/whisper-{size}", threads=options.threads, **flags)
    llm._engine.finish_loading()  # As a server has, after some seconds with nothing to do.
    with contextlib.ExitStack() as stack:
        sides: dict[str, Transcriber] = {"Ritorno": partial(ours, llm)}
        for peer, name in peers.items():
            start = faster_whisper if peer == "faster-whisper" else whisper_cpp
            sides[peer] = stack.enter_context(start(options, size, name))
        for transcribe in sides.values():
            transcribe(options.files[0], {})
        texts: defaultdict[tuple[str, Path], list[str]] = defaultdict(list)

        def seconds(side: str, file: Path, settings: dict[str, Any]) -> float:
            time.sleep(0.3)  # For the last side's threads to stop spinning.
            taken, text = sides[side](file, settings)
            texts[side, file].append(text)
            return taken

        for file in options.files:
            best = {peer: min(SETTINGS[peer], key=partial(seconds, peer, file)) for peer in peers}
            best["Ritorno"] = {}
            runs = {side: partial(seconds, side, file, best[side]) for side in sides}
            times = alternate(runs, options.rounds)
            for peer in peers:
                rates = (word_error_rate(texts[side, file], file) for side in ("Ritorno", peer))
                own = times["Ritorno"]
                figures = f"{median(own):.2f}", ratio(times[peer], own), *rates
                yield [size, precision, file.name, f"{peer} {best[peer]}", *figures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="The shortest first.")
    parser.add_argument("--python", required=True, help="One that has faster-whisper.")
    parser.add_argument("--whisper-server", required=True, help="whisper.cpp's program.")
    parser.add_argument(
        "--models",
        required=True,
        type=Path,
        help="A folder with faster-whisper-SIZE, ggml-SIZE.bin and ggml-SIZE-q8_0.bin.",
    )
    parser.add_argument("--sizes", nargs="+", default=["base", "small"])
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(Hardware(options.threads).describe())
    headings = "size, precision, file, peer, seconds, against the peer, errors, the peer's"
    each = (rows_of(options, size, one) for size in options.sizes for one in options.precisions)
    print_table(headings.split(", "), (row for rows in each for row in rows))


if __name__ == "__main__":
    main()
