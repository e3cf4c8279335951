"""Random text prompts of a given length in tokens."""

import random
import re

from ritorno.core.errors import ConfigError
from ritorno.text.tokenizer.tokenizer import Tokenizer

_TOKENS_SCANNED = 20_000


class RandomPrompts:
    """Joins words that are single tokens, so that the text tokenizes back to the same count."""

    def __init__(self, tokenizer: Tokenizer, seed: int | None) -> None:
        self._random = random.Random(seed)
        pieces = [tokenizer.token_text(token) for token in range(_TOKENS_SCANNED)]
        self._words = [piece for piece in pieces if re.fullmatch(" [A-Za-z]+", piece)]
        if not self._words:  # WordPiece marks what continues a word, and not what starts one.
            whole = (f" {one}" for one in pieces if re.fullmatch("[a-z]{2,}", one))
            self._words = [word for word in whole if len(tokenizer.encode(word, False)) == 1]
        if not self._words:
            raise ConfigError("the tokenizer has no whole words to make random prompts of")

    def text(self, tokens: int) -> str:
        return "".join(self._random.choices(self._words, k=tokens))

    def length(self, mean: int, range_ratio: float) -> int:
        spread = round(mean * range_ratio)
        return max(1, self._random.randint(mean - spread, mean + spread))
