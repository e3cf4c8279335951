"""Rebuilds the tokenizer of an encoder's GGUF file, which frames a text or a pair of texts."""

import re
from typing import Annotated

from msgspec import Meta
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.processors import BertProcessing, RobertaProcessing

from ritorno.checkpoint.vocabulary import Vocabulary
from ritorno.core.errors import CheckpointError

_WORD_START = "\u2581"
_ROLES = {
    "first": (("cls", "bos"), ("[CLS]", "<s>")),
    "last": (("seperator", "eos"), ("[SEP]", "</s>")),  # So the format spells it.
    "unknown": (("unknown",), ("[UNK]", "<unk>")),
}
_BRACKETED = re.compile(r"\[.+\]")


def encoder_tokenizer(vocabulary: Vocabulary, architecture: str) -> str:
    """Return it in the JSON of the tokenizers library."""
    kind = vocabulary.keys.get("model", str)
    try:
        if kind in ("bert", "t5"):
            tokenizer = _word_pieces(vocabulary) if kind == "bert" else _unigram(vocabulary)
        else:
            tokenizer = Tokenizer.from_str(vocabulary.tokenizer())
    except CheckpointError:
        raise
    except Exception as problem:  # The library's errors have no class of their own.
        raise CheckpointError(f"the file's tokenizer is damaged: {problem}") from None
    first, last = _token(vocabulary, "first"), _token(vocabulary, "last")
    is_roberta = architecture == "bert" and kind != "bert"
    tokenizer.post_processor = (
        RobertaProcessing(last, first, False, False) if is_roberta else BertProcessing(last, first)
    )
    return str(tokenizer.to_str())


def _token(vocabulary: Vocabulary, role: str) -> tuple[str, int]:
    """A file has an id only for those that its checkpoint's settings named."""
    keys, names = _ROLES[role]
    tokens = (*map(vocabulary.token, keys), *map(vocabulary.added.get, names))
    if (token := next((one for one in tokens if one is not None), None)) is None:
        raise CheckpointError(f"the file's tokenizer has no {keys[-1]}_token_id")
    return vocabulary.names[token], token


def _word_pieces(vocabulary: Vocabulary) -> Tokenizer:
    """The converter marks the pieces that start a word, where BERT marks the others."""

    def published(name: str) -> str:
        if name.startswith(_WORD_START):
            return name[1:]
        return name if name in vocabulary.added or _BRACKETED.fullmatch(name) else f"##{name}"

    names, keys = [*map(published, vocabulary.names)], vocabulary.keys
    ids = {name: token for token, name in reversed([*enumerate(names)])}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=_token(vocabulary, "unknown")[0]))
    # Older files do not say, but only a model that tells cases apart has capitals.
    has_capitals = any(re.fullmatch("[A-Z]", name) for name in names)
    lowers = keys.flag("normalizer.lowercase", not has_capitals)
    strips = keys.flag("normalizer.strip_accents", lowers)
    tokenizer.normalizer = normalizers.BertNormalizer(strip_accents=strips, lowercase=lowers)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens([*map(published, vocabulary.added)])
    return tokenizer


def _unigram(vocabulary: Vocabulary) -> Tokenizer:
    keys, scores = vocabulary.keys, vocabulary.for_each("scores", float, 0)
    pieces = [*zip(vocabulary.names, scores, strict=True)]
    tokenizer = Tokenizer(models.Unigram(pieces, _token(vocabulary, "unknown")[1], False))
    steps: list[normalizers.Normalizer] = []
    if table := keys.get("precompiled_charsmap", list[Annotated[int, Meta(ge=-128, le=255)]], []):
        steps.append(normalizers.Precompiled(bytes(value & 255 for value in table)))
    if keys.flag("remove_extra_whitespaces"):
        steps += normalizers.Replace(Regex(" {2,}"), " "), normalizers.Strip()
    tokenizer.normalizer = normalizers.Sequence(steps)
    scheme = "always" if keys.flag("add_space_prefix", True) else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
    tokenizer.add_special_tokens([AddedToken(name, normalized=False) for name in vocabulary.added])
    return tokenizer
