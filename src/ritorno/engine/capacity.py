"""Sizes the KV cache, the recurrent states and the longest context: a pure function of the flags
and the memory left."""

import logging
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace

from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError
from ritorno.core.limits import Limits
from ritorno.core.request_limits import MAX_TOP_LOGPROBS
from ritorno.core.units import readable_bytes
from ritorno.devices.base.interface import Defaults
from ritorno.runner.costs import Costs

logger = logging.getLogger(__name__)

# Shares of the memory that the weights leave.
_DEFAULT_STATE_SHARE = 0.25
_DEFAULT_SNAPSHOT_SHARE = 0.125
_DEFAULT_TABLE_SHARE = 0.25

_DEFAULT_SNAPSHOTS = 128
_MAX_SLOTS = 2**31 - 1  # A slot is a 32-bit index in the step buffer.
# With no attention a block only names a prefix. Each still costs the scheduler some memory.
_BLOCKS_WITHOUT_ATTENTION = 2**17


def usual_limits(config: EngineConfig, costs: Costs, defaults: Defaults) -> Limits:
    """Return the limits that do not follow from the memory, with a cache of one block."""
    return Limits(
        max_model_len=config.block_size,
        max_num_seqs=config.max_num_seqs or defaults.sequences,
        max_num_batched_tokens=config.max_num_batched_tokens or defaults.batched_tokens,
        block_size=config.block_size,
        num_blocks=1,
        draft_tokens=config.speculation.tokens if config.speculation else 0,
        windows=costs.windows,
        scored_tokens=defaults.scored_tokens,
        adapter_slots=config.max_loras * config.enable_lora,
        chunk_tokens=config.long_prefill_token_threshold or None,
        logprobs_mode=config.logprobs_mode,
        keeps_logits=not 0 <= config.max_logprobs <= MAX_TOP_LOGPROBS,
    )


def resolve_limits(
    config: EngineConfig, max_positions: int, costs: Costs, available_bytes: int, defaults: Defaults
) -> Limits:
    """`available_bytes` is what the weights leave."""
    if config.max_model_len and config.max_model_len > max_positions:
        raise ConfigError(
            f"--max-model-len is {config.max_model_len:,}, and the model has {max_positions:,} "
            "positions; to go further, set max_position_embeddings or rope_scaling with "
            "--hf-overrides, or VLLM_ALLOW_LONG_MAX_MODEL_LEN to 1 for rotary positions"
        )
    # The request tables grow with the context and the rows, and those with the caches. Sharing the
    # memory out again without what the tables take can only make them smaller.
    roomy = _share_out(config, max_positions, costs, available_bytes, defaults)
    length = _length_that_tables_allow(config, roomy, costs, available_bytes)
    table_bytes = costs.table_bytes(replace(roomy, max_model_len=length))
    limits = _share_out(config, length, costs, max(available_bytes - table_bytes, 0), defaults)
    _warn_of_changes(config, limits, max_positions, costs, defaults)
    return limits


def _share_out(
    config: EngineConfig, max_positions: int, costs: Costs, available_bytes: int, defaults: Defaults
) -> Limits:
    limits = usual_limits(config, costs, defaults)
    slot_bytes = costs.state_bytes + costs.drafter_state_bytes
    share = defaults.cache_share_beside_states if slot_bytes else defaults.cache_share
    for choice in _window_choices(config, limits):
        blocks = _blocks(config, choice, costs, available_bytes, share * config.memory_share)
        if costs.clip_bytes and not (
            config.kv_cache_memory_bytes or config.num_gpu_blocks_override
        ):
            # Its prompts are short, and no two clips share one.
            blocks = min(blocks, limits.clip_slots * limits.blocks_for(max_positions))
        limits = replace(choice, num_blocks=blocks)
        if blocks >= _blocks_for_length(limits, config.max_model_len or 0):
            break
    if costs.clip_bytes and not config.max_num_seqs:
        clips = int(available_bytes * _DEFAULT_STATE_SHARE) // costs.clip_bytes
        limits = replace(limits, max_num_seqs=min(max(clips, 1), limits.max_num_seqs))
    if slot_bytes:
        spare_bytes = available_bytes - costs.cache_bytes(limits)
        sequences, snapshots = _state_slots(
            config, limits.max_num_seqs, slot_bytes, available_bytes, spare_bytes
        )
        limits = replace(
            limits, max_num_seqs=sequences, state_snapshots=snapshots if costs.state_bytes else None
        )
    return replace(limits, max_model_len=_max_model_len(config, max_positions, limits))


def _window_choices(config: EngineConfig, limits: Limits) -> Iterator[Limits]:
    """Narrower groups give way, a half at a time, to a context length that was asked for."""
    yield limits
    if config.max_model_len and len(limits.windows) > 1:
        for halvings in range(limits.max_num_seqs.bit_length()):
            yield replace(limits, window_rows=limits.max_num_seqs >> halvings)


def _blocks_for_length(limits: Limits, length: int) -> int:
    """Return the blocks that the widest group needs to run one sequence of this length."""
    blocks, window = limits.blocks_for(length), limits.windows[0]
    return min(blocks, limits.window_blocks(window, 1)) if window else blocks


