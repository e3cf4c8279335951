"""What a launch becomes: a kernel's name, and the fields of its struct in csrc/kernels."""

from typing import Any

from ritorno.ir.launch import Activation, Lowerings, RowWise

Call = tuple[str, dict[str, Any]]

LOWERINGS: Lowerings[Call] = Lowerings()
"""Each takes a launch and the address of the scratch memory."""

ACTIVATIONS = {activation: activation.name.lower() for activation in Activation}


def kernel_call(kernel: str, /, **fields: Any) -> Call:
    return kernel, fields


def row_call(kernel: str, op: RowWise, /, **fields: Any) -> Call:
    """Most row-wise kernels give these fields the same names."""
    return kernel_call(
        kernel, rows=op.out, input=op.source, output=op.out, width=op.out.columns, **fields
    )
