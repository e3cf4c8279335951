"""Checks at start-up that Triton's compilers can make code that this machine's driver loads."""

import ctypes
import os
import shutil

import triton

from ritorno.core.errors import ConfigError
from ritorno.devices.cuda.calls import Gpu

# NVIDIA's first driver for each major release of CUDA. Within one, any driver loads any code.
_FIRST_DRIVERS = {12: 525, 13: 580}


def require_toolchain(gpu: Gpu) -> None:
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        raise ConfigError(
            "Triton builds its launchers with a C compiler, and there is none; install gcc or "
            "clang, or name one in CC"
        )
    if gpu.is_amd:
        return
    from triton.backends.nvidia.compiler import get_ptxas

    needed, found = int(get_ptxas(gpu.capability).version.split(".")[0]), driver_cuda_release()
    if needed > found:
        driver = f"driver {_FIRST_DRIVERS[needed]}" if needed in _FIRST_DRIVERS else "its driver"
        raise ConfigError(
            f"Triton {triton.__version__} compiles for CUDA {needed}, which needs {driver} or "
            f"later, and this driver is for CUDA {found}; update it, or install an older Triton"
        )


def driver_cuda_release() -> int:
    """Return the major release of CUDA that NVIDIA's driver supports."""
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000
