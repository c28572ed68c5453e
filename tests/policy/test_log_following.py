"""Episodes from a log that grows."""

import random
import tracemalloc
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pytest

from actserve_policy.decisions import following, shelf
from actserve_policy.decisions.fit import misfit
from actserve_policy.decisions.following import Cursor, EpisodeFollower
from actserve_policy.decisions.steps import newest_episodes
from actserve_policy.reward_rules import RewardRules
from tests.logs import LogWriter, at

CLICKS = RewardRules(one_step=True, missing=0, window=60)
DAY = 86_400


@pytest.fixture
def writer(tmp_path):
    return LogWriter(tmp_path)


def listed(table):
    columns = [table[name].to_pylist() for name in ("episode_id", "reward")] if len(table) else []
    return sorted(zip(*columns, strict=True))


def given(follower, *writers):
    """The id and the reward of each step that is given until it has caught up."""
    for writer in writers:
        writer.flush()
    steps = listed(follower.poll())
    while not follower.caught_up:
        steps += listed(follower.poll())
    return sorted(steps)


def restarted(follower, log, **options):
    return EpisodeFollower(log, [], Cursor.model_validate_json(follower.cursor.model_dump_json()), **options)


def problem(follower):
    return misfit("shop", follower.tally, follower.rules)


def show(writer, prefix, count):
    """Decisions that are episodes of their own, in one file."""
    ids = [f"{prefix}{number}" for number in range(count)]
    zeros = np.zeros(count, int)
    writer.write("decisions", count, time=at(writer.now), episode_id=ids, version=1, observation=zeros, action=zeros)


def test_it_goes_on_from_its_cursor_with_the_episodes_that_were_open(writer):
    follower = EpisodeFollower(writer.log, [])
    assert given(follower) == []
    writer.episode("open", [1], version=3, ends=False)
    writer.now = 200
    writer.episode("done", [1])
    writer.decide(None, 0, version=2)
    assert given(follower, writer) == [("done", 1)]
    assert follower.versions_in_use() == {2, 3}
    writer.now = 300
    writer.decide("open", 1)
    writer.reward("open", 1, 5, terminated=True)
    assert given(restarted(follower, writer.log), writer) == [("open", 1), ("open", 5)]


def test_at_the_end_of_a_log_it_takes_what_comes_next_however_slow_the_clock(writer):
    writer.episode("old", [1])
    writer.episode("under-way", [1], ends=False)
    writer.flush()
    follower = EpisodeFollower(writer.log, [], Cursor.at_end(writer.log))
    writer.now = 1
    writer.decide("under-way", 1)
    writer.reward("under-way", 1, 1, terminated=True)
    writer.episode("new", [2])
    assert given(follower, writer) == [("new", 2)]
    writer.now = 4000
    writer.episode("last", [3])
    assert given(follower, writer) == [("last", 3)]
    assert (sum(follower.left_out.values()), problem(follower)) == (0, None)


def test_it_gives_up_on_quiet_episodes_and_counts_each_once(writer):
    follower = EpisodeFollower(writer.log, [], patience=timedelta(minutes=20))
    for turn in range(12):
        writer.now = turn * 900
        writer.episode(f"crashed-{turn}", [1], version=turn + 1, ends=False)
        given(follower, writer)
    assert (follower.left_out["unfinished"], follower.tally.unfinished) == (10, 10)
    assert follower.versions_in_use() == {11, 12}


def test_an_episode_that_outgrows_the_limit_is_given_up(writer):
    follower = EpisodeFollower(writer.log, [], most_episode_bytes=4000)
    writer.episode("endless", [0] * 1000, version=7, ends=False)
    writer.episode("short", [0] * 10, version=8, ends=False)
    given(follower, writer)
    assert (follower.left_out["unfinished"], follower.versions_in_use()) == (1, {8})


