"""What a server's other tenants cost a chat model: LoRA adapters, and an idle embedder."""

import argparse
import asyncio
import json
import random
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from harness import Hardware, alternate, print_table, ratio, ritorno_command, server
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from ritorno.bench.load import Load, request_body, send_requests
from ritorno.core.config import DEFAULT_MODEL

_RANK, _ADAPTERS = 16, 8


def save_random_adapter(model: str, folder: Path) -> Path:
    """It adapts all seven projections of each layer of a Llama."""
    config = json.loads(Path(hf_hub_download(model, "config.json")).read_text())
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    kv = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    shapes = {f"self_attn.{name}": (hidden, hidden) for name in "qo"}
    shapes |= {f"self_attn.{name}": (kv, hidden) for name in "kv"}
    shapes |= {"mlp.gate": (inner, hidden), "mlp.up": (inner, hidden), "mlp.down": (hidden, inner)}
    rng, tensors = np.random.default_rng(), {}
    for layer in range(config["num_hidden_layers"]):
        for name, (outputs, inputs) in shapes.items():
            for half, shape in (("A", (_RANK, inputs)), ("B", (outputs, _RANK))):
                key = f"base_model.model.model.layers.{layer}.{name}_proj.lora_{half}.weight"
                tensors[key] = rng.standard_normal(shape, np.float32) / 100
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": _RANK, "lora_alpha": _RANK}))
    return folder


def tokens_per_second(url: str, names: list[str]) -> float:
    """One stream for each name, with 32 tokens in and 128 out."""
    bodies = [
        request_body(name, "", 128, False, {"ignore_eos": True})
        | {"prompt": random.choices(range(1000, 30_000), k=32)}
        for name in names
    ]
    timings = asyncio.run(send_requests(Load(f"{url}/v1/completions"), bodies))
    if errors := [timing.error for timing in timings if timing.error]:
        raise SystemExit(errors[0])
    seconds = max(one.chunk_times[-1] for one in timings) - min(one.start for one in timings)
    return sum(one.output_tokens for one in timings) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(Hardware().describe())
    model, rows = options.model, []
    with tempfile.TemporaryDirectory() as name, server(ritorno_command(model)) as (alone, _):
        folder = Path(name)
        modules = [f"{n}={save_random_adapter(model, folder / str(n))}" for n in range(_ADAPTERS)]
        models = [{"model": model}, {"model": "sentence-transformers/all-MiniLM-L6-v2"}]
        (folder / "config.yaml").write_text(json.dumps({"models": models}))
        for work, command, names in (
            (
                f"16 streams over {_ADAPTERS} adapters of rank {_RANK}",
                ritorno_command(model, "--enable-lora", "--lora-modules", *modules),
                [str(n % _ADAPTERS) for n in range(16)],
            ),
            (
                "one stream beside an idle embedder",
                ritorno_command(f"--config={folder / 'config.yaml'}"),
                [model],
            ),
        ):
            with server(command) as (shared, _):
                sides = {
                    "shared": partial(tokens_per_second, shared, names),
                    "alone": partial(tokens_per_second, alone, [model] * len(names)),
                }
                alternate(sides, 1)
                speeds = alternate(sides, options.rounds * (1 if names[1:] else 3))
            medians = (f"{np.median(own):.0f}" for own in speeds.values())
            rows.append([work, *medians, ratio(*speeds.values())])
    print_table(["work", "tokens/s", "the model alone", "ratio"], rows)


if __name__ == "__main__":
    main()
