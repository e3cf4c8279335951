"""Chooses the back end that `--device` names."""

from ritorno.backends.cpu.backend import CpuBackend
from ritorno.backends.interface import Backend
from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError


def create_backend(config: EngineConfig) -> Backend:
    if config.device == "cuda":
        raise ConfigError("--device cuda is not supported: the only back end is cpu")
    return CpuBackend(config.threads)
