"""Keeps several workers running on one port, and polls the store for all of them."""

import asyncio
import contextlib
import logging
import multiprocessing
import pickle
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

import uvloop

from actserve_policy.errors import ActserveError
from actserve_policy.store.snapshot import Snapshot
from actserve_server.metrics.counters import Series
from actserve_server.metrics.totals import READY, MetricsReport
from actserve_server.process.ending import exit_now, vital, watch_threads
from actserve_server.process.worker import Worker, WorkerConfig

_RESTART_SECONDS = 1.0  # after a worker that did not even start
_REPORT_TIMEOUT = 2.0
_FROZEN_SECONDS = 10  # without a report
# The messages to a worker, besides snapshots.
_REPORT = "report"
_UNCHANGED = "unchanged"

logger = logging.getLogger(__name__)


class _Link:
    """Messages between the supervisor and one worker, over a socket pair that only those two hold."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def over(cls, end: socket.socket) -> "_Link":
        return cls(*await asyncio.open_connection(sock=end))

    def send(self, message: Any) -> None:
        data = pickle.dumps(message)
        if not self._writer.is_closing():
            self._writer.write(len(data).to_bytes(4) + data)

    async def messages(self) -> AsyncIterator[Any]:
        """Ends when the other process does."""
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError), contextlib.closing(self._writer):
            while True:
                size = int.from_bytes(await self._reader.readexactly(4))
                yield pickle.loads(await self._reader.readexactly(size))


class _Slot:
    """One of the `--workers`. When its process dies, a new one takes the same slot."""

    def __init__(self) -> None:
        self.process: BaseProcess | None = None
        self.link: _Link | None = None
        self.listening = False
        self.late = False
        """Whether it owes a report from an earlier round. It then counts as not ready, and is not waited for."""
        self.gauges: dict[Series, float] = {}
        self.reported = asyncio.Event()


class Supervisor:
    def __init__(self, config: WorkerConfig, snapshots: Iterator[Snapshot], set_up_logs: Callable[[], None]) -> None:
        self._config = config
        self._snapshots = snapshots
        self._set_up_logs = set_up_logs
        self._snapshot: Snapshot | None = None
        self._slots = [_Slot() for _ in range(config.settings.workers)]
        self._counts: list[dict[Series, float]] = []
        self._stopping = asyncio.Event()
        self._announced = False
        self._failed = False

    async def run(self, on_listening: Callable[[], None]) -> None:
        """Serves until SIGTERM or SIGINT, and then ends the process."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stopping.set)
        threading.Thread(target=self._poll, args=(asyncio.get_running_loop(),), name="store", daemon=True).start()
        keepers = [vital(self._keep(slot, on_listening)) for slot in self._slots]
        await self._stopping.wait()
        settings = self._config.settings
        processes = [slot.process for slot in self._slots if slot.process]
        for process in processes:
            process.terminate()
        await asyncio.wait(keepers, timeout=settings.drain + settings.grace + 1)
        for process in processes:
            process.kill()
        if self._failed:
            raise ActserveError("a worker could not start; its log says why")
        exit_now()

    async def reports(self) -> list[MetricsReport]:
        """A worker that is too busy to answer in time has its counts in the next call's."""
        asked = [(slot, slot.link) for slot in self._slots if slot.link and slot.listening and not slot.late]
        for slot, link in asked:
            slot.reported.clear()
            link.send(_REPORT)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_REPORT_TIMEOUT):
                for slot, _ in asked:
                    await slot.reported.wait()
        for slot, _ in asked:
            if not slot.reported.is_set():
                slot.late = True
                slot.gauges = slot.gauges | {READY: 0}
        counts = self._counts
        self._counts = []
        reports = [MetricsReport(counts=counted, gauges={}) for counted in counts]
        return reports + [MetricsReport(counts={}, gauges=slot.gauges) for slot in self._slots]

    def _poll(self, loop: asyncio.AbstractEventLoop) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            for snapshot in self._snapshots:
                loop.call_soon_threadsafe(self._share, snapshot)

    def _share(self, snapshot: Snapshot) -> None:
        message = _UNCHANGED if snapshot is self._snapshot else snapshot
        self._snapshot = snapshot
        for slot in self._slots:
            if slot.link:
                slot.link.send(message)

    async def _kill_when_frozen(self, slot: _Slot, process: BaseProcess) -> None:
        """It counts its own waits and not the clock, so that a pause of the whole machine kills nothing."""
        waits = 0
        while waits < _FROZEN_SECONDS - _REPORT_TIMEOUT:
            await asyncio.sleep(1)
            waits = waits + 1 if slot.listening and slot.late else 0
        logger.error("a worker is frozen", extra={"worker": process.pid, "seconds": _FROZEN_SECONDS})
        process.kill()

    async def _keep(self, slot: _Slot, on_listening: Callable[[], None]) -> None:
        while not self._stopping.is_set():
            ours, theirs = socket.socketpair()
            with theirs:
                arguments = self._config, self._set_up_logs, theirs
                process = multiprocessing.get_context("spawn").Process(target=_work, args=arguments)
                process.start()
            slot.process = process
            link = await _Link.over(ours)
            slot.link = link
            if self._snapshot is not None:
                link.send(self._snapshot)
            watchdog = vital(self._kill_when_frozen(slot, process))
            async for report in link.messages():
                slot.listening = True
                slot.late = False
                slot.gauges = report.gauges
                self._counts.append(report.counts)
                slot.reported.set()
                if not self._announced and all(other.listening for other in self._slots):
                    self._announced = True
                    on_listening()
            watchdog.cancel()
            listened = slot.listening
            slot.listening = False
            slot.link = None
            slot.gauges = {}
            slot.reported.set()
            while process.is_alive():
                await asyncio.sleep(0.01)
            if self._stopping.is_set():
                return
            if not self._announced:
                self._failed = True
                self._stopping.set()
                return
            logger.error("replacing a worker", extra={"worker": process.pid, "exit_code": process.exitcode})
            self._counts.append({Series("worker_restarts"): 1})
            await asyncio.sleep(0 if listened else _RESTART_SECONDS)


def _work(config: WorkerConfig, set_up_logs: Callable[[], None], end: socket.socket) -> None:
    set_up_logs()
    watch_threads()
    try:
        uvloop.run(_work_and_report(config, end))
    except (ActserveError, OSError) as error:
        logger.error("a worker cannot start", extra={"problem": str(error)})
        sys.exit(1)


async def _work_and_report(config: WorkerConfig, end: socket.socket) -> None:
    link = await _Link.over(end)
    polled = threading.Event()
    latest: list[Snapshot] = []

    def snapshots() -> Iterator[Snapshot]:
        """Polls that come during a long load are skipped, but for the last."""
        while polled.wait():
            polled.clear()
            yield from latest[:]

    async def obey() -> None:
        """A worker whose supervisor is gone stops too."""
        async for message in link.messages():
            if isinstance(message, Snapshot):
                latest[:] = [message]
            if message == _REPORT:
                link.send(worker.report())
            else:
                polled.set()
        worker.stop()

    worker = Worker(config, snapshots())
    obeying = vital(obey())
    await worker.run(lambda: link.send(worker.report()))  # the first report says that the worker listens
    obeying.cancel()
