"""The log's rows as episodes and steps."""

import random

import pyarrow.parquet as pq
import pytest

from actserve_policy.decisions import reading
from actserve_policy.decisions.episodes import EpisodeState
from actserve_policy.decisions.following import EpisodeFollower
from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.decisions.rows import hashes
from actserve_policy.decisions.scanning import EpisodeScan
from actserve_policy.decisions.steps import newest_episodes
from actserve_policy.errors import BrokenBundle, InvalidInput, NotFound, TooNew
from actserve_policy.reward_rules import RewardRules
from actserve_policy.spaces import Discrete
from tests.logs import LogWriter, at


@pytest.fixture
def writer(tmp_path):
    return LogWriter(tmp_path)


NO_RULES = RewardRules()


def scanned(writer, ids, rules=NO_RULES, **options):
    writer.flush()
    found = {
        key: (EpisodeState(state), total)
        for part in EpisodeScan(writer.log, [], lambda *_: None, rules, **options)
        for key, state, total in zip(part.ids.tolist(), part.states, part.returns, strict=True)
    }
    assert len(found) == len(ids)
    return [found[key] for key in hashes(ids).tolist()]


def listed(table, *columns):
    return list(zip(*(table[name].to_pylist() for name in columns), strict=True)) if len(table) else []


def test_a_retry_counts_once_and_a_steps_first_reward_counts(writer):
    writer.now = 5
    writer.reward("a", 0, 100)
    writer.flush()
    writer.now = 1  # another replica, whose file is read first
    writer.episode("a", [1, 2])
    writer.decide("a", 1)
    writer.reward("a", 1, 50, terminated=True)
    writer.decide(None, 0)
    assert scanned(writer, ["a"]) == [(EpisodeState.WHOLE, 3)]


@pytest.mark.parametrize(
    ("decided", "rewarded", "strict", "sparse"),
    [
        ([0, 1, 2], [0, 1, 2], EpisodeState.WHOLE, EpisodeState.WHOLE),
        ([0, 1, 2, 3], [0, 1, 2, 3], EpisodeState.WHOLE, EpisodeState.WHOLE),
        ([1, 2], [0, 1, 2], EpisodeState.GAP, EpisodeState.GAP),
        ([0, 2], [0, 1, 2], EpisodeState.GAP, EpisodeState.GAP),
        ([0, 1], [0, 1, 2], EpisodeState.GAP, EpisodeState.GAP),
        ([0, 1, 3], [0, 1, 2, 3], EpisodeState.GAP, EpisodeState.GAP),
        ([0, 1, 2], [0, 2], EpisodeState.GAP, EpisodeState.WHOLE),
        ([0, 1, 2], [2], EpisodeState.GAP, EpisodeState.WHOLE),
        ([0, 1, 2], [0, 1], EpisodeState.UNFINISHED, EpisodeState.UNFINISHED),
        ([0, 2**63 - 1], [], EpisodeState.UNFINISHED, EpisodeState.UNFINISHED),
    ],
)
def test_an_episode_that_ends_at_step_2_is_whole_only_if_nothing_is_missing(writer, decided, rewarded, strict, sparse):
    for step in decided:
        writer.decide("a", step)
    for step in rewarded:
        writer.reward("a", step, 1, truncated=step == 2)
    total = sum(step <= 2 for step in rewarded)
    assert scanned(writer, ["a"]) == [(strict, total)]
    assert scanned(writer, ["a"], RewardRules(missing=0)) == [(sparse, total)]


@pytest.mark.parametrize(("count", "every_step", "whole"), [(20, False, 20), (19, False, 0), (20, True, 1)])
def test_one_reward_at_the_end_is_enough_if_no_caller_sends_others(writer, count, every_step, whole):
    for episode in map(str, range(count)):
        writer.decide(episode, 0)
        writer.decide(episode, 1)
        writer.reward(episode, 1, 5, terminated=True)
    if every_step:  # so the others have lost their first rewards
        writer.episode("spared", [0, 5])
    writer.flush()
    for steps in newest_episodes(writer.log, [], rules=NO_RULES)[0], EpisodeFollower(writer.log, []).poll():
        assert listed(steps, "step", "reward") == [(0, 0), (1, 5)] * whole


def test_given_returns_take_the_place_of_rewards(writer):
    writer.episode("a", [1, 1])
    writer.episode("b", [1])
    writer.decide("c", 1)
    returns = {"a": 7.5, "c": 1, "unknown": 3}
    assert scanned(writer, "abc", returns=returns) == [
        (EpisodeState.WHOLE, 7.5),
        (EpisodeState.UNFINISHED, 0),
        (EpisodeState.GAP, 1),
    ]
    steps = newest_episodes(writer.log, [], returns=returns, rules=NO_RULES).steps
    assert listed(steps, "episode_id", "reward", "terminated") == [("a", 0, False), ("a", 7.5, True)]


