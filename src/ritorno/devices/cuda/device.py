"""NVIDIA's and AMD's GPUs, through torch and Triton."""

import ctypes
import logging
import os
from importlib.util import find_spec

from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError
from ritorno.devices.base.device import Device
from ritorno.devices.base.interface import Backend
from ritorno.ir.buffers import DType
from ritorno.ir.ops.paged_attention import PagedAttention
from ritorno.ir.ops.segment_attention import SegmentAttention

logger = logging.getLogger(__name__)

_AMD_DRIVER = "/dev/kfd"
_AMD_ARCHITECTURES = "gfx942", "gfx950"
_DEFAULT_MEMORY_SHARE = 0.9
_LEAST_CAPABILITY = (8, 0)  # The first with bfloat16 on tensor cores.


def _create(config: EngineConfig, dtype: DType, beside: Backend | None) -> Backend:
    from ritorno.devices.cuda.backend import CudaBackend
    from ritorno.devices.cuda.queues import GpuQueue, InterpretedQueue

    if config.threads:
        logger.warning("--threads has no effect: the model runs on a GPU")
    share = config.gpu_memory_utilization or _DEFAULT_MEMORY_SHARE
    chosen = {
        PagedAttention: config.attention_backend,
        SegmentAttention: config.mm_encoder_attn_backend,
    }
    flashinfer_ops = [op for op, name in chosen.items() if name == "FLASHINFER"]
    if config.ranks > 1 and not _interprets():
        _take_own_gpu(config)
    queue = InterpretedQueue(share) if _interprets() else GpuQueue(share)
    return CudaBackend(queue, dtype, flashinfer_ops)


def _take_own_gpu(config: EngineConfig) -> None:
    import torch

    if (needed := config.ranks_per_host) > (visible := torch.cuda.device_count()):
        raise ConfigError(
            f"the ranks on this host need {needed} GPUs, and it shows {visible}; the tensor and "
            f"pipeline sizes may multiply to {visible * config.nnodes} at most"
        )
    torch.cuda.set_device(config.first_device + config.local_rank)


def _interprets() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _has_driver() -> bool:
    """It spares a machine with no GPU the seconds that importing torch takes."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return os.path.exists(_AMD_DRIVER)
    return True


def _missing_packages() -> str | None:
    if names := [name for name in ("torch", "triton") if not find_spec(name)]:
        return f"{' and '.join(names)} must be installed, with `pip install '.[cuda]'`"
    return None


def _missing_gpu() -> str | None:
    if not _has_driver():
        return "there is no NVIDIA driver, and no ROCm driver"
    import torch

    if not (torch.version.cuda or torch.version.hip):
        return f"torch {torch.__version__} was built without CUDA or ROCm"
    if not torch.cuda.is_available():
        return "no GPU is visible"
    if torch.version.hip:
        facts = torch.cuda.get_device_properties(torch.cuda.current_device())
        if not facts.gcnArchName.startswith(_AMD_ARCHITECTURES):
            return f"the {facts.name} is not one of {' and '.join(_AMD_ARCHITECTURES)}"
    elif torch.cuda.get_device_capability() < _LEAST_CAPABILITY:
        return f"the {torch.cuda.get_device_name()} is older than compute capability 8.0"
    return None


def _obstacle() -> str | None:
    return _missing_packages() or (None if _interprets() else _missing_gpu())


DEVICE = Device(_create, _obstacle, _has_driver, ray_resource="GPU")
