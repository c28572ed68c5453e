"""The decision log through stops, kills, and a place that is slow, full or unreachable."""

import contextlib
import itertools
import subprocess
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pytest

from actserve_client import Client, Unavailable
from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.decisions.steps import newest_episodes
from actserve_policy.decisions.tidying import merge_log
from actserve_policy.reward_rules import RewardRules
from tests.marks import slow
from tests.programs import program, require
from tests.server import logged
from tests.server.load import Load
from tests.servers import ANY_PORT, Server, wait_until
from tests.store.conftest import s3, s3_process

__all__ = ["s3", "s3_process"]

STEPS = 5


def play(policy):
    """The id and the actions of an episode on a stream, whose reward at each step is that step."""
    with policy.episode() as episode:
        actions = []
        for step in range(STEPS):
            actions.append(episode.sample(0, epsilon=1).action)
            episode.reward(step, terminated=step == STEPS - 1)
    return episode.id, actions


def play_twice_over(policy, episode):
    """As a caller whose first attempt at everything times out, so that another replica gets it too."""
    actions = []
    for step in range(STEPS):
        actions.append([policy.sample(0, epsilon=1, episode_id=episode, step=step).action for _ in range(2)][1])
        for _ in range(2):
            policy.reward(episode, step, step, terminated=step == STEPS - 1)
    return episode, actions


def whole_episodes(log):
    """Each one's actions by its id, and how many others there are."""
    table, tally, pending = newest_episodes(DecisionLog(log, "p"), [], rules=RewardRules())
    episodes = {}
    for row in table.to_pylist():
        assert row["reward"] == row["step"] == len(episodes.setdefault(row["episode_id"], []))
        episodes[row["episode_id"]].append(row["action"])
    return episodes, tally.settled + pending - len(episodes)


@pytest.fixture
def replicas(store, tmp_path):
    """They write only as they stop, so a stop has everything to lose."""
    options = "--decisions", tmp_path / "log", "--decisions-flush", 3600, "--metrics-address", ANY_PORT
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Server(store.root, *options, drain=0.1)) for _ in range(3)]


def wait_for_rewards(replica):
    before = replica.metric("rewards_total")
    wait_until(lambda: replica.metric("rewards_total") > before)


@contextlib.contextmanager
def traffic(replicas):
    """Gives the load, and then the actions of each episode that was played."""
    played = {}
    ids = map(str, itertools.count())
    with Client([replica.address for replica in replicas], timeout=60) as client:
        policy = client.policy("p")
        with Load(lambda: play(policy), lambda: play_twice_over(policy, next(ids)), pause=0.02) as load:
            yield load, played
    played.update(itertools.chain(*load.results))


@pytest.mark.slow
def test_each_decision_and_reward_is_read_once_after_retries_and_a_rolling_restart(replicas, tmp_path):
    with traffic(replicas) as (_, played):
        for replica in replicas:
            wait_for_rewards(replica)
            assert replica.stop() == 0
            replica.start()
            wait_for_rewards(replica)
    assert [replica.stop() for replica in replicas] == [0] * 3
    assert whole_episodes(tmp_path / "log") == (played, 0)
    assert len(logged.table(tmp_path / "log", "p")) > STEPS * len(played)


def test_no_episode_that_a_kill_left_a_gap_in_is_whole(replicas, tmp_path):
    with traffic(replicas) as (load, played):
        wait_until(lambda: replicas[0].metric("observations_total") > 20 < replicas[0].metric("rewards_total"))
        replicas[0].kill()
        load.progress()
    assert [replica.stop() for replica in replicas[1:]] == [0] * 2
    whole, _ = whole_episodes(tmp_path / "log")

    def complete(kind):
        steps = {(row["episode_id"], row["step"]) for row in logged.rows(tmp_path / "log", "p", kind)}
        return {episode for episode, count in Counter(episode for episode, _ in steps).items() if count == STEPS}

    assert whole == {episode: played[episode] for episode in complete("decisions") & complete("rewards")}
    assert 0 < len(whole) < len(played)


def test_sigterm_stores_what_every_worker_holds(store, tmp_path):
    with Server(store.root, "--decisions", tmp_path / "log", "--decisions-flush", 3600, "--workers", 2) as server:
        played = {}
        for _ in range(12):  # each has a connection of its own, which either worker may get
            with Client(server.address, timeout=60) as client:
                played.update([play(client.policy("p"))])
        assert not logged.rows(tmp_path / "log", "p")
        assert server.stop() == 0
    assert whole_episodes(tmp_path / "log") == (played, 0)


