"""Claims the addresses that a server listens on, before any worker starts."""

import contextlib
import ctypes
import errno
import os
import socket
import stat
import struct
import sys
from collections.abc import Iterator
from typing import NamedTuple

from actserve_policy.errors import ActserveError, InvalidInput, brief

# These close the connection of a caller that has vanished, after about 80 s. Keepalive covers an idle connection, and
# TCP_USER_TIMEOUT (in milliseconds) one with unacknowledged data. Accepted connections inherit them.
_VANISHED_CALLERS = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 80_000}
_SO_ATTACH_FILTER = 26
_DROP_SYN = (  # a socket filter, in classic BPF
    (0x30, 0, 0, 13),  # load the TCP flags
    (0x45, 0, 1, 0x02),  # unless SYN is set, skip a step
    (0x06, 0, 0, 0),  # drop the packet
    (0x06, 0, 0, 2**32 - 1),  # keep it
)


class Address(NamedTuple):
    host: str
    """An IP address."""
    port: int

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@contextlib.contextmanager
def claimed(text: str, option: str, *, shared: bool = False) -> Iterator[Address]:
    """The address, with a real port for port 0, once it is known to be free.

    Workers share a port through SO_REUSEPORT, which would also let them join an unrelated server and take half of its
    calls. So the first bind is without that option. The port then stays bound, so that the system gives it to nobody
    else before a worker listens on it. Only Linux allows that for a port that is not `shared`.
    """
    address = _resolve(text, option)
    try:
        with _bound(address, shared=False) as probe:
            address = Address(address.host, probe.getsockname()[1])
        holder = _bound(address, shared=shared) if shared or sys.platform == "linux" else contextlib.nullcontext()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ActserveError(f"{text} is already in use: stop what listens there, or change {option}") from None
        raise ActserveError(f"cannot listen on {text}: {error.strerror}") from None
    with holder:
        yield address


def listening(address: Address, *, shared: bool) -> socket.socket:
    """A socket for an address that was claimed. 0.0.0.0 takes IPv6 callers too."""
    if address.host == "0.0.0.0" and socket.has_dualstack_ipv6():
        address = Address("::", address.port)
    try:
        bound = _bound(address, shared=shared)
        bound.listen(socket.SOMAXCONN)
    except OSError as error:
        raise ActserveError(f"cannot listen on {address}: {error.strerror}") from None
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _VANISHED_CALLERS.items():
        if hasattr(socket, option):
            bound.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return bound


def ignore_new_connections(listener: socket.socket) -> None:
    """Drops SYN packets, on Linux. Closing a port resets the connections in its backlog, which proxies do not retry.

    A dropped SYN is sent again a second later. It is then refused, so the caller knows that a retry is safe.
    """
    if sys.platform == "linux":
        program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in _DROP_SYN))
        described = struct.pack("HP", len(_DROP_SYN), ctypes.addressof(program))
        with contextlib.suppress(OSError):
            listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, described)


def connections_to(port: int) -> list[int]:
    """The file numbers of the connections that this process has accepted on a port."""
    found = []
    with contextlib.suppress(OSError):
        for number in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
            with contextlib.suppress(OSError):
                if stat.S_ISSOCK(os.fstat(number).st_mode):
                    with socket.fromfd(number, socket.AF_INET, socket.SOCK_STREAM) as duplicate:
                        if duplicate.getpeername() and duplicate.getsockname()[1:2] == (port,):
                            found.append(number)
    return found


def duplicates(numbers: list[int]) -> Iterator[socket.socket]:
    """Each keeps its connection from closing."""
    for number in numbers:
        with contextlib.suppress(OSError):
            yield socket.fromfd(number, socket.AF_INET, socket.SOCK_STREAM)


def _resolve(text: str, option: str) -> Address:
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or len(port) > 5 or int(port) > 65535:
        raise InvalidInput(f"{option} is {brief(text)}, but HOST:PORT is needed, such as 127.0.0.1:50051")
    try:
        found = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        raise InvalidInput(f"{option} is {brief(text)}, but there is no such host") from None
    *_, place = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return Address(str(place[0]), int(port))


def _bound(address: Address, *, shared: bool) -> socket.socket:
    with contextlib.ExitStack() as cleanup:
        bound = cleanup.enter_context(socket.socket(address.family))
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if shared:
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        if address.host == "::":
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        bound.bind(address)
        cleanup.pop_all()
    return bound
