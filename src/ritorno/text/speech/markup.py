"""Whisper's special tokens, and the guide that keeps a reply to their rules.

A prompt ends with the start of a transcript. The reply names the language and the task, and then
has segments: each is a timestamp, some text and a later timestamp.
"""

from collections.abc import Iterable, Sequence

from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.checkpoint.model_config import Count
from ritorno.core.errors import CheckpointError
from ritorno.text.speech.languages import NAMES
from ritorno.text.tokenizer.tokenizer import Tokenizer

_LEAST_MULTILINGUAL_VOCABULARY = 51_865
_LONGEST_PERIOD, _LEAST_REPEATS, _LEAST_LOOP = 44, 4, 48


class Markup:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, timestamps: int) -> None:
        def token(*names: str) -> int:
            for found in map(tokenizer.token_id, (f"<|{name}|>" for name in names)):
                if found is not None:
                    return found
            raise CheckpointError(f"the tokenizer has no token <|{names[0]}|>")

        self.end, self.start = token("endoftext"), token("startoftranscript")
        self.previous, self.no_speech = token("startofprev"), token("nospeech", "nocaptions")
        self.first_timestamp, settings = token("notimestamps") + 1, checkpoint.generation_defaults
        self.vocab_size = checkpoint.config.size("vocab_size")
        if self.vocab_size - self.first_timestamp != timestamps:
            raise CheckpointError(f"<|notimestamps|> must come before the last {timestamps} tokens")
        self.languages: dict[str, int] = {}
        self.tasks: dict[str, int] = {}
        """Both are empty for a model of English alone."""
        if settings.flag("is_multilingual", self.vocab_size >= _LEAST_MULTILINGUAL_VOCABULARY):
            listed = ((code, tokenizer.token_id(f"<|{code}|>")) for code in NAMES)
            self.languages = {code: found for code, found in listed if found is not None}
            self.tasks = {task: token(task) for task in ("transcribe", "translate")}
        holder = settings if settings.has("suppress_tokens") else checkpoint.config
        suppressed = bits(holder.get("suppress_tokens", list[Count], []))
        self.text_bits = ((1 << self.end) - 1) & ~suppressed
        self.latest_start = settings.get("max_initial_timestamp_index", Count, timestamps - 1)


def bits(tokens: Iterable[int]) -> int:
    return sum(1 << token for token in {*tokens})


def loop_start(tokens: Sequence[int]) -> int | None:
    """If the tokens end in a phrase that is said over and over, find its first repeat."""
    for period in range(1, min(_LONGEST_PERIOD, len(tokens) // _LEAST_REPEATS) + 1):
        at = len(tokens) - 1
        while at >= period and tokens[at] == tokens[at - period]:
            at -= 1
        if len(tokens) - 1 - at + period >= max(_LEAST_REPEATS * period, _LEAST_LOOP):
            return at + 1
    return None


class TranscriptGuide:
    """A mask takes microseconds, so it is made on the engine's own thread."""

    failure = None
    is_quick = True

    def __init__(self, markup: Markup, header: Sequence[int]) -> None:
        """`header` has the allowed tokens, as bits, for each place before the segments."""
        self._markup, self._header = markup, header
        self._tokens: list[int] = []
        self._drafts: Sequence[int] = ()

    def advance(self, token: int) -> None:
        self._tokens.append(token)
        self._drafts = ()

    def ask(self, drafts: Sequence[int] = ()) -> None:
        self._drafts = drafts

    def wait(self, seconds: float) -> bool:
        return True

    def masks(self) -> list[bytes]:
        size, counts = -(-self._markup.vocab_size // 32) * 4, range(len(self._drafts) + 1)
        each = (self._allowed([*self._tokens, *self._drafts[:count]]) for count in counts)
        return [allowed.to_bytes(size, "little") for allowed in each]

    def close(self) -> None:
        pass

    def _allowed(self, tokens: Sequence[int]) -> int:
        markup, first = self._markup, self._markup.first_timestamp
        if len(tokens) < len(self._header):
            return self._header[len(tokens)]
        tokens, end, beyond = tokens[len(self._header) :], 1 << markup.end, 1 << markup.vocab_size
        if not tokens:
            return min(2 << first + markup.latest_start, beyond) - (1 << first)
        latest = next((token for token in reversed(tokens) if token >= first), first)
        if tokens[-1] >= first:
            has_closed = len(tokens) > 1 and tokens[-2] < first
            return end | (beyond - (1 << latest) if has_closed else markup.text_bits)
        if loop_start([token for token in tokens if token < first]) is not None:
            return end
        return end | markup.text_bits | beyond - (2 << latest)
