"""Merging beside real servers, with real processes to kill."""

import contextlib
import itertools
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from datetime import UTC, datetime

import pyarrow as pa
import pytest

from actserve_client import Client
from actserve_policy.decisions.keys import KINDS
from actserve_policy.decisions.reading import in_microseconds, microseconds
from actserve_policy.decisions.tailing import LogTail
from actserve_policy.decisions.tidying import merge_log
from tests.commands import ROOT, environment
from tests.logs import START, LogWriter, at
from tests.policy.stored_rows import counted, rows_read, rows_stored, texts_stored
from tests.server.load import Load
from tests.servers import Server, running, wait_until
from tests.store.conftest import s3, s3_process

__all__ = ["s3", "s3_process"]


@pytest.mark.parametrize("merges", [True, False])
def test_a_server_merges_the_closed_hours_unless_it_is_told_not_to(store, tmp_path, merges):
    writer = LogWriter(tmp_path / "log", "q")
    for writer.now in 0, 1, 2, *[(datetime.now(UTC) - START).total_seconds() + second for second in (0, 1)]:
        writer.decide(str(writer.now), 0)
        writer.flush()
    before = rows_read(writer.log)
    with Server(store.root, "--decisions", tmp_path / "log", *["--decisions-no-merge"] * (not merges)) as server:
        if merges:
            (event,) = wait_until(lambda: server.events("merged files of the decision log"))
            assert (event["policy"], event["replaced"], event["written"]) == ("q", 3, 1)
        else:
            time.sleep(2)
    assert len(list(tmp_path.glob("log/q/*/*/*"))) == (3 if merges else 5)
    assert rows_stored(writer.log) == before


class Follower:
    def __init__(self, log):
        self._log = log
        self.given = {}
        """The time of each row."""
        self.start(0)

    def start(self, since):
        """As after a restart: what it had from that time on, it reads again."""
        self.tails = {kind: LogTail(self._log, kind, ["time", "episode_id", "step"], since) for kind in KINDS}
        self.given = {row: then for row, then in self.given.items() if then < since}

    def poll(self):
        new = Counter()
        for kind, tail in self.tails.items():
            if table := tail.poll():
                rows = counted(kind, table)
                assert set(rows.values()) == {1}
                assert not rows.keys() & self.given.keys()
                self.given |= dict(zip(rows, microseconds(table).tolist(), strict=True))
                new += rows
        return new

    def catch_up(self):
        while self.poll() or not all(tail.caught_up for tail in self.tails.values()):
            pass


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("place", ["folder", "s3"])
def test_with_mergers_and_erasers_killed_at_random_each_row_is_read_once_and_no_erased_one_returns(
    store, tmp_path, request, place, seed
):
    location = request.getfixturevalue("s3").new_url() if place == "s3" else str(tmp_path / "log")
    rng = random.Random(seed)
    info = store.load("p").info
    late = LogWriter(location, "p", (info.observation_space, info.action_space))
    began = (datetime.now(UTC) - START).total_seconds()
    steady = Follower(late.log)
    restarting = Follower(late.log)
    numbers = itertools.count()
    episodes = []
    allowance = threading.Semaphore(20)
    erased = set()
    statuses = Counter()
    child = {"env": environment(), "cwd": ROOT, "stdout": subprocess.DEVNULL}

    def key_of(episode):
        return f"user-{int(episode[1:]) % 20}"

    def play(client):
        """No more than so many in a turn, or a busy machine would have ever more to read."""
        if not allowance.acquire(blocking=False):
            return
        episodes.append(episode := f"e{next(numbers)}")
        policy = client.policy("p", key=key_of(episode))
        for step in range(2):
            policy.sample(0, episode_id=episode, step=step)
            policy.reward(episode, step, 1, terminated=step == 1)

    def store_late_files(since):
        for _ in range(6):
            episodes.append(episode := f"e{next(numbers)}")
            late.now = rng.uniform(since, began)
            late.episode(episode, [1, 1], episode_key=key_of(episode))
            late.flush()

    def check(rows):
        assert set(rows.values()) <= {1}
        assert not {episode for kind, episode, _ in rows if kind == "decisions" and key_of(episode) in erased}

    options = "--decisions", location, "--decisions-flush", 0.2
    since = began - 5 * 3600
    store_late_files(since)
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(Server(store.root, *options)) for _ in range(2)]
        clients = [stack.enter_context(Client(server.address, timeout=60)) for server in servers]
        stack.enter_context(Load(lambda: play(clients[0]), lambda: play(clients[1]), pause=0.1))
        for turn in range(10):
            allowance.release(40)
            where = "p", "--decisions", location
            commands = [("erase", *where, "--key", f"user-{turn}"), ("merge", *where), ("merge", *where)]
            doomed = [sys.executable, "-m", "tests.server.doomed_command"]
            rivals = [
                stack.enter_context(running([*doomed, str(rng.randrange(40)), "log", *command], **child))
                for command in commands
            ]
            store_late_files(since)
            while any(rival.poll() is None for rival in rivals):
                check(steady.poll())
                check(restarting.poll())
                time.sleep(0.1)
            statuses.update(rival.returncode for rival in rivals)
            late.log.erasures.refresh()
            probe = {"episode_id": ["none"], "episode_key": [f"user-{turn}"]}
            if late.log.erasures.erased(pa.table(probe))[0]:
                erased.add(f"user-{turn}")
            check(rows_read(late.log))
            if rng.random() < 0.5:
                restarting.catch_up()
                since += rng.uniform(0, began - since) / 3
                restarting.start(in_microseconds(at(since)))
    kept = [episode for episode in episodes if key_of(episode) not in erased]
    expected = Counter(itertools.product(KINDS, kept, range(2)))
    for follower in steady, restarting:
        follower.catch_up()
        assert follower.given.keys() >= expected.keys()
    merge_log(late.log)
    assert rows_read(late.log) == rows_stored(late.log) == expected
    assert not texts_stored(late.log) & (erased | set(episodes) - set(kept))
    print(f"{len(expected)} rows, {len(erased)} keys erased, exit statuses {dict(statuses)}")
    assert statuses.keys() - {0} == {-signal.SIGKILL}
    assert erased
