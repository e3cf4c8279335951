"""Replaces a running model's weights, or gives its memory back. Nothing moves, so the graphs stay.

Every rank has one of these. A change is prepared on all of them, and made only if none failed.
"""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import IO, TypeVar

import numpy as np

from ritorno.checkpoint.draft_weights import DraftWeights
from ritorno.checkpoint.folder import FolderCheckpoint
from ritorno.checkpoint.identity import ModelIdentity
from ritorno.checkpoint.model_config import ModelConfig, recording_reads
from ritorno.checkpoint.new_weights import NewWeights, Write
from ritorno.checkpoint.weights import DeviceWeights
from ritorno.core.cache_folder import cache_folder
from ritorno.core.errors import CheckpointError, ConfigError, RitornoError
from ritorno.devices.base.interface import ReleasesMemory
from ritorno.engine.building import build_target, require_place_for_tensors
from ritorno.engine.cache_identity import maker_of
from ritorno.engine.declaring import Declared
from ritorno.ir.buffers import Buffer
from ritorno.ir.host_arrays import HOST_DTYPES
from ritorno.layers.configs import rope_settings
from ritorno.runner.orders import Sleep, Update, Wake
from ritorno.runner.runner import Runner

T = TypeVar("T")

# A trainer may save these otherwise. The model goes on in its own dtype, and ties by the values.
_FREE_KEYS = "architectures dtype text_config tie_word_embeddings torch_dtype vision_config"


