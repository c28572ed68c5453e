"""How often the verdict on a canary is wrong. `python -m benchmarks.traffic verdicts` tries many more."""

import numpy as np
import pytest

from actserve_evaluation.comparison import PASSING
from actserve_evaluation.traffic import sequential
from actserve_evaluation.traffic.sequential import boundary, difference
from tests.canaries import TRAFFIC, ever
from tests.marks import slow_but

RNG = np.random.default_rng(0)
VALUES = RNG.normal(size=1000)
SIDES = np.int8(RNG.random(1000) < 0.3)
KEYS = np.arange(1000, dtype=np.uint64)


def test_a_mean_that_is_watched_at_every_sample_seldom_crosses_the_boundary():
    samples = np.arange(1, 5001)
    errors = np.abs(np.random.default_rng(0).normal(size=(1000, 5000)).cumsum(axis=1)) / np.sqrt(samples)
    assert 0.02 < (errors > np.vectorize(boundary)(samples)).any(axis=1).mean() <= 0.05
    assert (errors[:, 99::100] > 1.96).any(axis=1).mean() > 0.25  # as a fixed-size interval would, at 50 looks


def test_with_one_period_and_one_episode_to_a_key_the_error_is_welchs():
    new = VALUES[SIDES == 1]
    old = VALUES[SIDES == 0]
    found = difference(VALUES, SIDES, KEYS)
    assert (found.candidate, found.baseline) == pytest.approx((new.mean(), old.mean()))
    assert found.error == pytest.approx(np.sqrt(new.var() / len(new) + old.var() / len(old)), rel=0.01)


def test_repeating_each_keys_episode_tells_nothing_new(monkeypatch):
    once = difference(VALUES, SIDES, KEYS).confidence_sequence()
    monkeypatch.setattr(sequential, "_ROWS_AT_ONCE", 500)
    assert difference(*(np.tile(x, 7) for x in (VALUES, SIDES, KEYS))).confidence_sequence() == pytest.approx(once)


def test_a_canary_that_had_more_of_the_good_times_is_not_better():
    counts = [90, 10, 10, 90]
    found = difference(np.repeat([1.0, 0, 11, 10], counts), np.repeat(range(4), counts), KEYS[:200])
    assert found.estimate == pytest.approx(-1)


def test_rounding_does_not_make_one_of_two_equal_sides_better():
    assert difference(np.full(1000, 0.1), SIDES, KEYS).confidence_sequence() == (0, 0)


@pytest.mark.parametrize("name", slow_but(TRAFFIC, "20 episodes to a key", "10, and -1,000 in one of 200"))
def test_a_canary_is_seldom_misjudged(name):
    assert ever(TRAFFIC[name].verdicts(0, canaries=60, looks=8), "better") <= 0.05
    assert ever(TRAFFIC[name].verdicts(2 * TRAFFIC[name].tenth, canaries=100, looks=8), *PASSING) <= 0.01


@pytest.mark.parametrize("name", ["normal returns", "long and short episodes", "4 episodes to a key"])
def test_one_that_is_clearly_better_passes(name):
    assert ever(TRAFFIC[name].verdicts(-3 * TRAFFIC[name].tenth, canaries=100, looks=1), *PASSING) >= 0.95
