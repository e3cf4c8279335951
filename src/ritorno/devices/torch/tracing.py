"""Turns references into programs of static shapes. Launches that are alike share one."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import Launch
from ritorno.ir.nested_buffers import parts_of


def signature(launch: Launch) -> Hashable:
    """Return all that its program depends on, which is everything but where its buffers are."""
    ids = [*map(id, launch.buffers())]

    def of(value: Any) -> Hashable:
        if type(value) is Buffer:
            live = value.live and (ids.index(id(value.live.total)), value.live.skipped)
            return ids.index(id(value)), value.rows, value.columns, value.stride, value.dtype, live
        parts = parts_of(value)
        return (type(value), *map(of, parts.values())) if parts else value

    return of(launch)


def traced(function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> fx.GraphModule:
    """The trace is over tensors with no values, so it fails if a shape or a branch needs one."""
    graph: fx.GraphModule = make_fx(function, tracing_mode="fake")(*tensors)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


def hoisted(
    whole: fx.GraphModule, shared_inputs: Collection[int], only_views: bool = False
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Split off what depends only on some inputs, such as the indices that all layers gather by.

    Both parts take all the inputs, and the second takes the first's results after them.
    """
    nodes = [*whole.graph.nodes]
    inputs = [node for node in nodes if node.op == "placeholder"]
    shared = {inputs[at] for at in shared_inputs}
    for node in nodes[len(inputs) : -1]:
        may_move = getattr(node.target, "is_view", False) if only_views else not node.is_impure()
        if may_move and shared.issuperset(node.all_input_nodes):
            shared.add(node)
    early = [node for node in nodes[len(inputs) :] if node in shared]
    handed = [node for node in early if not shared.issuperset(node.users)]

    def part(arguments: Sequence[fx.Node], body: Sequence[fx.Node], result: Any) -> fx.GraphModule:
        graph = fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in arguments}
        for node in body:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(fx.map_arg(result, copies.__getitem__))
        return fx.GraphModule(whole, graph)

    late = [node for node in nodes[len(inputs) : -1] if node not in shared]
    return part(inputs, early, handed), part([*inputs, *handed], late, nodes[-1].args[0])
