"""Where Ritorno keeps what it can make again."""

import os
import shutil
from pathlib import Path

_UNTOUCHED_BYTES = 1 << 30  # Other programs fail on a disk that is quite full.


def cache_folder(kind: str) -> Path:
    usual = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("RITORNO_CACHE_DIR") or Path(usual, "ritorno"), kind)


def spare_disk_bytes(folder: Path) -> int:
    """Return what may be written to a folder, which need not exist yet."""
    nearest = next(one for one in (folder, *folder.parents) if one.exists())
    return max(shutil.disk_usage(nearest).free - _UNTOUCHED_BYTES, 0)
