"""Each op in plain numpy, in float64."""

import math

import numpy as np

from ritorno.ir.buffers import DType
from ritorno.ir.launch import Activation


def rounded(values, dtype):
    """The nearest values that `dtype` holds, as float32."""
    values = np.asarray(values, np.float32)
    if dtype is DType.FLOAT16:
        return values.astype(np.float16).astype(np.float32)
    if dtype is DType.BFLOAT16:
        mantissa, exponent = np.frexp(values)
        return np.ldexp(np.rint(mantissa * 256) / 256, exponent).astype(np.float32)
    if dtype is DType.FLOAT8:
        step = 2.0 ** (np.maximum(np.frexp(values)[1], -5) - 4)
        return np.float32(np.rint(values / step) * step)
    return values


def rms_norm(rows, weight, epsilon):
    rows = rows.astype(np.float64)
    return rows / np.sqrt((rows**2).mean(-1, keepdims=True) + epsilon) * weight


def silu(x):
    return x / 2 * (1 + np.tanh(x / 2))


ACTIVATIONS = {
    Activation.NONE: lambda x: x,
    Activation.SILU: silu,
    Activation.GELU: lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5)),
    Activation.GELU_TANH: lambda x: (
        x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))
    ),
    Activation.SIGMOID: lambda x: (1 + np.tanh(x / 2)) / 2,
    Activation.TANH: np.tanh,
    Activation.RELU_SQUARED: lambda x: np.maximum(x, 0) ** 2,
    Activation.SOFTPLUS: lambda x: np.logaddexp(0, x),
    Activation.QUICK_GELU: lambda x: x / (1 + np.exp(-1.702 * x)),
    Activation.SIGNED_ROOT: lambda x: np.sign(x) * np.sqrt(np.maximum(np.abs(x), 1e-6)),
}


def linear(rows, weight, bias=0, residual=0, gated=False, activation=Activation.NONE, scale=1):
    out = rows.astype(np.float64) @ weight.T + bias
    out, up = np.split(out, 2, axis=-1) if gated else (out, 1)
    return ACTIVATIONS[activation](out) * up * scale + residual


def route(logits, choices, renormalize):
    """The chosen experts, best first, and their weights."""
    experts = np.argsort(-logits, kind="stable")[:, :choices]
    weights = np.take_along_axis(np.exp([*map(log_softmax, logits)]), experts, -1)
    return experts, weights / weights.sum(-1, keepdims=True) if renormalize else weights


def causal_conv(rows, taps, bias):
    padded = np.vstack([np.zeros((len(taps) - 1, rows.shape[1])), rows])
    return bias + sum(tap * padded[at : at + len(rows)] for at, tap in enumerate(taps))


def selective_scan(rows, steps, shape, step_bias, log_rates, skips, limits):
    """One sequence from its start."""
    state, out = np.zeros((shape.heads, shape.head_size, shape.state_size)), []
    all_steps = np.clip(np.logaddexp(0, steps.astype(np.float64) + step_bias), *limits)
    for row, step in zip(rows, all_steps, strict=True):
        x, b_and_c = np.split(row, [shape.heads * shape.head_size])
        x = x.reshape(shape.heads, -1)
        b, c = b_and_c.reshape(2, shape.groups, 1, -1).repeat(shape.heads // shape.groups, 1)
        state *= np.exp(-step * np.exp(log_rates))[:, None, None]
        state += (step[:, None] * x)[..., None] * b
        out.append((state * c).sum(-1) + skips[:, None] * x)
    return np.reshape(out, (len(rows), -1))


def delta_rule(rows, a, b, shape, dt_bias, a_log):
    """One sequence from its start."""
    state, out = np.zeros((shape.value_heads, shape.key_size, shape.value_size)), []
    decays = np.exp(-np.exp(a_log) * np.logaddexp(0, a.astype(np.float64) + dt_bias))
    for row, decay, beta in zip(rows, decays, ACTIVATIONS[Activation.SIGMOID](b), strict=True):
        q_and_k, v = np.split(row.astype(np.float64), [2 * shape.input_widths[0]])
        q_and_k = q_and_k.reshape(2, shape.key_heads, -1, 1)
        q_and_k /= np.sqrt((q_and_k**2).sum(2, keepdims=True) + 1e-6)
        q, k = q_and_k.repeat(shape.value_heads // shape.key_heads, 1)
        state *= decay[:, None, None]
        state += k * (beta[:, None] * (v.reshape(len(k), -1) - (state * k).sum(1)))[:, None]
        out.append((state * q).sum(1) / shape.key_size**0.5)
    return np.reshape(out, (len(rows), -1))


def rope_angles(positions, frequencies, scale):
    angles = np.outer(np.float32(positions), np.float32(frequencies)).astype(np.float64)
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * scale


def rotate(heads, angles):
    """heads is [token, head, dimension]."""
    cos, sin = np.split(angles[:, None, :], 2, axis=-1)
    low, high, rest = np.split(heads, [cos.shape[-1], angles.shape[-1]], axis=-1)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1)


def attend(query, keys, values, position, scale, window=None, sinks=None):
    """One token's [head, dimension] against [token, KV head, dimension]."""
    first = max(0, position + 1 - window) if window else 0
    group = len(query) // keys.shape[1]
    out = []
    for head, row in enumerate(query.astype(np.float64)):
        scores = keys[first : position + 1, head // group] @ row * scale
        weights = np.exp(scores - scores.max())
        total = weights.sum() + (0 if sinks is None else np.exp(sinks[head] - scores.max()))
        out.append(weights @ values[first : position + 1, head // group] / total)
    return np.concatenate(out)


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def adjusted_logits(logits, params, prompt, generated, stop_tokens=()):
    logits = logits.astype(np.float64)
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    if len(generated) < params.min_tokens:
        logits[list(stop_tokens)] = -np.inf
    for token in {*prompt, *generated}:
        penalty = params.repetition_penalty
        logits[token] *= 1 / penalty if logits[token] > 0 else penalty
        if count := generated.count(token):
            logits[token] -= params.presence_penalty + count * params.frequency_penalty
    return logits


def sampling_distribution(logits, params):
    chances = np.exp(log_softmax(logits / params.temperature))
    chances[chances < params.min_p * chances.max()] = 0
    descending = np.sort(chances)[::-1]
    if params.top_k > 0:  # Tokens that tie with the last one kept are kept too.
        chances[chances < descending[params.top_k - 1]] = 0
    if params.top_p < 1:
        last = np.searchsorted(np.cumsum(descending), params.top_p * chances.sum())
        chances[chances < descending[last]] = 0
    return chances / chances.sum()


def noise(key, index, vocab_size):
    """Each token's Gumbel noise."""

    def scramble(bits):
        bits = (bits ^ bits >> 16) * 0x85EBCA6B % 2**32
        bits = (bits ^ bits >> 13) * 0xC2B2AE35 % 2**32
        return bits ^ bits >> 16

    inner = scramble(scramble(index) ^ key % 2**32)
    outer = scramble((inner + index) % 2**32) ^ key >> 32
    bits = scramble((scramble(np.arange(vocab_size, dtype=np.uint64) ^ inner) + outer) % 2**32)
    return -np.log(-np.log(((bits >> 9) + 0.5) / 2**23))


def through_fp8(weight, size=128):
    """Each row's groups, scaled to E4M3's range and rounded to it."""
    groups = []
    for group in np.split(weight, range(size, weight.shape[1], size), axis=1):
        scale = abs(group).max(1, keepdims=True) / np.float32(448)
        groups.append(rounded(group / scale, DType.FLOAT8) * scale)
    return np.hstack(groups)
