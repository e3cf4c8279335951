"""Images: time to a first token against llama-server, and what encoder graphs cost and save."""

import argparse
import asyncio
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from harness import (
    Hardware,
    alternate,
    encoding_seconds,
    engine_for,
    print_table,
    ratio,
    ritorno_command,
    server,
)
from random_checkpoint import SMOLVLM, write_config

from ritorno.bench.images import RandomImages
from ritorno.bench.load import Load, RequestTiming, request_body, send_requests
from ritorno.bench.prompts import RandomPrompts
from ritorno.checkpoint.folder import FolderCheckpoint
from ritorno.devices.base.host import usable_cores
from ritorno.text.tokenizer.tokenizer import Tokenizer

QWEN_SIDE_TOKENS = 18  # Of a 512 x 512 image.


def ask(url: str, model: str, text: str, output_len: int) -> RequestTiming:
    """About a fresh 512 x 512 image."""
    image = RandomImages("{(512, 512, 1): 1}", 1, 0, {}, seed=None).urls()
    body = request_body(
        model, text, output_len, True, {"temperature": 0, "ignore_eos": True}, image
    )
    (timing,) = asyncio.run(send_requests(Load(f"{url}/v1/chat/completions"), [body]))
    if timing.error:
        raise SystemExit(timing.error)
    return timing


def first_token(options: argparse.Namespace) -> None:
    threads, prompt_tokens = str(usable_cores()), {}
    commands = {"Ritorno": ritorno_command(SMOLVLM, "--threads", threads)}
    for gguf, projector in zip(options.gguf, options.mmproj, strict=True):
        commands[gguf.stem] = [str(options.llama_bin / "llama-server"), "-m", str(gguf)]
        commands[gguf.stem] += ["--mmproj", str(projector), "-t", threads, "-fa", "on"]

    def seconds(name: str, url: str) -> float:
        timing = ask(url, SMOLVLM, "What is this?", 1)
        prompt_tokens[name] = timing.input_tokens
        return timing.chunk_times[-1] - timing.start

    with ExitStack() as stack:
        urls = {name: stack.enter_context(server(command))[0] for name, command in commands.items()}
        results = alternate(
            {name: partial(seconds, name, url) for name, url in urls.items()}, options.rounds
        )
    print_table(
        ["server", "prompt tokens", "first token, s", "against Ritorno"],
        (
            [name, prompt_tokens[name], f"{median(own):.1f}", ratio(own, results["Ritorno"])]
            for name, own in results.items()
        ),
    )


def padding(options: argparse.Namespace) -> None:
    tokens = QWEN_SIDE_TOKENS**2

    def encoder(**graph_options: object) -> partial[float]:
        flags = {"load_format": "dummy", "hf_overrides": {"num_hidden_layers": 1}}
        engine = engine_for(str(options.qwen), **flags, compilation_config=graph_options)
        return partial(encoding_seconds, engine, QWEN_SIDE_TOKENS)

    sides = {
        "replayed": encoder(encoder_cudagraph_token_budgets=[2 * tokens]),
        "eager": encoder(cudagraph_mm_encoder=False),
    }
    replayed, eager = alternate(sides, options.rounds).values()
    print_table(
        [f"replayed in a budget of {2 * tokens}, s", f"eager at {tokens} tokens, s", "ratio"],
        [[f"{median(replayed):.2f}", f"{median(eager):.2f}", ratio(replayed, eager)]],
    )


def serving(options: argparse.Namespace) -> None:
    model, prompts = (
        str(options.qwen),
        RandomPrompts(Tokenizer(FolderCheckpoint(options.qwen)), seed=None),
    )
    first_tokens: dict[str, list[float]] = {"true": [], "false": []}

    def seconds(graphs: str, url: str) -> float:
        timing = ask(url, model, prompts.text(512), 100)
        first_tokens[graphs].append(timing.chunk_times[0] - timing.start)
        return timing.chunk_times[-1] - timing.start

    flags = (
        "--load-format",
        "dummy",
        "--max-model-len",
        "2048",
        "--compilation-config.cudagraph_mm_encoder",
    )
    with ExitStack() as stack:
        sides = {
            graphs: partial(
                seconds,
                graphs,
                stack.enter_context(server(ritorno_command(model, *flags, graphs)))[0],
            )
            for graphs in first_tokens
        }
        results = alternate(sides, options.rounds)
    print_table(
        ["encoder graphs", "first token, s", "whole reply, s", "against true"],
        (
            [
                graphs,
                f"{median(first_tokens[graphs]):.1f}",
                f"{median(own):.1f}",
                ratio(own, results["true"]),
            ]
            for graphs, own in results.items()
        ),
    )


def main() -> None:
    works = {"first-token": first_token, "padding": padding, "serving": serving}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=works)
    parser.add_argument("--llama-bin", type=Path, help="holds llama-server")
    parser.add_argument("--gguf", type=Path, nargs="+", default=[], help="SmolVLM's text model")
    parser.add_argument("--mmproj", type=Path, nargs="+", default=[], help="an encoder for each")
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    print(f"{Hardware().describe()}; {options.rounds} rounds\n")
    with tempfile.TemporaryDirectory() as folder:
        options.qwen = write_config("qwen2.5-vl-3b", Path(folder))
        works[options.work](options)


if __name__ == "__main__":
    main()
