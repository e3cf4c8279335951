"""A checkpoint's tokenizer."""

import contextlib
import functools
import re
import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import tokenizers

from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.checkpoint.model_config import ModelConfig
from ritorno.core.errors import CheckpointError, RequestError

# Byte-level vocabularies spell printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}

_PIECE_CHARACTERS = 1 << 14
# The batch call frees the interpreter, but waking its threads takes longer than so short a text.
_SHORT_CHARACTERS = 256
_CHARACTERS_PER_TOKEN = 6  # More than most texts have, so that a first try is usually enough.
_TOKENS_PER_CUT = 32  # Cutting a text adds fewer tokens than this, even inside a special token.
# The library takes a few hundred bytes for each token, so only a few long texts go at a time.
_LONG_TEXTS = threading.Semaphore(2)


@dataclass(frozen=True)
class _AddedToken:
    content: str
    special: bool = False
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


def _apply_settings(tokenizer: tokenizers.Tokenizer, settings: ModelConfig) -> None:
    """transformers changes a tokenizer by these keys of tokenizer_config.json."""
    is_llama = settings.get("tokenizer_class", str, "").startswith("LlamaTokenizer")
    prepends = tokenizer.normalizer and tokenizer.normalizer.normalize_str("a") == "\u2581a"
    if is_llama and prepends and not settings.flag("legacy"):
        # The normalizer would put a space after each special token, and not only at the start.
        scheme = "first" if settings.flag("add_prefix_space", True) else "never"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("\u2581", scheme, False)
    listed = settings.get("added_tokens_decoder", dict[str, _AddedToken], {})
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    by_id = [listed[key] for key in sorted(listed, key=lambda key: (len(key), key))]
    tokenizer.add_tokens(
        [tokenizers.AddedToken(**asdict(token)) for token in by_id if token.content not in known]
    )


def require_unicode(text: str, offset: int = 0) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as problem:
        at = offset + problem.start
        raise RequestError(f"the prompt has a lone surrogate at character {at}", "prompt") from None


def _turn_for(characters: int) -> contextlib.AbstractContextManager[object]:
    return _LONG_TEXTS if characters > _PIECE_CHARACTERS else contextlib.nullcontext()


