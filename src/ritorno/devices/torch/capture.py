"""Captures work in a device's own graph class."""

import torch

from ritorno.devices.torch.programs import Work


class DeviceGraphs:
    """Its graphs share one pool of memory, since no two run at once and none keeps a result."""

    def __init__(self, device: str, graph_class: str) -> None:
        """`graph_class` is a name in the device's module, such as XPUGraph in `torch.xpu`."""
        self._module = torch.get_device_module(device)
        self._graph_class = getattr(self._module, graph_class)
        self._pool = self._module.graph_pool_handle()
        self._first: object = None

    def __call__(self, work: Work) -> Work:
        graph = self._graph_class()
        with self._module.graph(graph, pool=self._pool):
            work()
        self._first = self._first or graph  # A pool ends with its last graph.
        replay: Work = graph.replay
        return replay
