"""What the flags ask to keep behind the prefix cache."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta

from ritorno.core.errors import ConfigError
from ritorno.core.fields import convert, refuse_unknown

logger = logging.getLogger(__name__)

Role = Literal["kv_producer", "kv_consumer", "kv_both"]

_DEFAULT_FOLDER_BYTES = 20 << 30
_FLAG = "--kv-transfer-config"
_Bytes = Annotated[float, Meta(ge=1, le=2**60)]
_Text = Annotated[str, Meta(min_length=1)]
_OFFLOADING = "OffloadingConnector", "SimpleCPUOffloadConnector"
# These tune transports that are not used here.
_IDLE_KEYS = """
    enable_permute_local_kv engine_id kv_buffer_device kv_buffer_size kv_connector_module_path kv_ip
    kv_parallel_size kv_port kv_rank
"""


@dataclass(frozen=True)
class TierSettings:
    host_bytes: int = 0
    folder: str | None = None
    folder_bytes: int = _DEFAULT_FOLDER_BYTES
    shared_folder: str | None = None
    shared_url: str | None = field(default=None, repr=False)
    role: Role = "kv_both"

    @property
    def is_shared(self) -> bool:
        return bool(self.shared_folder or self.shared_url)

    def __bool__(self) -> bool:
        return bool(self.host_bytes or self.folder or self.is_shared)

    @classmethod
    def parse(cls, flags: Mapping[str, Any], ranks: int) -> "TierSettings":
        values = (
            _of_transfer(flags["kv_transfer_config"], ranks)
            if "kv_transfer_config" in flags
            else {}
        )
        own = {
            "host_bytes": int(flags.get("kv_offloading_size", 0) * 2**30),
            "folder": flags.get("prefix_cache_dir"),
            "folder_bytes": flags.get("prefix_cache_bytes"),
        }
        for name, value in own.items():
            if value and values.setdefault(name, value) != value:
                raise ConfigError(f"{_FLAG} contradicts the flags that give the same tier")
        settings = cls(**values)
        if own["folder_bytes"] and not (settings.folder or settings.shared_folder):
            raise ConfigError("--prefix-cache-bytes needs --prefix-cache-dir")
        if settings and flags.get("enable_prefix_caching") is False:
            raise ConfigError("--no-enable-prefix-caching leaves nothing for its tiers to keep")
        return settings


def _of_transfer(given: Mapping[str, Any], ranks: int) -> dict[str, Any]:
    keys = "kv_connector", "kv_connector_extra_config", "kv_load_failure_policy", "kv_role"
    refuse_unknown(given, [*keys, *_IDLE_KEYS.split()], f"key of {_FLAG}")
    extra = dict(convert(given.get(keys[1], {}), dict[str, Any], keys[1]))
    values: dict[str, Any] = {"role": convert(given.get("kv_role", "kv_both"), Role, "kv_role")}
    for key, times in (("cpu_bytes_to_use", 1), ("cpu_bytes_to_use_per_rank", ranks)):
        if key in extra:
            values["host_bytes"] = int(convert(extra.pop(key), _Bytes, key)) * times
    for tier in convert(extra.pop("secondary_tiers", []), list[dict[str, Any]], "secondary_tiers"):
        if tier.get("type") != "fs" or "folder" in values:
            raise ConfigError(f"secondary_tiers in {_FLAG} can have only one tier, of the type fs")
        values["folder"] = convert(tier.get("root_dir"), _Text, "root_dir")
    for key, name in (("shared_storage_path", "shared_folder"), ("url", "shared_url")):
        if key in extra:
            values[name] = convert(extra.pop(key), _Text, key)
    stores = len(values.keys() & {"shared_folder", "shared_url"})
    if given.get("kv_connector") in _OFFLOADING:
        if "host_bytes" not in values:
            raise ConfigError(f"offloading needs cpu_bytes_to_use in {keys[1]}")
    elif stores != 1:
        raise ConfigError(
            f"engines pass caches through a store, so {keys[1]} in {_FLAG} needs either the url of "
            "a Redis or Valkey server, or a shared_storage_path"
        )
    for key in sorted({*extra, *given.keys() & _IDLE_KEYS.split()}):
        logger.warning("%s in %s has no effect", key, _FLAG)
    if given.get("kv_load_failure_policy", "recompute") != "recompute":
        logger.warning("kv_load_failure_policy has no effect: recomputing gives the same bits")
    return values
