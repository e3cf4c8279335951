"""Names all that the bits of a cached item depend on, beside its tokens, adapter and salt."""

from functools import cache
from pathlib import Path

from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.checkpoint.digests import digest, file_digest
from ritorno.checkpoint.identity import ModelIdentity
from ritorno.checkpoint.weight_cache import HostMatrices
from ritorno.engine.declaring import Declared

_PACKAGE = Path(__file__).parents[1]


def arithmetic_of(declared: Declared) -> str:
    """Name all that a result's bits depend on, but for the model and the release."""
    formats = declared.weights[0].formats(shows_packing=False)  # Packing changes no bit.
    return f"{declared.backend.kernels} {formats} {declared.config.kv_cache_dtype}"


def maker_of(declared: Declared, checkpoint: Checkpoint) -> bytes:
    """A drafter's weights count, since the target's steps cache what they make."""
    config, backend = declared.config, declared.backend
    drafters = [one.identity.weights for one in declared.weights[1:] if one.identity]
    is_own_drafter = bool(declared.drafter and declared.drafter.is_self_drafter)
    return digest(
        ModelIdentity(config, checkpoint).weights,
        drafters * (not is_own_drafter),
        [config.dtype, config.quantization, config.load_format, config.block_size],
        [config.attention_backend, config.mm_encoder_attn_backend, config.graphs.passes],
        [config.rank, config.tensor_parallel_size, config.pipeline_parallel_size],
        arithmetic_of(declared),
        _code_digest(),
        file_digest(backend.layout_file) if isinstance(backend, HostMatrices) else None,
    )


@cache
def _code_digest() -> bytes:
    """A version number need not change with every change to the arithmetic."""
    return digest([file_digest(file) for file in sorted(_PACKAGE.rglob("*.py"))])
