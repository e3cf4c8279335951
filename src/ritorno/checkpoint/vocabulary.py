"""Rebuilds a tokenizer, in the JSON of the tokenizers library, from a list of tokens and rules."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import msgspec
from gguf import TokenType

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.core.errors import CheckpointError

Json = dict[str, Any]

_SPACE = "\u2581"
_LONGEST_PIECE = 256

# The parts of the patterns that split a text into words.
_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _cased_words(digits: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


@dataclass(frozen=True)
class _Splitting:
    patterns: tuple[str, ...]
    keeps_known_words: bool = False
    """Whether a word that is a token is taken whole, whatever the merges would make of it."""
    adds_bos: bool = False
    composes: bool = False
    """Whether the text is first put in Unicode's NFC."""


_DEEPSEEK_PATTERNS = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _BLANKS,
)
_O200K = _cased_words(_THREE_DIGITS, f"{_SUFFIX}?")
_GROUPED_DIGITS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_NOT_HAN = [f"{one[:-1]}&&[^\\p{{Han}}]]" for one in (_UPPER, _LOWER)]
_KIMI = "|".join(
    (
        r"\p{Han}+",
        f"{_LEAD}{_NOT_HAN[0]}*{_NOT_HAN[1]}+{_SUFFIX}?",
        f"{_LEAD}{_NOT_HAN[0]}+{_NOT_HAN[1]}*{_SUFFIX}?",
        rf"{_THREE_DIGITS}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}",
    )
)
_BY_NAMES = {
    "kimi-k2": _Splitting((_KIMI,), True),
    "gpt-2 phi-2 granite-docling": _Splitting((_GPT2,)),
    "mpt olmo": _Splitting((_GPT2,), composes=True),
    "smollm starcoder refact": _Splitting((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 lfm2": _Splitting((_words(_THREE_DIGITS),), True, True),
    "dbrx smaug-bpe chatglm-bpe": _Splitting((_words(_THREE_DIGITS),)),
    "glm4 glm5": _Splitting((_words(_THREE_DIGITS),), True),
    "qwen2 deepseek-r1-qwen": _Splitting((_words(_DIGIT),), composes=True),
    "qwen35": _Splitting((_words(_DIGIT, r"\p{L}\p{M}"),), composes=True),
    "deepseek-v3": _Splitting(_DEEPSEEK_PATTERNS),
    "tekken pixtral": _Splitting((_cased_words(_DIGIT),), True, True),
    "tekken-num3": _Splitting((_cased_words(_GROUPED_DIGITS),), True, True),
    "gpt-4o llama4": _Splitting((_O200K,)),
    "minimax-m2": _Splitting((_O200K,), composes=True),
}
_SPLITTINGS = {name: one for names, one in _BY_NAMES.items() for name in names.split()}

# A file names one or two tokens that end a reply, and its model may know more.
_ENDINGS = {
    *("</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "<|end|>", "<|im_end|>", "<|eot|>"),
    *("<|eot_id|>", "<|eom_id|>", "<|return|>", "<|call|>", "[e~[", "<end_of_utterance>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>"),
}
_TEMPLATE_NAMES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


class Vocabulary:
    def __init__(self, keys: ModelConfig, file_name: str, architecture: str = "") -> None:
        """The keys are GGUF's, from its tokenizer.ggml section, or `pattern` for `pre`."""
        self._keys, self._file_name, self._architecture = keys, file_name, architecture
        self.names: list[str] = self._keys.get("tokens", list[str], [])
        self._types = self._for_each("token_type", int, TokenType.NORMAL)

    @cached_property
    def added(self) -> dict[str, int]:
        """The tokens that are matched in a text before it is split."""
        kinds = TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN
        pairs = enumerate(zip(self.names, self._types, strict=True))
        return {name: token for token, (name, kind) in pairs if kind in kinds and name}

    def ordinary(self) -> dict[int, str]:
        kinds = enumerate(self._types)
        return {token: self.names[token] for token, kind in kinds if kind == TokenType.NORMAL}

    def special_tokens(self) -> dict[str, str]:
        tokens = {ours: self._token(key) for ours, key in _TEMPLATE_NAMES.items()}
        return {f"{ours}_token": self.names[one] for ours, one in tokens.items() if one is not None}

    def stop_tokens(self) -> list[int]:
        # In Harmony, <|end|> ends only one message of a reply.
        names = _ENDINGS - {"<|end|>"} if "<|return|>" in self.added else _ENDINGS
        tokens = [*map(self._token, ("eos", "eot", "eom")), *map(self.added.get, names)]
        return sorted({token for token in tokens if token is not None})

    def tokenizer(self) -> str:
        kind = self._keys.get("model", Literal["gpt2", "llama", "gemma4"])
        ids = {
            name: token
            for token, name in reversed(list(enumerate(self.names)))
            if not (self._types[token] == TokenType.UNUSED and name.startswith("[PAD"))
        } | self.added
        parts, model, adds_bos = self._bytes() if kind == "gpt2" else self._pieces(kind, ids)
        # Phi-3's tokens of a turn take the blanks after them along.
        strips = kind == "llama" and self._architecture == "phi3"
        added = [
            {
                "id": token,
                "content": name,
                "special": self._types[token] != TokenType.USER_DEFINED,
                "rstrip": strips and name not in ("<unk>", "<s>", "<|endoftext|>"),
                **dict.fromkeys(("lstrip", "single_word", "normalized"), False),
            }
            for name, token in self.added.items()
        ]
        whole = parts | {"added_tokens": added, "post_processor": self._framing(adds_bos)}
        return msgspec.json.encode(
            whole | {"model": model | {"type": "BPE", "vocab": ids}}
        ).decode()

    def _for_each(self, key: str, kind: Any, default: float) -> list[Any]:
        values: list[Any] = self._keys.get(key, list[kind], [default] * len(self.names))
        if len(values) != len(self.names):
            raise CheckpointError(
                f"{self._file_name} has {len(self.names):,} tokens, and {len(values):,} of {key}"
            )
        return values

    def _token(self, role: str) -> int | None:
        token: int = self._keys.get(f"{role}_token_id", int, -1)
        return token if 0 <= token < len(self.names) else None

    def _merges(self) -> list[list[str]]:
        return [merge.split(" ", 1) for merge in self._keys.get("merges", list[str])]

    def _bytes(self) -> tuple[Json, Json, bool]:
        """Return the tokenizer's parts, its model, and whether it starts a text with BOS."""
        name, pattern = self._keys.get("pre", str, ""), self._keys.get("pattern", str, "")
        if not (splitting := _Splitting((pattern,), True) if pattern else _SPLITTINGS.get(name)):
            raise CheckpointError(
                f"the pre-tokenizer of {self._file_name} is {name or 'unnamed':.100}; only "
                f"{', '.join(_SPLITTINGS)} are known"
            )
        byte_level = {"type": "ByteLevel", "use_regex": False}
        byte_level |= {"add_prefix_space": False, "trim_offsets": False}
        splits = [
            {"type": "Split", "pattern": {"Regex": one}, "behavior": "Isolated", "invert": False}
            for one in splitting.patterns
        ]
        parts = {
            "normalizer": {"type": "NFC"} if splitting.composes else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, byte_level]},
            "decoder": byte_level,
        }
        model = {"merges": self._merges(), "ignore_merges": splitting.keeps_known_words}
        return parts, model, splitting.adds_bos

    def _pieces(self, kind: str, ids: dict[str, int]) -> tuple[Json, Json, bool]:
        """The same for SentencePiece, which marks spaces and spells unknown characters in bytes."""
        leads = self._keys.flag("add_space_prefix", kind == "llama")
        marking = {"type": "Metaspace", "replacement": _SPACE, "split": False}
        decoders: list[Json] = [
            {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": int(leads), "stop": 0},
        ]
        parts = {
            "pre_tokenizer": marking | {"prepend_scheme": "first" if leads else "never"},
            "decoder": {"type": "Sequence", "decoders": decoders[: 3 + leads]},
        }
        merges = self._merges() if kind == "gemma4" else self._merges_by_score(ids)
        unknown = self.special_tokens().get("unk_token")
        return parts, {"merges": merges, "byte_fallback": True, "unk_token": unknown}, True

    def _merges_by_score(self, ids: dict[str, int]) -> list[list[str]]:
        """Two pieces merge if they spell a third, and those of the best score do so first."""
        scores = self._for_each("scores", float, 0)
        pieces = sorted(self.ordinary().items(), key=lambda piece: -scores[piece[0]])
        return [
            [name[:cut], name[cut:]]
            for _, name in pieces
            for cut in range(min(len(name), _LONGEST_PIECE) - 1, 0, -1)
            if name[:cut] in ids and name[cut:] in ids
        ]

    def _framing(self, adds_bos: bool) -> Json:
        def ends(role: str, usual: bool) -> list[str]:
            token = self._token(role) if self._keys.flag(f"add_{role}_token", usual) else None
            return [] if token is None else [self.names[token]]

        def specials(names: list[str]) -> list[Json]:
            return [{"SpecialToken": {"id": name, "type_id": 0}} for name in names]

        before, after = ends("bos", adds_bos), ends("eos", False)
        first, second = ({"Sequence": {"id": part, "type_id": 0}} for part in "AB")
        return {
            "type": "TemplateProcessing",
            "single": [*specials(before), first, *specials(after)],
            "pair": [*specials(before), first, second, *specials(after)],
            "special_tokens": {
                name: {"id": name, "ids": [self.names.index(name)], "tokens": [name]}
                for name in before + after
            },
        }
