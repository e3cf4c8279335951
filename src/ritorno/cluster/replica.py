"""One engine in a Ray Serve replica. It runs the plain server's routes, with no socket."""

import asyncio
import gc
import logging
import sys
from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import replace

from starlette.types import Message, Scope

from ritorno.cluster.fleet import Asked
from ritorno.core.errors import EngineError, RitornoError
from ritorno.core.messages import Adapter
from ritorno.engine.profiling import Profiler
from ritorno.ranks.placement import Placement
from ritorno.server.app import create_app
from ritorno.server.http.clients import CLIENT
from ritorno.server.options import ServerOptions
from ritorno.server.server import Server
from ritorno.server.startup import SWITCH_INTERVAL_SECONDS, load_served_model


class Replica:
    def __init__(
        self, placement: Placement, options: ServerOptions, number: int, log_level: int
    ) -> None:
        sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
        logging.basicConfig(format="%(levelname)s %(message)s")
        logging.getLogger("ritorno").setLevel(log_level)
        self._placement, self._options, self._number = placement, options, number
        self._loading: asyncio.Task[Server] | None = None
        self._failed = asyncio.Event()

    async def watch(self) -> AsyncIterator[int | str]:
        """Loads the model. Gives max_num_seqs once it serves, and a message once it cannot."""
        self._loading = self._loading or asyncio.create_task(self._load())
        try:
            server = await asyncio.shield(self._loading)
        except RitornoError as problem:
            self._failed.set()
            yield str(problem)
            return
        yield server.hosted[0].client.limits.max_num_seqs
        await self._failed.wait()
        yield str(server.error)

    async def check_health(self) -> None:
        """Serve replaces a replica that fails this."""
        if self._failed.is_set():
            raise EngineError("the engine has failed")

    async def adapters(self, known: Collection[bytes]) -> AsyncIterator[list[Adapter]]:
        """Give those that it serves, without the weights of any whose `load_id` is known."""
        yield [replace(one, rows=()) if one.load_id in known else one for one in self._adapters]

    async def serve_adapters(self, adapters: Sequence[Adapter]) -> AsyncIterator[None]:
        """One that comes without its weights is one that it has."""
        own = {adapter.load_id: adapter for adapter in self._adapters}
        self._adapters.replace_all(own.get(one.load_id, one) for one in adapters)
        yield None

    async def respond(self, asked: Asked) -> AsyncIterator[list[Message]]:
        """ASGI messages, as many at once as are ready. Cancelling it aborts the request."""
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        outgoing: asyncio.Queue[Message | None] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": asked.body})
        scope: Scope = {"type": "http", "method": asked.method, "path": asked.path}
        scope.update({"query_string": asked.query, "headers": asked.headers, CLIENT: asked.client})
        task = asyncio.ensure_future(self._app(scope, incoming.get, outgoing.put))
        task.add_done_callback(lambda _: outgoing.put_nowait(None))
        try:
            while True:
                ready = [
                    await outgoing.get(),
                    *(outgoing.get_nowait() for _ in range(outgoing.qsize())),
                ]
                yield [message for message in ready if message]
                if ready[-1] is None:
                    return
        finally:
            task.cancel()

    async def _load(self) -> Server:
        options, config = self._options, self._placement.config_on_this_node()
        profiler = Profiler.parse(options.profiler_config) if options.profiler_config else None
        loaded = await asyncio.to_thread(
            load_served_model, config, options.model_names, engine_number=self._number
        )
        server = Server(
            [loaded],
            self._failed.set,
            profiler,
            self._number,
            options.logs.has_throughput_lines,
            is_replica=True,
        )
        self._app, self._adapters = create_app(server, options), loaded[1].adapters
        gc.freeze()
        return server
