"""The metrics port: plain HTTP, from threads of its own."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from actserve_server.metrics.totals import Totals
from actserve_server.process.addresses import Address, listening

_MAX_CONNECTIONS = 64
_ACCEPT_PAUSE_SECONDS = 0.1


class _QuietHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes and probes are not worth a line each."""


class _Server(ThreadingWSGIServer):
    """Idle connections must use up neither threads nor files, nor keep a probe out. So the oldest makes way."""

    def __init__(self, address: Address, application: Callable[..., Any]) -> None:
        super().__init__(address, _QuietHandler, bind_and_activate=False)
        self.socket.close()
        self.socket = listening(address, shared=False)
        self.server_name, self.server_port = address
        self.setup_environ()
        self.set_app(application)
        self._open: list[socket.socket] = []

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            connection, peer = self.socket.accept()
        except OSError:
            time.sleep(_ACCEPT_PAUSE_SECONDS)  # at the limit on files it would otherwise spin
            raise
        self._open = [other for other in self._open if other.fileno() >= 0]
        if len(self._open) >= _MAX_CONNECTIONS:
            with contextlib.suppress(OSError):
                self._open.pop(0).shutdown(socket.SHUT_RDWR)
        self._open.append(connection)
        return connection, peer

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A scraper that hangs up is no fault of the server."""


@contextlib.contextmanager
def exposed(address: Address, totals: Totals, refresh: Callable[[], None]) -> Iterator[None]:
    """Serves /metrics, and /ready and /live for probes that speak neither gRPC nor TLS."""
    registry = CollectorRegistry()
    registry.register(totals)
    metrics = make_wsgi_app(registry)

    def application(environ: dict[str, Any], start_response: Callable[..., Any]) -> Any:
        live = True
        try:
            refresh()
        except (TimeoutError, RuntimeError):  # the event loop is stuck, or has closed
            live = False
            totals.update([])
        passes = {"/ready": totals.ready, "/live": live}.get(environ["PATH_INFO"])
        if passes is None:
            return metrics(environ, start_response)
        status = "200 OK" if passes else "503 Service Unavailable"
        start_response(status, [("Content-Type", "text/plain")])
        return [f"{status}\n".encode()]

    with serving(address, application):
        yield


@contextlib.contextmanager
def serving(address: Address, application: Callable[..., Any]) -> Iterator[None]:
    """Runs a WSGI application at an address that was claimed."""
    with _Server(address, application) as server:
        threading.Thread(target=server.serve_forever, args=(0.25,), name="metrics", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
