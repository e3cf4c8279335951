"""How vLLM's programs show a vector."""

import reprlib
from collections.abc import Sequence


def print_embeddings(embeds: Sequence[float], prefix: str = "Embeddings") -> None:
    print(f"{prefix}, {len(embeds)} values: {reprlib.repr(embeds)}")
