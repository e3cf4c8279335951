"""Errors whose message is meant for the user, as one line with no traceback."""


class RitornoError(Exception):
    """The base of every error that Ritorno raises on purpose."""


class ConfigError(RitornoError, ValueError):
    """A flag is wrong, or asks for more than the machine has."""


class CheckpointError(RitornoError):
    """A checkpoint is missing, damaged or not supported."""


class GraphError(RitornoError):
    """A step could not be recorded, or its replay is wrong."""


class EngineError(RitornoError):
    """The engine has stopped, and takes no more requests."""


class RequestError(RitornoError, ValueError):
    """One request is wrong. `param`, `code` and `status` are what an HTTP client is told."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = status
