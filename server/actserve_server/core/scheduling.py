"""Says when and where calls are answered, so that those which come together are merged and a lone one never waits.

Light calls are answered on the event loop, with the others that arrived in the same turn of it. The rest wait for a
thread, and are merged for as long as they wait.
"""

import asyncio
import math
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, TypeAlias

from actserve_server.core.limits import Limits, seconds_to_wait, too_late
from actserve_server.core.memory import Hold
from actserve_server.core.merging import Calls, PendingCall
from actserve_server.core.served import Served

_LIGHT_SECONDS = 0.0002
_BRIEF_SECONDS = 0.004  # up to this, a lone call on an idle worker is spared the hand-over to a thread
_GROUP_SECONDS = 0.004  # a group takes no more calls once their rows cost this much
_FEW_ROWS = 8

Answer: TypeAlias = Callable[[Served, Calls], None]
"""Gives each call its reply or its refusal, on any thread."""


@dataclass(slots=True, eq=False)
class _Job:
    """A call that needs a thread. It is in flight and holds memory until its work ends, even if its caller left."""

    call: PendingCall[Any]
    hold: Hold
    started: bool = False

    def end(self, limits: Limits) -> None:
        limits.release()
        self.hold.release()
        self.call.deliver()


@dataclass(slots=True)
class _Group:
    served: Served
    jobs: list[_Job] = field(default_factory=list)
    row_seconds: float = 0.0


class _ThreadQueue:
    """A queue of groups, and the threads that take them in order."""

    def __init__(self, threads: int, limits: Limits, answer: Answer) -> None:
        self._answer = answer
        self._limits = limits
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(threads, "compute")
        self._idle = threads
        self._queue: deque[_Group] = deque()
        self._open: dict[Served, _Group] = {}
        self._rested_at = 0.0

    def add(self, served: Served, job: _Job, row_seconds: float) -> None:
        group = self._open.get(served)
        if group is None or group.row_seconds >= _GROUP_SECONDS:
            group = _Group(served)
            self._open[served] = group
            self._queue.append(group)
            if self._idle:
                self._loop.call_soon(self._start)
        group.jobs.append(job)
        group.row_seconds += row_seconds

    def _start(self) -> None:
        while self._idle and self._queue:
            group = self._queue.popleft()
            if self._open.get(group.served) is group:
                del self._open[group.served]
            if jobs := [job for job in group.jobs if not job.call.future.done()]:
                self._run(group.served, jobs, group.served.base_seconds + group.row_seconds)

    def _run(self, served: Served, jobs: list[_Job], seconds: float) -> None:
        for job in jobs:
            job.started = True
        if seconds < _BRIEF_SECONDS and self._limits.in_flight == 1 and perf_counter() > self._rested_at:
            (job,) = jobs
            try:
                self._answer(served, [job.call])
            finally:
                job.end(self._limits)
            self._rested_at = perf_counter() + _LIGHT_SECONDS  # a call that follows sooner was kept waiting
        else:
            self._idle -= 1
            self._threads.submit(self._compute, served, jobs)

    def _compute(self, served: Served, jobs: list[_Job]) -> None:
        try:
            self._answer(served, [job.call for job in jobs])
        finally:
            self._loop.call_soon_threadsafe(self._finish, jobs)

    def _finish(self, jobs: list[_Job]) -> None:
        self._idle += 1
        for job in jobs:
            job.end(self._limits)
        self._start()


class Scheduler:
    def __init__(self, limits: Limits, threads: int, answer: Answer) -> None:
        self._limits = limits
        self._answer = answer
        self._loop = asyncio.get_running_loop()
        self._light: defaultdict[Served, Calls] = defaultdict(list)
        # Calls with a few rows have threads of their own, so that they never queue behind large batches.
        self._few_rows = _ThreadQueue(threads, limits, answer)
        self._many_rows = _ThreadQueue(max(2, threads), limits, answer)

    def submit(
        self, served: Served, call: PendingCall[Any], rows: int, row_seconds: float, hold: Hold, deadline: float
    ) -> Awaitable[bytes]:
        if served.base_seconds + row_seconds >= _LIGHT_SECONDS:
            queue = self._few_rows if rows <= _FEW_ROWS else self._many_rows
            return self._on_a_thread(queue, served, call, row_seconds, hold, deadline)
        if not self._light:
            self._loop.call_soon(self._answer_light)
        self._light[served].append(call)
        return call.future

    def _answer_light(self) -> None:
        waiting = self._light
        self._light = defaultdict(list)
        for served, calls in waiting.items():
            try:
                self._answer(served, calls)
            finally:
                for call in calls:
                    call.deliver()

    async def _on_a_thread(
        self,
        queue: _ThreadQueue,
        served: Served,
        call: PendingCall[Any],
        row_seconds: float,
        hold: Hold,
        deadline: float,
    ) -> bytes:
        self._limits.take()
        job = _Job(call, hold.split())
        try:
            queue.add(served, job, row_seconds)
            if deadline == math.inf:
                return await call.future
            await asyncio.wait([call.future], timeout=seconds_to_wait(deadline))
            if job.started and not call.future.done():
                await asyncio.wait([call.future], timeout=deadline - perf_counter())
            if not call.future.done():
                raise too_late()
            return call.future.result()
        finally:
            call.future.cancel()
            if not job.started:
                job.end(self._limits)
