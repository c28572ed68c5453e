"""Which of a log's episodes a verdict rests on."""

from dataclasses import astuple
from datetime import UTC, datetime
from functools import partial

import pytest

from actserve_evaluation import gate
from actserve_evaluation.traffic.logged import compare_traffic, read_trial
from actserve_evaluation.traffic.timeline import return_quantiles
from actserve_policy import InvalidInput, Store
from tests.bundles import cliff_bundle
from tests.logs import START, LogWriter

DRAWN = {"chosen_by": "draw", "release": 2, "live_version": 1, "canary_version": 2, "canary_percent": 50.0}


@pytest.fixture
def writer(tmp_path):
    return LogWriter(tmp_path / "log")


def play(writer, count, returns=(10, 12), prefix="", digests=("digest-1", "digest-2"), **columns):
    """`count` episodes of each version, one after the other."""
    for i in range(count):
        for version in 1, 2:
            writer.now += 0.01
            rewards = [returns[version - 1] + i % 2 - 1, 0.5]
            writer.episode(f"{prefix}{version}-{i}", rewards, version, digest=digests[version - 1], **DRAWN | columns)


def judged(writer, sides=("shop@2", "shop"), **options):
    writer.flush()
    return compare_traffic(*sides, writer.log.blobs.location, **options)


def test_only_whole_episodes_count_that_the_draw_assigned_and_one_version_answered(writer):
    play(writer, 200)
    for other in {"chosen_by": "version"}, {"chosen_by": "live"}, {"evaluation": True}, {"canary_version": 3}:
        play(writer, 10, (1000, -1000), str(other), **other)
    writer.episode("mixed", [-1000, 0], 1, **DRAWN)
    writer.decide("mixed", 1, 2, **DRAWN)
    writer.episode("unfinished", [-1000], 2, ends=False, **DRAWN)
    writer.decide("gap", 0, 2, **DRAWN)
    writer.reward("gap", 1, -1000, terminated=True)
    writer.episode("stream", [4], 1, ends=False, **DRAWN)
    writer.decide("stream", 1, 1, **DRAWN | {"chosen_by": "stream"})
    writer.reward("stream", 1, 6, truncated=True)
    found = judged(writer)
    assert (found.verdict, found.candidate_mean, found.baseline_mean) == pytest.approx(("better", 12, 10))
    assert astuple(found.candidate_episodes) == (200, 1, 1, 0, 0, 200, 0, 0)
    assert astuple(found.baseline_episodes) == (201, 0, 0, 1, 0, 201, 0, 0)
    assert found.margin == pytest.approx(0.2)
    assert judged(writer, ("shop", "shop@2")).verdict == "worse"
    assert judged(writer, ("shop", "shop@2"), margin=3).verdict == "within margin"


def test_episodes_that_share_a_key_are_one_sample(writer):
    for key in "abcdef":
        play(writer, 50, prefix=key, episode_key=key)
    comparison = judged(writer)
    assert (comparison.episodes, comparison.candidate_episodes.keys, comparison.verdict) == (600, 6, "inconclusive")


def test_each_period_is_compared_on_its_own(writer):
    play(writer, 150, (10, 10), "a")
    play(writer, 150, (30, 30), "b", release=3, canary_percent=80.0)
    for i in range(600):
        writer.episode(f"more-{i}", [30], 2, **DRAWN | {"release": 3, "canary_percent": 80.0})
    comparison = judged(writer)
    assert (comparison.difference, comparison.verdict) == (0, "within margin")
    periods = [(p.percent, p.candidate_episodes, p.baseline_mean) for p in comparison.periods]
    assert periods == [(50, 150, 10), (80, 750, 30)]
    trial = read_trial("shop@2", "shop", writer.log.blobs.location)
    drawn = [return_quantiles(trial, side).mean() for side in (0, 1)]
    assert drawn == pytest.approx([comparison.baseline_mean] * 2, abs=0.02)


@pytest.mark.parametrize(("crashes", "verdict"), [((14, 17), "better"), ((1, 17), "inconclusive")])
def test_unfinished_shares_must_not_differ_beyond_chance(writer, crashes, verdict):
    for version, count in enumerate(crashes, 1):
        for i in range(count):
            writer.episode(f"crash-{version}-{i}", [0], version, ends=False, **DRAWN)
    play(writer, 1000)
    comparison = judged(writer)
    assert (comparison.baseline_episodes.unfinished, comparison.candidate_episodes.unfinished) == crashes
    assert comparison.verdict == verdict
    assert verdict == "better" or "1.67% of the episodes of shop@2 are unfinished" in comparison.doubt


