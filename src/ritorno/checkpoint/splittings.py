"""How byte-level tokenizers split a text into words, by the names that GGUF files give them."""

from dataclasses import dataclass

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
class Splitting:
    patterns: tuple[str, ...]
    keeps_known_words: bool = False
    """Whether a word that is a token is taken whole, whatever the merges would make of it."""
    adds_bos: bool = False
    composes: bool = False
    """Whether the text is first put in Unicode's NFC."""


_DEEPSEEK_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _BLANKS
)
_DEEPSEEK_PATTERNS = _THREE_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_WORDS
_ASIAN_SCRIPTS = (
    "[\u4e00-\u9fff\u3400-\u4dbf\uf900-\ufaff\u3040-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0e7f"
    "\u0e80-\u0eff\u1780-\u17ff\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff]+"
)
_SEED = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|{_DIGIT}| ?[^\s\p{{L}}\p{{N}}\r\n]+|{_BLANKS}"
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
    "kimi-k2": Splitting((_KIMI,), True),
    "gpt-2 phi-2 granite-docling mellum roberta-bpe": Splitting((_GPT2,)),
    "mpt olmo modern-bert": Splitting((_GPT2,), composes=True),
    "smollm starcoder refact mellum2": Splitting((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 lfm2": Splitting((_words(_THREE_DIGITS),), True, True),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_words(_THREE_DIGITS),)),
    "glm4 glm5": Splitting((_words(_THREE_DIGITS),), True),
    "qwen2 deepseek-r1-qwen bailingmoe bailingmoe2": Splitting((_words(_DIGIT),), composes=True),
    "qwen35": Splitting((_words(_DIGIT, r"\p{L}\p{M}"),), composes=True),
    "hunyuan": Splitting((_words(_DIGIT),)),
    "laguna": Splitting((r"[^\n]+|\n+", _words(_DIGIT))),
    "seed-coder": Splitting((_SEED,), composes=True),
    "deepseek-v3 hunyuan-dense joyai-llm": Splitting(_DEEPSEEK_PATTERNS),
    "afmoe": Splitting((_GROUPED_DIGITS, _ASIAN_SCRIPTS, _DEEPSEEK_WORDS)),
    "tekken pixtral": Splitting((_cased_words(_DIGIT),), True, True),
    "tekken-num3": Splitting((_cased_words(_GROUPED_DIGITS),), True, True),
    "gpt-4o llama4": Splitting((_O200K,)),
    "minimax-m2": Splitting((_O200K,), composes=True),
}
SPLITTINGS = {name: one for names, one in _BY_NAMES.items() for name in names.split()}
