"""One serving process: an event loop for the calls, and a thread that loads what the store releases."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from actserve_policy.cores import usable_cores
from actserve_policy.store import Store
from actserve_policy.store.poller import Poller
from actserve_policy.store.snapshot import Snapshot
from actserve_server.core.registry import Registry
from actserve_server.metrics.counters import Counters, Series
from actserve_server.metrics.totals import READY, MetricsReport
from actserve_server.process import allocator
from actserve_server.process.addresses import Address
from actserve_server.process.ending import exit_now
from actserve_server.process.listener import Listener
from actserve_server.process.native_log import relay_native_errors
from actserve_server.protocols.application import Application
from actserve_server.settings import Settings

_TRIM_SECONDS = 1.0
_HUNG_SECONDS = 60  # without a poll of the store
_YOUNG_OBJECTS = 20_000  # at Python's default of 700, waiting calls would trigger the GC on every turn of the loop
_MOST_FILES = 2**16
_LAST_WRITE_SECONDS = 0.7  # even once the grace period is over; a supervisor waits a second longer than that

logger = logging.getLogger(__name__)


class WorkerConfig(NamedTuple):
    """What a worker needs to start."""

    settings: Settings
    address: Address
    http_address: Address | None


def polled(poller: Poller) -> Iterator[Snapshot]:
    """What the store holds, poll after poll. Only one process of a server asks it."""
    snapshot = Snapshot()
    while True:
        try:
            snapshot = poller.poll()
        except Exception as error:  # every replica would meet it, so keep answering from memory and do not stop
            if not snapshot.problem:
                logger.exception("polling the store failed")
                snapshot = replace(snapshot, problem=repr(error))
        yield snapshot
        time.sleep(poller.interval)


class Worker:
    """Made, and used, on its event loop. `snapshots` blocks until the next poll of the store."""

    def __init__(self, config: WorkerConfig, snapshots: Iterator[Snapshot]) -> None:
        self._config = config
        self._snapshots = snapshots
        settings = config.settings
        self._settings = settings
        threads = settings.threads or max(1, int(usable_cores() / settings.workers))
        self._counters = Counters()
        self._registry = Registry(Store(settings.models), settings, threads, self._counters)
        http_port = config.http_address.port if config.http_address else None
        self._log = None
        if settings.decisions:
            from actserve_server.recording.recorders import Recorders

            self._log = Recorders(settings.decisions, settings, self._counters)
        self.app = Application(self._registry, self._counters, self._log, settings, threads, http_port)
        self._loaded = asyncio.Event()
        self._stopping = asyncio.Event()
        self._listeners: list[Listener] = []
        self._followed_at = time.monotonic()

    async def load(self) -> None:
        """Starts to follow the store, and returns once the live versions have loaded."""
        threading.Thread(target=self._follow, args=(asyncio.get_running_loop(),), name="store", daemon=True).start()
        await self._loaded.wait()

    async def run(self, on_listening: Callable[[], None]) -> None:
        """Serves until SIGTERM, SIGINT or `stop`, and then ends the process."""
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self.stop)
        await self.load()
        if self._stopping.is_set():
            exit_now()  # the store or a load may hang
        if not self.app.health.ready:
            advice = "`actserve train` makes one, and so does `docker compose up`"
            fields = {"models": str(self._settings.models), "advice": advice}
            logger.warning("not ready until the store has a policy", extra=fields)
        relay_native_errors()
        await self._listen()
        allocator.return_large_blocks()
        gc.freeze()  # what has been imported stays, so no collection needs to walk it again
        gc.set_threshold(_YOUNG_OBJECTS)
        on_listening()

        await self._stopping.wait()
        logger.info("stopping")
        self._update_health()
        await asyncio.sleep(self._settings.drain)
        closed = await asyncio.gather(*(listener.close() for listener in self._listeners))
        closing = [task for tasks in closed for task in tasks]
        self.app.end_streams()
        end = time.monotonic() + self._settings.grace
        if closing:
            _, unfinished = await asyncio.wait(closing, timeout=self._settings.grace)
            if unfinished:
                logger.warning("the grace period is over, and the calls that are left are dropped")
        if self._log:  # it blocks the loop, so that no further call is answered
            self._log.close(max(end - time.monotonic(), _LAST_WRITE_SECONDS))
        exit_now()

    def stop(self) -> None:
        self._stopping.set()
        self._loaded.set()

    async def reports(self) -> list[MetricsReport]:
        return [self.report()]

    def report(self) -> MetricsReport:
        gauges = {READY: float(self.app.health.ready)} | self.app.gauges() | self._registry.gauges()
        if time.monotonic() > self._followed_at + _HUNG_SECONDS:
            gauges[Series("store_unreachable")] = 1
        return MetricsReport(self._counters.take(), gauges | (self._log.gauges() if self._log else {}))

    async def _listen(self) -> None:
        """Each port gets a quarter of the files that may be open, so neither can starve the other, or the store."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_FILES)), hard))
        connections = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
        for address, grpc in ((self._config.address, True), (self._config.http_address, False)):
            if address:
                listener = Listener(
                    self.app,
                    address,
                    self._settings,
                    self._counters,
                    self._update_health,
                    connections=connections,
                    grpc=grpc,
                )
                await listener.start()
                self._listeners.append(listener)

    def _update_health(self) -> None:
        accepting = all(listener.accepting for listener in self._listeners)
        self.app.health.update(can_answer=bool(self._registry.released) and accepting, stopping=self._stopping.is_set())
        self._loaded.set()

    def _follow(self, loop: asyncio.AbstractEventLoop) -> None:
        trimmed = time.monotonic()
        for snapshot in self._snapshots:
            try:
                self._registry.refresh(snapshot)
            except Exception:
                logger.exception("following the store failed")
            self._followed_at = time.monotonic()
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._update_health)
            if time.monotonic() > trimmed + _TRIM_SECONDS:
                trimmed = time.monotonic()
                allocator.trim()
