"""Logs each field of a request that has no effect, once by name."""

import logging
from collections.abc import Iterable

logger = logging.getLogger(__name__)

_MAX_NAMES = 256  # Clients choose the names, so they must not be able to fill the log.
_MAX_NAME_CHARACTERS = 64
_logged: set[str] = set()


def log_unused(names: Iterable[str], reason: str = "it is not known") -> None:
    for name in names:
        if len(_logged) >= _MAX_NAMES:
            return
        if (name := name[:_MAX_NAME_CHARACTERS]) not in _logged:
            _logged.add(name)
            logger.warning("the request field %r has no effect: %s", name, reason)
            if len(_logged) == _MAX_NAMES:
                logger.warning("%d fields have had no effect; no more are logged", _MAX_NAMES)
