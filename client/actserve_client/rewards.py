"""Sends rewards from a thread, many to a call, so that an episode's loop never waits for them."""

import contextlib
import functools
import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from itertools import islice
from typing import Any, NamedTuple

import grpc

from actserve.v1 import policy_pb2 as pb
from actserve.v1.policy_pb2_grpc import RewardServiceStub
from actserve_client.channels import Endpoint
from actserve_client.errors import DeadlineExceeded, Overloaded, Unavailable
from actserve_client.retries import call
from actserve_policy.errors import ActserveError, InvalidInput
from actserve_policy.rewards import MAX_PER_CALL

MAX_QUEUED_BYTES = 2**26
_GATHER_SECONDS = 0.02
_CALL_BYTES = 2**18  # up to this size, a server puts no limit on a request's fields
_ITEM_BYTES = 200

logger = logging.getLogger(__name__)


class _Item(NamedTuple):
    reward: pb.Reward
    size: int
    stored: Future[None] | None


class _Flush(NamedTuple):
    done: Future[None]
    awaited: dict[str, _Item]
    """For each policy, the last reward that was queued before the flush, until it has left the queue."""


class RewardSender:
    """For the blocking client and the asyncio one alike. A reward stays queued until a server has taken or refused it.

    The thread runs only while there is something to send. It is no daemon, so a program that ends waits for it.
    """

    def __init__(self, endpoint: Endpoint, channel: Callable[[], grpc.Channel]) -> None:
        self._endpoint = endpoint
        self._channel = channel
        self._lock = threading.Lock()
        self._urgent = threading.Event()
        self._queues: dict[str, deque[_Item]] = {}
        self._flushes: list[_Flush] = []
        self._bytes = 0
        self._running = False
        self._closed = False
        self._failure: ActserveError | None = None
        """Why rewards were lost, until that has been raised."""
        self._lost = 0

    @functools.cached_property
    def _stub(self) -> Any:
        return RewardServiceStub(self._channel())

    def add(self, policy: str, reward: pb.Reward, durable: bool) -> Future[None] | None:
        """For a `durable` one, gives what to wait for. Raises an earlier failure in place of taking the reward."""
        item = _Item(reward, reward.ByteSize() + _ITEM_BYTES, Future() if durable else None)
        with self._lock:
            if self._closed:
                raise InvalidInput("the client is closed, so it sends no more rewards")
            if failure := self._take_failure():
                raise failure
            if self._bytes > MAX_QUEUED_BYTES:
                raise Overloaded(f"{MAX_QUEUED_BYTES >> 20} MiB of rewards wait for {self._endpoint.name} to take them")
            self._queues.setdefault(policy, deque()).append(item)
            self._bytes += item.size
            if durable:
                self._urgent.set()
            if not self._running:
                threading.Thread(target=self._run, name="actserve-rewards", daemon=False).start()
                self._running = True
        return item.stored

    def flush(self, *, close: bool = False) -> Future[None]:
        """Done once a server has all the rewards so far, or else fails. With `close`, unsent ones are then dropped."""
        done: Future[None] = Future()
        with self._lock:
            self._closed |= close
            self._flushes.append(_Flush(done, {policy: queue[-1] for policy, queue in self._queues.items()}))
            self._end_flushes()
            self._urgent.set()
        return done

    def _run(self) -> None:
        while True:
            self._urgent.wait(_GATHER_SECONDS)
            with self._lock:
                self._urgent.clear()
                calls = {policy: _first_call(queue) for policy, queue in self._queues.items()}
                if not calls:
                    self._running = False
                    return
            for policy, items in calls.items():
                if policy in self._queues:
                    error = self._send(policy, items)
                    with self._lock:
                        self._settle(policy, items, error)

    def _send(self, policy: str, items: list[_Item]) -> ActserveError | None:
        durable = any(item.stored and not item.stored.done() for item in items)
        request = pb.ReportRewardsRequest(policy=policy, rewards=[item.reward for item in items], durable=durable)
        try:
            call(self._stub.ReportRewards, request, self._endpoint)
        except ActserveError as error:
            return error
        except ValueError:  # gRPC raises this on a closed channel, as after Ctrl-C during a close
            return Unavailable("the client was closed")
        return None

    def _settle(self, policy: str, items: list[_Item], error: ActserveError | None) -> None:
        if not isinstance(error, Unavailable | DeadlineExceeded):
            self._remove(policy, len(items), error)
        elif self._closed or not threading.main_thread().is_alive():
            for name, queue in list(self._queues.items()):
                self._remove(name, len(queue), error)
        else:  # they stay queued, but nobody waits for them any longer
            waiting = [item.stored for queue in self._queues.values() for item in queue]
            for future in [*filter(None, waiting), *(flush.done for flush in self._flushes)]:
                _resolve(future, error)
            self._flushes.clear()
        self._end_flushes()

    def _remove(self, policy: str, count: int, error: ActserveError | None) -> None:
        queue = self._queues[policy]
        items = [queue.popleft() for _ in range(count)]
        self._bytes -= sum(item.size for item in items)
        if not queue:
            del self._queues[policy]
        elif len(queue) >= count or self._flushes:  # the next call is full already, or somebody waits for it
            self._urgent.set()
        told = sum(_resolve(item.stored, error) for item in items if item.stored)
        if error and count > told:
            if not self._failure:  # a program may end before it calls the client again
                logger.error("rewards were not logged: %s", error)
            self._failure = error
            self._lost += count - told
        for flush in self._flushes:
            if any(item is flush.awaited.get(policy) for item in items):
                del flush.awaited[policy]

    def _end_flushes(self) -> None:
        ended = [flush.done for flush in self._flushes if not flush.awaited]
        self._flushes = [flush for flush in self._flushes if flush.awaited]
        for done in ended:
            if not done.cancelled():
                _resolve(done, self._take_failure())

    def _take_failure(self) -> ActserveError | None:
        if self._failure is None:
            return None
        error = self._failure
        lost = self._lost
        self._failure = None
        self._lost = 0
        return type(error)(f"{lost:,} {'reward was' if lost == 1 else 'rewards were'} not logged: {error}")


def _first_call(queue: deque[_Item]) -> list[_Item]:
    items: list[_Item] = []
    size = 0
    for item in islice(queue, MAX_PER_CALL):
        size += item.size
        if items and size > _CALL_BYTES:
            break
        items.append(item)
    return items


def _resolve(future: Future[None], error: ActserveError | None) -> bool:
    """False if nobody waits for it any more."""
    with contextlib.suppress(InvalidStateError):
        if error:
            future.set_exception(error)
        else:
            future.set_result(None)
        return True
    return False
