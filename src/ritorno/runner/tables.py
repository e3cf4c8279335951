"""What the device keeps for each running request, one row each, from step to step."""

from collections.abc import Sequence

import numpy as np

from ritorno.core.limits import Limits
from ritorno.core.messages import EngineRequest
from ritorno.core.request_limits import MAX_TOP_LOGPROBS
from ritorno.core.step import NO_SLOT, Chunk
from ritorno.devices.base.interface import Backend
from ritorno.ir.buffers import DType
from ritorno.ir.host_arrays import HostArray
from ritorno.ir.sampling import SETTINGS_WORDS, encode_settings, is_plain_draw
from ritorno.runner.step_layout import StepLayout


def table_bytes(limits: Limits, vocab_size: int) -> int:
    history, blocks, settings, masks = (
        rows * columns for rows, columns in _shapes(limits, vocab_size)
    )
    logits = limits.logit_rows(limits.max_num_batched_tokens) * vocab_size * limits.keeps_logits
    words = history + blocks * len(limits.windows) + settings + masks + logits
    return words * DType.INT32.itemsize


def _shapes(limits: Limits, vocab_size: int) -> list[tuple[int, int]]:
    rows = limits.max_num_seqs + 1
    return [
        (rows, limits.max_model_len),
        (rows, limits.blocks_for(limits.max_model_len)),
        (rows, SETTINGS_WORDS),
        (limits.sampled_rows, -(-vocab_size // 32)),
    ]


class RequestTables:
    """The sampler appends to `history` and the next step reads its input there, so a step can be
    submitted before the host has seen the previous step's tokens."""

    def __init__(self, backend: Backend, limits: Limits, vocab_size: int) -> None:
        self._backend, self._limits, self._vocab_size = backend, limits, vocab_size
        self.spare_row = limits.max_num_seqs
        """For warm-ups, which may run while every other row is in use."""
        self.requests: dict[int, EngineRequest] = {}
        history, blocks, settings, masks = _shapes(limits, vocab_size)
        self.history = backend.allocate(*history, DType.INT32)
        self.block_tables = {one: backend.allocate(*blocks, DType.INT32) for one in limits.windows}
        """By the window of their cache group. An entry behind the window is never read."""
        self.settings = backend.allocate(*settings, DType.INT32)
        self.masks = backend.allocate(*masks, DType.INT32)
        """Of this step's logits that follow a grammar."""
        self.rows_with_logprobs: set[int] = set()
        self.rows_with_options: set[int] = set()
        """Those whose tokens are not plain draws at some temperature."""
        self.rows_with_long_lists: set[int] = set()
        """Those that list more tokens than the sampler does."""
        self._host_tables = {one: np.zeros(blocks, np.int32) for one in limits.windows}
        self._block_counts = np.zeros(blocks[0], np.int32)
        self.admitted_lengths = np.zeros(blocks[0], np.int32)

    def update(self, chunks: Sequence[Chunk]) -> None:
        for chunk in [one for one in chunks if one.new_blocks or one.admission or one.draft_tokens]:
            self._update(chunk)

    def slots(self, window: int | None, rows: HostArray, positions: HostArray) -> HostArray:
        """Return where requests' positions are in a cache group. A request with no blocks gets no
        slots, so it caches nothing."""
        indices, offsets = np.divmod(positions, size := self._limits.block_size)
        slots = self._host_tables[window][rows, indices] * size + offsets
        return np.where(self._block_counts[rows], slots, NO_SLOT)

    def written_blocks(self, window: int | None, chunks: Sequence[Chunk]) -> list[int]:
        layout = StepLayout(chunks)
        slots = self.slots(window, layout.token_rows, layout.positions)
        return sorted({*(slots[slots != NO_SLOT] // self._limits.block_size).tolist()})

    def context_blocks(self, window: int | None, chunks: Sequence[Chunk]) -> list[int]:
        table, counts = self._host_tables[window], self._block_counts
        return [block for one in chunks for block in table[one.row, : counts[one.row]].tolist()]

    def _update(self, chunk: Chunk) -> None:
        write, row = self._backend.write, chunk.row
        if admission := chunk.admission:
            request, params = admission.request, admission.request.params
            self.requests[row], self._block_counts[row] = request, 0
            self.admitted_lengths[row] = len(admission.tokens)
            self.rows_with_logprobs.discard(row)
            if params.wants_logprobs or params.prompt_logprobs is not None:
                self.rows_with_logprobs.add(row)
            self.rows_with_options.discard(row)
            if row in self.rows_with_logprobs or not is_plain_draw(params):
                self.rows_with_options.add(row)
            self.rows_with_long_lists.discard(row)
            if max(params.logprobs or 0, params.prompt_logprobs or 0) > MAX_TOP_LOGPROBS:
                self.rows_with_long_lists.add(row)
            write(self.history, np.array(admission.tokens, np.int32), row)
            if self._limits.vector_size is None:
                write(self.settings, encode_settings(request, self._vocab_size), row)
        if chunk.draft_tokens:
            drafts = np.array(chunk.draft_tokens, np.int32)
            write(self.history, drafts, row, chunk.end - chunk.drafts)
        for window, first, blocks in () if self._limits.takes_whole_texts else chunk.new_blocks:
            self._block_counts[row] = end = first + len(blocks)
            entries = self._host_tables[window][row, first:end]
            entries[:] = blocks
            write(self.block_tables[window], entries, row, first)
