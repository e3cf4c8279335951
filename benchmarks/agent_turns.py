"""What a turn of a long tool loop costs: the tokens computed again, and the time to prepare it.

python benchmarks/agent_turns.py [--chat-template FILE]
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
from harness import print_table

from ritorno.api.drive import drive
from ritorno.api.guides import Guides
from ritorno.core.config import EngineConfig
from ritorno.core.json_input import parse_json
from ritorno.server.routes import MODEL_ROUTES
from ritorno.server.startup import load_served_model

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support import agent_loop, scripted
from tests.support.checkpoints import SMOLLM2, save_tiny_checkpoint

_CONTEXT = 131_072
_WORDS = Path(__file__).parents[1].joinpath("LICENSE").read_text().split()


def recomputed() -> Iterator[list[object]]:
    """The counts depend on the kind of cache and not on the model's size."""
    for family in ("llama", "qwen3_5_text"):
        with tempfile.TemporaryDirectory() as folder:
            save_tiny_checkpoint(Path(folder), family, max_position_embeddings=16_384)
            config = EngineConfig.from_flags(str(scripted.add_markup(Path(folder))))
            engine, model = load_served_model(config, [])
            for protocol in agent_loop.PROTOCOLS:
                engine.forget_prefixes()
                turns = agent_loop.run_loop(engine, model, protocol)
                again = max(turn.unchanged_tokens - turn.cached_tokens for turn in turns)
                yield [family, protocol.__name__, turns[-1].prompt_tokens, again, config.block_size]


def preparing(template: str | None, turns: int) -> Iterator[list[object]]:
    """From the body's bytes to the engine's request. The replies come from a tiny model with
    SmolLM2's tokenizer, which plays no part in the time."""
    small = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    small |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}
    overrides = small | {"max_position_embeddings": _CONTEXT}
    config = EngineConfig.from_flags(
        SMOLLM2, load_format="dummy", hf_overrides=overrides, chat_template=template
    )
    engine, model = load_served_model(config, [])
    draw = random.Random(0)

    def words(count: int) -> str:
        return " ".join(draw.choices(_WORDS, k=count))

    for protocol in agent_loop.PROTOCOLS:
        fields = {f"field{n}": {"enum": ["a"], "description": words(8)} for n in range(4)}
        schema = {"type": "object", "properties": fields, "required": ["field0"]}
        agent = protocol(
            [
                {"name": f"tool{n}", "description": words(30), "parameters": schema}
                for n in range(50)
            ]
        )
        agent.say(words(50))
        seconds, tokens = [], 0
        while len(seconds) < 5:
            forced = {"type": "any"} if protocol is agent_loop.Messages else "required"
            quick = {"tool_choice": forced, "chat_template_kwargs": {"enable_thinking": False}}
            data = msgspec.json.encode(agent.body() | quick | {"logit_bias": {2: 100}})
            started = time.perf_counter()
            answer = MODEL_ROUTES[agent.path].answer(parse_json(data), model)
            if (tokens := len(answer.replies[0].request.prompt)) >= 100_000:
                seconds.append(time.perf_counter() - started)
            drive(engine, answer.replies, lambda delta: None)
            result = words(10 if seconds else 68_000 // turns)
            agent.take(msgspec.json.decode(msgspec.json.encode(answer.whole())), result)
        times = statistics.median(seconds), max(seconds)
        yield [protocol.__name__, f"{tokens:,}", *(f"{1000 * one:.1f}" for one in times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chat-template", help="for the time to prepare; by default SmolLM2's")
    parser.add_argument("--turns", type=int, default=20, help="about how many make 100,000 tokens")
    options = parser.parse_args()
    headings = "protocol", "tokens", "median ms to prepare", "most"
    print_table(headings, preparing(options.chat_template, options.turns))
    Guides.maker = scripted.scripted_maker
    headings = "family", "protocol", "last prompt", "most unchanged tokens recomputed", "block"
    print_table(headings, recomputed())


if __name__ == "__main__":
    main()
