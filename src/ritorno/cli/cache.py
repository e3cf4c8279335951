"""ritorno cache list and clear."""

import time

from ritorno.core.cache_folder import cache_folder
from ritorno.core.errors import ConfigError
from ritorno.core.units import gigabytes


def list_entries() -> None:
    """List the copies of weights that make a start fast, the last used first."""
    from ritorno.checkpoint.weight_cache import entries

    found = entries()
    for entry in found:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
        print(f"{gigabytes(entry.nbytes):>10}  {used}  {entry.model or 'unknown model'}")
    print(f"{gigabytes(sum(entry.nbytes for entry in found))} in {cache_folder('weights')}")


def clear() -> None:
    """Delete them. Running servers go on, and each model's next start is slower."""
    from ritorno.checkpoint.weight_cache import entries, remove_abandoned

    found = entries()
    try:
        remove_abandoned()
        for file in [*(entry.file for entry in found), *cache_folder("digests").glob("*")]:
            file.unlink(missing_ok=True)
    except OSError as problem:
        raise ConfigError(f"cannot delete {problem.filename}: {problem.strerror}") from None
    print(f"deleted {gigabytes(sum(entry.nbytes for entry in found))}")
