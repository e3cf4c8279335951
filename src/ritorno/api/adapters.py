"""The LoRA adapters that requests may name."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from ritorno.checkpoint.adapter_base import difference_from
from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.checkpoint.digests import stamp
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
    load_inplace: bool = False
    """As in vLLM. Here an adapter whose files have changed is read again with or without it."""


class Adapters:
    """They stay in the host's memory, and the engine copies each into a slot when its turn comes.
    A request keeps the adapter that it found, even if that is then replaced or removed."""

    def __init__(self, config: EngineConfig, base: Checkpoint, engine: Engine) -> None:
        self._config, self._base, self._sites = config, base, engine.adapter_sites
        self._requested: dict[tuple[str, str, int], tuple[object, Adapter]] = {}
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
        folder = locate_adapter(path, hub := Hub.of(config, None))
        difference = partial(difference_from, served=self._base, hub=hub)
        return load_adapter(name, folder, self._sites, config.max_lora_rank, difference)

    def requested(self, lora: LoRARequest) -> Adapter:
        """Return the adapter as its files are now. They are read again only if they changed."""
        key = lora.lora_name, os.fspath(lora.lora_path), lora.lora_int_id
        stamps = None
        if self._config.enable_lora:
            folder = locate_adapter(key[1], Hub.of(self._config, None))
            stamps = [stamp(file) for file in sorted(folder.glob("adapter_*")) if file.is_file()]
        if key not in self._requested or self._requested[key][0] != stamps:
            self._requested[key] = stamps, self.read(*key[:2])
        return self._requested[key][1]

    def add(self, adapter: Adapter) -> None:
        self._by_name[adapter.name] = adapter

    def remove(self, name: str) -> None:
        self._by_name.pop(name, None)

    def replace_all(self, adapters: Iterable[Adapter]) -> None:
        self._by_name = {adapter.name: adapter for adapter in adapters}
