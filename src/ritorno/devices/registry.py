"""Chooses the device that `--device` names, among Ritorno's own and those of other packages."""

import logging
import os
import pkgutil

from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError
from ritorno.core.plugins import plugins
from ritorno.devices.base.device import Device
from ritorno.devices.base.interface import Backend
from ritorno.ir.buffers import DType

logger = logging.getLogger(__name__)

# In the order in which `auto` tries them, after those of other packages.
_OWN = {
    "cuda": "cuda.device:DEVICE",
    "hpu": "torch.device:HPU",
    "xpu": "torch.device:XPU",
    "mps": "torch.device:MPS",
    "torch:cuda": "torch.device:CUDA",
    "torch:cpu": "torch.device:CPU",
    "cpu": "cpu.device:DEVICE",
}


def create_backend(config: EngineConfig, dtype: DType, beside: Backend | None = None) -> Backend:
    """`beside` is the back end of a model that the process serves already."""
    name, origin = config.device, "--device"
    if name == "auto" and (variable := os.environ.get("RITORNO_DEVICE")):
        name, origin = variable, "RITORNO_DEVICE"
    if name == "auto":
        return _best().create(config, dtype, beside)
    if obstacle := (device := device_named(name, origin)).obstacle():
        raise ConfigError(f"--device {name} cannot run: {obstacle}")
    return device.create(config, dtype, beside)


def device_names() -> list[str]:
    """List them in the order in which `auto` tries them."""
    return [*plugins("devices"), *_OWN]


def device_named(name: str, origin: str = "--device") -> Device:
    if name not in _OWN and name not in plugins("devices"):
        known = ", ".join(["auto", *_OWN, *plugins("devices")])
        raise ConfigError(f"{origin} is {name[:100]!r}, and not one of {known}")
    device: Device = (
        pkgutil.resolve_name(f"{__package__}.{_OWN[name]}")
        if name in _OWN
        else plugins("devices")[name].load()
    )
    return device


def _best() -> Device:
    for name in device_names():
        if (device := device_named(name)).is_present():
            if not (obstacle := device.obstacle()):
                return device
            logger.warning("not running on %s, since %s", name, obstacle)
    return device_named("cpu")
