"""What each reward rule makes of a log, and what is said of a log that does not fit."""

import re
import shlex
import time

import pytest

from actserve_policy import BrokenBundle, Store
from actserve_policy.decisions.fit import misfit
from actserve_policy.decisions.selecting import Selection, select_decisions
from actserve_policy.decisions.steps import newest_episodes
from actserve_policy.durations import duration_text, parse_duration
from actserve_policy.reward_rules import RewardRules
from actserve_policy.store.copying import DivergedStore, copy
from tests.bundles import cliff_bundle
from tests.logs import START, LogWriter

CLICKS = {"one_step": True, "missing": 0, "window": 60}


@pytest.fixture
def writer(tmp_path):
    return LogWriter(tmp_path / "log")


def read(writer, returns=None, **rules):
    writer.flush()
    return newest_episodes(writer.log, ["observation"], rules=RewardRules(**rules), returns=returns)


def steps(writer, *columns, **rules):
    table = read(writer, **rules).steps
    return sorted(zip(*(table[name].to_pylist() for name in columns), strict=True)) if len(table) else []


def problem(writer, **rules):
    return misfit("shop", read(writer, **rules).tally, RewardRules(**rules))


def later_click(writer, seconds):
    """Shows that rewards were still arriving then."""
    writer.now = seconds
    writer.episode(f"later-{seconds}", [1])


@pytest.mark.parametrize(("combine", "earned"), [(None, 50), ("first", 50), ("last", -20), ("sum", 30)])
def test_several_rewards_are_combined_and_a_retry_counts_once(writer, combine, earned):
    writer.decide("a", 0)
    for writer.now, value in enumerate([50, -20, 50, -20, 50]):
        writer.reward("a", 0, value, terminated=value < 0)
    assert steps(writer, "reward", "terminated", combine=combine) == [(earned, True)]
    (listed,) = select_decisions(writer.log, ["step"], Selection(), RewardRules(combine=combine))
    assert listed["reward"].to_pylist() == [earned]


def test_equal_rewards_with_different_ids_all_count(writer):
    writer.decide("a", 0)
    for writer.now, reward_id in enumerate(["first", "second", "first", None, None]):
        writer.reward("a", 0, 10, terminated=True, reward_id=reward_id)
    assert steps(writer, "reward", combine="sum") == [(30,)]


def test_a_reward_counts_within_the_window_and_no_episode_counts_before_it_closes(writer):
    for episode in "prompt", "slow", "late", "silent":
        writer.decide(episode, 0)
    writer.reward("prompt", 0, 1)
    writer.now = 59
    writer.reward("slow", 0, 2)
    assert steps(writer, "episode_id", **CLICKS) == []
    writer.now = 61
    writer.reward("late", 0, 3)
    expected = [("late", 0, True), ("prompt", 1, True), ("silent", 0, True), ("slow", 2, True)]
    assert steps(writer, "episode_id", "reward", "terminated", **CLICKS) == expected


def test_only_a_later_reward_closes_a_window(writer):
    """The log is months old by the reader's clock, and its decisions go on."""
    writer.episode("click", [1])
    for writer.now in range(0, 1000, 100):
        writer.decide(f"shown-{writer.now}", 0)
    assert steps(writer, "episode_id", **CLICKS) == []
    writer.now = 170
    writer.reward("shown-100", 0, 1)
    assert steps(writer, "episode_id", "reward", **CLICKS) == [("click", 1), ("shown-0", 0), ("shown-100", 0)]


def test_a_server_with_a_fast_clock_closes_no_window_early(writer):
    writer.now = time.time() - START.timestamp()
    writer.decide("just-shown", 0)
    later_click(writer, writer.now + 3600)
    assert steps(writer, "episode_id", **CLICKS) == []


def test_with_one_step_episodes_each_decision_of_an_id_is_its_own(writer):
    writer.episode("visit", [1, 2, 3], ends=False)
    expected = [(0, 1, True), (0, 2, True), (0, 3, True)]
    assert steps(writer, "step", "reward", "terminated", one_step=True) == expected


@pytest.mark.parametrize(
    ("missing", "expected"),
    [(None, [(0, 1, False), (1, 2, True)]), (-5, [(0, 1, False), (1, 2, False), (2, -5, True)])],
)
def test_an_episode_that_falls_silent_is_truncated(writer, missing, expected):
    writer.episode("left", [1, 2], ends=False)
    writer.decide("left", 2)
    later_click(writer, 100)
    assert steps(writer, "step", "reward", "truncated", window=60, missing=missing) == expected
    assert not any(read(writer, window=60, missing=missing).steps["terminated"].to_pylist())


def test_a_file_of_returns_gives_the_missing_value_only_to_episodes_that_it_could_have_had(writer):
    for writer.now, episode in enumerate(["nothing", "sale", "after the export"]):
        writer.decide(episode, 0)
        writer.decide(episode, 1)
    found = steps(writer, "episode_id", "step", "reward", returns={"sale": 50}, missing=-1)
    assert found == [("nothing", 0, 0), ("nothing", 1, -1), ("sale", 0, 0), ("sale", 1, 50)]


