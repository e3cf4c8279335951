"""Each op in plain numpy, in float64."""

import numpy as np

from ritorno.backends.buffers import DType


def rounded(values, dtype):
    """The nearest values that `dtype` holds, as float32."""
    values = np.asarray(values, np.float32)
    if dtype is DType.FLOAT16:
        return values.astype(np.float16).astype(np.float32)
    if dtype is DType.BFLOAT16:
        mantissa, exponent = np.frexp(values)
        return np.ldexp(np.rint(mantissa * 256) / 256, exponent).astype(np.float32)
    return values


def rms_norm(rows, weight, epsilon):
    rows = rows.astype(np.float64)
    return rows / np.sqrt((rows**2).mean(-1, keepdims=True) + epsilon) * weight


def linear(rows, weight, bias=0, residual=0, gated=False):
    out = rows.astype(np.float64) @ weight.T + bias
    if gated:
        gate, up = np.split(out, 2, axis=1)
        out = gate / (1 + np.exp(-gate)) * up
    return out + residual


def rope_angles(positions, frequencies, scale):
    angles = np.outer(np.float32(positions), np.float32(frequencies)).astype(np.float64)
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * scale


def rotate(heads, angles):
    """heads is [token, head, dimension]."""
    cos, sin = np.split(angles[:, None, :], 2, axis=-1)
    low, high = np.split(heads, 2, axis=-1)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)


def attend(query, keys, values, position, scale, window=None):
    """One token's [head, dimension] against [token, KV head, dimension]."""
    first = max(0, position + 1 - window) if window else 0
    group = len(query) // keys.shape[1]
    out = []
    for head, row in enumerate(query.astype(np.float64)):
        scores = keys[first : position + 1, head // group] @ row * scale
        weights = np.exp(scores - scores.max())
        out.append(weights @ values[first : position + 1, head // group] / weights.sum())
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
    order = np.argsort(-chances)
    if params.top_k > 0:
        chances[order[params.top_k :]] = 0
    chances /= chances.sum()
    mass_before = np.cumsum(chances[order]) - chances[order]
    if params.top_p < 1:
        chances[order[1:][mass_before[1:] >= params.top_p]] = 0
    return chances / chances.sum()
