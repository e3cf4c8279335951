"""Reads tensors into matrices. An encoded matrix is first read whole into a plain one."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import cast

import numpy as np

from ritorno.checkpoint.tensors import Coding, Spans, Tensor, TensorSource
from ritorno.devices.base.interface import EncodedMatrices, MatrixStore
from ritorno.devices.base.matrices import allocate_matrix
from ritorno.ir.buffers import DType, Matrix, WeightFormat
from ritorno.ir.host_arrays import HostArray

Run = tuple[HostArray, DType, HostArray | None]
"""Some rows of values. For FP8 they may be those of codes, with their scales. For a coded format
they are the codes, with their scalings."""


def is_coded(source: TensorSource, tensor: Tensor) -> bool:
    coding = source.coding(tensor.name, tensor.shape)
    return coding is not None and coding.format.is_coded


def common_coding(source: TensorSource, tensors: Sequence[Tensor], experts: int) -> Coding | None:
    """Return the coding that holds all of a matrix's tensors as they are, if there is one."""
    # A scale is for a group of one saved row, so it does not outlast a change of the rows' length.
    for one in tensors:
        can_turn = not one.kept and source.has_square_blocks(one.name)
        is_cut = one.saved_columns != one.shape[-1] or one.taps > 1
        if is_cut or (one.transposed_rows and not can_turn):
            return None
    coding, *others = {source.coding(one.name, one.shape) for one in tensors}
    if others or not (coding and coding.groups.is_permuted):
        return None if others else coding
    orders = np.array([source.input_order(one.name, one.shape) for one in tensors])
    by_expert = orders.reshape(min(experts, len(tensors)), -1, orders.shape[1])
    is_shared = (by_expert == by_expert[:, :1]).all() and not tensors[0].padding[1]
    return coding if is_shared else None


