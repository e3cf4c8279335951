"""The places in a model that have room for LoRA adapters, and the names that they go by."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ritorno.checkpoint.tensors import Tensor
from ritorno.devices.base.interface import Backend
from ritorno.ir.adapter_layout import PART_WORDS, PackedAdapter, pack, slot_values
from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.host_arrays import HostArray
from ritorno.ir.ops.low_rank import AdapterSlots
from ritorno.ir.trace import Trace

EMBEDDING, HEAD, EXPERTS = "embed_tokens", "lm_head", "experts"

# Wrappers put other prefixes before a layer's name, so a module is known by the rest.
_MODULE = re.compile(r"(?:^|\.)(?:layers?|h)\.(\d+\..+?)(?:\.weight)?$")
_EXPERT = re.compile(r"(\d+)\.(?:.+\.)?experts\.(\d+)\.(\w+)")
_OUTSIDE = re.compile(r"vis(ion|ual)|audio|mtp\.")
_MIXTRAL_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_ENDS = {EMBEDDING: EMBEDDING, "wte": EMBEDDING, "embeddings": EMBEDDING, HEAD: HEAD}

Parts = tuple[tuple[str, Tensor], ...]
"""Each with its `module_key`. Two may be different rows of one module."""


def module_key(name: str) -> str | None:
    """None for what is not in the language model."""
    if _OUTSIDE.search(name):
        return None
    if not (match := _MODULE.search(name)):
        return _ENDS.get(name.rpartition(".")[2])
    if expert := _EXPERT.fullmatch(match[1]):
        return f"{expert[1]}.{EXPERTS}.{expert[2]}.{_MIXTRAL_NAMES.get(expert[3], expert[3])}"
    return match[1]


def room_needed_by(key: str) -> str | None:
    """Return the value of --lora-target-modules that a module needs, if it needs one."""
    return key if key in (EMBEDDING, HEAD) else EXPERTS if _EXPERT.fullmatch(key) else None


@dataclass(eq=False)
class AdapterSite:
    """A linear layer, a stack of experts or an embedding that can take adapters."""

    parts: Parts
    slots: AdapterSlots
    saved_values: Callable[[], HostArray] | None = None
    """For the embedding and the LM head, of which an adapter may hold a copy."""
    takes_stacks: bool = True
    """False for experts whose stacks are saved inputs first, which PEFT does not know."""
    is_applied: bool = False
    """Set once a step is traced, unless the model uses the matrices in another way."""

    def applies(self, ops: Trace, source: Buffer) -> bool:
        """Whether the rows of `source` have adapter slots. If so, the caller must apply them."""
        applies = bool(ops.adapter_slots and ops.adapter_slots.rows == source.rows)
        self.is_applied |= applies
        return applies

    def packed(self, pairs: Sequence[tuple[HostArray, HostArray] | None]) -> PackedAdapter:
        return pack(_widths(self.parts), pairs, self.slots.weights)


def _widths(parts: Parts) -> list[int]:
    return [one.columns if key == EMBEDDING else one.rows for key, one in parts]


@dataclass
class AdapterRoom:
    """Sets aside the slots of each site."""

    backend: Backend
    dtype: DType
    slot_count: int
    max_rank: int
    targets: Collection[str]
    count_bytes: Callable[[int], None]

    def __post_init__(self) -> None:
        self.sites: dict[Parts, AdapterSite] = {}

    def for_layer(self, tensors: Sequence[Tensor]) -> AdapterSite:
        return self._site(tuple((module_key(one.name) or "", one) for one in tensors))

    def for_table(
        self, key: str, table: Tensor, saved_values: Callable[[], HostArray]
    ) -> AdapterSite | None:
        if key not in self.targets:
            return None
        site = self._site(((key, table),))
        site.saved_values = saved_values
        return site

    def for_experts(self, name: str, count: int, parts: Sequence[Tensor]) -> AdapterSite | None:
        """`parts` are one expert's, under names such as up_proj."""
        if EXPERTS not in self.targets or not (key := module_key(name)):
            return None
        stem = f"{key.partition('.')[0]}.{EXPERTS}"
        each = ((f"{stem}.{expert}.{one.name}", one) for expert in range(count) for one in parts)
        return self._site(tuple(each), count)

    def _site(self, parts: Parts, experts: int = 1) -> AdapterSite:
        if parts not in self.sites:
            (key, first), widths, rows = parts[0], _widths(parts), 1 + self.slot_count
            inputs = first.rows if key == EMBEDDING else first.columns
            values = slot_values(inputs, widths, self.max_rank)
            dtype = self.dtype if self.dtype is DType.BFLOAT16 else DType.FLOAT32
            self.count_bytes(rows * values * dtype.itemsize)
            weights = self.backend.allocate(rows, values, dtype)
            words = self.backend.allocate(rows, PART_WORDS * len(widths), DType.INT32)
            slots = AdapterSlots(weights, words, self.max_rank, max(widths), inputs, experts)
            self.sites[parts] = site = AdapterSite(parts, slots)
            self.backend.write(words, np.tile(site.packed([None] * len(parts)).parts, (rows, 1)))
        return self.sites[parts]