def test_episodes_that_happen_to_have_every_reward_do_not_speak_for_the_others(writer):
    """Callers send no reward of 0, and the canary is far worse in the episodes that have such a step."""
    play(writer, 200)
    for version in 1, 2:
        for episode in (f"quiet-{version}-{i}" for i in range(50)):
            for step in range(2):
                writer.decide(episode, step, version, **DRAWN)
            writer.reward(episode, 1, 10 if version == 1 else -100, terminated=True)
    unsure = judged(writer)
    assert (unsure.verdict, unsure.candidate_episodes.gaps) == ("inconclusive", 50)
    assert "50 of 250 episodes (20.0%) have a step with no reward" in unsure.doubt
    assert "`actserve rewards shop --missing 0`" in unsure.doubt
    assert judged(writer, sparse_rewards=True).verdict == "worse"


def test_short_episodes_wait_for_the_long_ones_that_began_before_them(writer):
    """Before the canary, an outcome took an hour to come. The canary is far worse only in such episodes."""
    now = (datetime.now(UTC) - START).total_seconds()
    writer.now = now - 9000
    writer.decide("earlier", 0, **DRAWN | {"chosen_by": "live"})
    writer.now += 3600
    writer.reward("earlier", 0, 10, terminated=True)
    writer.now = now - 600
    for version in 1, 2:
        for i in range(100):
            writer.decide(f"long-{version}-{i}", 0, version, **DRAWN)
    play(writer, 200)
    early = judged(writer)
    assert (early.verdict, early.candidate_episodes.waiting) == ("inconclusive", 200)
    for version in 1, 2:
        for i in range(100):
            writer.reward(f"long-{version}-{i}", 0, 10 if version == 1 else -10, terminated=True)
    assert judged(writer).verdict == "worse"


@pytest.mark.parametrize(("count", "verdict"), [(100, "inconclusive"), (200, "within margin")])
def test_an_equal_canary_passes_only_once_rare_failures_had_time_to_show(writer, count, verdict):
    play(writer, count, (500, 500))
    assert judged(writer).verdict == verdict


def test_returns_may_come_from_a_file(writer, tmp_path, caplog):
    play(writer, 100, (12, 10))
    rows = [f"{version}-{i};{version},5" for i in range(99) for version in (1, 2)]
    (tmp_path / "r.csv").write_text("\n".join(["Episode ID;Return", *rows, "1-99;", "stranger;3"]))
    comparison = judged(writer, returns=tmp_path / "r.csv")
    assert (comparison.verdict, comparison.difference, comparison.episodes) == pytest.approx(("better", 1, 198))
    assert comparison.conditions["returns_file"] == "r.csv"
    assert "no decision of 1 of the 199 episodes" in caplog.text


def test_a_promotion_keeps_its_evidence_and_counts_no_other_model_with_these_numbers(writer, tmp_path):
    store = Store(tmp_path / "models")
    digests = [store.bundles("shop").digest(store.publish("shop", cliff_bundle(row))) for row in (1, 2)]
    judge = partial(compare_traffic, decisions=tmp_path / "log", store=store)
    play(writer, 100, (0, 100))
    writer.flush()
    assert not gate.promote(store, "shop", 2, judge).live
    play(writer, 100, prefix="new", digests=digests)
    writer.flush()
    assert gate.promote(store, "shop", 2, judge).live
    evidence = store.current("shop").evidence["comparison"]
    assert (evidence["difference"], evidence["candidate_episodes"]["scored"]) == (pytest.approx(2), 100)


def test_a_name_that_was_made_again_keeps_neither_side_of_its_earlier_trial(writer):
    play(writer, 200, (0, 0), "old", digests=("same", "deleted"))
    play(writer, 200, (10, 10), "new", digests=("same", "new"))
    comparison = judged(writer)
    assert (comparison.difference, comparison.episodes) == (0, 400)


def test_what_cannot_be_compared_says_why(writer):
    writer.episode("a", [1], live_version=1)
    assert "has assigned no episode" in judged(writer).doubt
    writer.episode("b", [1], ends=False, **DRAWN)
    assert "`actserve rewards shop --one-step`" in judged(writer).doubt
    with pytest.raises(InvalidInput, match="both sides are shop@1"):
        judged(writer, ("shop@1", "shop"))
    with pytest.raises(InvalidInput, match="two versions of one policy"):
        judged(writer, ("shop@1", "random"))
