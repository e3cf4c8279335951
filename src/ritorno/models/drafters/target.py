"""What a trained drafter takes from its target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Generic, TypeVar

from ritorno.checkpoint.model_config import Config
from ritorno.checkpoint.weights import Renames
from ritorno.core.errors import CheckpointError
from ritorno.core.speculation import Method
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.caches import KvSpec
from ritorno.layers.draft_heads import BlockDrafter, DraftHead
from ritorno.layers.language_model import LanguageModel

C = TypeVar("C", bound=Config)


@dataclass(frozen=True)
class Target:
    model: LanguageModel
    layers: int
    caches: Sequence[KvSpec]

    def require_size(self, size: int) -> None:
        if size != self.model.hidden_size:
            raise CheckpointError(
                f"it was trained for hidden states of {size:,} values, and the model's have "
                f"{self.model.hidden_size:,}"
            )


class Taps:
    """The outputs of some of the target's layers, which are numbered from 0."""

    def __init__(self, target: Target, layers: Sequence[int]) -> None:
        if not layers or not all(0 <= layer < target.layers for layer in layers):
            raise CheckpointError(
                f"it reads the outputs of the layers {[*layers]}, and the model's are 0 to "
                f"{target.layers - 1}"
            )
        self._layers, self._size = layers, target.model.hidden_size
        self.count, self.width = len(layers), len(layers) * self._size

    def __call__(self, ops: Ops, taps: Sequence[Buffer]) -> Buffer:
        if any(taps[layer].columns != self._size for layer in self._layers):
            raise CheckpointError(
                "the drafter reads one residual stream, and the model has several"
            )
        return reduce(ops.concatenate, (taps[layer] for layer in self._layers))


@dataclass(frozen=True)
class DrafterFamily(Generic[C]):
    method: Method
    config: type[C]
    model: Callable[[C, Blueprint, Target], DraftHead | BlockDrafter]
    renames: Renames = ()
