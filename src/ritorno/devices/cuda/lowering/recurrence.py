"""The convolution, the selective scan and the delta rule."""

from dataclasses import replace

from ritorno.core.errors import CheckpointError
from ritorno.devices.cuda.calls import (
    LOWERINGS,
    Call,
    Gpu,
    Resources,
    kernel_call,
    power_of_two,
    sequence_lanes,
    stride_of,
    tiles,
)
from ritorno.devices.cuda.kernels import convolution, delta, delta_chunks, scan, scan_chunks
from ritorno.devices.cuda.kernels.moves import FEW_TOKENS
from ritorno.devices.cuda.tuning import TILES, Tiles, tiles_on
from ritorno.ir.buffers import DELTA_STRIP, DType
from ritorno.ir.ops.causal_conv import CausalConv
from ritorno.ir.ops.delta_rule import DeltaRule
from ritorno.ir.ops.selective_scan import SelectiveScan

_CONV_TOKENS, _CONV_CHANNELS = 8, 256
_MOST_STATE_SIZE = 256  # A head's state must fit in a program's registers.
_LARGEST_FLOAT = 3e38
_USUAL_STATE_SIZE = 128
_PASSED_FLOATS = 1024
# A grid for chunked sequences has room for so many. Beyond that, a program takes several in turn.
_SPARE_SEQUENCES = 8


