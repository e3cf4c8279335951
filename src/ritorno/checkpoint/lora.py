"""Reads a PEFT adapter, and fits it to the linear layers of a model."""

import math
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from ritorno.checkpoint.adapter_sites import (
    EMBEDDING,
    HEAD,
    AdapterSite,
    module_key,
    room_needed_by,
)
from ritorno.checkpoint.digests import digest, file_digest
from ritorno.checkpoint.model_config import ModelConfig, Positive
from ritorno.checkpoint.safetensors import ADAPTER_WEIGHTS, SafetensorsSource
from ritorno.checkpoint.tensors import Tensor
from ritorno.core.errors import CheckpointError
from ritorno.core.fields import read_json_object
from ritorno.core.messages import Adapter
from ritorno.ir.adapter_layout import PackedAdapter
from ritorno.ir.host_arrays import HostArray

ADAPTER_CONFIG = "adapter_config.json"

_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(.+)\.lora_(?:embedding_)?([AB])(?:\.default)?(?:\.weight)?"
)
_BASE_COPY = re.compile(r"(?:base_model\.model\.)?(.+?)(?:\.base_layer)?\.weight")
_STACK = re.compile(r"(.+\.experts)(\.base_layer)?")
_Pair = tuple[HostArray, HostArray]
_UNAPPLIED = {
    "use_dora": "DoRA",
    "modules_to_save": "saved modules",
    "lora_bias": "biases",
    "use_qalora": "QA-LoRA",
    "layer_replication": "replicated layers",
    "trainable_token_indices": "trained tokens",
    "alora_invocation_tokens": "invocation tokens",
}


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
        modules = _read_modules(folder, settings, max_rank, sites)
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
    folder: Path, settings: ModelConfig, max_rank: int, sites: Sequence[AdapterSite]
) -> dict[str, _Pair]:
    """Each module's A and B, by its full name. B is multiplied by the scale."""
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise CheckpointError(f"{folder} has no {ADAPTER_WEIGHTS}")
    source = SafetensorsSource(folder, [folder / ADAPTER_WEIGHTS])
    halves: dict[str, dict[str, HostArray]] = {}
    for name in source.names():
        shape, match = source.shape_of(name) or (), _TENSOR.fullmatch(name)
        copy = _BASE_COPY.fullmatch(name)
        if len(shape) != 2 or not (match or (copy and module_key(copy[1]) in (EMBEDDING, HEAD))):
            raise CheckpointError(f"it has the tensor {name}, which cannot be applied")
        source.check(name, shape)
        if match:
            halves.setdefault(match[1], {})[match[2]] = source.values(name).reshape(shape)
        elif copy:
            _require_base_values(copy[1], source.values(name), sites)
    if not halves:
        raise CheckpointError("it has no weights")
    alphas = settings.get("alpha_pattern", dict[str, float], {})
    ranks = settings.get("rank_pattern", dict[str, float], {})
    modules: dict[str, _Pair] = {}
    are_square: list[bool] = []
    for module, pair in halves.items():
        if len(pair) != 2 or not len(pair["A"]) == pair["B"].shape[1] > 0:
            raise CheckpointError(f"{module} lacks a lora_A and a lora_B of one rank")
        if not all(np.isfinite(half).all() for half in pair.values()):
            raise CheckpointError(f"{module} has weights that are not finite")
        rank, stack = len(pair["A"]), _STACK.fullmatch(module)
        name = _stack_name(stack, settings) if stack else module
        stated = _for_module(name, ranks, settings.get("r", int, rank))
        rank = int(stated) if stack and stated >= 1 and rank % stated == 0 else rank
        if rank > max_rank:
            raise CheckpointError(f"{name} has rank {rank}; --max-lora-rank is {max_rank}")
        if stated != rank:
            raise CheckpointError(f"{name} has rank {rank}, and {ADAPTER_CONFIG} says {stated:g}")
        alpha = _for_module(name, alphas, settings.get("lora_alpha", Positive, 8))
        scale = alpha / (math.sqrt(rank) if settings.flag("use_rslora") else rank)
        a, b = pair["A"], pair["B"] * np.float32(scale)
        modules |= _unstacked(name, a, b, rank) if stack else {module: (a, b)}
        are_square += [len(b) == a.shape[1]] if stack else []
    if are_square and (all(are_square) or not all(site.takes_stacks for site in sites)):
        raise CheckpointError(
            "its shapes do not show which way round it adapts the experts' stacks, which differs "
            "between models and between releases of PEFT; merge it instead"
        )
    return modules


