"""Callers that keep a server busy while a test changes something under them."""

import threading

import numpy as np

from actserve.v1 import policy_pb2 as pb
from actserve_policy.wire import write_tensor
from tests.bundles import network_bundle, table_bundle
from tests.servers import wait_until

ACTIONS = 7


def telltale_bundle(version):
    """Its one state has the action `version % ACTIONS`, so an answer shows which version gave it."""
    return table_bundle(np.eye(ACTIONS)[[version % ACTIONS]])


def heavy_bundle():
    """About 15 microseconds a row."""
    return network_bundle(hidden=(1024, 1024))


def heavy_request(rows):
    request = pb.PredictActionBatchRequest(policy="heavy")
    write_tensor(request.observations.tensor, np.ones((rows, 4), np.float32))
    return request


def checked_version(decision):
    assert decision.action == decision.version % ACTIONS
    return decision.version


class Load:
    """Repeats each call on a thread of its own until the block ends, and then raises the first failure."""

    def __init__(self, *calls, pause=0.002):
        self.results = [[] for _ in calls]
        self._failures = []
        self._done = threading.Event()
        self._threads = [
            threading.Thread(target=self._repeat, args=(call, results, pause))
            for call, results in zip(calls, self.results, strict=True)
        ]

    def _repeat(self, call, results, pause):
        try:
            while not self._done.wait(pause):
                results.append(call())
        except BaseException as failure:
            self._failures.append(failure)

    def progress(self, calls=10):
        """Waits until every caller has had this many more answers."""
        goals = [(results, len(results) + calls) for results in self.results]
        wait_until(lambda: self._failures or all(len(results) >= goal for results, goal in goals))

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        self.progress()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()
        if self._failures:
            raise self._failures[0]
