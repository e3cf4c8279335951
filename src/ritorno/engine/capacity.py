"""Sizes the KV cache and the longest context: a pure function of the flags and the memory left."""

import logging

from ritorno.core.config import EngineConfig, Limits
from ritorno.core.errors import ConfigError

logger = logging.getLogger(__name__)

_DEFAULT_CACHE_SHARE = 0.25
_MAX_SLOTS = 2**31 - 1  # A slot is a 32-bit index in the step buffer.


def resolve_limits(
    config: EngineConfig, max_positions: int, block_bytes: int, available_bytes: int
) -> Limits:
    """`block_bytes` is one block in every layer. `available_bytes` is what the weights leave."""
    cache_bytes = config.kv_cache_memory_bytes or int(available_bytes * _DEFAULT_CACHE_SHARE)
    blocks = config.num_gpu_blocks_override or cache_bytes // block_bytes
    if blocks * block_bytes > available_bytes:
        raise ConfigError(
            f"the KV cache would take {blocks * block_bytes:,} bytes, and {available_bytes:,} are "
            "available; lower --kv-cache-memory-bytes or --num-gpu-blocks-override"
        )
    if blocks == 0:
        raise ConfigError(
            f"a KV cache of {cache_bytes:,} bytes holds no block, which takes {block_bytes:,}; "
            "raise --kv-cache-memory-bytes"
        )
    blocks = min(blocks, _MAX_SLOTS // config.block_size)

    cache_tokens = blocks * config.block_size
    max_model_len = config.max_model_len or min(max_positions, cache_tokens)
    if max_model_len > max_positions:
        raise ConfigError(
            f"--max-model-len is {max_model_len:,}, and the model has {max_positions:,} positions; "
            "to go further, set max_position_embeddings or rope_scaling with --hf-overrides"
        )
    if max_model_len > cache_tokens:
        raise ConfigError(
            f"--max-model-len is {max_model_len:,}, and the KV cache holds {cache_tokens:,} "
            "tokens; lower it or raise --kv-cache-memory-bytes"
        )
    if not config.max_model_len and max_model_len < max_positions:
        logger.warning(
            "the context is limited to the %d tokens that the KV cache holds, of the model's %d",
            *(max_model_len, max_positions),
        )
    return Limits(
        max_model_len, config.max_num_seqs, config.max_num_batched_tokens, config.block_size, blocks
    )
