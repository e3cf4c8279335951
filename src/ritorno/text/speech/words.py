"""Finds when each word was said, from where the alignment heads attend."""

import codecs
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ritorno.ir.host_arrays import HostArray

_MEDIAN_WIDTH = 7


def token_starts(queries: HostArray, keys: HostArray, heads: int) -> list[int]:
    """Give the position at which each token begins, from the queries that predicted them."""
    queries, keys = (one.reshape(len(one), heads, -1) for one in (queries, keys))
    total = np.zeros((len(queries), len(keys)), np.float32)
    for head in range(heads):
        scores = np.einsum("td,pd->tp", queries[:, head], keys[:, head]) * keys.shape[2] ** -0.5
        shares = np.exp(scores - scores.max(1, keepdims=True))
        shares /= shares.sum(1, keepdims=True)
        shares = (shares - shares.mean(0)) / (shares.std(0) + 1e-20)
        padded = np.pad(shares, ((0, 0), (_MEDIAN_WIDTH // 2,) * 2), "reflect")
        total += np.sort(sliding_window_view(padded, _MEDIAN_WIDTH, 1))[..., _MEDIAN_WIDTH // 2]
    return _best_path(-total.astype(np.float64))


def _best_path(costs: HostArray) -> list[int]:
    """Dynamic time warping from corner to corner. Return the column at which it enters each row."""
    columns, steps = np.arange(costs.shape[1]), []
    best = costs[0].cumsum()
    for row in costs[1:]:
        diagonal = np.append(np.inf, best[:-1])
        # A path enters the row at some column, and then pays for each cell up to where it leaves.
        entering = np.minimum(best, diagonal) - (sums := row.cumsum()) + row
        least = np.minimum.accumulate(entering)
        steps.append((np.maximum.accumulate(columns * (entering == least)), diagonal < best))
        best = least + sums
    starts, column = [], columns[-1]
    for entries, is_diagonal in reversed(steps):
        starts.append(column := int(entries[column]))
        column -= int(is_diagonal[column])
    return [0, *reversed(starts)]


def split_words(pieces: Sequence[bytes], has_spaces: bool) -> Iterator[tuple[str, range]]:
    """Give each word with its punctuation, and those of its tokens that were spoken."""
    word, spoken = "", None
    for text, tokens in _whole_characters(pieces):
        is_spoken = any(unicodedata.category(letter)[0] in "LNS" for letter in text)
        is_apart = text[:1].isspace() or word[-1:].isspace() or (is_spoken and not has_spaces)
        if spoken and is_apart:
            yield word.strip(), spoken
            word, spoken = "", None
        word += text
        if is_spoken:
            spoken = range(spoken.start if spoken else tokens.start, tokens.stop)
    if spoken:
        yield word.strip(), spoken


def _whole_characters(pieces: Sequence[bytes]) -> Iterator[tuple[str, range]]:
    decoder, text, first = codecs.getincrementaldecoder("utf-8")("replace"), "", 0
    for end, piece in enumerate(pieces, 1):
        text += decoder.decode(piece, final=end == len(pieces))
        if not decoder.getstate()[0]:
            yield text, range(first, end)
            text, first = "", end