def test_one_early_reward_among_many_does_not_hide_that_callers_reward_only_the_end(writer):
    for episode in map(str, range(100)):
        writer.decide(episode, 0)
        writer.decide(episode, 1)
        writer.reward(episode, 1, 5, terminated=True)
    writer.reward("7", 0, 2)
    assert sum(reward for (reward,) in steps(writer, "reward")) == 502
    assert problem(writer) is None


def only_clicks(writer, episode, i):
    writer.decide(episode, 0)
    if i % 10 == 0:
        writer.reward(episode, 0, 1, terminated=True)


def never_terminated(writer, episode, i):
    writer.episode(episode, [i], ends=False)


def skips_zeros(writer, episode, i):
    writer.episode(episode, [1], ends=False)
    writer.decide(episode, 1)
    writer.decide(episode, 2)
    writer.reward(episode, 2, 1, terminated=True)


def walks_away(writer, episode, i):
    writer.episode(episode, [1, 1], ends=i % 2 == 0)


def one_rare_refund(writer, episode, i):
    """It is under 2% of the episodes, and a fifth of the sales."""
    writer.episode(episode, [50 * (i % 40 == 0)])
    if i == 40:
        writer.now += 3
        writer.reward(episode, 0, -50)


def ends_every_step(writer, episode, i):
    for step in range(3):
        writer.decide(episode, step)
        writer.reward(episode, step, 1, terminated=True)


@pytest.mark.parametrize(
    ("play", "options", "rules"),
    [
        (only_clicks, "--one-step --missing 0 --window 1s", {"one_step": True, "missing": 0, "window": 1}),
        (never_terminated, "--one-step", {"one_step": True}),
        (skips_zeros, "--missing 0", {"missing": 0}),
        (walks_away, "--window 1s", {"window": 1}),
        (one_rare_refund, "--combine sum --window 5s", {"combine": "sum", "window": 5}),
        (ends_every_step, "--one-step", {"one_step": True}),
    ],
)
def test_a_log_that_does_not_fit_gets_the_command_that_mends_it(writer, play, options, rules):
    for i in range(200):
        writer.now += 1
        play(writer, str(i), i)
    assert re.search("`(.*?)`", problem(writer))[1] == f"actserve rewards shop {options}"
    assert problem(writer, **rules) is None
    assert read(writer, **rules).tally.settled >= 190


def test_a_window_that_most_rewards_miss_is_too_short(writer):
    for i in range(100):
        writer.now = i
        writer.decide(str(i), 0)
        writer.now += 100
        writer.reward(str(i), 0, 1)
    assert "`actserve rewards shop --window 5m`" in problem(writer, **CLICKS)


@pytest.mark.parametrize(
    ("observation", "reward", "pause"), [(1, 0, 10), (0, 1, 10), (0, 0, 86_400)], ids=["seen", "earned", "a day later"]
)
def test_ids_that_a_restarted_caller_uses_again_are_not_taken_for_retries(writer, observation, reward, pause):
    for episode in map(str, range(50)):
        writer.now = 0
        writer.episode(episode, [0])
        writer.now = pause
        writer.episode(episode, [reward], observation=observation)
    assert steps(writer, "reward") == []
    assert "50 of 50 episodes (100.0%) have an id that another episode had" in problem(writer)


def test_the_command_names_another_store_as_a_shell_needs_it(writer):
    never_terminated(writer, "a", 0)
    message = misfit("shop", read(writer).tally, RewardRules(), "my models; rm x")
    assert shlex.split(re.search("`(.*?)`", message)[1])[-2:] == ["--models", "my models; rm x"]


@pytest.mark.parametrize(
    ("text", "seconds"), [("0.25s", 0.25), ("90s", 90), ("90m", 5400), ("36h", 129_600), ("7d", 604_800)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds
    assert duration_text(seconds) == text


def test_rules_are_kept_before_the_policy_exists_and_are_copied_with_it(tmp_path):
    source = Store(tmp_path / "source")
    target = Store(tmp_path / "target")
    source.set_reward_rules("shop", RewardRules(**CLICKS))
    assert source.names() == []
    assert source.publish("shop", cliff_bundle()) == 1
    for rules in RewardRules(**CLICKS), RewardRules(combine="sum"), RewardRules():
        source.set_reward_rules("shop", rules)
        list(copy(source, target))
        assert target.reward_rules("shop") == rules
    target.set_reward_rules("shop", RewardRules(missing=1))
    with pytest.raises(DivergedStore, match=r"reward rules of its own \(--missing 1\)"):
        copy(source, target)


def test_damaged_rules_are_not_taken_for_none(tmp_path):
    store = Store(tmp_path)
    store.set_reward_rules("shop", RewardRules(**CLICKS))
    (path,) = (tmp_path / "shop" / "reward-rules").iterdir()
    path.unlink()
    path.write_text("{")
    with pytest.raises(BrokenBundle, match=r"reward-rules/1\.json"):
        store.reward_rules("shop")
