"""Attention by FlashInfer: TRT-LLM's kernels over the paged cache, and cuDNN's in an encoder.

None of them needs a plan on the host, so they are captured in full graphs. The longest context that
they are told of is the block table's width, so one choice of kernel serves every length.
"""

from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ritorno.devices.cuda.calls import (
    Call,
    Gpu,
    LibraryCall,
    Resources,
    View,
    kernel_call,
    sequence_lanes,
    stride_of,
    tiles,
)
from ritorno.devices.cuda.kernels import packing
from ritorno.devices.cuda.lowering.attention import paged_attention, rotate_segments
from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.ops.paged_attention import PagedAttention
from ritorno.ir.ops.segment_attention import SegmentAttention

WORKSPACE_BYTES = 64 * 2**20
_COUNTER_BYTES = 8 * 2**20  # They start the workspace, must be zero, and each launch resets them.
_ENCODER_WORKSPACE_BYTES = 32 * 2**20
_HEAD_SIZES = 64, 128, 256
_BLOCK_SIZES = 16, 32, 64
_MOST_GROUP = 16
_MOST_ENCODER_HEAD_SIZE = 128
_BLOCK = 256


def _is_installed() -> bool:
    return find_spec("flashinfer") is not None


def _function(module: str, name: str) -> Any:
    return getattr(import_module(f"flashinfer.{module}"), name)


def _common_obstacle(gpu: Gpu, dtype: DType) -> str | None:
    if gpu.is_amd:
        return "FlashInfer runs on NVIDIA's cards"
    if not _is_installed():
        return "FlashInfer is not installed; `pip install '.[flashinfer]'` adds it"
    return "its kernels take 16 bits, and --dtype is float32" if dtype is DType.FLOAT32 else None


def card_obstacle(gpu: Gpu, dtype: DType) -> str | None:
    """Say why no layer's paged attention can use FlashInfer here, if none can."""
    if not gpu.is_amd and gpu.capability // 10 not in (9, 10, 12):
        return (
            f"TRT-LLM's kernels are for sm_90, sm_100 and sm_120, and this is sm_{gpu.capability}"
        )
    return _common_obstacle(gpu, dtype)


def _has_generated_kernels(gpu: Gpu) -> bool:
    """Whether FlashInfer takes its `trtllm-gen` kernels here. Elsewhere it has XQA, to decode."""
    return gpu.capability // 10 == 10


def _has_context_kernel(op: PagedAttention, gpu: Gpu) -> bool:
    """The context kernel takes queries only in the cache's own type."""
    return _has_generated_kernels(gpu) and op.cache.blocks.dtype is op.queries.dtype


class PagedOverride:
    library = "FlashInfer"

    def __init__(self, workspace: Buffer) -> None:
        """`workspace` is WORKSPACE_BYTES of zeros, outside the arena."""
        self._workspace = workspace

    def obstacle(self, op: PagedAttention, gpu: Gpu) -> str | None:
        cache, shape, visible = op.cache, op.cache.shape, op.visible
        if obstacle := card_obstacle(gpu, op.queries.dtype):
            return obstacle
        if shape.is_latent or shape.key_size != shape.value_size:
            return "the cache is latent, or its keys and values differ in size"
        if shape.key_size not in _HEAD_SIZES:
            return f"a head has {shape.key_size} dimensions, and not one of {_HEAD_SIZES}"
        if op.out.columns > _MOST_GROUP * shape.heads * shape.value_size:
            return f"more than {_MOST_GROUP} query heads share a KV head"
        if cache.block_size not in _BLOCK_SIZES:
            return f"--block-size is {cache.block_size}, and not one of {_BLOCK_SIZES}"
        if cache.blocks.dtype is DType.INT8:
            return "the cache is int8; --kv-cache-dtype fp8 is its 8-bit one"
        if visible.skipped_keys or visible.later_keys or visible.selected or visible.is_chunked:
            return "the layer's mask is neither causal nor a sliding window"
        if op.cap:
            return "the layer's scores are capped"
        return None

    def describe(self, op: PagedAttention, gpu: Gpu) -> str:
        if _has_context_kernel(op, gpu):
            return "FlashInfer, with TRT-LLM's decode and context kernels"
        lack = "an FP8 cache" if _has_generated_kernels(gpu) else f"sm_{gpu.capability}"
        return f"FlashInfer to decode, and Triton for the rest, since {lack} has no context kernel"

    def lower(self, op: PagedAttention, device: Resources) -> list[Call]:
        if op.out.rows == 1:
            return self._attend(op, device, is_single=True)
        if _has_context_kernel(op, device.gpu):
            return [*self._attend(op, device, True), *self._attend(op, device, False)]
        lengths = op.sequences.context_lengths
        left = replace(device.scratch(lengths.rows, 1, DType.INT32), live=lengths.live)
        *decode, unpack = self._attend(op, device, True, left)
        others = replace(op, sequences=replace(op.sequences, context_lengths=left))
        return [*decode, *paged_attention(others, device), unpack]

    def _attend(
        self, op: PagedAttention, device: Resources, is_single: bool, left: Buffer | None = None
    ) -> list[Call]:
        """Pack the sequences of one token, or else the longer ones, attend, and unpack."""
        sequences, cache, table = op.sequences, op.cache, op.sequences.block_table
        count, size, width = sequences.table_rows.rows, cache.shape.key_size, op.out.columns
        rows = count if is_single else op.out.rows
        queries, out = (device.scratch(rows, width, op.out.dtype) for _ in range(2))
        pages = device.scratch(count, table.columns, DType.INT32)
        lengths, query_ends, key_ends = (
            device.scratch(count + more, 1, DType.INT32) for more in (0, 1, 1)
        )
        shared = {
            "offsets": sequences.query_offsets,
            "SINGLE": is_single,
            "BLOCK_SEQUENCES": sequence_lanes(sequences.table_rows),
        }
        pack = kernel_call(
            packing.pack_sequences,
            (count,),
            sequences.table_rows,
            **shared,
            pages=pages,
            page_lengths=lengths,
            query_ends=None if is_single else query_ends,
            key_ends=None if is_single else key_ends,
            lengths_left=left,
            lengths=sequences.context_lengths,
            table_rows=sequences.table_rows,
            block_table=table,
            WINDOW=op.visible.window or 0,
            BLOCK_SIZE=cache.block_size,
            TABLE_STRIDE=table.columns,
            BLOCK=_BLOCK,
        )
        move_in, move_out = (
            kernel_call(
                packing.move_rows,
                (op.out.rows,),
                sequences.table_rows,
                **shared,
                rows=own,
                packed=packed,
                PACKS=packed is queries,
                WIDTH=width,
                STRIDE=stride_of(own),
            )
            for own, packed in ((op.queries, queries), (op.out, out))
        )
        arguments: dict[str, Any] = {
            "query": View(queries, (rows, -1, size)),
            "kv_cache": View(cache.blocks, (-1, 2, cache.shape.heads, cache.block_size, size)),
            "kv_layout": "HND",
            "block_tables": View(pages, (count, -1)),
            "seq_lens": View(lengths),
            "bmm1_scale": float(op.scale),
            "bmm2_scale": 1.0,
            "window_left": (op.visible.window or 0) - 1,
            "sinks": op.sinks and View(op.sinks),
            "out": View(out, (rows, -1, size)),
            "workspace_buffer": View(self._workspace),
            # Its kernels would read the lengths before the kernel that packs them has ended.
            "enable_pdl": False,
        }
        if _has_generated_kernels(device.gpu):
            counters = self._workspace.slice(0, _COUNTER_BYTES)
            arguments["multi_ctas_kv_counter_buffer"] = View(counters)
            arguments["workspace_buffer"] = View(
                self._workspace.slice(counters.rows, WORKSPACE_BYTES)
            )
        longest = table.columns * cache.block_size
        if is_single:
            function = _function("decode", "trtllm_batch_decode_with_kv_cache")
            arguments["max_seq_len"] = longest
        else:
            function = _function("prefill", "trtllm_batch_context_with_kv_cache")
            arguments |= {"max_q_len": rows, "max_kv_len": longest, "batch_size": count}
            arguments |= {"cum_seq_lens_q": View(query_ends), "cum_seq_lens_kv": View(key_ends)}
        return [pack, move_in, LibraryCall(function, arguments), move_out]


