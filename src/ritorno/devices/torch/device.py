"""The accelerators that only torch reaches, and a CPU or a GPU as stand-ins for them."""

import os
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec

from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError
from ritorno.devices.base.device import Device
from ritorno.devices.base.interface import Backend
from ritorno.ir.buffers import DType


def _create(
    name: str,
    compiler: str | None,
    graph_class: str | None,
    config: EngineConfig,
    dtype: DType,
    beside: Backend | None,
) -> Backend:
    import torch

    from ritorno.devices.torch.backend import TorchBackend
    from ritorno.devices.torch.capture import DeviceGraphs

    if config.gpu_memory_utilization is not None:
        raise ConfigError(f"on {name}, use --kv-cache-memory-bytes for --gpu-memory-utilization")
    if "FLASHINFER" in (config.attention_backend, config.mm_encoder_attn_backend):
        raise ConfigError(f"FLASHINFER cannot run on {name}")
    if config.threads:
        torch.set_num_threads(config.threads)
    return TorchBackend(
        name, dtype, compiler, DeviceGraphs(name, graph_class) if graph_class else None
    )


def _obstacle(name: str, package: str) -> str | None:
    if not find_spec(root := package.partition(".")[0]):
        return f"{root} must be installed"
    import_module(package)  # It may add the device to torch.
    is_available = import_module("torch").get_device_module(name).is_available()
    return None if is_available else f"torch sees no {name} device"


def _device(
    name: str,
    is_present: Callable[[], bool] = lambda: False,
    compiler: str | None = None,
    graph_class: str | None = None,
    package: str = "torch",
) -> Device:
    create = partial(_create, name, compiler, graph_class)
    return Device(create, partial(_obstacle, name, package), is_present)


CPU = _device("cpu")
CUDA = _device("cuda", graph_class="CUDAGraph")
# Gaudi's own graphs cannot capture an update of a view in place, which a paged cache needs.
HPU = _device(
    "hpu",
    lambda: os.path.exists("/sys/module/habanalabs"),
    compiler="hpu_backend",
    package="habana_frameworks.torch",
)
# Most laptops have a driver for an Intel GPU, so it is torch's build for them that counts.
XPU = _device("xpu", lambda: _has_torch_file("libtorch_xpu.so"), graph_class="XPUGraph")
MPS = _device("mps", lambda: sys.platform == "darwin" and bool(find_spec("torch")))


def _has_torch_file(name: str) -> bool:
    spec = find_spec("torch")
    folders = spec.submodule_search_locations or () if spec else ()
    return any(os.path.exists(os.path.join(folder, "lib", name)) for folder in folders)
