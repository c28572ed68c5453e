"""A server, a follower and `watch`, left to themselves with callers that report only late clicks."""

import contextlib
import itertools
import random
import signal
import subprocess
import threading
import time
from collections import deque
from http.client import HTTPException

import numpy as np
import pytest

from actserve_policy import Store
from tests.commands import ACTSERVE, actserve_process, environment
from tests.servers import Server, free_address, http, wait_until

CLICK_RATES = np.array([[0.1, 0.7, 0.1], [0.1, 0.1, 0.7], [0.7, 0.1, 0.1]])
"""By context and action."""
CLICK_DELAY = 0.5
JSON = {"content-type": "application/json"}


class Visitors(threading.Thread):
    """Each visit asks once. Half a second later its click, if there is one, is reported until a server takes it."""

    def __init__(self, server):
        super().__init__()
        self._server = server
        self._clicks = deque()
        self.worth_of_a_click = 1
        self.next_click_is_wild = False
        self.over = False

    def run(self):
        rng = random.Random(0)
        for visit in map(str, itertools.count()):
            if self.over:
                return
            try:
                self._visit(visit, rng)
                self._report_clicks()
            except (OSError, HTTPException):
                time.sleep(0.05)

    def _visit(self, visit, rng):
        context = rng.randrange(3)
        call = {"observation": context, "episode_id": visit, "step": 0, "episode_key": visit}
        status, answer = http(self._server, "/v1/policies/offers/sample", call, JSON)
        if status != 200:
            time.sleep(0.05)
        elif rng.random() < CLICK_RATES[context, answer["action"]]:
            worth = 1e31 if self.next_click_is_wild else self.worth_of_a_click
            self.next_click_is_wild = False
            self._clicks.append((time.monotonic() + CLICK_DELAY, {"episode_id": visit, "step": 0, "reward": worth}))

    def _report_clicks(self):
        while self._clicks and self._clicks[0][0] < time.monotonic():
            if http(self._server, "/v1/policies/offers/reward", self._clicks[0][1], JSON)[0] != 200:
                return
            self._clicks.popleft()


class Service:
    def __init__(self, folder, *arguments):
        self._start = lambda: subprocess.Popen([*ACTSERVE, *arguments], cwd=folder, env=environment())
        self.process = self._start()

    def restart(self, number):
        self.process.send_signal(number)
        assert self.process.wait(60) == (0 if number == signal.SIGTERM else -number)
        self.process = self._start()

    def close(self):
        self.process.kill()
        self.process.wait()


class Judge:
    """Knows each version's true worth, and checks every change of the live one against it."""

    def __init__(self, store, visitors):
        self._store = store
        self._visitors = visitors
        self._checked = 1
        self.click_rate = self._click_rate(1)

    def live_click_rate(self):
        releases = self._store.releases("offers")
        for number in releases.numbers()[self._checked :]:
            rate = self._click_rate(releases.read(number).live)
            assert (rate - self.click_rate) * self._visitors.worth_of_a_click > -0.05, releases.read(number)
            self.click_rate = rate
            self._checked = number
        return self.click_rate

    def _click_rate(self, version):
        drawn = self._store.load("offers", version).sample_batch(np.arange(3), details=True)
        return (drawn.details.probabilities * CLICK_RATES).sum(axis=1).mean()


@pytest.mark.slow
def test_no_version_that_is_clearly_worse_goes_live(tmp_path):
    store = Store(tmp_path / "models")
    actserve_process("rewards", "offers", "--one-step", "--missing", 0, "--window", "4s", cwd=tmp_path)
    spaces = "--observation-space", "Discrete(3)", "--action-space", "Discrete(3)"
    following = "train", "sarsa", "--decisions", "log", "--follow", "--name", "offers", "--canary", "50", *spaces
    watching = "watch", "offers", "--decisions", "log", "--promote", "--max-trial", "12s"
    options = "--decisions", tmp_path / "log", "--http-address", free_address()
    with (
        Server(store.root, *options) as server,
        contextlib.closing(Service(tmp_path, *following)) as follower,
        contextlib.closing(Service(tmp_path, *watching)) as watch,
    ):
        wait_until(lambda: store.current("offers"), 120)
        visitors = Visitors(server)
        judge = Judge(store, visitors)

        def until(condition):
            def holds():
                assert (follower.process.poll(), watch.process.poll()) == (None, None)
                return condition(judge.live_click_rate())

            wait_until(holds, 900)

        def two_more_trials():
            newest = max(store.versions("offers"))
            until(lambda _: (canary := store.current("offers").canary) and canary.version > newest + 1)

        visitors.start()
        try:
            until(lambda rate: rate > 0.4)
            follower.restart(signal.SIGTERM)
            watch.restart(signal.SIGKILL)
            server.stop()
            server.start()
            two_more_trials()
            follower.restart(signal.SIGKILL)
            visitors.next_click_is_wild = True
            two_more_trials()
            until(lambda rate: rate > 0.6)

            visitors.worth_of_a_click = -1
            until(lambda rate: rate < 0.2)
        finally:
            visitors.over = True
            visitors.join()