def test_rows_in_any_order_with_retries_and_losses_give_the_episodes_that_lost_nothing(writer, monkeypatch):
    monkeypatch.setattr(reading, "_BATCH_ROWS", 100)
    chance = random.Random(0)
    rows = []
    expected = []
    for episode in map(str, range(300)):
        rewards = [chance.randrange(100) for _ in range(chance.randint(1, 5))]
        own = [(writer.decide, (episode, step)) for step in range(len(rewards))]
        own += [(writer.reward, (episode, step, r, step == len(rewards) - 1)) for step, r in enumerate(rewards)]
        copies = chance.choices([0, 1, 2], [1, 16, 3], k=len(own))
        rows += [row for row, count in zip(own, copies, strict=True) for _ in range(count)]
        expected += [(episode, step, reward) for step, reward in enumerate(rewards) if all(copies)]
    chance.shuffle(rows)
    follower = EpisodeFollower(writer.log, [])
    followed = []
    for i, (write, arguments) in enumerate(rows, 1):
        write(*arguments)
        if i % 60 == 0 or i == len(rows):
            writer.now = i / 60 + chance.uniform(-3, 3)
            writer.flush()
            if chance.random() < 0.3:
                followed += listed(follower.poll(), "episode_id", "step", "reward")
    while True:
        followed += listed(follower.poll(), "episode_id", "step", "reward")
        if follower.caught_up:
            break
    assert sorted(followed) == sorted(expected)
    assert sorted(listed(newest_episodes(writer.log, [], rules=NO_RULES)[0], "episode_id", "step", "reward")) == sorted(
        expected
    )


def test_the_newest_episodes_are_whole_though_rewards_came_days_later(writer):
    for day, episode in enumerate("abc"):
        writer.now = day * 86400
        writer.decide(episode, 0, observation=day)
        writer.decide(episode, 1, observation=day + 10)
        writer.flush()
    writer.episode("eval", [1], evaluation=True)
    writer.episode("open", [1], ends=False)
    writer.episode("doubt", [1])
    writer.decide("doubt", 0, action=3)
    writer.now = 9 * 86400
    for episode in "abc":
        writer.reward(episode, 0, 1)
        writer.reward(episode, 1, 2, truncated=True, observation=47)
    writer.flush()
    steps, tally, pending = newest_episodes(writer.log, ["observation"], most_steps=4, rules=NO_RULES)
    assert listed(steps, "episode_id", "observation", "reward", "truncated", "last_observation") == [
        ("b", 1, 1, False, None),
        ("b", 11, 2, True, 47),
        ("c", 2, 1, False, None),
        ("c", 12, 2, True, 47),
    ]
    assert (tally.settled, tally.gaps, tally.left_out, pending) == (4, 1, 1, 1)


def test_since_leaves_out_earlier_rows_of_a_later_file(writer):
    for writer.now in 0, 100, 200:
        writer.decide("a", writer.now)
    writer.flush()
    assert [t["step"].to_pylist() for t in writer.log.batches("decisions", ["time", "step"], at(100))] == [[100, 200]]


def test_what_cannot_be_read_is_named(writer, tmp_path):
    writer.episode("a", [1])
    path = tmp_path / writer.flush()[0]
    whole = path.read_bytes()
    table = pq.read_table(path)
    for data in b"", whole[:-20], whole[:4] + bytes(200) + whole[204:]:
        path.write_bytes(data)
        with pytest.raises(BrokenBundle, match=f"{path.name} is damaged"):
            scanned(writer, "a")
    pq.write_table(table.replace_schema_metadata({"actserve": '{"format": 99}'}), path)
    with pytest.raises(TooNew, match=f"{path.name} has format 99"):
        scanned(writer, "a")
    pq.write_table(table.replace_schema_metadata(), path)
    with pytest.raises(BrokenBundle, match=f"{path.name} is not a file of a decision log"):
        scanned(writer, "a")
    with pytest.raises(NotFound, match="no decisions of stop; it has those of shop"):
        DecisionLog(tmp_path, "stop").check_exists()


def test_an_earlier_policy_of_the_same_name_is_not_taken_for_this_one(writer, tmp_path):
    earlier = LogWriter(tmp_path, spaces=(Discrete(5), Discrete(2)))
    earlier.episode("a", [1])
    earlier.flush()
    writer.now = 1000
    writer.episode("b", [1])
    writer.flush()
    with pytest.raises(InvalidInput, match="which had other spaces"):
        newest_episodes(writer.log, [], rules=NO_RULES)
    assert len(newest_episodes(writer.log, [], since=at(500), rules=NO_RULES)[0]) == 1