def _blocks(
    config: EngineConfig, limits: Limits, costs: Costs, available_bytes: int, share: float
) -> int:
    most = _MAX_SLOTS // config.block_size

    def nbytes(blocks: int) -> int:
        return costs.cache_bytes(replace(limits, num_blocks=blocks))

    def fitting(room_bytes: int) -> int:
        return bisect_right(range(1, most + 1), room_bytes, key=nbytes)

    cache_bytes = config.kv_cache_memory_bytes or int(available_bytes * share)
    blocks = fitting(cache_bytes) if costs.block_bytes else _BLOCKS_WITHOUT_ATTENTION
    if costs.block_bytes and config.max_model_len and not config.kv_cache_memory_bytes:
        # The default cache grows to hold a length that was asked for, as far as it can.
        wanted = _blocks_for_length(limits, config.max_model_len)
        blocks = max(blocks, min(wanted, fitting(available_bytes)))
    blocks = config.num_gpu_blocks_override or blocks
    if nbytes(blocks) > available_bytes:
        raise ConfigError(
            f"the KV cache would take {nbytes(blocks):,} bytes, and {available_bytes:,} are "
            "available; lower --kv-cache-memory-bytes or --num-gpu-blocks-override"
        )
    if blocks == 0:
        raise ConfigError(
            f"a KV cache of {cache_bytes:,} bytes holds no block, which takes {nbytes(1):,}; "
            "raise --kv-cache-memory-bytes"
        )
    return min(blocks, most)


def _state_slots(
    config: EngineConfig, usual: int, state_bytes: int, available_bytes: int, spare_bytes: int
) -> tuple[int, int]:
    """For requests, and for snapshots. `spare_bytes` is what the KV cache leaves."""
    room = spare_bytes // state_bytes

    def default(most: int, share: float, slots_left: int) -> int:
        # Half of what is left at most, since a step needs memory too.
        return min(most, int(available_bytes * share) // state_bytes, slots_left // 2)

    def require(wanted: int, slots_left: int, flag: str) -> None:
        if wanted > slots_left:
            raise ConfigError(
                f"{flag} is {wanted:,}, and the memory left holds {slots_left:,} recurrent states "
                f"of {state_bytes:,} bytes; lower it or --kv-cache-memory-bytes"
            )

    sequences = config.max_num_seqs or max(1, default(usual, _DEFAULT_STATE_SHARE, room))
    require(sequences, room, "--max-num-seqs")
    snapshots = config.max_state_snapshots
    if not config.enable_prefix_caching:
        return sequences, 0
    if snapshots is None:
        snapshots = default(_DEFAULT_SNAPSHOTS, _DEFAULT_SNAPSHOT_SHARE, room - sequences)
    require(snapshots, room - sequences, "--max-state-snapshots")
    return sequences, snapshots


def _max_model_len(config: EngineConfig, max_positions: int, limits: Limits) -> int:
    """A cache that holds a whole window holds a sequence of any length."""
    wanted, cache_tokens = (
        config.max_model_len or max_positions,
        limits.num_blocks * limits.block_size,
    )
    if _blocks_for_length(limits, wanted) <= limits.num_blocks:
        return wanted
    if config.max_model_len:
        is_sized = config.kv_cache_memory_bytes or config.num_gpu_blocks_override
        remedy = "raise --kv-cache-memory-bytes" if is_sized else "free some memory"
        raise ConfigError(
            f"--max-model-len is {wanted:,}, and the KV cache holds {cache_tokens:,} "
            f"tokens; lower it or {remedy}"
        )
    return cache_tokens


def _length_that_tables_allow(
    config: EngineConfig, limits: Limits, costs: Costs, available_bytes: int
) -> int:
    """Each row of the request tables has room for the longest context."""

    def nbytes(length: int) -> int:
        return costs.table_bytes(replace(limits, max_model_len=length))

    length = limits.max_model_len
    if not config.max_model_len:
        room_bytes = nbytes(1) + int(available_bytes * _DEFAULT_TABLE_SHARE)
        length = bisect_right(range(1, length + 1), room_bytes, key=nbytes)
    if nbytes(length) > available_bytes:
        raise ConfigError(
            f"the tables for {limits.max_num_seqs:,} requests of {length:,} tokens take "
            f"{readable_bytes(nbytes(length))}, and {readable_bytes(available_bytes)} is "
            "available; lower --max-num-seqs or --max-model-len"
        )
    return length


def _warn_of_changes(
    config: EngineConfig, limits: Limits, max_positions: int, costs: Costs, defaults: Defaults
) -> None:
    if config.kv_cache_memory_bytes and not costs.block_bytes:
        logger.warning("--kv-cache-memory-bytes has no effect: the model has no attention")
    if not costs.state_bytes and config.max_state_snapshots is not None:
        logger.warning("--max-state-snapshots has no effect: the model has no recurrent state")
    elif config.max_state_snapshots and not config.enable_prefix_caching:
        logger.warning("--max-state-snapshots has no effect: prefix caching is off")
    if not config.max_num_seqs and limits.max_num_seqs < defaults.sequences:
        logger.warning(
            "--max-num-seqs is lowered from %d to %d, since each request's state takes %.1f MB",
            defaults.sequences,
            limits.max_num_seqs,
            (costs.state_bytes + costs.drafter_state_bytes + costs.clip_bytes) / 1e6,
        )
    if limits.window_rows and limits.window_rows < limits.max_num_seqs:
        logger.warning(
            "to make room for --max-model-len, the KV cache holds only %d requests' whole windows",
            limits.window_rows,
        )
    if not config.max_model_len and limits.max_model_len < max_positions:
        is_the_cache = limits.max_model_len == limits.num_blocks * limits.block_size
        logger.warning(
            "the context is limited to the %d tokens that the %s, of the model's %d",
            limits.max_model_len,
            "KV cache holds" if is_the_cache else "request tables hold",
            max_positions,
        )