def test_a_window_closes_only_by_a_later_reward(writer):
    follower = EpisodeFollower(writer.log, [], rules=CLICKS, patience=timedelta(seconds=1))
    writer.decide("clicked", 0)
    writer.decide("ignored", 0)
    writer.now = 30
    writer.reward("clicked", 0, 1)
    assert given(follower, writer) == []
    writer.now = DAY
    writer.decide("next", 0)
    assert given(follower, writer) == [], "the rewards' feed may be dead"
    writer.reward("next", 0, 1)
    assert given(follower, writer) == [("clicked", 1), ("ignored", 0)]


def test_a_slow_servers_decision_waits_a_whole_window_for_its_click(writer, tmp_path):
    slow = LogWriter(tmp_path)
    follower = EpisodeFollower(writer.log, [], rules=CLICKS)
    for writer.now in 600, 700:
        writer.episode(f"at-{writer.now}", [1])
        given(follower, writer)
    slow.now = 100
    slow.decide("slow", 0)
    assert given(follower, slow) == []
    slow.now = 130
    slow.reward("slow", 0, 1)
    writer.now = 800
    writer.episode("last", [1])
    assert given(follower, slow, writer) == [("at-700", 1), ("slow", 1)]


def test_a_replica_that_stores_its_rewards_late_loses_none(writer, tmp_path):
    other = LogWriter(tmp_path)
    follower = EpisodeFollower(writer.log, [], rules=CLICKS.model_copy(update={"window": 2}))
    steps = []
    for second in range(40):
        writer.now = other.now = second
        writer.decide(f"{second:02}", 0)
        (other if second % 2 else writer).reward(f"{second:02}", 0, 1)
        steps += given(follower, writer, *[other] * (second % 10 == 9))
    assert {reward for name, reward in steps if name >= "10"} == {1}
    assert len(steps) > 20


@pytest.mark.parametrize(
    "rules",
    [RewardRules(), RewardRules(window=5), RewardRules(window=5, missing=0, combine="sum"), CLICKS],
    ids=str,
)
def test_with_restarts_and_rows_on_disk_it_gives_once_what_a_reader_of_the_whole_log_finds(writer, monkeypatch, rules):
    monkeypatch.setattr(shelf, "_BYTES_IN_MEMORY", 500)
    monkeypatch.setattr(following, "_ROWS_AT_ONCE", 5)
    rng = random.Random(0)
    rows = []
    for episode in map(str, range(200)):
        start = rng.uniform(0, 300)
        length = rng.randint(1, 4)
        for step in range(length):
            rows.append((start + step, writer.decide, (episode, step)))
            if rng.random() < 0.9:
                reward = episode, step, rng.randrange(100), step == length - 1
                rows.append((start + step + rng.uniform(0, 3), writer.reward, reward))
    rows.append((400, writer.reward, ("none", 0, 0)))
    follower = EpisodeFollower(writer.log, [], rules=rules)
    steps = []
    for writer.now, write, arguments in sorted(rows, key=lambda row: row[0]):
        write(*arguments)
        if rng.random() < 0.03:
            steps += given(follower, writer)
            follower = restarted(follower, writer.log, rules=rules) if rng.random() < 0.2 else follower
    steps += given(follower, writer)
    assert sorted(steps) == listed(newest_episodes(writer.log, [], rules=rules).steps)
    assert len(steps) > 300


def test_new_rules_apply_to_the_episodes_that_were_not_given(writer):
    follower = EpisodeFollower(writer.log, [])
    writer.decide("ignored", 0)
    writer.episode("clicked", [1])
    assert given(follower, writer) == [("clicked", 1)]
    writer.now = 100
    writer.episode("later", [1])
    assert given(restarted(follower, writer.log, rules=CLICKS), writer) == [("ignored", 0)]