def _may_join(token: tokenizers.AddedToken, added: Sequence[str]) -> bool:
    """Whether the text before a token may be read together with it."""
    text = token.content
    starts = tuple(text[:length] for length in range(1, len(text)))
    overlaps = any(text in other[1:] or other.endswith(starts) for other in added)
    return bool(token.lstrip or token.single_word or token.normalized or overlaps)


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        text = checkpoint.read_tokenizer()
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as problem:  # The library raises nothing narrower.
            raise CheckpointError(
                f"the tokenizer of {checkpoint.name} is not valid: {problem}"
            ) from None
        _apply_settings(self._tokenizer, checkpoint.tokenizer_settings)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        self.special_tokens = frozenset(token for token, entry in added.items() if entry.special)
        self._added, self.size = added, int(self._tokenizer.get_vocab_size())
        # Some decoders drop a space at the start of a text, so a token is decoded after these.
        self._lead_in = self.encode("a", add_special_tokens=False)
        self._lead_in_length = len(self.decode(self._lead_in))
        self._bytes: dict[int, bytes] = {}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        with _turn_for(len(text)):
            return list(self._encoding(text, 0, len(text), add_special_tokens).ids)

    def encode_pieces(self, texts: Sequence[str]) -> list[list[int]]:
        """With no special tokens added."""
        return [self.encode(text, add_special_tokens=False) for text in texts]

    def encode_short(self, texts: Sequence[str], adds_special: bool) -> dict[str, list[int]]:
        """Tokenize on all cores those of a few texts that are short. The others are left out."""
        short = [text for text in texts if len(text) <= _PIECE_CHARACTERS]
        if len(short) == 1:
            return {short[0]: self.encode(short[0], adds_special)}
        for text in short:
            require_unicode(text, 0)
        encodings = self._tokenizer.encode_batch_fast(short, add_special_tokens=adds_special)
        return {text: encoding.ids for text, encoding in zip(short, encodings, strict=True)}

    def encode_together(
        self, texts: Sequence[str], adds_special: bool, most: int | None, keeps_start: bool
    ) -> tuple[list[int], list[int]]:
        """The ids and the token types of a text or a pair. To keep within `most`, the longer text
        gives way first, and the special tokens stay."""
        if most is None:
            with _turn_for(sum(map(len, texts))):
                parts = [self._encoding(text, 0, len(text), False) for text in texts]
        else:
            added = self._tokenizer.num_special_tokens_to_add(len(texts) > 1) * adds_special
            if (room := most - added) < len(texts):
                name = "truncate_prompt_tokens"
                raise RequestError(f"{name} leaves no room beside {added} special tokens", name)
            parts = self._ends(texts, room, keeps_start)
            for left, part in zip(range(len(parts), 0, -1), sorted(parts, key=len), strict=True):
                # A cut keeps the rest as overflowing pieces, which would all be paired with each
                # other. A second cut replaces those with its own, here one token.
                for length in (room // left + 1, room // left):
                    part.truncate(length, direction="right" if keeps_start else "left")
                room -= len(part)
        whole = self._tokenizer.post_process(
            parts[0], parts[1] if parts[1:] else None, adds_special
        )
        return whole.ids, whole.type_ids

    def shortened(self, text: str, most: int, keeps_start: bool = True) -> str:
        """Return the text of a text's first or last so many tokens."""
        (encoding,) = self._ends([text], most, keeps_start)
        if len(encoding) <= most:
            return text
        return self.decode(encoding.ids[:most] if keeps_start else encoding.ids[-most:])

    def added_to(self, tokens: Sequence[int]) -> tuple[int, int]:
        """Count the tokens at each end that are those which the tokenizer puts around a text."""
        lead, trail = self._around
        has_trail = trail and list(tokens[-len(trail) :]) == trail
        return len(lead) * (list(tokens[: len(lead)]) == lead), len(trail) * bool(has_trail)

    def split_at_added(self, text: str) -> list[str | int]:
        """Give the ids of a text's added tokens, and the texts between them."""
        ids, pattern = self._added_ids
        return [ids.get(part, part) for part in pattern.split(text) if part]

    def boundaries_in(self, text: str) -> list[str]:
        """The added tokens of a text that always begin a new token, whatever comes before them."""
        ids = {part for part in self.split_at_added(text) if isinstance(part, int)}
        others = [entry.content for entry in self._added.values()]
        return [
            self._added[token].content
            for token in sorted(ids)
            if not _may_join(self._added[token], others)
        ]

    @functools.cached_property
    def _around(self) -> tuple[list[int], list[int]]:
        encoding = self._tokenizer.encode("a")
        own = [at for at, text in enumerate(encoding.sequence_ids) if text is not None] or [0, -1]
        return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]

    def _ends(
        self, texts: Sequence[str], tokens: int, keeps_start: bool
    ) -> list[tokenizers.Encoding]:
        """Tokenize enough of one end of each text to hold so many of its tokens, and if a pair
        cannot share those equally, to show which of the two is longer."""
        characters, enough = (
            _CHARACTERS_PER_TOKEN * (tokens + _TOKENS_PER_CUT),
            tokens + _TOKENS_PER_CUT,
        )
        while True:
            starts = [0 if keeps_start else max(len(text) - characters, 0) for text in texts]
            with _turn_for(sum(min(len(text), characters) for text in texts)):
                parts = [
                    self._encoding(text, start, start + characters, False)
                    for text, start in zip(texts, starts, strict=True)
                ]
            cut = [
                len(one) for one, text in zip(parts, texts, strict=True) if len(text) > characters
            ]
            needed = enough
            if tokens % 2 and parts[1:]:
                needed = max(enough, min(map(len, parts)) + _TOKENS_PER_CUT)
            if min(cut, default=needed) >= needed:
                return parts
            characters *= 2

    @functools.cached_property
    def _added_ids(self) -> tuple[dict[str, int], re.Pattern[str]]:
        """Added runs of whitespace and plain words are left out: a grammar takes those as text."""
        ids = {
            entry.content: token
            for token, entry in self._added.items()
            if entry.special or (entry.content.startswith("<") and entry.content.endswith(">"))
        }
        longest_first = map(re.escape, sorted(ids, key=len, reverse=True))
        return ids, re.compile(f"({'|'.join(longest_first) or '(?!)'})")

    def offsets(self, text: str, add_special_tokens: bool) -> list[int]:
        """Return where each of a text's tokens starts in it. One that the tokenizer adds starts
        where the one before it ends."""
        with _turn_for(len(text)):
            (encoding,) = self._tokenizer.encode_batch(
                [text], add_special_tokens=add_special_tokens
            )
        starts, last_end = [], 0
        for start, end in encoding.offsets:
            starts.append(min(start, last_end) if end else last_end)
            last_end = max(last_end, end)
        return starts

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Whether the text has well over so many tokens. It counts piece by piece and stops when it
        knows, so the cost follows `tokens` and not the length of the text."""
        if len(text) <= max(_PIECE_CHARACTERS, tokens // 4):
            return False
        with _LONG_TEXTS:
            for start in range(0, len(text), _PIECE_CHARACTERS):
                piece = self._encoding(text, start, start + _PIECE_CHARACTERS, False)
                if (tokens := tokens - len(piece) + _TOKENS_PER_CUT) < 0:
                    return True
        return False

    def decode(self, tokens: Sequence[int]) -> str:
        # The batch forms let other threads run meanwhile.
        return str(self._tokenizer.decode_batch([list(tokens)], skip_special_tokens=False)[0])

    def definition(self) -> str:
        return str(self._tokenizer.to_str())

    def token_id(self, text: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(text)
        return token

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text. It may begin or end inside a character."""
        if token not in self._bytes:
            self._bytes[token] = self._find_bytes(token)
        return self._bytes[token]

    def token_text(self, token: int) -> str:
        """A token as log probabilities name it. As with OpenAI, part of a character is spelt out,
        so that different tokens have different names."""
        data = self.token_bytes(token)
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _encoding(self, text: str, start: int, end: int, adds_special: bool) -> tokenizers.Encoding:
        require_unicode(piece := text[start:end], start)
        if len(piece) <= _SHORT_CHARACTERS:
            return self._tokenizer.encode(piece, add_special_tokens=adds_special)
        return self._tokenizer.encode_batch_fast([piece], add_special_tokens=adds_special)[0]

    def _find_bytes(self, token: int) -> bytes:
        piece = self._tokenizer.id_to_token(token)
        if piece is None:  # Models often have more rows of embeddings than tokens.
            return b""
        whole = self._tokenizer.decode([*self._lead_in, token], skip_special_tokens=False)
        text: str = whole[self._lead_in_length :]
        if "\ufffd" in text:
            if re.fullmatch("<0x[0-9A-F]{2}>", piece):
                return bytes.fromhex(piece[3:5])
            if all(letter in _BYTE_OF_LETTER for letter in piece):
                return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        return text.encode()
