"""Records traces of the engine's steps, as --profiler-config says."""

import logging
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from ritorno.core.errors import ConfigError
from ritorno.core.fields import convert, json_object, refuse_unknown
from ritorno.engine.engine import Engine
from ritorno.graphs.timeline import Timeline

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Profiler:
    folder: Path
    marks_device: bool

    @classmethod
    def parse(cls, given: object) -> "Profiler":
        keys = json_object(given, "--profiler-config")
        refuse_unknown(keys, ["profiler", "torch_profiler_dir"], "key of --profiler-config")
        name = convert(keys.get("profiler"), Literal["torch", "cuda"], "profiler")
        folder = Path(convert(keys.get("torch_profiler_dir", "."), str, "torch_profiler_dir"))
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as problem:
            raise ConfigError(f"cannot make {folder}: {problem.strerror}") from None
        return cls(folder.resolve(), marks_device=name == "cuda")

    def start(self, engine: Engine) -> None:
        engine.start_profile(self.marks_device)

    def stop(self, engine: Engine) -> Timeline:
        return engine.stop_profile(self.marks_device)

    def write(self, timeline: Timeline) -> Path:
        path = self.folder / f"ritorno-{uuid.uuid4().hex[:12]}.trace.json"
        path.write_bytes(msgspec.json.encode(timeline.trace()))
        logger.info("wrote the trace %s", path)
        return path
