"""The mean KL divergence of each quantization, Ritorno's and llama.cpp's, from one reference.

The reference is llama-perplexity on a 16-bit GGUF. It cuts a text into pieces of 512 tokens, and
saves them with the log probabilities in their second halves. The text is Python's own help topics.
"""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import numpy as np
from harness import active_weight_bytes, engine_for, print_table

from ritorno import SamplingParams
from ritorno.api.requests import Prompt, RequestBuilder
from ritorno.core.config import DEFAULT_MODEL
from ritorno.engine.engine import Engine
from ritorno.ir.ops.sample import Sample

PIECE = 512


def reference_pieces(path: Path) -> Iterator[tuple[list[int], np.ndarray]]:
    length, vocab_size, count = map(int, np.fromfile(path, np.int32, 3, offset=8))
    tokens = np.fromfile(path, np.int32, count * length, offset=20).reshape(count, length)
    row = np.dtype([("scale", "f4"), ("least", "f4"), ("codes", "u2", vocab_size + vocab_size % 2)])
    rows = np.memmap(path, row, "r", 20 + tokens.nbytes).reshape(count, -1)
    for own_tokens, own in zip(tokens, rows, strict=True):
        logprobs = own["codes"] * own["scale"][:, None] + own["least"][:, None]
        yield own_tokens.tolist(), logprobs[:, :vocab_size]


def logprobs_of(engine: Engine, tokens: list[int]) -> np.ndarray:
    """Runs an eager engine's launches one by one, to see the logits that its sampler gets."""
    backend, logits = engine.runner.backend, []
    compile_, run = backend.compile, backend.run

    def run_each(programs: list) -> None:
        for launches, scratch in programs:
            for launch in launches:
                if isinstance(launch, Sample):
                    live = launch.logits.live
                    count = max(backend.read(live.total)().item() - live.skipped, 0)
                    logits.append(backend.read(launch.logits)()[:count])
                run([compile_([launch], scratch)])

    builder = RequestBuilder(engine.limits, engine.vocab_size, eos_tokens=(), seed=0)
    engine.add(*builder.build(Prompt(tokens), SamplingParams(max_tokens=1, prompt_logprobs=0)))
    with mock.patch.multiple(backend, compile=lambda *program: program, run=run_each):
        while engine.is_busy:
            engine.step()
    scores = np.concatenate(logits)[PIECE // 2 : PIECE - 1].astype(np.float64)
    scores -= scores.max(1, keepdims=True)
    return scores - np.log(np.exp(scores).sum(1, keepdims=True))


def our_row(label: str, model: str, reference: Path, **flags: str) -> tuple[str, str, str]:
    engine = engine_for(model, enforce_eager=True, **flags)
    means = []
    for tokens, expected in reference_pieces(reference):
        terms = np.exp(expected) * (expected - logprobs_of(engine, tokens))
        means.append(terms[expected > -16].sum() / len(expected))  # As llama-perplexity sums them.
    megabytes = active_weight_bytes(engine) / 1e6
    return f"Ritorno, {label}", f"{megabytes:,.0f}", f"{np.mean(means):.5f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-bin", type=Path, required=True, help="holds llama-perplexity")
    parser.add_argument("--reference", required=True, help="a GGUF in 16 bits")
    parser.add_argument("--gguf", nargs="*", default=[], help="quantized ones")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument(
        "--quantizations", nargs="*", default=["fp8", "int8", "int8_wide", "q4_mix", "int4"]
    )
    parser.add_argument("--pieces", default="8")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        text, reference = Path(folder) / "text", Path(folder) / "reference"
        text.write_text("\n".join(topic[:1500] for topic in topics.values()))

        def perplexity(gguf: str, *flags: object) -> str:
            command = [options.llama_bin / "llama-perplexity", "-m", gguf, "-c", str(PIECE)]
            command += ["--kl-divergence-base", reference, *flags]
            return subprocess.run(command, capture_output=True, check=True, text=True).stdout

        def rows() -> Iterator[tuple[str, str, str]]:
            for gguf in options.gguf:
                mean = re.findall(r"Mean +KLD: +(\S+)", perplexity(gguf, "--kl-divergence"))[0]
                name, megabytes = Path(gguf).stem, Path(gguf).stat().st_size / 1e6
                yield f"llama.cpp, {name}", f"{megabytes:,.0f}", f"{float(mean):.5f}"
                yield our_row(name, gguf, reference)
            yield our_row("exact weights", options.model, reference)
            yield our_row("8-bit KV cache", options.model, reference, kv_cache_dtype="int8")
            for name in options.quantizations:
                yield our_row(name, options.model, reference, quantization=name)

        perplexity(options.reference, "-f", text, "--chunks", options.pieces)
        print_table(["weights", "MB", "KL divergence"], rows())


if __name__ == "__main__":
    main()
