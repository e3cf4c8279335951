"""Reads the tokenizers of checkpoints that have no tokenizer.json.

Each is turned into a tokenizer of the tokenizers library, which grammars and streaming need.
"""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
from gguf import TokenType
from gguf.vocab import bytes_to_unicode

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.checkpoint.vocabulary import Vocabulary
from ritorno.core.errors import CheckpointError
from ritorno.core.fields import read_text

_KIMI_SPECIAL_TOKENS = 256
_MOST_TOKENS = 1 << 22
_Count = Annotated[int, msgspec.Meta(ge=0, le=_MOST_TOKENS)]
# Files of version 7 and before do not list them.
_OLDER_TEKKEN_NAMES = """
    <unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS]
    [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX]
    [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"""


class _TekkenConfig(msgspec.Struct):
    pattern: str
    default_vocab_size: _Count
    default_num_special_tokens: _Count


class _TekkenToken(msgspec.Struct):
    token_bytes: bytes


class _TekkenSpecial(msgspec.Struct):
    rank: int
    token_str: str


class _Tekken(msgspec.Struct):
    config: _TekkenConfig
    vocab: list[_TekkenToken]
    special_tokens: list[_TekkenSpecial] | None = None


def read_vocabulary(
    path: Path, settings: ModelConfig, special_tokens: Mapping[str, str], model_type: str
) -> Vocabulary:
    """`settings` are those of tokenizer_config.json."""
    try:
        if path.name == "tekken.json":
            keys = _tekken(path)
        elif path.name == "tiktoken.model":
            keys = _tiktoken(path, settings, model_type)
        else:
            keys = _sentencepiece(path, settings)
    except (msgspec.DecodeError, ValueError) as problem:
        raise CheckpointError(f"{path} is damaged: {problem}") from None
    for role, key in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items():
        if (name := special_tokens.get(f"{role}_token")) in keys["tokens"]:
            keys[f"{key}_token_id"] = keys["tokens"].index(name)
    return Vocabulary(ModelConfig(keys, path.name), path.name, model_type)


def _tekken(path: Path) -> dict[str, Any]:
    saved = msgspec.json.decode(read_text(path, CheckpointError), type=_Tekken)
    config, named = saved.config, dict(enumerate(_OLDER_TEKKEN_NAMES.split()))
    if saved.special_tokens is not None:
        named = {one.rank: one.token_str for one in saved.special_tokens}
    special = [named.get(at, f"<SPECIAL_{at}>") for at in range(config.default_num_special_tokens)]
    pieces = [one.token_bytes for one in saved.vocab[: config.default_vocab_size - len(special)]]
    ends = {"bos_token_id": special.index("<s>"), "eos_token_id": special.index("</s>")}
    return _ranked(special, pieces, []) | ends | {"pattern": config.pattern, "add_bos_token": True}


def _tiktoken(path: Path, settings: ModelConfig, model_type: str) -> dict[str, Any]:
    if not model_type.startswith("kimi"):
        raise CheckpointError(
            f"{path} does not say how a text is split, which is known only for Kimi's models; "
            "give a folder with a tokenizer.json as --tokenizer"
        )
    lines = filter(None, map(str.split, read_text(path, CheckpointError).splitlines()))
    ranked = sorted((int(rank), base64.b64decode(piece, validate=True)) for piece, rank in lines)
    if [rank for rank, _ in ranked] != [*range(max(len(ranked), 256))]:
        raise ValueError("it lacks some ranks")
    added, first = _added_tokens(settings), len(ranked)
    special = [
        added.get(token, (f"<|reserved_token_{token}|>", True))
        for token in range(first, first + _KIMI_SPECIAL_TOKENS)
    ]
    keys = _ranked([], [piece for _, piece in ranked], [name for name, _ in special])
    keys["token_type"][first:] = [_type_of_added(is_special) for _, is_special in special]
    return keys | {"pre": "kimi-k2"}


def _ranked(before: list[str], pieces: Sequence[bytes], after: list[str]) -> dict[str, Any]:
    """Two neighbours merge if they spell a piece, and the piece of the lowest rank is first."""
    letters = bytes_to_unicode()
    names = [piece.decode("latin-1").translate(letters) for piece in pieces]
    ranks = {name: rank for rank, name in enumerate(names)}
    merges = [
        f"{left} {right}"
        for name in names
        for left, right in ((name[:cut], name[cut:]) for cut in range(1, len(name)))
        if left in ranks and right in ranks
    ]
    types = [TokenType.CONTROL] * len(before) + [TokenType.NORMAL] * len(names)
    types += [TokenType.CONTROL] * len(after)
    tokens = before + names + after
    return {"model": "gpt2", "tokens": tokens, "token_type": [*map(int, types)], "merges": merges}


def _sentencepiece(path: Path, settings: ModelConfig) -> dict[str, Any]:
    try:
        from google.protobuf.message import DecodeError
        from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
    except ImportError:
        raise CheckpointError(
            f"the only tokenizer is {path}, which needs pip install 'ritorno[sentencepiece]'"
        ) from None
    try:
        model = ModelProto.FromString(path.read_bytes())
    except (DecodeError, OSError) as problem:
        raise ValueError(problem) from None
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    is_plain = not normalizer.precompiled_charsmap and not normalizer.remove_extra_whitespaces
    if trainer.model_type != TrainerSpec.BPE or not (trainer.byte_fallback and is_plain):
        raise CheckpointError(
            f"{path} is not BPE with byte fallback on unchanged text, as Llama's is; save its "
            "tokenizer.json with transformers"
        )
    # GGUF has SentencePiece's numbers for the types.
    pieces = {token: (one.piece, one.type, one.score) for token, one in enumerate(model.pieces)}
    for token, (name, is_special) in _added_tokens(settings).items():
        pieces[token] = name, _type_of_added(is_special), 0.0
    unused = ((f"[PAD{token}]", int(TokenType.UNUSED), 0.0) for token in range(max(pieces) + 1))
    rows = (pieces.get(token, gap) for token, gap in enumerate(unused))
    tokens, types, scores = map(list, zip(*rows, strict=True))
    return {
        "model": "llama",
        "tokens": tokens,
        "token_type": types,
        "scores": scores,
        "bos_token_id": trainer.bos_id,
        "eos_token_id": trainer.eos_id,
        "unknown_token_id": trainer.unk_id,
        "add_space_prefix": settings.flag("add_prefix_space", normalizer.add_dummy_prefix),
        "add_bos_token": settings.flag("add_bos_token", True),
        "add_eos_token": settings.flag("add_eos_token"),
    }


def _added_tokens(settings: ModelConfig) -> dict[int, tuple[str, bool]]:
    """By id, each one's text and whether it is special."""
    added = settings.section("added_tokens_decoder", is_optional=True)
    sections = {int(token): added.section(token) for token in added.values}
    if not all(0 <= token < _MOST_TOKENS for token in sections):
        raise CheckpointError("added_tokens_decoder has an id that no vocabulary has")
    return {at: (one.get("content", str), one.flag("special")) for at, one in sections.items()}


def _type_of_added(is_special: bool) -> int:
    return int(TokenType.CONTROL if is_special else TokenType.USER_DEFINED)
