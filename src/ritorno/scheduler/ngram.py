"""Drafts by finding a sequence's last few tokens earlier in it."""

from array import array
from collections.abc import Sequence

_TOKEN_BYTES = array("i").itemsize


def look_up(
    tokens: Sequence[int], searched: bytearray, lengths: range, count: int
) -> tuple[int, list[int]]:
    """The longest of `lengths` that matches, and the `count` tokens after its latest match.
    `searched` is kept between calls, and holds the tokens as bytes."""
    searched += array("i", tokens[len(searched) // _TOKEN_BYTES :]).tobytes()
    length, after, search_end = 0, 0, len(searched) - _TOKEN_BYTES
    for longer in range(lengths.start, min(lengths.stop, len(tokens))):
        ending = searched[-longer * _TOKEN_BYTES :]
        while (at := searched.rfind(ending, 0, search_end)) > 0 and at % _TOKEN_BYTES:
            search_end = at + len(ending) - 1
        if at < 0:
            break
        # A longer match holds this one, so it can end no later.
        search_end = at + len(ending)
        length, after = longer, search_end // _TOKEN_BYTES
    if not length:
        return 0, []
    # A match near the end means that the text repeats, so its continuation does too.
    period = len(tokens) - after
    return length, [tokens[after + ahead % period] for ahead in range(count)]
