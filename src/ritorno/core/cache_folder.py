"""Where Ritorno keeps what it can make again."""

import os
from pathlib import Path


def cache_folder(kind: str) -> Path:
    usual = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("RITORNO_CACHE_DIR") or Path(usual, "ritorno"), kind)
