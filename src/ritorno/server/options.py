"""The flags of `ritorno serve` that are not the engine's."""

import ipaddress
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError
from ritorno.core.fields import convert, json_value

if TYPE_CHECKING:
    import ssl


class NamedConfig(NamedTuple):
    config: EngineConfig
    names: Sequence[str]
    """In requests. With none, the model is known by its hub name or its folder."""


def listed(text: str | None, name: str) -> list[str]:
    """Read a list that is JSON, as in vLLM, or that has commas between its entries."""
    if text and text.lstrip().startswith("["):
        return list(convert(json_value(text, name), list[str], name))
    return (text or "").replace(",", " ").split()


@dataclass(frozen=True)
class Access:
    api_keys: Sequence[str] = field(default=(), repr=False)
    has_public_metrics: bool = False
    allowed_origins: Sequence[str] = ()
    allowed_methods: Sequence[str] = ("*",)
    allowed_headers: Sequence[str] = ("*",)
    allows_credentials: bool = False
    allowed_hosts: Sequence[str] = ("*",)
    """The names that a request's Host may have, beside those of loopback."""

    @classmethod
    def from_flags(
        cls,
        api_keys: Sequence[str],
        has_public_metrics: bool,
        address: str,
        hosts: str | None,
        origins: str | None,
        methods: str | None,
        headers: str | None,
        allows_credentials: bool,
    ) -> "Access":
        if "" in api_keys:
            raise ConfigError("--api-key is empty")
        flag = "--allowed-origins"
        allowed = [origin.lower().removesuffix("/") for origin in listed(origins, flag)]
        for origin in allowed:
            if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
                raise ConfigError(
                    f"{flag} has {origin!r}; an origin is * or looks like https://example.com:8443"
                )
        if not allowed and (methods or headers or allows_credentials):
            raise ConfigError(
                f"--allowed-methods, --allowed-headers and --allow-credentials need {flag}"
            )
        names = [name.lower().strip("[]") for name in listed(hosts, "--allowed-hosts")]
        for name in names:
            if not re.fullmatch(r"\*|[\w.-]+|([0-9a-f]*:){2,}[0-9a-f.]*", name):
                raise ConfigError(f"--allowed-hosts has {name!r}; give names with no port, or *")
        if _resolves_to_loopback(address):
            names.append(address.lower())
        return cls(
            api_keys,
            has_public_metrics,
            allowed,
            listed(methods, "--allowed-methods") or ["*"],
            listed(headers, "--allowed-headers") or ["*"],
            allows_credentials,
            names or ["*"],
        )


def is_loopback(name: str) -> bool:
    """Whether no DNS server can make the name stand for another machine."""
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return f".{name}".removesuffix(".").endswith(".localhost")


def _resolves_to_loopback(address: str) -> bool:
    try:
        return all(is_loopback(str(one[4][0])) for one in socket.getaddrinfo(address, None))
    except (OSError, UnicodeError):  # Listening will say what is wrong with it.
        return False


@dataclass(frozen=True)
class Tls:
    certificate: str
    key: str | None
    authorities: str | None
    verify_mode: int
    ciphers: str | None

    @classmethod
    def from_flags(
        cls,
        certificate: str | None,
        key: str | None,
        authorities: str | None,
        verify_mode: int,
        ciphers: str | None,
    ) -> "Tls | None":
        if not certificate:
            if key or authorities or verify_mode or ciphers:
                raise ConfigError("the --ssl flags need --ssl-certfile")
            return None
        if bool(authorities) != bool(verify_mode):
            raise ConfigError("--ssl-ca-certs and --ssl-cert-reqs 1 or 2 need each other")
        tls = cls(certificate, key, authorities, verify_mode, ciphers)
        tls.context()  # So that a bad file is reported before the model loads.
        return tls

    def context(self) -> "ssl.SSLContext":
        import ssl

        context, flags = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), "--ssl-certfile and --ssl-keyfile"
        try:
            context.load_cert_chain(self.certificate, self.key, password="")  # Never a prompt.
            context.verify_mode, flags = ssl.VerifyMode(self.verify_mode), "--ssl-ca-certs"
            if self.authorities:
                context.load_verify_locations(self.authorities)
            if self.ciphers:
                flags = "--ssl-ciphers"
                context.set_ciphers(self.ciphers)
        except OSError as problem:
            raise ConfigError(f"cannot use {flags}: {problem}") from None
        return context


@dataclass(frozen=True)
class Logs:
    has_access_lines: bool = True
    quiet_paths: Sequence[str] = ()
    has_throughput_lines: bool = True
    body_characters: int = 0
    """How much of a request's body its access line shows."""


@dataclass(frozen=True)
class ServerOptions:
    host: str
    port: int
    model_names: Sequence[str]
    access: Access
    shutdown_timeout: int
    profiler_config: str | None = None
    tls: Tls | None = None
    root_path: str = ""
    logs: Logs = Logs()
    makes_request_ids: bool = False
    has_openapi: bool = True
    forces_usage: bool = False
    names_tokens_by_id: bool = False

    def behind_front(self) -> "ServerOptions":
        """Return a Ray replica's options. The front guards and logs, and keeps the secrets."""
        logs = replace(self.logs, has_access_lines=False, body_characters=0)
        return replace(self, access=Access(), tls=None, logs=logs, makes_request_ids=False)
