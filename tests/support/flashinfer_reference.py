"""The functions of FlashInfer's that the back end calls, in plain torch, from their documentation.

Each call is first bound to the real function's signature, which is read from FlashInfer's wheel.
`make test` fetches that, since importing the package needs a GPU's libraries.
"""

import ast
import functools
import inspect
import itertools
import zipfile
from pathlib import Path

import torch

WHEEL = next(Path(__file__).parents[2].glob("build/flashinfer/*.whl"), None)
_FILES = {"decode": "decode.py", "prefill": "prefill.py", "cudnn": "cudnn/prefill.py"}


@functools.cache
def real_signature(module, name):
    tree = ast.parse(zipfile.ZipFile(WHEEL).read(f"flashinfer/{_FILES[module]}"))
    (found,) = (node.args for node in tree.body if getattr(node, "name", None) == name)
    defaults = [None] * (len(found.args) - len(found.defaults)) + found.defaults + found.kw_defaults
    kind, empty = inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.empty
    return inspect.Signature(
        inspect.Parameter(one.arg, kind, default=ast.literal_eval(default) if default else empty)
        for one, default in zip(found.args + found.kwonlyargs, defaults, strict=True)
    )


def function(module, name):
    def call(**arguments):
        bound = real_signature(module, name).bind(**arguments)
        bound.apply_defaults()
        globals()[name](**bound.arguments)

    return call


def _attend(queries, keys, values, scale, is_causal, window_left=-1, sinks=None):
    """Each is [token, head, dimension], and the queries are those of the last tokens."""
    group = queries.shape[1] // keys.shape[1]
    keys, values = (one.float().repeat_interleave(group, 1) for one in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries.float(), keys) * scale
    behind = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
    is_hidden = (behind < 0) & is_causal | (behind > window_left) & (window_left >= 0)
    scores = scores.masked_fill(is_hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(queries), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(keys)], values)


def _paged(ends, longest, *, query, kv_cache, block_tables, seq_lens, out, **named):
    assert (named["kv_layout"], kv_cache.dim(), kv_cache.shape[1]) == ("HND", 5, 2)
    assert (out.shape, out.dtype) == (query.shape, query.dtype)
    assert len(block_tables) == len(seq_lens) == len(ends) - 1
    assert block_tables.dtype is seq_lens.dtype is torch.int32
    assert all(one.is_contiguous() for one in (query, out, block_tables, seq_lens))
    counters = named["multi_ctas_kv_counter_buffer"]
    assert not (named["workspace_buffer"][: 2**23] if counters is None else counters).any()
    for pages, length, start, end in zip(block_tables, seq_lens, ends, ends[1:], strict=False):
        assert 0 < length <= longest
        own = kv_cache.float()[pages[: -(-length // kv_cache.shape[3])]]
        keys, values = own.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :length]
        how = named["bmm1_scale"], True, named["window_left"], named["sinks"]
        out[start:end] = _attend(query[start:end], keys, values, *how) * named["bmm2_scale"]


def trtllm_batch_decode_with_kv_cache(*, q_len_per_req, max_seq_len, **named):
    _paged(range(0, len(named["query"]) + 1, q_len_per_req), max_seq_len, **named)


def trtllm_batch_context_with_kv_cache(*, cum_seq_lens_q, cum_seq_lens_kv, **named):
    counts, has_queries = cum_seq_lens_q.diff(), cum_seq_lens_q.diff() > 0
    assert cum_seq_lens_q[0] == cum_seq_lens_kv[0] == 0
    assert len(counts) == named["batch_size"]
    assert 0 <= counts.min() <= counts.max() <= named["max_q_len"]
    assert cum_seq_lens_kv.diff().equal(named["seq_lens"] * has_queries)
    assert named["kv_cache"].dtype is named["query"].dtype
    _paged(cum_seq_lens_q.tolist(), named["max_kv_len"], **named)


def cudnn_batch_prefill_with_kv_cache(*, q, k_cache, v_cache, out, scale, causal, **named):
    lengths = named["actual_seq_lens_q"]
    assert lengths.shape[1:] == (1, 1, 1)
    assert lengths.equal(named["actual_seq_lens_kv"])
    assert lengths.max() <= min(named["max_token_per_sequence"], named["max_sequence_kv"])
    assert (named["batch_offsets_units"], out.is_contiguous()) == ("elements", True)
    ends = [0, *lengths.flatten().cumsum(0).tolist()]
    for tensor, letter in zip((q, k_cache, v_cache, out), "qkvo", strict=True):
        assert named[f"batch_offsets_{letter}"].tolist() == [end * tensor.stride(0) for end in ends]
    for rows in itertools.starmap(slice, itertools.pairwise(ends)):
        out[rows] = _attend(q[rows], k_cache[rows], v_cache[rows], scale, causal)
