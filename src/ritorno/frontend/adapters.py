"""The LoRA adapters that requests may name."""

from collections.abc import Iterator
from dataclasses import dataclass

from ritorno.checkpoint.locate import Hub, locate_adapter
from ritorno.checkpoint.lora import load_adapter
from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError
from ritorno.core.messages import Adapter
from ritorno.engine.engine import Engine


@dataclass(frozen=True)
class LoRARequest:
    """Names an adapter in a call of `LLM`, as in vLLM."""

    lora_name: str
    lora_int_id: int
    lora_path: str


class Adapters:
    """They stay in the host's memory, and the engine copies each into a slot when its turn comes.
    A request keeps the adapter that it found, even if that is then replaced or removed."""

    def __init__(self, config: EngineConfig, engine: Engine) -> None:
        self._config, self._sites = config, engine.adapter_sites
        self._by_name: dict[str, Adapter] = {}
        for name, path in config.adapters.items():
            self.add(self.read(name, path))

    def __iter__(self) -> Iterator[Adapter]:
        return iter([*self._by_name.values()])

    def get(self, name: str | None) -> Adapter | None:
        return self._by_name.get(name or "")

    def read(self, name: str, path: str) -> Adapter:
        config = self._config
        if not config.enable_lora:
            raise ConfigError(f"the adapter {name!r} needs --enable-lora")
        folder = locate_adapter(path, Hub.of(config, None))
        return load_adapter(name, folder, self._sites, config.max_lora_rank, config.model)

    def add(self, adapter: Adapter) -> None:
        self._by_name[adapter.name] = adapter

    def remove(self, name: str) -> None:
        self._by_name.pop(name, None)