def _require_base_values(module: str, values: HostArray, sites: Sequence[AdapterSite]) -> None:
    """PEFT saves the embedding and the LM head whole if it adapts one, in case they changed."""
    site = next((site for site in sites if module_key(module) in dict(site.parts)), None)
    if not (site and site.saved_values):
        raise _has_no_room(module)
    own = site.saved_values()
    # The copy may have been rounded to 16 bits.
    if own.size != values.size or not np.allclose(own.ravel(), values.ravel(), 2**-8, 2**-24):
        raise CheckpointError(f"its copy of {module} is not this model's; merge it instead")


def _stack_name(stack: re.Match[str], settings: ModelConfig) -> str:
    """PEFT wraps the experts once for each parameter, with `down_proj`'s wrapper outermost."""
    targets = {one.rpartition(".")[2] for one in settings.get("target_parameters", list[str], [])}
    ups, has_down = targets & {"gate_up_proj", "up_proj"}, "down_proj" in targets
    if has_down and not stack[2]:
        return f"{stack[1]}.down_proj"
    if len(ups) != 1 or has_down != bool(stack[2]):
        raise CheckpointError(f"target_parameters does not say what {stack[0]} adapts")
    return f"{stack[1]}.{ups.pop()}"


def _unstacked(name: str, a: HostArray, b: HostArray, rank: int) -> dict[str, _Pair]:
    """A is [expert][rank][input], and B is [output][rank][expert]."""
    stem, _, parameter = name.rpartition(".")
    parts = ["gate_proj", "up_proj"] if parameter == "gate_up_proj" else [parameter]
    each_a, each_b = a.reshape(-1, rank, a.shape[1]), b.reshape(len(b), rank, -1)
    return {
        f"{stem}.{expert}.{part}": (own, half)
        for expert, own in enumerate(each_a)
        for part, half in zip(parts, np.array_split(each_b[..., expert], len(parts)), strict=True)
    }


def _for_module(module: str, patterns: Mapping[str, float], usual: float) -> float:
    try:
        found = (one for key, one in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
        return next(found, usual)
    except re.error as problem:
        raise CheckpointError(
            f"a key of alpha_pattern or rank_pattern is no pattern: {problem}"
        ) from None


def _has_no_room(module: str) -> CheckpointError:
    if target := room_needed_by(module_key(module) or ""):
        return CheckpointError(
            f"it adapts {module}, which needs --lora-target-modules {target} and a model with it"
        )
    return CheckpointError(
        f"it adapts {module}, which is no attention or MLP projection that this model has"
    )


def _fitted(modules: Mapping[str, _Pair], sites: Sequence[AdapterSite]) -> list[PackedAdapter]:
    names = {module_key(name) or name: name for name in modules}
    known = {key for site in sites if site.is_applied for key, _ in site.parts}
    for key, name in names.items():
        if key not in known:
            raise _has_no_room(name)

    def pair(key: str, tensor: Tensor) -> _Pair | None:
        if not (name := names.get(key)):
            return None
        a, b = modules[name]
        if key != EMBEDDING:
            return _like(tensor, name, a, b)
        b, a = _like(tensor, name, b.T, a.T)  # A table's rows are its inputs.
        return a.T, b.T

    return [site.packed([pair(*part) for part in site.parts]) for site in sites]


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
