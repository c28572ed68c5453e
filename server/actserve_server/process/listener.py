"""Serves an ASGI application on one port. No other file imports h2corn."""

import asyncio
import contextlib
import logging
import math
import os
import random
import socket
import time
from collections.abc import Callable
from typing import Any

import h2corn
from h2corn import _lib

from actserve_policy.errors import ActserveError
from actserve_server.metrics.counters import Counters, Series
from actserve_server.process.addresses import Address, connections_to, duplicates, ignore_new_connections, listening
from actserve_server.process.ending import vital
from actserve_server.protocols.asgi import App
from actserve_server.protocols.grpc import CONNECTION_WINDOW, STREAM_WINDOW
from actserve_server.settings import Settings

IDLE_SECONDS = 75  # longer than the minute for which balancers keep an idle connection, so that they close it first
_HEADER_BYTES = 2**16
_SPARE_STREAMS = 1024
_LINGER_SECONDS = 5
_CHECK_SECONDS = 1.0
_REOPEN_SECONDS = 0.25
_SETTLE_SECONDS = 0.05
_FOR_EVER = 10**8

logger = logging.getLogger(__name__)

# h2corn has no option to turn off its banner or its systemd notice, and each renewal would repeat both.
_lib.emit_banner = lambda config, tls: None
os.environ.pop("NOTIFY_SOCKET", None)


class Listener:
    """h2corn cannot limit a connection's age or read TLS files again, and it ends when one `accept` fails.

    The cure for each is a new server on the same socket. An old one that still runs then asks its clients to reconnect,
    and goes on answering their open calls and streams. `on_change` is called whenever `accepting` has changed.
    """

    def __init__(
        self,
        app: App,
        address: Address,
        settings: Settings,
        counters: Counters,
        on_change: Callable[[], None],
        *,
        connections: int,
        grpc: bool,
    ) -> None:
        self._app = app
        self._address = address
        self._settings = settings
        self._counters = counters
        self._on_change = on_change
        self._connections = connections
        self._grpc = grpc
        self._socket = listening(address, shared=settings.workers > 1)
        self._max_age = (grpc and settings.max_connection_age) or math.inf
        self._server: h2corn.Server | None = None
        self._serving: set[asyncio.Task[None]] = set()
        self._keeping: asyncio.Task[None] | None = None

    @property
    def accepting(self) -> bool:
        return self._server is not None

    async def start(self) -> None:
        tls_files = self._tls_files()
        self._keeping = vital(self._keep(await self._serve(self._connections), tls_files))

    async def close(self) -> set[asyncio.Task[None]]:
        """Takes no more calls. The tasks end once the calls that have started are answered."""
        if self._keeping:
            self._keeping.cancel()
        serving = set(self._serving)
        ignore_new_connections(self._socket)
        await asyncio.sleep(_SETTLE_SECONDS)  # those that have just connected send their requests
        if self._server:
            self._server.shutdown()
        await asyncio.sleep(_SETTLE_SECONDS)  # h2corn stops accepting, and tells its callers to go elsewhere
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # h2corn keeps its copy open until the last call has ended
        self._socket.close()
        return serving

    async def _keep(self, serving: asyncio.Task[None], tls_files: list[bytes]) -> None:
        due = self._next_renewal()
        while True:
            await asyncio.wait([serving], timeout=_CHECK_SECONDS)
            if serving.done():
                serving = await self._reopen(serving)
                continue
            earlier_files = tls_files
            if tls_files:
                tls_files = await asyncio.to_thread(self._tls_files)
            changed = tls_files != earlier_files
            if changed or time.monotonic() >= due:
                due = self._next_renewal()
                try:
                    serving = await self._renew(needed=changed) or serving
                except ActserveError as error:  # such as a certificate whose key has not been replaced yet
                    logger.error("connections cannot be renewed", extra={"problem": str(error)})

    async def _reopen(self, ended: asyncio.Task[None]) -> asyncio.Task[None]:
        problem = "it was cancelled" if ended.cancelled() else repr(ended.exception())
        logger.error("a port has stopped accepting", extra={"address": str(self._address), "problem": problem})
        self._counters.add(Series("listener_restarts"))
        self._server = None
        self._on_change()
        while True:
            await asyncio.sleep(_REOPEN_SECONDS)
            with contextlib.suppress(ActserveError):
                serving = await self._serve(self._connections)
                logger.info("a port accepts again", extra={"address": str(self._address)})
                self._on_change()
                return serving

    async def _renew(self, *, needed: bool) -> asyncio.Task[None] | None:
        """Old servers' connections count against the new one's limit, or each renewal would allow as many again."""
        old = self._server
        numbers = connections_to(self._address.port)
        half = self._connections // 2
        if old is None or (len(numbers) > half and not needed):
            return None
        serving = await self._serve(max(self._connections - len(numbers), half))
        # h2corn closes an idle connection right after its GOAWAY. A client that is writing just then would get a
        # broken pipe, where otherwise it reads the GOAWAY and repeats the call on its own.
        for connection in duplicates(connections_to(self._address.port)[:half]) if self._grpc else ():
            asyncio.get_running_loop().call_later(min(_LINGER_SECONDS, self._max_age / 2), connection.close)
        old.shutdown()
        return serving

    async def _serve(self, connections: int) -> asyncio.Task[None]:
        app: Any = self._app
        server = h2corn.Server(app, self._config(connections))
        serving = asyncio.create_task(server.serve())
        self._serving.add(serving)
        serving.add_done_callback(self._serving.discard)
        try:
            await server.wait_started()
        except asyncio.CancelledError:
            serving.cancel()
            raise
        except Exception as error:
            await asyncio.gather(serving, return_exceptions=True)
            raise ActserveError(f"cannot listen on {self._address}: {error}") from None
        self._server = server
        return serving

    def _next_renewal(self) -> float:
        return time.monotonic() + self._max_age * random.uniform(0.9, 1)  # so that replicas drift apart

    def _tls_files(self) -> list[bytes]:
        """What they hold. One that cannot be read counts as empty."""
        contents = []
        for path in filter(None, (self._settings.tls_cert, self._settings.tls_key, self._settings.tls_client_ca)):
            try:
                contents.append(path.read_bytes())
            except OSError:
                contents.append(b"")
        return contents

    def _config(self, connections: int) -> h2corn.Config:
        settings = self._settings
        return h2corn.Config(
            bind=(f"fd://{self._socket.fileno()}",),
            grpc=self._grpc,
            http1=not self._grpc,
            lifespan="off",
            runtime_threads=1,
            access_log=False,
            log_format="json",
            date_header=not self._grpc,
            certfile=settings.tls_cert,
            keyfile=settings.tls_key,
            ca_certs=settings.tls_client_ca,
            cert_reqs="required" if settings.tls_client_ca else "none",
            limit_connections=connections,
            # Past h2corn's limit a call waits in silence, so that stays above ours, which refuse with a reason.
            max_concurrent_streams=2 * settings.max_streams + settings.max_in_flight + _SPARE_STREAMS,
            max_request_body_size=0,
            limit_request_head_size=_HEADER_BYTES,
            h2_max_header_list_size=_HEADER_BYTES,
            h2_max_header_block_size=_HEADER_BYTES,
            h2_initial_stream_window_size=STREAM_WINDOW,
            h2_initial_connection_window_size=CONNECTION_WINDOW,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_request_header=IDLE_SECONDS,  # it also runs between the requests of an HTTP/1.1 connection
            timeout_graceful_shutdown=_FOR_EVER,  # a stream outlives a renewal; at a stop, the worker keeps the time
        )
