"""A tier in a Redis or Valkey server, whose own `maxmemory` and policy bound it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

from ritorno.core.errors import ConfigError
from ritorno.tiers.tier import Tier

_PREFIX = "ritorno:"
_TIMEOUT_SECONDS = 5
_KEPT_SECONDS = 24 * 3600  # After its last use, so that a server with no limit does not just grow.


class RedisTier(Tier):
    name = "shared"

    def __init__(self, url: str) -> None:
        if not find_spec("redis"):
            raise ConfigError("a url in --kv-transfer-config needs `pip install '.[redis]'`")
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        try:
            self._server = redis.Redis.from_url(
                url,
                socket_timeout=_TIMEOUT_SECONDS,
                socket_connect_timeout=_TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 1),
            )
            self._server.ping()
        except (ValueError, redis.RedisError) as problem:  # The URL may hold a password.
            raise ConfigError(f"cannot reach the url of --kv-transfer-config: {problem}") from None

    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        with _as_os_error(), self._server.pipeline(transaction=False) as commands:
            for key in reversed(keys):
                commands.expire(_name(key), _KEPT_SECONDS)
            return [*map(bool, reversed(commands.execute()))]

    def get(self, key: bytes, most_bytes: int) -> bytes | None:
        with _as_os_error():
            value = self._server.getrange(_name(key), 0, most_bytes)
        return value if isinstance(value, bytes) and value else None

    def put(self, key: bytes, value: bytes) -> None:
        with _as_os_error():
            self._server.set(_name(key), value, ex=_KEPT_SECONDS)

    def delete(self, key: bytes) -> None:
        with _as_os_error():
            self._server.unlink(_name(key))

    def clear(self, prefix: bytes) -> None:
        with _as_os_error():
            for name in self._server.scan_iter(f"{_name(prefix)}*", count=1000):
                self._server.unlink(name)


def _name(key: bytes) -> str:
    return _PREFIX + key.hex()


@contextmanager
def _as_os_error() -> Iterator[None]:
    import redis

    try:
        yield
    except redis.RedisError as problem:
        raise OSError(str(problem)) from None
