"""Requests that are far larger or costlier than usual, as the bodies that a client would send."""

import json
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

sys.path.append(str(Path(__file__).parents[1]))
from tests.support import heavy as support  # What the tests pin is what is measured.

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


class Heavy(NamedTuple):
    body: Callable[[], dict[str, Any]]
    statuses: tuple[int, ...]
    route: str = COMPLETIONS
    at_once: int = 1

    def data(self) -> bytes:
        return json.dumps(self.body()).encode()


def token_ids(count: int) -> list[int]:
    return random.choices(range(3, 40_000), k=count)


def prose(characters: int) -> str:
    words = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog"]
    return " ".join(random.choices(words, k=characters // 3))[:characters]


def guided(**constraint: object) -> dict[str, Any]:
    return {"prompt": "a", "max_tokens": 16, "structured_outputs": constraint}


_LONG_REPLY = {"max_tokens": 1000, "ignore_eos": True}

HEAVY = {
    "a schema of 1,000 chained `$defs`": Heavy(
        lambda: guided(json=support.chained_schema(1000)), (200,)
    ),
    "a grammar of 50,000 chained rules": Heavy(
        lambda: guided(grammar=support.chained_rules(50_000)), (400,)
    ),
    "an ambiguous grammar, `n` 16": Heavy(
        lambda: guided(grammar=support.AMBIGUOUS_GRAMMAR) | {"n": 16, "max_tokens": 200}, (200, 400)
    ),
    "1,000 prompts with one schema": Heavy(
        lambda: guided(json=support.chained_schema(3)) | {"prompt": ["a"] * 1000}, (200,)
    ),
    "a million ids written as floats": Heavy(lambda: {"prompt": [1234.0] * 1_000_000}, (400,)),
    "30 MB of text": Heavy(lambda: {"prompt": prose(30_000) * 1000}, (400,)),
    "twelve prompts of 1 MB at once": Heavy(lambda: {"prompt": prose(10**6)}, (400,), at_once=12),
    "`n` 128": Heavy(lambda: {"prompt": "a", "n": 128, **_LONG_REPLY}, (200,)),
    "512 prompts": Heavy(lambda: {"prompt": [token_ids(200) for _ in range(512)]}, (200,)),
    "a prompt of 60,000 tokens": Heavy(lambda: {"prompt": token_ids(60_000)}, (200,)),
    "`prompt_logprobs` with `n` 32": Heavy(
        lambda: {"prompt": token_ids(1000), "prompt_logprobs": 20, "n": 32}, (200,)
    ),
    "an agent's request with 100 tools": Heavy(
        lambda: support.agent_request(tools=100, turns=100) | {"tool_choice": "required"},
        (200,),
        CHAT,
    ),
}
