"""The CPU, through the native core."""

import logging

from ritorno.core.config import EngineConfig
from ritorno.devices.base.device import Device
from ritorno.devices.base.host import Share
from ritorno.devices.base.interface import Backend
from ritorno.ir.buffers import DType

logger = logging.getLogger(__name__)


def _create(config: EngineConfig, dtype: DType, beside: Backend | None) -> Backend:
    """Models in one process share their threads."""
    from ritorno.devices.cpu.backend import CpuBackend

    if config.gpu_memory_utilization is not None:
        logger.warning(
            "--gpu-memory-utilization has no effect: on a CPU, use --kv-cache-memory-bytes"
        )
    if "FLASHINFER" in (config.attention_backend, config.mm_encoder_attn_backend):
        logger.warning("FLASHINFER has no effect: the model runs on a CPU")
    share = Share(config.local_rank, config.ranks_per_host, config.busy_ranks_per_host)
    return CpuBackend(
        config.threads, None, beside if isinstance(beside, CpuBackend) else None, share
    )


DEVICE = Device(_create, ray_resource="CPU")