class SegmentOverride:
    library = "FlashInfer"

    def obstacle(self, op: SegmentAttention, gpu: Gpu) -> str | None:
        size = op.out.columns // op.heads
        if obstacle := _common_obstacle(gpu, op.out.dtype):
            return obstacle
        if size % 8 or size > _MOST_ENCODER_HEAD_SIZE:
            most = _MOST_ENCODER_HEAD_SIZE
            return f"a head has {size} dimensions, and cuDNN takes multiples of 8 up to {most}"
        if op.distances.reach or op.distances.biases:
            return "the layer's scores depend on distances"
        if op.projected.rows * op.projected.stride >= 2**31:
            return "cuDNN's offsets have 32 bits, which is too few for the largest image"
        return None

    def describe(self, op: SegmentAttention, gpu: Gpu) -> str:
        return "FlashInfer, with cuDNN's kernel"

    def lower(self, op: SegmentAttention, device: Resources) -> list[Call]:
        out, offsets, width = op.out, op.offsets, op.out.columns
        calls, rotated = rotate_segments(op, device)
        queries, keys, _ = rotated.split_columns(width, width, rotated.columns - 2 * width)
        _, values = op.projected.split_columns(2 * width, width)
        query_starts, value_starts, out_starts, lengths = (
            device.scratch(offsets.rows - less, 1, DType.INT32) for less in (0, 0, 0, 1)
        )
        scale = kernel_call(
            packing.scale_offsets,
            (tiles(offsets.rows, _BLOCK),),
            offsets,
            query_starts=query_starts,
            value_starts=value_starts,
            out_starts=out_starts,
            lengths=lengths,
            offsets=offsets,
            QUERY_STRIDE=stride_of(queries),
            VALUE_STRIDE=stride_of(values),
            OUT_STRIDE=width,
            BLOCK=_BLOCK,
        )
        by_heads, by_segments = (out.rows, op.heads, -1), (-1, 1, 1, 1)
        arguments = {
            "q": View(queries, by_heads),
            "k_cache": View(keys, by_heads),
            "v_cache": View(values, by_heads),
            "out": View(out, by_heads),
            "scale": (width // op.heads) ** -0.5,
            "workspace_buffer": View(device.scratch(_ENCODER_WORKSPACE_BYTES, 1, DType.BYTE)),
            "max_token_per_sequence": out.rows,
            "max_sequence_kv": out.rows,
            "actual_seq_lens_q": View(lengths, by_segments),
            "actual_seq_lens_kv": View(lengths, by_segments),
            "batch_offsets_q": View(query_starts),
            "batch_offsets_k": View(query_starts),
            "batch_offsets_v": View(value_starts),
            "batch_offsets_o": View(out_starts),
            "causal": False,
            "return_lse": False,
            "is_cuda_graph_compatible": True,
        }
        function = _function("cudnn", "cudnn_batch_prefill_with_kv_cache")
        return [*calls, scale, LibraryCall(function, arguments)]
