"""The rows that the sample op reads and writes, as 32-bit words."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ritorno.core.messages import EngineRequest, TokenLogprobs
from ritorno.core.request_limits import (
    MAX_LOGIT_BIASES,
    MAX_LOGPROB_TOKENS,
    MAX_STOP_TOKENS,
    MAX_TOP_LOGPROBS,
)
from ritorno.core.sampling_params import SamplingParams

_HEADER = np.dtype(
    [
        ("noise_key", "<u8"),
        ("prompt_tokens", "<i4"),
        ("min_length", "<i4"),
        ("top_k", "<i4"),
        ("logprobs", "<i4"),
        ("prompt_logprobs", "<i4"),
        ("bias_count", "<i4"),
        ("stop_count", "<i4"),
        ("named_count", "<i4"),
        ("temperature", "<f4"),
        ("top_p", "<f4"),
        ("min_p", "<f4"),
        ("repetition_penalty", "<f4"),
        ("presence_penalty", "<f4"),
        ("frequency_penalty", "<f4"),
    ]
)
_BIAS = np.dtype([("token", "<i4"), ("value", "<f4")])
_RESULT = np.dtype(
    [
        ("token", "<i4"),
        ("rank", "<i4"),
        ("logprob", "<f4"),
        ("top_tokens", "<i4", MAX_TOP_LOGPROBS),
        ("top_logprobs", "<f4", MAX_TOP_LOGPROBS),
        ("is_finite", "<i4"),
        ("named_logprobs", "<f4", MAX_LOGPROB_TOKENS),
        ("margin", "<f4"),
    ]
)

HEADER_WORDS = _HEADER.itemsize // 4
# A request's stop tokens and the model's own are limited to MAX_STOP_TOKENS each.
SETTINGS_WORDS = (
    HEADER_WORDS + MAX_LOGIT_BIASES * _BIAS.itemsize // 4 + 2 * MAX_STOP_TOKENS + MAX_LOGPROB_TOKENS
)
RESULT_WORDS = _RESULT.itemsize // 4

MAX_MARGIN = 3

_GREEDY_BELOW = 1e-5


def setting_word(name: str) -> int:
    """Where a field of the header begins."""
    assert _HEADER.fields
    return _HEADER.fields[name][1] // 4


def result_word(name: str) -> int:
    """Where a field of a result begins."""
    assert _RESULT.fields
    return _RESULT.fields[name][1] // 4


def encode_settings(request: EngineRequest, vocab_size: int) -> NDArray[np.int32]:
    """The header, the logit biases, the stop tokens, and the tokens of `logprob_token_ids`."""
    params, most_listed = request.params, min(vocab_size, MAX_TOP_LOGPROBS)
    biases = np.array(list((params.logit_bias or {}).items()), _BIAS)
    stops = np.array(sorted(request.stop_tokens), np.int32)
    named = np.fromiter(params.logprob_token_ids or (), np.int32)
    header = (
        request.noise_key,
        len(request.prompt),
        len(request.prompt) + min(params.min_tokens, request.max_tokens),
        params.top_k if 0 < params.top_k < vocab_size else 0,
        min(params.logprobs or 0, most_listed) if params.wants_logprobs else -1,
        -1 if params.prompt_logprobs is None else min(params.prompt_logprobs, most_listed),
        len(biases),
        len(stops),
        len(named),
        0 if params.temperature < _GREEDY_BELOW else params.temperature,
        params.top_p,
        params.min_p,
        params.repetition_penalty,
        params.presence_penalty,
        params.frequency_penalty,
    )
    parts = np.array([header], _HEADER), biases, stops, named
    return np.frombuffer(b"".join(part.tobytes() for part in parts), np.int32)


def is_plain_draw(params: SamplingParams) -> bool:
    """Whether no bias, penalty or filter can change the token."""
    is_filtered = params.top_k > 0 or params.top_p < 1 or params.min_p > 0
    penalties = params.repetition_penalty - 1, params.presence_penalty, params.frequency_penalty
    is_adjusted = params.logit_bias or params.min_tokens or any(penalties)
    return not (is_adjusted or (is_filtered and params.temperature >= _GREEDY_BELOW))


def decode_tokens(results: NDArray[np.int32]) -> list[int]:
    tokens: list[int] = results[:, 0].tolist()
    return tokens


def decode_margin(row: NDArray[np.int32]) -> float:
    """How far its token's logit was ahead of the next best, noise and all, up to MAX_MARGIN."""
    return float(row.view(np.float32)[result_word("margin")])


def not_finite_rows(results: NDArray[np.int32]) -> set[int]:
    return set(np.flatnonzero(results[:, result_word("is_finite")] == 0).tolist())


def decode_logprobs(
    row: NDArray[np.int32], listed: int, named: Sequence[int] = ()
) -> TokenLogprobs:
    """Lists the `named` tokens if there are any, and otherwise the best `listed`."""
    results: NDArray[Any] = row.view(_RESULT)
    token, rank, logprob, top_tokens, top_logprobs, _, named_logprobs, _ = results.item()
    if named:
        top = zip(named, named_logprobs[: len(named)].tolist(), strict=True)
    else:
        top = zip(top_tokens[:listed].tolist(), top_logprobs[:listed].tolist(), strict=True)
    return TokenLogprobs(token, logprob, rank, list(top), is_ranked=not named)
