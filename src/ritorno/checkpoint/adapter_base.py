"""Finds out whether an adapter was made for another model than the one that is served.

A name proves nothing, since copies and quantizations of one model have many. So the model that the
adapter names is compared with the served one, where both are at hand.
"""

from pathlib import Path

import numpy as np

from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.checkpoint.folder import FolderCheckpoint
from ritorno.checkpoint.locate import Hub, cached_snapshot
from ritorno.checkpoint.safetensors import SafetensorsSource, weight_files
from ritorno.core.errors import CheckpointError

_COMPARED_TENSORS = 8
_COMPARED_VALUES = 4096
_ROUNDING = 2**-7  # Twice what a cast to bfloat16 changes.


def difference_from(stated: str, served: Checkpoint, hub: Hub) -> str | None:
    """Name a certain difference between the stated model and the served one, if there is one."""
    # A relative path is from a folder that is not known.
    folder = Path(stated) if stated.startswith("/") else cached_snapshot(stated, hub)
    try:
        own = FolderCheckpoint(folder)
        for key in ("num_hidden_layers", "hidden_size"):
            theirs, ours = (one.config.text().values.get(key) for one in (own, served))
            if theirs and ours and theirs != ours:
                return f"its {key} is {theirs}, and this model's {ours}"
        if not isinstance(served, FolderCheckpoint) or own.quantization or served.quantization:
            return None
        return _other_tensor(own.folder, served.folder)
    except (CheckpointError, OSError, ValueError):
        return None


def _other_tensor(*folders: Path) -> str | None:
    if not all(file.is_file() for folder in folders for file in weight_files(folder)):
        return None
    sources = [*map(SafetensorsSource, folders)]
    shared = sorted({*sources[0].names()} & {*sources[1].names()})
    matrices = [one for one in shared if ".layers." in one and one.endswith("proj.weight")]
    for name in matrices[:: len(matrices) // _COMPARED_TENSORS + 1]:
        shape = sources[0].entry(name).shape
        for source in sources:
            source.check(name, shape)
        count = min(int(np.prod(shape)), _COMPARED_VALUES)
        theirs, ours = (source.values(name, 0, count) for source in sources)
        if not np.allclose(theirs, ours, rtol=_ROUNDING, atol=1e-6):
            return f"its tensor {name} has other values than this model's"
    return None