def test_sigkill_loses_no_durable_reward(store, tmp_path):
    with Server(store.root, "--decisions", tmp_path / "log", "--decisions-flush", 3600) as server:
        with Client(server.address, timeout=60) as client:
            policy = client.policy("p")
            for step in range(20):
                policy.reward("e", step, 1, durable=True)
            policy.reward("e", 20, 1)
        server.kill()
    assert [row["step"] for row in logged.rows(tmp_path / "log", "p", "rewards")] == [*range(20)]


def outlast(server, location, mend):
    """Every decision is answered while the log fails. What fitted the queue is stored later, and the rest counted."""
    with Client(server.address, timeout=60) as client, Client(server.address, timeout=1) as hasty:
        policy = client.policy("p")
        asked = 0
        while not server.metric("log_dropped_total", policy="p", kind="decisions"):
            asked += len(policy.sample_batch([0] * 1000).actions)
        assert 0 < server.metric("log_queue_bytes", kind="decisions") <= 2**20
        assert server.events("the decision log cannot keep up")
        with pytest.raises((Unavailable, TimeoutError)):
            hasty.policy("p").reward("e", 0, 1, durable=True)
        mend()
        wait_until(lambda: server.metric("log_queue_bytes") == server.metric("log_failing") == 0, 120)
    stored = sum(map(len, DecisionLog(location, "p").batches("decisions", ["time"])))
    assert stored == server.metric("log_written_total", kind="decisions") > 0
    assert stored + server.metric("log_dropped_total") == asked
    assert server.metric("log_written_total", kind="rewards") > 0


SMALL_QUEUE = "--decisions-queue-mib", 1, "--decisions-flush", 0.05, "--metrics-address", ANY_PORT


@pytest.mark.parametrize("outage", ["silent", slow("closed")])
def test_a_bucket_that_is_slow_or_unreachable_fails_no_decision(store, s3, outage):
    url = s3.new_url()
    s3.relay.outage = outage
    with Server(store.root, "--decisions", url, *SMALL_QUEUE, env=s3.env | {"AWS_TIMEOUT": "3s"}) as server:
        outlast(server, url, lambda: setattr(s3.relay, "outage", None))


def test_a_full_disk_fails_no_decision(store, tmp_path):
    unshare = [program("unshare"), "--map-root-user", "--mount"]
    (log := tmp_path / "log").mkdir()
    require(subprocess.run([*unshare, "mount", "-t", "tmpfs", "none", log]).returncode == 0, "mounting")
    filled = f'mount -t tmpfs -o size=1m none {log} && head -c 1m /dev/zero > {log}/filler && exec "$@"'
    with Server(store.root, "--decisions", log, *SMALL_QUEUE, prefix=[*unshare, "sh", "-c", filled, "sh"]) as server:
        inside = Path(f"/proc/{server.process.pid}/root{log}")

        def mend():
            wait_until(lambda: server.metric("log_failing", kind="decisions") == 1)
            assert "No space left" in server.events("the decision log cannot be written")[0]["problem"]
            (inside / "filler").unlink()

        outlast(server, inside, mend)


def test_a_stop_does_not_wait_for_a_log_that_is_down_and_says_what_it_lost(store, s3):
    s3.relay.outage = "silent"
    with Server(store.root, "--decisions", s3.new_url(), "--grace", 0, env=s3.env) as server:
        with Client(server.address, timeout=60) as client:
            client.policy("p").predict_batch([0] * 7)
        assert server.stop() == 0
        assert [event["dropped"] for event in server.events("the decision log is incomplete")] == [7]


def test_a_bucket_that_was_silent_for_a_moment_shows_as_failing_and_loses_nothing_at_a_stop(store, s3):
    url = s3.new_url()
    with Server(store.root, "--decisions", url, *SMALL_QUEUE, env=s3.env) as server:
        s3.relay.outage = "silent"
        with Client(server.address, timeout=60) as client:
            client.policy("p").predict_batch([0] * 7)
        wait_until(lambda: server.metric("log_failing", kind="decisions") == 1, 20)  # a request times out after 30
        s3.relay.outage = None
        assert server.stop() == 0
    assert sum(map(len, DecisionLog(url, "p").batches("decisions", ["time"]))) == 7


def test_a_healthy_log_takes_a_batch_that_is_larger_than_its_queue_and_a_long_key(store, tmp_path):
    key = "k" * 2**18
    with Server(store.root, "--decisions", tmp_path / "log", *SMALL_QUEUE) as server:
        with Client(server.address, timeout=60) as client:
            client.policy("p", key=key).predict_batch([0] * 65_536)
            client.policy("p").predict(0)
        assert server.stop() == 0
    log = DecisionLog(tmp_path / "log", "p")
    merge_log(log)
    (keys,) = pa.concat_tables(log.batches("decisions", ["episode_key"], coded=True)).combine_chunks()[0].chunks
    assert (len(keys), keys.null_count, keys.dictionary.to_pylist()) == (65_537, 1, [key])
