"""The models behind a server's routes, with their engines on one thread."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ritorno.core.errors import EngineError
from ritorno.engine.engine import Engine
from ritorno.engine.profiling import Profiler
from ritorno.engine.thread import EngineThread
from ritorno.server.engine_client import EngineClient
from ritorno.server.http.intake import Intake
from ritorno.server.observability.metrics import Metrics
from ritorno.server.served_model import ServedModel, pick_model


class Hosted(NamedTuple):
    model: ServedModel
    client: EngineClient


class Server:
    """Must be made on the event loop."""

    def __init__(
        self,
        models: Sequence[tuple[Engine, ServedModel]],
        on_failure: Callable[[], object],
        profiler: Profiler | None = None,
        engine_number: int = 0,
        logs_throughput: bool = True,
        is_replica: bool = False,
    ) -> None:
        self.is_replica = is_replica
        self.one_update_at_a_time = asyncio.Lock()
        self.draining = asyncio.Event()
        self.intake, self.profiler, self.created = Intake(self.draining), profiler, int(time.time())
        self.takes_media = any(
            model.text.speech or model.text.prompts.markers for _, model in models
        )
        self._thread = EngineThread()
        self.hosted: list[Hosted] = []
        for engine, model in models:
            metrics = Metrics(engine, model.names[0], engine_number, logs_throughput)
            client = EngineClient(engine, self._thread, metrics, self.draining, on_failure)
            self.hosted.append(Hosted(model, client))

    @property
    def error(self) -> EngineError | None:
        return next((client.error for _, client in self.hosted if client.error), None)

    def pick(self, name: object, tasks: Sequence[str] = ()) -> Hosted:
        return self.hosted[pick_model([model for model, _ in self.hosted], name, tasks)]

    async def drain(self, seconds: float) -> None:
        self.draining.set()
        await asyncio.gather(*(client.drain(seconds) for _, client in self.hosted))

    def close(self) -> None:
        self._thread.stop()
