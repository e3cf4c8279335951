"""all-MiniLM-L6-v2 in process, against ONNX Runtime, OpenVINO and llama.cpp.

Every side goes from texts to normalized vectors. Each peer first tries its settings on a part of
the work, and the rounds use its best. A peer sorts its batches by length.
"""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from harness import Hardware, alternate, print_table, ratio
from huggingface_hub import hf_hub_download

from ritorno import LLM

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
Embedder = Callable[[list[str], bool], tuple[float, list[float]]]


def texts_of(lengths: list[int], words: list[str]) -> list[str]:
    return [" ".join(random.choices(words, k=length - 2)) for length in lengths]


def ours(llm: LLM, texts: list[str], one_by_one: bool) -> tuple[float, list[float]]:
    started = time.perf_counter()
    results = [llm.embed(text) for text in texts] if one_by_one else [llm.embed(texts)]
    return time.perf_counter() - started, results[0][0].outputs.embedding


@contextlib.contextmanager
def worker(python: str, *arguments: object) -> Iterator[Embedder]:
    command = [python, Path(__file__).with_name("embedding_worker.py"), *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as own:

        def embed(texts: list[str], one_by_one: bool) -> tuple[float, list[float]]:
            print(json.dumps([texts, one_by_one]), file=own.stdin, flush=True)
            return json.loads(own.stdout.readline())

        yield embed


def settings_of(options: argparse.Namespace, threads: int, one_by_one: bool) -> dict[str, list]:
    sizes = [1] if one_by_one else [1, 4, 16]
    precisions = ["f32", "bf16", *[f"bf16x{threads}", f"f32x{threads}"] * (not one_by_one)]
    onnx = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return {
        "ONNX Runtime": [(onnx, form, size) for form in ("f32", "fused") for size in sizes],
        "OpenVINO": [(onnx, precision, size) for precision in precisions for size in sizes],
        "llama.cpp": [
            (file, Path(file).stem, size) for file in options.gguf for size in (256, 512)
        ],
    }


def rows_of(options: argparse.Namespace, texts: list[str], one_by_one: bool) -> Iterator[list]:
    threads, tokenizer = options.threads, hf_hub_download(MODEL, "tokenizer.json")

    def seconds(embed: Embedder, some: list[str]) -> float:
        time.sleep(0.3)  # For the last side's threads to stop spinning.
        return embed(some, one_by_one)[0]

    with contextlib.ExitStack() as stack:
        sides: dict[str, Embedder] = {
            f"Ritorno, {dtype}": partial(ours, LLM(MODEL, dtype=dtype, threads=threads))
            for dtype in ("float32", "bfloat16")
        }
        for peer, settings in settings_of(options, threads, one_by_one).items():
            trials = {}
            for file, *setting in settings:
                arguments = peer, file, tokenizer, threads, *setting
                with worker(options.python, *arguments) as embed:
                    trials[arguments] = min(seconds(embed, texts[:250]) for _ in range(2))
            if best := min(trials, key=trials.__getitem__, default=None):
                name = f"{peer}, {best[-2]}, batches of {best[-1]}"
                sides[name] = stack.enter_context(worker(options.python, *best))
        vectors = {name: embed(texts[:250], one_by_one)[1] for name, embed in sides.items()}
        timed = {name: partial(seconds, embed, texts) for name, embed in sides.items()}
        times = alternate(timed, options.rounds)
    for name, own in times.items():
        error = np.abs(np.subtract(vectors[name], vectors["Ritorno, float32"])).max()
        ratios = (ratio(own, times[f"Ritorno, {dtype}"]) for dtype in ("float32", "bfloat16"))
        yield [name, f"{1000 * statistics.median(own) / len(texts):.2f}", *ratios, f"{error:.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="that of the peers' environment")
    parser.add_argument("--gguf", nargs="*", default=[], help="the model in f32, f16 and bf16")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["batch", "query"])
    options = parser.parse_args()
    print(Hardware(options.threads).describe())
    random.seed(0)
    vocabulary = json.loads(Path(hf_hub_download(MODEL, "tokenizer.json")).read_text())
    words = [word for word in vocabulary["model"]["vocab"] if word.isascii() and word.isalpha()]
    mixed = [round(8 * 32 ** random.random()) for _ in range(2000)]
    cases = {
        "batch": ("2,000 texts of 8 to 256 tokens", mixed, False),
        "query": ("one query of 12 tokens", [12] * 500, True),
    }
    for work, lengths, one_by_one in [cases[options.only]] if options.only else cases.values():
        headings = work, "ms a text", "float32's lead", "bfloat16's lead", "largest difference"
        print_table(headings, rows_of(options, texts_of(lengths, words), one_by_one))


if __name__ == "__main__":
    main()
