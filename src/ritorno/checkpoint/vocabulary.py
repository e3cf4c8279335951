"""Rebuilds a tokenizer, in the JSON of the tokenizers library, from a list of tokens and rules."""

from functools import cached_property
from typing import Any, Literal

import msgspec
from gguf import TokenType

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.splittings import SPLITTINGS, Splitting
from ritorno.core.errors import CheckpointError

Json = dict[str, Any]

_SPACE = "\u2581"
_LONGEST_PIECE = 256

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
        self.keys, self._file_name, self._architecture = keys, file_name, architecture
        self.names: list[str] = self.keys.get("tokens", list[str], [])
        self._types = self.for_each("token_type", int, TokenType.NORMAL)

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
        tokens = {ours: self.token(key) for ours, key in _TEMPLATE_NAMES.items()}
        return {f"{ours}_token": self.names[one] for ours, one in tokens.items() if one is not None}

    def stop_tokens(self) -> list[int]:
        # In Harmony, <|end|> ends only one message of a reply.
        names = _ENDINGS - {"<|end|>"} if "<|return|>" in self.added else _ENDINGS
        tokens = [*map(self.token, ("eos", "eot", "eom")), *map(self.added.get, names)]
        return sorted({token for token in tokens if token is not None})

    def tokenizer(self) -> str:
        kind = self.keys.get("model", Literal["gpt2", "llama", "gemma4"])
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

    def for_each(self, key: str, kind: Any, default: float) -> list[Any]:
        values: list[Any] = self.keys.get(key, list[kind], [default] * len(self.names))
        if len(values) != len(self.names):
            raise CheckpointError(
                f"{self._file_name} has {len(self.names):,} tokens, and {len(values):,} of {key}"
            )
        return values

    def token(self, role: str) -> int | None:
        token: int = self.keys.get(f"{role}_token_id", int, -1)
        return token if 0 <= token < len(self.names) else None

    def _merges(self) -> list[list[str]]:
        return [merge.split(" ", 1) for merge in self.keys.get("merges", list[str])]

    def _bytes(self) -> tuple[Json, Json, bool]:
        """Return the tokenizer's parts, its model, and whether it starts a text with BOS."""
        name, pattern = self.keys.get("pre", str, ""), self.keys.get("pattern", str, "")
        if not (splitting := Splitting((pattern,), True) if pattern else SPLITTINGS.get(name)):
            raise CheckpointError(
                f"the pre-tokenizer of {self._file_name} is {name or 'unnamed':.100}; only "
                f"{', '.join(SPLITTINGS)} are known"
            )
        byte_level = {"type": "ByteLevel", "use_regex": False}
        byte_level |= {"add_prefix_space": False, "trim_offsets": False}
        splits = [
            {"type": "Split", "pattern": {"Regex": one}, "behavior": "Isolated", "invert": False}
            for one in splitting.patterns
        ]
        composes = self.keys.flag("normalizer.nfc", splitting.composes)
        parts = {
            "normalizer": {"type": "NFC"} if composes else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, byte_level]},
            "decoder": byte_level,
        }
        model = {"merges": self._merges(), "ignore_merges": splitting.keeps_known_words}
        return parts, model, splitting.adds_bos

    def _pieces(self, kind: str, ids: dict[str, int]) -> tuple[Json, Json, bool]:
        """The same for SentencePiece, which marks spaces and spells unknown characters in bytes."""
        leads = self.keys.flag("add_space_prefix", kind == "llama")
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
        scores = self.for_each("scores", float, 0)
        pieces = sorted(self.ordinary().items(), key=lambda piece: -scores[piece[0]])
        return [
            [name[:cut], name[cut:]]
            for _, name in pieces
            for cut in range(min(len(name), _LONGEST_PIECE) - 1, 0, -1)
            if name[:cut] in ids and name[cut:] in ids
        ]

    def _framing(self, adds_bos: bool) -> Json:
        def ends(role: str, usual: bool) -> list[str]:
            token = self.token(role) if self.keys.flag(f"add_{role}_token", usual) else None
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
