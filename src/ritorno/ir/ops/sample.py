"""Picks each row's next token, or scores a token of the prompt."""

import math
from dataclasses import dataclass

from ritorno.core.config import LogprobsMode
from ritorno.core.request_limits import (
    MAX_LOGIT_BIASES,
    MAX_LOGPROB_TOKENS,
    MAX_STOP_TOKENS,
    MAX_TOP_LOGPROBS,
)
from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.launch import Launch
from ritorno.ir.ops.route import best_first
from ritorno.ir.reference import Frame, Tensor, torch
from ritorno.ir.sampling import (
    HEADER_WORDS,
    MAX_MARGIN,
    RESULT_WORDS,
    SETTINGS_WORDS,
    result_word,
    setting_word,
)
from ritorno.ir.trace import Trace, expect


@dataclass(eq=False)
class Sample(Launch):
    writes_state = True
    extent_fields = ("samples_plainly",)

    logits: Buffer
    table_rows: Buffer
    indices: Buffer
    settings: Buffer
    history: Buffer
    masks: Buffer | None
    mask_rows: Buffer | None
    reports_margin: bool = False
    logprobs_mode: LogprobsMode = "raw_logprobs"
    first_timestamp: int = 0

    def reference(self, frame: Frame) -> Tensor:
        logits, history = frame.floats(self.logits), frame(self.history)
        rows = frame.indices(self.table_rows, self.history.rows)
        index = frame.indices(self.indices, self.history.columns)[:, None]
        settings = _Settings(frame, frame(self.settings)[rows], logits.shape[1])
        is_plain, scores = frame.extent.samples_plainly, logits
        if not is_plain:
            scores = _adjusted(frame, settings, logits, history[rows].long(), index)
        if self.masks and self.mask_rows:
            words = frame(self.masks)[frame.indices(self.mask_rows, self.masks.rows)]
            is_allowed = (words[..., None] >> frame.range(32) & 1).flatten(1)[:, : logits.shape[1]]
            # An allowed token outranks every other, even if it is a barred stop token.
            masked = torch.where(is_allowed.bool(), scores.clamp(min=-1e37), -math.inf)
            if first := self.first_timestamp:
                is_due = masked[:, first:].logsumexp(1) > masked[:, :first].amax(1)
                is_text = frame.range(masked.shape[1]) < first
                masked = torch.where(is_due[:, None] & is_text, -math.inf, masked)
            scores = torch.where(frame(self.mask_rows) >= 0, masked, scores)
        temperature, peak = settings.real("temperature"), scores.amax(1, keepdim=True)
        logs = torch.where(scores == peak, 0, (scores - peak) / temperature)
        noise = _noise(frame, settings, index, logits.shape[1])
        logs = logs if is_plain else _filtered(settings, logs)
        token = (logs + noise).argmax(1, keepdim=True)
        in_prompt = index < settings.whole("prompt_tokens")
        token = torch.where(in_prompt, history[rows[:, None], index].long(), token)
        cells = rows * self.history.columns + index[:, 0]
        frame.put(history.view(-1, 1), cells, token, frame.is_live(self.out))

        results = torch.zeros_like(frame(self.out))
        fields = {"token": token, "is_finite": logits.isfinite().all(1, keepdim=True)}
        if self.reports_margin:
            noisy = scores + noise * temperature
            others = noisy.scatter(1, token, -math.inf).amax(1, keepdim=True)
            margin = (noisy.gather(1, token) - others).clamp(max=MAX_MARGIN)
            fields["margin"] = torch.where(in_prompt, 0, margin)
        if not is_plain:
            if self.logprobs_mode.startswith("processed"):
                drawn_from = torch.where(temperature > 0, logs + peak / temperature, scores)
                logits = torch.where(in_prompt, logits, drawn_from)
            fields |= _logprobs(settings, logits, token, self.logprobs_mode.endswith("logits"))
        for name, values in fields.items():
            bits = values.view(torch.int32) if values.is_floating_point() else values
            results[:, result_word(name) : result_word(name) + values.shape[1]] = bits
        return results


class _Settings:
    """Reads the rows that `encode_settings` wrote. It gives a column or a list for each row."""

    def __init__(self, frame: Frame, rows: Tensor, vocab_size: int) -> None:
        self._frame, self._rows, self._vocab_size = frame, rows, vocab_size

    def whole(self, name: str, later_words: int = 0) -> Tensor:
        return self._rows[:, setting_word(name) + later_words, None].long()

    def real(self, name: str) -> Tensor:
        return self._rows[:, setting_word(name), None].contiguous().view(torch.float32)

    def words(self, skipped: Tensor | int, most: int, step: int = 1) -> Tensor:
        places = HEADER_WORDS + skipped + step * self._frame.range(most)[None]
        return self._rows.take_along_dim(places.clamp(0, SETTINGS_WORDS - 1), 1)

    def tokens(self, skipped: Tensor | int, most: int, step: int = 1) -> Tensor:
        return self.words(skipped, most, step).long().clamp(0, self._vocab_size - 1)


