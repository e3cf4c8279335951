"""The guide of `allowed_token_ids` and `bad_words`, alone or on top of another guide."""

from collections.abc import Iterable, Sequence

from ritorno.core.errors import RequestError
from ritorno.core.messages import Failure, Guide
from ritorno.core.sampling_params import SamplingParams
from ritorno.text.tokenizer.tokenizer import Tokenizer

_NOTHING_LEFT = Failure(
    "allowed_token_ids, bad_words and the grammar together allow no token", "no_token_allowed", 400
)


def bits_of(tokens: Iterable[int], size_bytes: int) -> int:
    mask = bytearray(size_bytes)
    for token in tokens:
        mask[token // 8] |= 1 << token % 8
    return int.from_bytes(mask, "little")


class Bars:
    """As in vLLM, a bad word's last token is barred after its others, with or without a space."""

    def __init__(self, params: SamplingParams, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.size_bytes = -(-vocab_size // 32) * 4
        words = [form + one.lstrip() for one in params.bad_words or () for form in ("", " ")]
        self._after: dict[tuple[int, ...], list[int]] = {}
        for tokens in tokenizer.encode_pieces(words):
            if tokens and tokens[-1] < vocab_size:
                self._after.setdefault(tuple(tokens[:-1]), []).append(tokens[-1])
        allowed = (1 << vocab_size) - 1
        if params.allowed_token_ids is not None:
            allowed = bits_of(params.allowed_token_ids, self.size_bytes)
        self._allowed = allowed & ~bits_of(self._after.pop((), ()), self.size_bytes)
        self._lengths = sorted({len(prefix) for prefix in self._after})
        self.longest = max(self._lengths, default=0)

    def allowed_after(self, tokens: Sequence[int]) -> int:
        tails = (tuple(tokens[-length:]) for length in self._lengths)
        barred = [token for tail in tails for token in self._after.get(tail, ())]
        return self._allowed & ~bits_of(barred, self.size_bytes) if barred else self._allowed


class BarringGuide:
    def __init__(self, inner: Guide | None, bars: Bars) -> None:
        self._inner, self._bars = inner, bars
        self._recent: list[int] = []
        self._drafts: Sequence[int] = ()
        if self.failure:
            raise RequestError(_NOTHING_LEFT.message, "allowed_token_ids")

    @property
    def failure(self) -> Failure | None:
        if self._inner and self._inner.failure:
            return self._inner.failure
        return None if all(self._allowed()[:1]) else _NOTHING_LEFT

    @property
    def is_quick(self) -> bool:
        return not self._inner or self._inner.is_quick

    def advance(self, token: int) -> None:
        self._recent, self._drafts = [*self._recent[-self._bars.longest - 1 :], token], ()
        if self._inner:
            self._inner.advance(token)

    def ask(self, drafts: Sequence[int] = ()) -> None:
        self._drafts = drafts
        if self._inner:
            self._inner.ask(drafts)

    def wait(self, seconds: float) -> bool:
        return not self._inner or self._inner.wait(seconds)

    def masks(self) -> list[bytes]:
        masks = self._allowed()
        # A draft after which nothing is allowed is left to the next step, which reports it.
        masks = masks[: masks.index(0)] if 0 in masks else masks
        return [mask.to_bytes(self._bars.size_bytes, "little") for mask in masks]

    def close(self) -> None:
        if self._inner:
            self._inner.close()

    def _allowed(self) -> list[int]:
        own = [
            self._bars.allowed_after([*self._recent, *self._drafts[:count]])
            for count in range(len(self._drafts) + 1)
        ]
        if not self._inner:
            return own
        others = (int.from_bytes(mask, "little") for mask in self._inner.masks())
        return [mask & other for mask, other in zip(own, others, strict=False)]