def read_runs(
    source: TensorSource, tensor: Tensor, as_codes: bool = False, is_own: HostArray | None = None
) -> Iterator[Run]:
    """`is_own` says of each of the tensor's rows whether it is wanted."""
    if is_own is None or is_own.all():
        yield from _shaped_runs(source, tensor, as_codes, None, tensor.rows)
        return
    if not is_own.any():
        return
    sheets, in_padding = np.split(is_own, [tensor.rows - tensor.padding[0]])
    sheets = sheets.reshape(-1, tensor.sheet_rows)
    is_read: HostArray = sheets.sum(1) > 0
    is_read[-1] |= in_padding.any()  # The padding comes with the last rows.
    edges = np.flatnonzero(np.diff(is_read, prepend=False, append=False)).tolist()
    saved = [edge * (tensor.saved_rows // len(sheets)) for edge in edges]
    spans = None if is_read.all() else [*map(range, saved[::2], saved[1::2])]
    is_own = np.concatenate([sheets[is_read].ravel(), in_padding])
    for values, dtype, scales in _shaped_runs(source, tensor, as_codes, spans, len(is_own)):
        is_kept, is_own = np.split(is_own, [len(values)])
        kept = slice(None) if is_kept.all() else is_kept
        yield values[kept], dtype, None if scales is None else scales[kept]


def _shaped_runs(
    source: TensorSource, tensor: Tensor, as_codes: bool, spans: Spans, row_count: int
) -> Iterator[Run]:
    """The spans must be whole sheets, which with the padding make so many rows."""
    runs = _wanted_runs(source, tensor, as_codes, spans)
    if rows := tensor.transposed_rows:
        runs = map(_transposed, _in_sheets(runs, rows))
    if tensor.is_zeroed:
        runs = ((np.zeros_like(values), dtype, None) for values, dtype, _ in runs)
    if (taps := tensor.taps) > 1:
        by_tap = np.arange(tensor.saved_columns).reshape(-1, taps).T.ravel()
        runs = ((values.take(by_tap, 1), dtype, None) for values, dtype, _ in runs)
    if order := list(tensor.order):
        runs = (
            (values[order], dtype, None if scales is None else scales[order])
            for values, dtype, scales in _in_sheets(runs, len(order))
        )
    rows_left = row_count - tensor.padding[0]
    for values, dtype, scales in runs:
        if any(tensor.padding) and len(values):
            rows_left -= len(values)
            rows = 0 if rows_left else tensor.padding[0]
            values = np.pad(values, [(0, rows), (0, tensor.padding[1])])
            scales = None if scales is None else np.pad(scales, [(0, rows), (0, 0)])
        yield values, dtype, scales


def _transposed(sheet: Run) -> Run:
    values, dtype, scales = sheet
    if scales is not None:
        group = WeightFormat.FP8.group
        scales = scales[::group].T[np.arange(values.shape[1]) // group]
    return values.T, dtype, scales


def _wanted_runs(
    source: TensorSource, tensor: Tensor, as_codes: bool, spans: Spans
) -> Iterator[Run]:
    runs: Iterator[Run]
    if as_codes and is_coded(source, tensor):
        coded = source.read_codes(tensor.name, tensor.shape, spans)
        runs = ((codes, DType.BYTE, scalings) for codes, scalings in coded)
    elif as_codes:
        quantized = source.read_quantized(tensor.name, tensor.shape, spans)
        runs = ((rows.table[rows.codes], DType.FLOAT16, rows.scales) for rows in quantized)
    else:
        shape = (tensor.saved_rows, tensor.saved_columns) if tensor.row_length else tensor.shape
        runs = ((values, dtype, None) for values, dtype in source.read(tensor.name, shape, spans))
    first_row = 0
    for values, dtype, scales in runs:
        wanted = tensor.wanted(first_row, len(values))
        first_row += len(values)
        yield values[wanted], dtype, None if scales is None else scales[wanted]


def _in_sheets(runs: Iterator[Run], rows: int) -> Iterator[Run]:
    """Cut and join runs so that each has exactly so many rows."""
    held: list[tuple[HostArray, HostArray | None]] = []
    room = rows
    for values, dtype, scales in runs:
        while taken := min(room, len(values)):
            held.append((values[:taken].copy(), None if scales is None else scales[:taken]))
            values, scales = values[taken:], None if scales is None else scales[taken:]
            if not (room := room - taken):
                all_values, all_scales = zip(*held, strict=True)
                held, room = [], rows
                joined = None if scales is None else np.concatenate(all_scales)
                yield np.concatenate(all_values), dtype, joined


class MatrixLoader:
    def __init__(
        self, backend: MatrixStore, source: TensorSource, rounds_again: bool, rank: int = 0
    ) -> None:
        self._rank = rank
        self._backend = backend
        self._encoder = cast(EncodedMatrices, backend)  # Only for the formats that it has chosen.
        self._rounds_again = rounds_again
        self._source = source
        self._stages: dict[tuple[object, ...], Matrix] = {}

    def load(
        self, matrix: Matrix, tensors: Sequence[Tensor], is_placed: bool = False
    ) -> Iterator[None]:
        """It pauses after every few megabytes."""
        if not is_placed:
            self._backend.place_matrix(matrix)
        if matrix.format.is_coded and is_coded(self._source, tensors[0]) and not self._rounds_again:
            yield from self._fill_codes(matrix, tensors)
        elif not (yield from self._fill(matrix, tensors)):
            plain = self._allocate_like(matrix, matrix.data.rows)
            matrix.data, matrix.format = plain.data, plain.format
            yield from self._fill(matrix, tensors)

    def _fill_codes(self, matrix: Matrix, tensors: Sequence[Tensor]) -> Iterator[None]:
        filled = 0
        for tensor, is_own in self._own_rows(matrix, tensors):
            order = self._source.input_order(tensor.name, tensor.shape)
            for codes, _, scalings in read_runs(self._source, tensor, True, is_own):
                assert scalings is not None
                while len(codes):
                    expert, row = divmod(filled, matrix.stored_rows)
                    count = min(len(codes), matrix.stored_rows - row)
                    own = codes[:count], scalings[:count]
                    self._encoder.fill_codes(matrix.expert(expert), row, *own, order)
                    filled, codes, scalings = filled + count, codes[count:], scalings[count:]
                yield

    def _fill(self, matrix: Matrix, tensors: Sequence[Tensor]) -> Generator[None, None, bool]:
        """False if its format cannot hold the values."""
        stage = None if matrix.format is WeightFormat.PLAIN else self._stage_for(matrix)
        filled, all_scales = 0, []
        as_codes = common_coding(self._source, tensors, matrix.whole_experts) == Coding(
            matrix.format
        )
        runs = itertools.chain.from_iterable(
            read_runs(self._source, tensor, as_codes, is_own)
            for tensor, is_own in self._own_rows(matrix, tensors)
        )
        for values, dtype, scales in runs:
            while len(values):
                expert, row = divmod(filled, matrix.stored_rows)
                own, values = np.split(values, [matrix.stored_rows - row])
                self._backend.fill_matrix(stage or matrix.expert(expert), row, own, dtype)
                filled += len(own)
                if scales is not None:
                    all_scales.append(scales[: len(own)])
                    scales = scales[len(own) :]
                if stage and filled % matrix.stored_rows == 0:
                    joined = np.concatenate(all_scales) if all_scales else None
                    if not self._encoder.encode_matrix(matrix.expert(expert), stage, joined):
                        return False
                    all_scales.clear()
            yield
        return True

    def _own_rows(
        self, matrix: Matrix, tensors: Sequence[Tensor]
    ) -> Iterable[tuple[Tensor, HostArray | None]]:
        """Pair each tensor with a mask of the rows that this rank holds, unless it holds all."""
        if matrix.output_split:
            is_own = np.tile(matrix.output_split.mask(self._rank), matrix.data.rows)
        elif matrix.expert_split:
            is_own = matrix.expert_split.mask(self._rank).repeat(matrix.stored_rows)
        else:
            return ((tensor, None) for tensor in tensors)
        ends = np.cumsum([tensor.rows for tensor in tensors])
        return zip(tensors, np.split(is_own, ends[:-1]), strict=True)

    def _stage_for(self, matrix: Matrix) -> Matrix:
        key = matrix.outputs, matrix.inputs, matrix.dtype, matrix.gated
        if key not in self._stages:
            self._stages[key] = self._allocate_like(matrix, 1)
        return self._stages[key]

    def _allocate_like(self, matrix: Matrix, experts: int) -> Matrix:
        return allocate_matrix(
            self._backend, matrix.outputs, matrix.inputs, matrix.dtype, matrix.gated, experts
        )
