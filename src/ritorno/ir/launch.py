"""What every launch has. ops/ has a class for each op."""

import typing
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar, TypeVar

from ritorno.ir.buffers import Buffer
from ritorno.ir.nested_buffers import buffers_in
from ritorno.ir.reference import Frame, Tensor

T = TypeVar("T")
Lowering = TypeVar("Lowering", bound=Callable[..., Any])


class Support(IntEnum):
    """The steps in which a launch stays right when it is frozen into a graph."""

    NEVER = 0
    UNIFORM_SINGLE_TOKEN_DECODE = 1
    UNIFORM_BATCH = 2
    ALWAYS = 3


class Activation(IntEnum):
    NONE = 0
    SILU = 1
    GELU = 2
    GELU_TANH = 3
    SIGMOID = 4
    TANH = 5
    RELU_SQUARED = 6
    SIGNED_ROOT = 7
    """The root of the magnitude, which counts as 1e-6 at least, with the sign."""
    SOFTPLUS = 8
    QUICK_GELU = 9
    """x * sigmoid(1.702 x)."""


@dataclass(eq=False)
class Launch:
    """Computes the live rows of `out`."""

    support: ClassVar[Support] = Support.ALWAYS
    cuts_pieces: ClassVar[bool] = False
    """Whether it runs outside the pieces of a piecewise graph even when its support would do."""
    writes_state: ClassVar[bool] = False
    """Whether it writes memory that outlives the step. No pass moves a launch past such a one."""
    is_row_wise: ClassVar[bool] = False
    """Whether each row of `out` depends only on the same row of its inputs, and on weights."""
    extent_fields: ClassVar[tuple[str, ...]] = ()
    """The fields of `Extent` that its reference reads."""

    out: Buffer

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def live_buffer(self) -> Buffer:
        """The buffer whose live rows say how much work there is."""
        return self.out

    def reference(self, frame: Frame) -> Tensor | None:
        """Compute it in plain torch. Return all the rows of `out`, unless that is a state."""
        raise NotImplementedError

    def buffers(self) -> list[Buffer]:
        """Every buffer that it reads or writes, `out` first."""
        found = list(buffers_in(self))
        return found + [buffer.live.total for buffer in found if buffer.live]

    def inputs(self) -> list[Buffer]:
        return self.buffers()[1:]


@dataclass(eq=False)
class RowWise(Launch):
    is_row_wise = True

    source: Buffer


class Lowerings(dict[type[Launch], Callable[..., T]]):
    """A back end's function for each op."""

    def register(self, lowering: Lowering) -> Lowering:
        """Use a function for the ops that the annotation of its `op` names."""
        annotation = lowering.__annotations__["op"]
        self.update(dict.fromkeys(typing.get_args(annotation) or [annotation], lowering))
        return lowering
