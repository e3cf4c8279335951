"""Reads a PEFT adapter, and fits it to the linear layers of a model."""

import math
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ritorno.checkpoint.digests import digest, file_digest
from ritorno.checkpoint.model_config import ModelConfig, Positive
from ritorno.checkpoint.safetensors import ADAPTER_WEIGHTS, SafetensorsSource
from ritorno.checkpoint.tensors import Tensor
from ritorno.core.errors import CheckpointError
from ritorno.core.fields import read_json_object
from ritorno.core.messages import Adapter
from ritorno.ir.adapter_layout import PackedAdapter, pack
from ritorno.ir.host_arrays import HostArray
from ritorno.ir.ops.low_rank import AdapterSlots

ADAPTER_CONFIG = "adapter_config.json"

# Wrappers put other prefixes before a layer's name, so a module is known by the rest.
_MODULE = re.compile(r"(?:^|\.)(?:layers?|h)\.(\d+\..+?)(?:\.weight)?$")
_OUTSIDE = re.compile(r"vis(ion|ual)|audio|mtp\.")
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_UNAPPLIED = {
    "use_dora": "DoRA",
    "modules_to_save": "saved modules",
    "lora_bias": "biases",
    "use_qalora": "QA-LoRA",
    "layer_replication": "replicated layers",
    "trainable_token_indices": "trained tokens",
    "target_parameters": "adapted parameters",
    "alora_invocation_tokens": "invocation tokens",
}


def module_key(name: str) -> str | None:
    """None for what is not in a layer of the language model."""
    match = _MODULE.search(name)
    return match[1] if match and not _OUTSIDE.search(name) else None


@dataclass(eq=False)
class AdapterSite:
    """A linear layer that can take adapters."""

    tensors: tuple[Tensor, ...]
    """Its parts, under the checkpoint's names."""
    slots: AdapterSlots
    is_applied: bool = False
    """Set once a step is traced, unless the model uses the matrices in another way."""

    def packed(self, pairs: Sequence[tuple[HostArray, HostArray] | None]) -> PackedAdapter:
        return pack([tensor.rows for tensor in self.tensors], pairs, self.slots.weights)


def load_adapter(
    name: str,
    folder: Path,
    sites: Sequence[AdapterSite],
    max_rank: int,
    difference_from: Callable[[str], str | None],
) -> Adapter:
    """`difference_from` gets the name of the model that the adapter was made for."""
    try:
        settings = ModelConfig(
            read_json_object(folder / ADAPTER_CONFIG, CheckpointError), ADAPTER_CONFIG
        )
        _require_plain_lora(settings)
        modules = _read_modules(folder, settings, max_rank)
        stated = settings.get("base_model_name_or_path", str, "")
        try:
            rows = _fitted(modules, sites)
        except CheckpointError as problem:
            origin = f"; it was made for {stated!r}" if stated else ""
            raise CheckpointError(f"{problem}{origin}") from None
        if stated and (difference := difference_from(stated)):
            raise CheckpointError(
                f"it was made for {stated!r}, and {difference}; to apply it all the same, delete "
                f"base_model_name_or_path from {ADAPTER_CONFIG}"
            )
    except CheckpointError as problem:
        raise CheckpointError(f"the adapter {name!r}: {problem}") from None
    return Adapter(name, str(folder), uuid.uuid4().bytes, adapter_digest(folder), rows)


def adapter_digest(folder: Path) -> bytes:
    return digest([file_digest(folder / name) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)])


def _require_plain_lora(settings: ModelConfig) -> None:
    if (kind := settings.get("peft_type", str, "LORA")) != "LORA":
        raise CheckpointError(f"its peft_type is {kind}, and only LORA is supported")
    for key, what in _UNAPPLIED.items():
        if settings.values.get(key):
            raise CheckpointError(
                f"it has {what} ({key}), which cannot be applied; merge it instead"
            )
    if (bias := settings.get("bias", str, "none")) != "none":
        raise CheckpointError(f"it has trained biases (bias is {bias!r}); merge it instead")


