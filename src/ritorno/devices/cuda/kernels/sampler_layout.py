"""What the sampler's two kernels share: the words of ir/sampling.py, and a row's summary.

The vocabulary is cut into runs of RUN tokens. A row's summary is [figure][run]. A gap is how far a
score lies under a peak, over the temperature. None is negative, so their bits sort as integers.
"""

import triton
import triton.language as tl

from ritorno.ir import sampling

NOISE_KEY = tl.constexpr(sampling.setting_word("noise_key"))
PROMPT_TOKENS = tl.constexpr(sampling.setting_word("prompt_tokens"))
MIN_LENGTH = tl.constexpr(sampling.setting_word("min_length"))
TOP_K = tl.constexpr(sampling.setting_word("top_k"))
LOGPROBS = tl.constexpr(sampling.setting_word("logprobs"))
PROMPT_LOGPROBS = tl.constexpr(sampling.setting_word("prompt_logprobs"))
BIAS_COUNT = tl.constexpr(sampling.setting_word("bias_count"))
STOP_COUNT = tl.constexpr(sampling.setting_word("stop_count"))
NAMED_COUNT = tl.constexpr(sampling.setting_word("named_count"))
TEMPERATURE = tl.constexpr(sampling.setting_word("temperature"))
TOP_P = tl.constexpr(sampling.setting_word("top_p"))
MIN_P = tl.constexpr(sampling.setting_word("min_p"))
REPETITION = tl.constexpr(sampling.setting_word("repetition_penalty"))
PRESENCE = tl.constexpr(sampling.setting_word("presence_penalty"))
FREQUENCY = tl.constexpr(sampling.setting_word("frequency_penalty"))
HEADER_WORDS = tl.constexpr(sampling.HEADER_WORDS)
SETTINGS_WORDS = tl.constexpr(sampling.SETTINGS_WORDS)
RESULT_WORDS = tl.constexpr(sampling.RESULT_WORDS)
RESULT_LANES = tl.constexpr(1 << (sampling.RESULT_WORDS - 1).bit_length())
TOP_TOKENS = tl.constexpr(sampling.result_word("top_tokens"))
TOP_LOGPROBS = tl.constexpr(sampling.result_word("top_logprobs"))
IS_FINITE = tl.constexpr(sampling.result_word("is_finite"))
NAMED_LOGPROBS = tl.constexpr(sampling.result_word("named_logprobs"))

RUN = tl.constexpr(128)
IS_ALL_FINITE = tl.constexpr(0)
LOGIT_PEAK = tl.constexpr(1)
LOGIT_MASS = tl.constexpr(2)
"""A mass is the sum of exp(-gap), with gaps from the run's own peak."""
SCORE_PEAK = tl.constexpr(3)
SCORE_MASS = tl.constexpr(4)
BEST_DRAW = tl.constexpr(5)
"""A token's draw is its noise less its gap."""
BEST_TOKEN = tl.constexpr(6)
FIGURES = tl.constexpr(7)


@triton.jit
def load_float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def load_scores(row: tl.tensor, tokens: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """NaN counts as minus infinity."""
    values = tl.load(row + tokens, mask=exists, other=float("-inf")).to(tl.float32)
    return tl.where(values == values, values, float("-inf"))


@triton.jit
def gaps_of(
    scores: tl.tensor, exists: tl.tensor, peak: tl.tensor, sharpness: tl.tensor
) -> tl.tensor:
    gaps = tl.where(scores == peak, 0.0, (peak - scores) * sharpness)  # The peak may be infinite.
    return tl.where(exists, gaps, float("inf"))


@triton.jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finaliser."""
    bits = (bits ^ bits >> 16) * 0x85EBCA6B
    bits = (bits ^ bits >> 13) * 0xC2B2AE35
    return bits ^ bits >> 16


@triton.jit
def noise(settings: tl.tensor, index: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The same Gumbel noise as on a CPU."""
    place = index.to(tl.uint32)
    low = tl.load(settings + NOISE_KEY).to(tl.uint32, bitcast=True)
    high = tl.load(settings + NOISE_KEY + 1).to(tl.uint32, bitcast=True)
    inner = _scramble(_scramble(place) ^ low)
    outer = _scramble(inner + place) ^ high
    bits = _scramble(_scramble(tokens.to(tl.uint32) ^ inner) + outer) >> 9
    return -tl.log(-tl.log((bits.to(tl.float32) + 0.5) / 8388608))