def _adjusted(
    frame: Frame, settings: _Settings, logits: Tensor, history: Tensor, index: Tensor
) -> Tensor:
    """Apply the biases, bar stop tokens, and apply the penalties."""

    def summed(tokens: Tensor, values: Tensor) -> Tensor:
        return torch.zeros_like(logits).scatter_add(1, tokens, values.float())

    biases, most_stops = settings.whole("bias_count"), 2 * MAX_STOP_TOKENS
    values = settings.words(1, MAX_LOGIT_BIASES, 2).view(torch.float32)
    values = torch.where(frame.range(MAX_LOGIT_BIASES) < biases, values, 0)
    scores = logits + summed(settings.tokens(0, MAX_LOGIT_BIASES, 2), values)
    is_stop = frame.range(most_stops) < settings.whole("stop_count")
    is_barred = summed(settings.tokens(2 * biases, most_stops), is_stop) > 0
    scores = torch.where(is_barred & (index < settings.whole("min_length")), -math.inf, scores)
    position, tokens = frame.range(history.shape[1]), history.clamp(0, logits.shape[1] - 1)
    counts = summed(tokens, (position < index) & (position >= settings.whole("prompt_tokens")))
    penalty = settings.real("repetition_penalty")
    repeated = torch.where(scores > 0, scores / penalty, scores * penalty)
    scores = torch.where(summed(tokens, position < index) > 0, repeated, scores)
    present = settings.real("presence_penalty") * (counts > 0)
    return scores - (settings.real("frequency_penalty") * counts + present)


def _filtered(settings: _Settings, logs: Tensor) -> Tensor:
    """Apply min_p, top_k and top_p in turn. Tokens that tie at an edge all stay."""
    ordered, top_k = logs.sort(1, descending=True).values, settings.whole("top_k")
    last = ordered.gather(1, (top_k - 1).clamp(0, logs.shape[1] - 1))
    floor = torch.where(top_k > 0, last, -math.inf).maximum(settings.real("min_p").log() - 1e-6)
    masses, top_p = (ordered.exp() * (ordered >= floor)).cumsum(1), settings.real("top_p")
    last = ordered.gather(1, (masses < top_p * masses[:, -1:]).sum(1, keepdim=True))
    floor = torch.where(top_p < 1, floor.maximum(last), floor)
    return torch.where(logs >= floor, logs, -math.inf)


def _noise(frame: Frame, settings: _Settings, index: Tensor, vocab_size: int) -> Tensor:
    """Return Gumbel noise that depends only on the request, the index and the token. A greedy row
    gets none."""

    def scrambled(bits: Tensor) -> Tensor:
        """MurmurHash3's finaliser, in signed integers, whose shifts bring in the sign."""
        bits = (bits ^ bits >> 16 & 0xFFFF) * (0x85EBCA6B - 2**32)
        bits = (bits ^ bits >> 13 & 0x7FFFF) * (0xC2B2AE35 - 2**32)
        return bits ^ bits >> 16 & 0xFFFF

    low, high = (settings.whole("noise_key", word).int() for word in (0, 1))
    inner = scrambled(scrambled(index.int()) ^ low)
    outer = scrambled(inner + index.int()) ^ high
    bits = scrambled(scrambled(frame.range(vocab_size).int() ^ inner) + outer) >> 9 & 0x7FFFFF
    return -(-((bits + 0.5) * 2**-23).log()).log() * (settings.real("temperature") > 0)


def _logprobs(
    settings: _Settings, logits: Tensor, token: Tensor, as_logits: bool
) -> dict[str, Tensor]:
    logprobs = logits if as_logits else logits.log_softmax(1)
    token = token.clamp(0, logits.shape[1] - 1)
    best = best_first(logits)[:, :MAX_TOP_LOGPROBS]
    skipped = 2 * settings.whole("bias_count") + settings.whole("stop_count")
    return {
        "rank": (logits > logits.gather(1, token)).sum(1, keepdim=True) + 1,
        "logprob": logprobs.gather(1, token),
        "top_tokens": best,
        "top_logprobs": logprobs.gather(1, best),
        "named_logprobs": logprobs.gather(1, settings.tokens(skipped, MAX_LOGPROB_TOKENS)),
    }


def sample(
    ops: Trace,
    logits: Buffer,
    table_rows: Buffer,
    indices: Buffer,
    settings: Buffer,
    history: Buffer,
    results: Buffer,
    masks: Buffer | None = None,
    mask_rows: Buffer | None = None,
    reports_margin: bool = False,
    logprobs_mode: LogprobsMode = "raw_logprobs",
    first_timestamp: int = 0,
) -> None:
    """Choose history[table_rows[i], indices[i]] from logits[i], or only score it if it is part
    of the prompt. ir/sampling.py lays out the rows of `settings` and `results`. An
    entry of `mask_rows` may name a row of `masks`, with a bit for each allowed token.

    The tokens from any `first_timestamp` on share the chance that a segment of speech ends. If
    together they beat every other token that a mask allows, one of them is chosen."""
    if masks and mask_rows:
        expect(masks, masks.rows, -(-logits.columns // 32), DType.INT32)
        expect(mask_rows, results.rows, 1, DType.INT32)
    expect(logits, results.rows, logits.columns, ops.dtype)
    expect(table_rows, results.rows, 1, DType.INT32)
    expect(indices, results.rows, 1, DType.INT32)
    expect(settings, history.rows, SETTINGS_WORDS, DType.INT32)
    expect(results, results.rows, RESULT_WORDS, DType.INT32)
    tables = table_rows, indices, settings, history, masks, mask_rows
    ops.emit(Sample(results, logits, *tables, reports_margin, logprobs_mode, first_timestamp))