def _tiles_for(name: str, state_size: int, dtype: DType, gpu: Gpu) -> Tiles:
    usual = tiles_on(gpu, name)
    times = max(state_size // _USUAL_STATE_SIZE, 1) * dtype.itemsize // 2
    if times == 1:
        return usual
    rows, columns = max(usual.rows // times, 16), max(usual.columns // times, 16)
    return replace(usual, rows=rows, columns=columns, stages=1)


@LOWERINGS.register
def causal_conv(op: CausalConv, device: Resources) -> list[Call]:
    moves, channels = op.recurrence.moves, op.out.columns
    shared = {
        "inputs": op.source,
        "slots": op.state,
        "moves": moves,
        "offsets": op.recurrence.query_offsets,
        "TAPS": op.taps.rows,
        "CHANNELS": channels,
        "STRIDE": stride_of(op.source),
        "SLOT_STRIDE": op.state.columns,
        "BLOCK": _CONV_CHANNELS,
    }
    channel_tiles, row_tiles = (
        tiles(channels, _CONV_CHANNELS),
        op.out.rows // _CONV_TOKENS + moves.rows,
    )
    convolve = kernel_call(
        convolution.convolve,
        (row_tiles, channel_tiles),
        moves,
        **shared,
        out=op.out,
        taps=op.taps,
        bias=op.bias,
        ACTIVATION=int(op.activation),
        BLOCK_TOKENS=_CONV_TOKENS,
    )
    kept_rows = power_of_two(op.state.columns // channels)
    keep = kernel_call(
        convolution.keep_windows, (moves.rows, channel_tiles), moves, **shared, BLOCK_ROWS=kept_rows
    )
    return [convolve, keep]


@LOWERINGS.register
def selective_scan(op: SelectiveScan, device: Resources) -> list[Call]:
    weights, shape, moves = op.weights, op.weights.shape, op.recurrence.moves
    if shape.state_size > _MOST_STATE_SIZE:
        raise CheckpointError(
            f"the Mamba state size is {shape.state_size}; on CUDA the limit is {_MOST_STATE_SIZE}"
        )
    block_state, rows = power_of_two(shape.state_size, 16), op.out.rows
    block_channels = power_of_two(shape.head_size, 16)
    tile = _tiles_for("scan", block_state, op.out.dtype, device.gpu)
    states = {
        "slots": op.state,
        "moves": moves,
        "offsets": op.recurrence.query_offsets,
        "HEADS": shape.heads,
        "HEAD_FLOATS": shape.head_floats,
    }
    inputs = {
        "inputs": op.source,
        "raw_dts": op.dt,
        "dt_bias": weights.dt_bias,
        "a_log": weights.a_log,
        "skip_weights": weights.skip_weights,
        "MIN_DT": float(weights.dt_limits[0]),
        "MAX_DT": min(float(weights.dt_limits[1]), _LARGEST_FLOAT),
        "SIZE": shape.head_size,
        "GROUPS": shape.groups,
        "STATE": shape.state_size,
        "STRIDE": stride_of(op.source),
        "DT_STRIDE": stride_of(op.dt),
        "BLOCK_STATE": block_state,
    }
    stepped = kernel_call(
        scan.scan_tokens,
        (moves.rows, shape.heads),
        moves,
        **states,
        **inputs,
        out=op.out,
        BLOCK_CHANNELS=min(block_channels, TILES["recurrent step"].rows // block_state),
        **TILES["recurrent step"].options,
    )
    if rows <= FEW_TOKENS.value:
        return [stepped]

    state_floats, kept_spans = shape.head_size * shape.state_size, 2 * rows // tile.depth + 1
    spans = {
        "span_states": device.scratch(kept_spans * shape.heads, state_floats, DType.FLOAT32),
        "span_logs": device.scratch(kept_spans, shape.heads, DType.FLOAT32),
        "SPAN": tile.depth,
        "BLOCK_SEQUENCES": sequence_lanes(moves),
    }
    block_channels, spare = min(block_channels, tile.columns), min(moves.rows, _SPARE_SEQUENCES)
    first_stage, last_stage = (
        kernel_call(
            scan_chunks.scan_spans,
            (shape.heads * tiles(shape.head_size, block_channels), rows // tile.depth + more),
            moves,
            **states,
            **inputs,
            **spans,
            **tile.options,
            out=out,
            CHUNK=tile.rows,
            BLOCK_CHANNELS=block_channels,
        )
        for out, more in ((None, 0), (op.out, spare))
    )
    if rows <= tile.depth:
        return [stepped, last_stage]
    passing = kernel_call(
        scan_chunks.pass_states,
        (shape.heads * tiles(state_floats, _PASSED_FLOATS), min(rows // tile.depth, spare)),
        moves,
        **states,
        **spans,
        STATE_FLOATS=state_floats,
        BLOCK=_PASSED_FLOATS,
    )
    return [stepped, first_stage, passing, last_stage]


@LOWERINGS.register
def delta_rule(op: DeltaRule, device: Resources) -> list[Call]:
    shape, moves, out = op.weights.shape, op.recurrence.moves, op.out
    heads, block_key = shape.value_heads, power_of_two(shape.key_size, 16)
    inputs = {
        "inputs": op.source,
        "moves": moves,
        "offsets": op.recurrence.query_offsets,
        "KEY_HEADS": shape.key_heads,
        "HEADS": heads,
        "KEY_SIZE": shape.key_size,
        "STRIDE": stride_of(op.source),
        "BLOCK_KEY": block_key,
    }
    gates = {
        "a": op.a,
        "b": op.b,
        "dt_bias": op.weights.dt_bias,
        "a_log": op.weights.a_log,
        "A_STRIDE": stride_of(op.a),
        "B_STRIDE": stride_of(op.b),
        "QUERY_SCALE": shape.key_size**-0.5,
    }
    states = {
        "out": out,
        "slots": op.state,
        "VALUE_SIZE": shape.value_size,
        "SLOT_STRIDE": op.state.columns,
        "STRIP_FLOATS": shape.head_floats // shape.strips,
        "STRIP": DELTA_STRIP,
    }
    grid = moves.rows, heads, shape.strips
    stepped = kernel_call(
        delta.delta_tokens,
        grid,
        moves,
        **inputs,
        **gates,
        **states,
        **TILES["recurrent step"].options,
    )
    if out.rows <= FEW_TOKENS.value:
        return [stepped]

    tile = _tiles_for("delta rule", block_key, out.dtype, device.gpu)
    spare, is_float32 = min(moves.rows, _SPARE_SEQUENCES), out.dtype is DType.FLOAT32
    chunks = {
        **tile.options,
        "matrices": device.scratch(out.rows * heads, 2 * tile.rows, out.dtype),
        "factors": device.scratch(out.rows * heads, 3, DType.FLOAT32),
        "CHUNK": tile.rows,
        "BLOCK_SEQUENCES": sequence_lanes(moves),
    }
    prepare = kernel_call(
        delta_chunks.prepare_chunks,
        (heads, out.rows // tile.rows + spare),
        moves,
        **inputs,
        **gates,
        **chunks,
        PRECISION="ieee" if device.gpu.is_amd else "tf32x3" if is_float32 else "tf32",
    )
    walk = kernel_call(
        delta_chunks.walk_chunks, (heads * shape.strips, spare), moves, **inputs, **states, **chunks
    )
    return [stepped, prepare, walk]
