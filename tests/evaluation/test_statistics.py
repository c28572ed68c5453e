import numpy as np
import pytest
import scipy.stats

from actserve_evaluation.statistics import interquartile_mean, interquartile_mean_interval, mean_interval
from tests.known_tasks import TASKS, coverage, solved


def test_a_symmetric_sample_gets_students_interval():
    # mean 3, standard error sqrt(2.5 / 5), t = 2.776
    assert mean_interval([1, 2, 3, 4, 5]) == pytest.approx((1.0368, 4.9632), abs=1e-4)


def test_a_rare_failure_stretches_the_interval_downwards():
    low, high = mean_interval([500] * 99 + [0])
    assert 495 - low > 2 * (high - 495) > 0


def test_equal_returns_have_no_spread_and_one_return_no_interval():
    assert mean_interval([0.1] * 7) == (0.1, 0.1)
    assert interquartile_mean_interval([-15] * 7) == (-15, -15)
    assert mean_interval([3]) is None
    assert interquartile_mean_interval([3]) is None


@pytest.mark.parametrize("count", [1, 2, 3, 4, 7, 100])
def test_interquartile_mean_is_the_quarter_trimmed_mean(count):
    values = np.random.default_rng(count).integers(0, 9, count)
    assert interquartile_mean(values) == pytest.approx(scipy.stats.trim_mean(values, 0.25))


def test_the_interquartile_means_interval_has_the_width_that_theory_gives():
    low, high = interquartile_mean_interval(np.random.default_rng(0).normal(size=2000))
    assert low < 0 < high
    assert high - low == pytest.approx(2 * 1.96 * 1.093 / 2000**0.5, rel=0.12)


@pytest.mark.parametrize("seeds", [3, 5, 10])
def test_the_interquartile_means_interval_covers_the_truth_with_few_seeds(seeds):
    """The bootstrap alone covers 77, 89 and 91 times in 100."""
    intervals = map(interquartile_mean_interval, np.random.default_rng(0).normal(size=(300, seeds)))
    assert 0.93 <= np.mean([low < 0 < high for low, high in intervals]) <= 0.99


@pytest.mark.parametrize("task", TASKS)
def test_intervals_cover_the_exact_return(task):
    known = solved(task)
    assert 0.93 <= coverage(known.simulate(2000 * 100), known.exact) <= 0.97
