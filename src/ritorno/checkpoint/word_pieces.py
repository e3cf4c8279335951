"""Makes a tokenizer from the vocab.txt of BERT's line, as transformers does."""

from collections.abc import Mapping
from typing import Any

from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.core.errors import CheckpointError

_SPECIAL = ("cls", "mask", "pad", "sep", "unk")


def word_piece_tokenizer(
    vocabulary: str,
    settings: ModelConfig,
    special_tokens: Mapping[str, str],
    added: ModelConfig,
    model_type: str,
) -> str:
    """Return it in the JSON of the tokenizers library."""
    kind = settings.get("tokenizer_class", str, model_type)
    if kind.lower().removesuffix("fast").removesuffix("tokenizer") not in ("bert", "distilbert"):
        raise CheckpointError(
            f"there is no tokenizer.json, and vocab.txt alone does not make a tokenizer of {kind!r}"
        )
    lines = vocabulary.removesuffix("\n").split("\n")  # A token may be another kind of line break.
    ids = {piece: token for token, piece in enumerate(lines)}
    named: dict[str, Any] = {
        f"{key}_token": special_tokens.get(f"{key}_token", f"[{key.upper()}]") for key in _SPECIAL
    }
    if missing := {*named.values()} - ids.keys():
        raise CheckpointError(f"vocab.txt lacks the token {min(missing)}")
    lowers = settings.flag("do_lower_case", True)
    tokenizer = BertWordPieceTokenizer(
        ids,
        handle_chinese_chars=settings.flag("tokenize_chinese_chars", True),
        strip_accents=settings.flag("strip_accents", lowers),
        lowercase=lowers,
        **named,
    )
    by_id = sorted((added.get(piece, int), piece) for piece in added.values)
    tokenizer.add_tokens([piece for _, piece in by_id])
    return str(tokenizer.to_str())
