"""Where a client connects, and how: targets, TLS, tokens, and gRPC's own balancing."""

import ipaddress
import json
import os
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from actserve_client.errors import Unavailable
from actserve_policy.errors import InvalidInput, brief
from actserve_policy.tokens import check_token

DEFAULT_TARGET = "127.0.0.1:50051"
DEFAULT_TIMEOUT = 10.0
_PING_TIMEOUT_MS = 3500
_BALANCING = {"loadBalancingConfig": [{"round_robin": {}}], "healthCheckConfig": {"serviceName": ""}}
_HOST_PORT = re.compile(r"(?P<host>\[[0-9a-fA-F:.]+\]|[\w.-]+):(?P<port>[0-9]{1,5})")
_SCHEMES = ("dns:", "ipv4:", "ipv6:", "unix:", "unix-abstract:", "vsock:", "xds:")


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files. `Tls()` trusts the usual public authorities."""

    ca: str | os.PathLike[str] | None = None
    """The authority that signed the server's certificate."""
    cert: str | os.PathLike[str] | None = None
    """This client's certificate, for mutual TLS."""
    key: str | os.PathLike[str] | None = None
    server_name: str | None = None
    """The name in the server's certificate, if that is not the target's."""

    def credentials(self) -> grpc.ChannelCredentials:
        if (self.cert is None) != (self.key is None):
            raise InvalidInput("a client certificate and its key are needed together")
        return grpc.ssl_channel_credentials(_pem(self.ca), _pem(self.key), _pem(self.cert))


def _pem(path: str | os.PathLike[str] | None) -> bytes | None:
    if path is None:
        return None
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    if b"-----BEGIN " not in data:
        raise InvalidInput(f"{path} is no PEM file")
    return data


class Endpoint:
    """The checked arguments of a client, from which it opens its channel."""

    def __init__(self, target: str | Sequence[str], timeout: float, tls: Tls | bool | None, token: str | None) -> None:
        if not isinstance(timeout, int | float) or not 0 < timeout <= 10**6:
            raise InvalidInput(f"the timeout is {brief(timeout)}, but seconds above 0, up to a million, are needed")
        self.timeout = timeout
        self.name = target if isinstance(target, str) else ",".join(target)
        self._target, hosts = _grpc_target(self.name)
        local = all(map(_is_loopback, hosts)) if hosts else self._target.startswith(("unix:", "unix-abstract:"))
        if token is not None and tls is None and not local:
            raise InvalidInput(
                f"the token would travel to {self.name} unencrypted: use TLS, or say that the network is trusted"
                " with tls=False (--plaintext)"
            )
        self.metadata = None if token is None else (("authorization", f"Bearer {check_token(token, 'token')}"),)
        tls = Tls() if tls is True else tls
        self._credentials = tls.credentials() if tls else None
        self._options: list[tuple[str, Any]] = [
            ("grpc.service_config", json.dumps(_BALANCING)),
            ("grpc.max_receive_message_length", -1),
            ("grpc.use_local_subchannel_pool", 1),  # each client has its own connection, and so maybe its own worker
            ("grpc.enable_http_proxy", int(not local)),
            ("grpc.enable_retries", 0),  # they stop at five attempts and leave streams out: see `Attempts`
            ("grpc.enable_channelz", 0),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 500),
            ("grpc.dns_min_time_between_resolutions_ms", 1000),
            ("grpc.service_config_disable_resolution", 1),
            # A replica that froze or vanished is left within 4.5 s, and its calls are tried on another.
            ("grpc.keepalive_time_ms", 1000),
            ("grpc.keepalive_timeout_ms", _PING_TIMEOUT_MS),
            ("grpc.http2.ping_timeout_ms", _PING_TIMEOUT_MS),
            ("grpc.http2.max_pings_without_data", 0),
        ]
        if tls and tls.server_name:
            self._options.append(("grpc.ssl_target_name_override", tls.server_name))
        elif self._target.startswith(("ipv4:", "ipv6:")):
            # gRPC would send the whole list, which is not a valid :authority.
            self._options.append(("grpc.default_authority", self._target[5:].lstrip("/").partition(",")[0]))

    def open(self, api: Any) -> Any:
        """A channel of `grpc` or `grpc.aio`. It balances round-robin over the replicas that are ready."""
        if self._credentials:
            return api.secure_channel(self._target, self._credentials, self._options)
        return api.insecure_channel(self._target, self._options)


def _grpc_target(text: str) -> tuple[str, list[str]]:
    """The target in gRPC's syntax, and its hosts. A target that already has a scheme gives no hosts."""
    if text.startswith(_SCHEMES) and not _HOST_PORT.fullmatch(text):
        return text, []
    matches = [_HOST_PORT.fullmatch(address.strip()) for address in text.split(",")]
    addresses = [(match["host"].strip("[]"), int(match["port"])) for match in matches if match]
    if len(addresses) < len(matches) or not all(0 < port < 65536 for _, port in addresses):
        raise InvalidInput(f"the server is {brief(text)}, but HOST:PORT is needed, such as {DEFAULT_TARGET}")
    hosts = [host for host, _ in addresses]
    if len(addresses) == 1:
        return f"dns:///{text.strip()}", hosts
    # gRPC takes a list only as IP addresses of one family.
    if all(":" in host for host in hosts):
        return "ipv6:" + ",".join(f"[{host}]:{port}" for host, port in addresses), hosts
    try:
        return "ipv4:" + ",".join(f"{socket.gethostbyname(host)}:{port}" for host, port in addresses), hosts
    except (OSError, UnicodeError):
        raise Unavailable(f"one of {text} has no IPv4 address") from None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
