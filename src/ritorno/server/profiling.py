"""Records traces of the engine's steps, as --profiler-config says."""

import asyncio
import logging
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from ritorno.core.errors import ConfigError
from ritorno.core.fields import convert, json_object, refuse_unknown
from ritorno.server.engine_client import EngineClient

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Profiler:
    folder: Path
    marks_device: bool

    @classmethod
    def parse(cls, given: str) -> "Profiler":
        keys = json_object(given, "--profiler-config")
        refuse_unknown(keys, ["profiler", "torch_profiler_dir"], "key of --profiler-config")
        name = convert(keys.get("profiler"), Literal["torch", "cuda"], "profiler")
        folder = Path(convert(keys.get("torch_profiler_dir", "."), str, "torch_profiler_dir"))
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as problem:
            raise ConfigError(f"cannot make {folder}: {problem.strerror}") from None
        return cls(folder.resolve(), marks_device=name == "cuda")

    async def start(self, client: EngineClient) -> None:
        await client.call(lambda engine: engine.start_profile(self.marks_device))

    async def stop(self, client: EngineClient) -> Path:
        timeline = await client.call(lambda engine: engine.stop_profile(self.marks_device))
        path = self.folder / f"ritorno-{uuid.uuid4().hex[:12]}.trace.json"
        await asyncio.to_thread(lambda: path.write_bytes(msgspec.json.encode(timeline.trace())))
        logger.info("wrote the trace %s", path)
        return path