class LiveWeights:
    def __init__(self, declared: Declared, runner: Runner) -> None:
        self.are_whole, self.first_folder = True, declared.checkpoint.name
        config = declared.config
        config = replace(config, load_format="auto") if config.load_format == "dummy" else config
        self._declared, self._runner = replace(declared, config=config), runner
        self._newest: NewWeights | None = None  # It owns the memory of any mapped embedding.
        self._saved: tuple[IO[bytes], list[Buffer], bool] | None = None
        """While it sleeps: a file, the buffers in it, and whether they are all that it needs."""

    def identity_in(self, folder: str) -> ModelIdentity:
        """That which the model would have with these weights."""
        checkpoint, path = self._declared.checkpoint, Path(folder).expanduser()
        if not isinstance(checkpoint, FolderCheckpoint):
            raise CheckpointError(
                "only a model that was started from safetensors takes new weights"
            )
        if not path.is_dir():
            raise CheckpointError(f"the folder {folder[:200]!r} does not exist")
        return ModelIdentity(self._declared.config, checkpoint.with_tensors_in(path))

    def update(self, folder: str, before: Callable[[], object] = object) -> None:
        """`before` is called once nothing can fail."""
        runner = self._runner
        with runner.team.together(Update(folder)):
            prepared = self._on_every_rank(lambda: self._prepare(folder))
            if not isinstance(prepared, RitornoError) and not self._hosts_agree(folder):
                prepared = CheckpointError("the hosts do not all have the same files there")
            if not isinstance(prepared, RitornoError):
                self._newest, writes, maker = prepared
                before()
                self._restore()
                self.are_whole = False  # An interrupt may leave some of each.
                while writes:
                    runner.backend.write(*writes.pop())
                for recorder in {*runner.recorders.values(), *runner.executor.recorders.values()}:
                    recorder.cut_weights_again()
                if runner.tiers:
                    runner.tiers.belong_to(maker)
                self.are_whole = True
        if isinstance(prepared, RitornoError):
            raise type(prepared)(f"the weights are unchanged, since {prepared}")

    def sleep(self, keeps_weights: bool, before: Callable[[], object] = object) -> None:
        """Weights that are kept go to a file with no name. A drafter's always are."""
        runner, backend = self._runner, self._runner.backend
        if not isinstance(backend, ReleasesMemory):
            raise ConfigError(f"a model cannot sleep on {backend.description}, but only on a CPU")
        if self._saved:
            return
        with runner.team.together(Sleep(keeps_weights)):
            targets, drafters = self._declared.weights[0].loaded_matrices(), self._drafters()
            others = drafters.loaded_matrices() if drafters else []
            kept = [*targets * keeps_weights, *others]
            file = self._on_every_rank(lambda: self._save(kept))
            if not isinstance(file, RitornoError):
                before()
                self._saved, self.are_whole = (file, kept, keeps_weights and self.are_whole), False
                backend.release([*targets, *others, *runner.working_memory()])
        if isinstance(file, RitornoError):
            raise file

    def wake(self) -> None:
        with self._runner.team.together(Wake()):
            self._restore()

    def _drafters(self) -> DeviceWeights | None:
        weights = self._runner.drafter and self._runner.drafter.built.blueprint.weights
        return weights if isinstance(weights, DeviceWeights) else None

    def _on_every_rank(self, work: Callable[[], T]) -> T | RitornoError:
        """Return the first error that any rank had, since raising it would end them all."""
        result: T | RitornoError
        try:
            result = work()
        except RitornoError as problem:
            result = problem
        except (MemoryError, OSError) as problem:
            result = ConfigError(f"the memory or the disk failed: {problem!r}")
        own = str(result) if isinstance(result, RitornoError) else None
        for rank, problem_there in enumerate(self._runner.team.share(own, str | None)):
            if problem_there and not own:
                return CheckpointError(f"on rank {rank}, {problem_there}")
        return result

    def _hosts_agree(self, folder: str) -> bool:
        if self._declared.config.nnodes == 1:
            return True
        own = self._on_every_rank(lambda: self.identity_in(folder).weights)
        return isinstance(own, bytes) and {*self._runner.team.share(own, bytes)} == {own}

    def _prepare(self, folder: str) -> tuple[NewWeights, list[Write], bytes]:
        declared, checkpoint = self._declared, self.identity_in(folder).checkpoint
        new, copy = NewWeights(declared.weights[0], checkpoint.open_tensors()), self._drafters()
        with recording_reads() as keys:
            built = build_target(declared.config, checkpoint, new)
        given = FolderCheckpoint(Path(folder).expanduser()).settings_in("config.json")
        _require_same_settings(checkpoint.config, given.overridden(checkpoint.overrides), keys)
        require_place_for_tensors(checkpoint, new, built)
        writes = new.writes(copy if isinstance(copy, DraftWeights) else None)
        return new, writes, maker_of(declared, checkpoint) if self._runner.tiers else b""

    def _save(self, buffers: list[Buffer]) -> IO[bytes]:
        # Not in the usual folder for such files, which is often in memory.
        (folder := cache_folder("weights")).mkdir(0o700, parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        file.writelines(self._runner.backend.read(buffer)().data for buffer in buffers)
        file.flush()
        return file

    def _restore(self) -> None:
        if not self._saved:
            return
        file, buffers, are_whole = self._saved
        file.seek(0)
        for buffer in buffers:
            values = file.read(buffer.rows * buffer.row_bytes)
            self._runner.backend.write(buffer, np.frombuffer(values, HOST_DTYPES[buffer.dtype]))
        self._saved, self.are_whole = None, are_whole
        file.close()


def _require_same_settings(loaded: ModelConfig, given: ModelConfig, read: set[str]) -> None:
    """A key that only one has is passed over, since transformers writes out its defaults."""
    ropes = [rope_settings(one.text()) for one in (loaded, given)]
    keys = read - {*_FREE_KEYS.split(), "rope_parameters", "rope_scaling"}
    for ours, theirs in ((loaded, given), (loaded.text(), given.text()), ropes):
        for key in sorted(keys & ours.values.keys() & theirs.values.keys()):
            if None not in (pair := (ours.values[key], theirs.values[key])) and pair[0] != pair[1]:
                raise CheckpointError(f"its config.json has {key} {pair[1]!r}, not {pair[0]!r}")