@pytest.mark.parametrize("one_step", [True, False])
def test_a_long_window_and_a_flood_of_stray_rewards_drop_nothing_and_stay_out_of_memory(writer, monkeypatch, one_step):
    monkeypatch.setattr(shelf, "_BYTES_IN_MEMORY", 2**17)
    follower = EpisodeFollower(writer.log, [], rules=RewardRules(one_step=one_step, missing=0, window=DAY))
    held = []
    tracemalloc.start()
    for hour in range(20):
        writer.now = hour * 3600
        show(writer, f"{hour}-", 5000)
        ids = [f"{hour}-0", *(f"stray-{hour}-{number}" for number in range(5000))]
        writer.write("rewards", len(ids), time=at(writer.now), episode_id=ids, reward=1.0)
        assert given(follower) == []
        held.append(pa.total_allocated_bytes() + tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[-1] - held[4] < 1e6, "the rows between them take 7 MB"
    writer.now = 3 * DAY
    writer.reward("last", 0, 1)
    steps = given(follower, writer)
    assert (len(steps), sum(reward for _, reward in steps)) == (100_000, 20)
    assert +follower.left_out == {"stray_rewards": 100_000}
    assert problem(follower) is None


def test_clicks_alone_do_not_fit_long_before_the_others_time_out(writer):
    follower = EpisodeFollower(writer.log, [])
    show(writer, "", 100)
    writer.now = 1
    writer.reward("7", 0, 1, terminated=True)
    assert given(follower, writer) == [("7", 1)]
    assert "--one-step --missing 0 --window 2s" in problem(follower)


def test_a_crash_stops_counting_once_enough_episodes_have_followed(writer):
    follower = EpisodeFollower(writer.log, [])
    show(writer, "crashed", 100)
    problems = []
    for writer.now in range(1, 9):
        for number in range(100):
            writer.episode(f"{writer.now}-{number}", [1])
        given(follower, writer)
        problems.append(problem(follower) is not None)
    assert problems == [True] * 5 + [False] * 3


@pytest.mark.parametrize(
    ("rules", "reward", "message"),
    [
        (RewardRules(), 1, None),
        (RewardRules(), -1, "--combine sum --window"),
        (RewardRules(combine="sum"), -1, "--combine sum --window"),
        (RewardRules(combine="first"), -1, None),
    ],
)
def test_a_refund_after_its_episode_was_given_does_not_fit(writer, rules, reward, message):
    follower = EpisodeFollower(writer.log, [], rules=rules)
    for number in range(20):
        writer.episode(str(number), [1])
    given(follower, writer)
    writer.now = DAY
    writer.reward("3", 0, reward, terminated=True)
    assert given(follower, writer) == []
    assert message in problem(follower) if message else problem(follower) is None


def test_clicks_that_all_come_after_the_window_do_not_fit(writer):
    follower = EpisodeFollower(writer.log, [], rules=CLICKS)
    for minutes in range(0, 10, 2):
        writer.now = 60 * minutes
        show(writer, f"{minutes}-", 10)
        writer.now += 50
        writer.reward("stray", 0, 1)
        given(follower, writer)
        writer.now += 20
        writer.reward("stray", 0, 1)
        given(follower, writer)
        writer.reward(f"{minutes}-0", 0, 1)
        given(follower, writer)
    assert "most rewards come after the window of 1m" in problem(follower)


def test_an_id_that_is_used_again_is_counted_and_a_retry_is_not(writer):
    follower = EpisodeFollower(writer.log, ["observation"])
    for name in "retried", "reused":
        writer.episode(name, [1])
    assert len(given(follower, writer)) == 2
    writer.now = 10
    writer.episode("retried", [1])
    writer.episode("reused", [1], observation=5)
    assert given(follower, writer) == []
    assert follower.left_out["reused"] == 1
    assert "an id that another episode had" in problem(follower)


def test_one_wild_second_reward_is_outweighed_like_any_other(writer):
    follower = EpisodeFollower(writer.log, [])
    for number in range(600):
        writer.episode(str(number), [1])
    given(follower, writer)
    writer.now = 1
    writer.reward("3", 0, 1e9, terminated=True)
    writer.decide(None, 0)
    given(follower, writer)
    assert (follower.tally.revised, problem(follower)) == (1, None)