def _read_modules(
    folder: Path, settings: ModelConfig, max_rank: int
) -> dict[str, tuple[HostArray, HostArray]]:
    """Each module's A and B, by its full name. B is multiplied by the scale."""
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise CheckpointError(f"{folder} has no {ADAPTER_WEIGHTS}")
    source = SafetensorsSource(folder, [folder / ADAPTER_WEIGHTS])
    halves: dict[str, dict[str, HostArray]] = {}
    for name in source.names():
        shape = source.shape_of(name) or ()
        if not (match := _TENSOR.fullmatch(name)) or len(shape) != 2:
            raise CheckpointError(f"it has the tensor {name}, which cannot be applied")
        if (rank := shape[match[2] == "B"]) > max_rank:
            raise CheckpointError(f"{match[1]} has rank {rank}; --max-lora-rank is {max_rank}")
        source.check(name, shape)
        halves.setdefault(match[1], {})[match[2]] = source.values(name).reshape(shape)
    if not halves:
        raise CheckpointError("it has no weights")
    alphas = settings.get("alpha_pattern", dict[str, float], {})
    ranks = settings.get("rank_pattern", dict[str, float], {})
    modules = {}
    for module, pair in halves.items():
        if len(pair) != 2 or not len(pair["A"]) == pair["B"].shape[1] > 0:
            raise CheckpointError(f"{module} lacks a lora_A and a lora_B of one rank")
        if not all(np.isfinite(half).all() for half in pair.values()):
            raise CheckpointError(f"{module} has weights that are not finite")
        rank = len(pair["A"])
        if (stated := _for_module(module, ranks, settings.get("r", int, rank))) != rank:
            raise CheckpointError(f"{module} has rank {rank}, and {ADAPTER_CONFIG} says {stated:g}")
        alpha = _for_module(module, alphas, settings.get("lora_alpha", Positive, 8))
        scale = alpha / (math.sqrt(rank) if settings.flag("use_rslora") else rank)
        modules[module] = pair["A"], pair["B"] * np.float32(scale)
    return modules


def _for_module(module: str, patterns: Mapping[str, float], usual: float) -> float:
    try:
        found = (one for key, one in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
        return next(found, usual)
    except re.error as problem:
        raise CheckpointError(
            f"a key of alpha_pattern or rank_pattern is no pattern: {problem}"
        ) from None


def _fitted(
    modules: Mapping[str, tuple[HostArray, HostArray]], sites: Sequence[AdapterSite]
) -> list[PackedAdapter]:
    names = {module_key(name) or name: name for name in modules}
    known = {module_key(one.name) for site in sites if site.is_applied for one in site.tensors}
    for key, name in names.items():
        if key not in known:
            raise CheckpointError(
                f"it adapts {name}, which is no attention or MLP projection that this model has"
            )

    def pair(tensor: Tensor) -> tuple[HostArray, HostArray] | None:
        name = names.get(module_key(tensor.name) or "")
        return _like(tensor, name, *modules[name]) if name else None

    return [site.packed([*map(pair, site.tensors)]) for site in sites]


def _like(tensor: Tensor, name: str, a: HostArray, b: HostArray) -> tuple[HostArray, HostArray]:
    """Pick, reorder and pad an adapter's rows and columns as the matrix's own were."""
    shape = tensor.shape[::-1] if tensor.transposed_rows else tensor.shape
    if (len(b), a.shape[1]) != shape:
        raise CheckpointError(
            f"{name} is {len(b)} x {a.shape[1]}, and this model's is {shape[0]} x {shape[1]}"
        )
    b = b[tensor.wanted(0, len(b))]
    if order := list(tensor.order):
        b = b.reshape(-1, len(order), b.shape[1])[:, order].reshape(b.shape)
    rows, columns = tensor.padding
    return np.pad(a, [(0, 0), (0, columns)]), np.pad(b, [(0, rows), (0, 0)])
