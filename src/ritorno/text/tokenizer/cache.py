"""Remembers the tokens of messages, so that a long conversation is tokenized only where it is new.

A tokenizer splits a text at its special tokens before it does anything else. A prompt that is cut
just before such tokens therefore gives the same ids piece by piece as it does whole.
"""

import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable

from ritorno.text.tokenizer.tokenizer import Tokenizer

_MAX_BYTES = 64 << 20
_ENTRY_BYTES = 256  # Of the key, the array and their place in the table.
_LEAST_PIECE_CHARACTERS = 256  # A shorter piece is joined to the next.


class TokenCache:
    """For any thread."""

    def __init__(self, tokenizer: Tokenizer, sample: str) -> None:
        """`sample` is a prompt that has the template's tokens between messages."""
        self._tokenizer = tokenizer
        markers = "|".join(map(re.escape, tokenizer.boundaries_in(sample)))
        self._boundary = re.compile(markers or "(?!)")
        self._tokens: OrderedDict[tuple[str | None, str], array[int]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def encode(self, text: str, salt: str | None, check: Callable[[str, int], None]) -> list[int]:
        """Only prompts with the same salt share pieces. `check` gets the text that is yet to be
        tokenized and the number of the other tokens, and may refuse the prompt."""
        pieces = self._pieces(text)
        with self._lock:
            known = [self._tokens.get((salt, piece)) for piece in pieces]
        missing = [piece for piece, found in zip(pieces, known, strict=True) if found is None]
        check("".join(missing), sum(len(found) for found in known if found))
        new = iter(self._tokenizer.encode_pieces(missing))
        tokens = array("i")
        with self._lock:
            for piece, found in zip(pieces, known, strict=True):
                found = array("i", next(new)) if found is None else found
                tokens += found
                self._remember((salt, piece), found)
        return tokens.tolist()

    def _pieces(self, text: str) -> list[str]:
        pieces, start = [], 0
        while match := self._boundary.search(text, start + _LEAST_PIECE_CHARACTERS):
            pieces.append(text[start : match.start()])
            start = match.start()
        return [*pieces, text[start:]]

    def _remember(self, key: tuple[str | None, str], tokens: "array[int]") -> None:
        if key in self._tokens:
            return self._tokens.move_to_end(key)
        self._tokens[key] = tokens
        self._bytes += _size(key, tokens)
        while self._bytes > _MAX_BYTES:
            self._bytes -= _size(*self._tokens.popitem(last=False))
        return None


def _size(key: tuple[str | None, str], tokens: "array[int]") -> int:
    return _ENTRY_BYTES + key[0].__sizeof__() + key[1].__sizeof__() + 4 * len(tokens)
