import itertools

import gymnasium
import numpy as np
import pytest
import scipy.stats

from actserve_evaluation.baselines import random_actor
from actserve_evaluation.comparison import Terms, compare, judge, play_rounds
from actserve_evaluation.environments.spaces import from_gymnasium
from actserve_evaluation.episodes import Batch
from actserve_evaluation.tasks import Variant
from actserve_policy.description import EnvSpec
from actserve_policy.errors import ActserveError, InvalidInput
from tests.bundles import cliff_bundle, table_bundle
from tests.evaluation.simulators import FILE
from tests.known_tasks import GATE_TASKS, better_rate, failing, pass_rate, returns_of
from tests.marks import slow, slow_but

LABELS = "new", "old"
SELDOM_FAILING = failing(0.005, 1, 0), failing(0.0025, 500, 10, noise=5)
COIN = failing(0.5, 1, 0)


@pytest.mark.parametrize(
    ("shift", "verdict"),
    [(3, "better"), (1, "within margin"), (-1, "within margin"), (-3, "inconclusive"), (-6, "worse")],
)
def test_verdicts(shift, verdict):
    baseline = np.array([100.0, -50, 7, 0, 900])
    comparison = judge(LABELS, baseline + np.array([-2, -1, 0, 1, 2]) + shift, baseline, margin=3)
    assert comparison.difference == shift
    assert comparison.interval == pytest.approx((shift - 1.963, shift + 1.963), abs=1e-3)  # pairing cancels the spread
    assert comparison.verdict == verdict
    assert comparison.passed == (shift >= -1)


def test_the_default_margin_follows_the_baselines_mean_or_spread():
    assert judge(LABELS, np.zeros(3), np.full(3, -500.0)).margin == 10
    assert judge(LABELS, np.zeros(3), np.array([80.0, 100, 120]) + np.array([-10, 0, 10])).margin == 3


def test_the_default_margin_is_at_most_a_twentieth_of_a_returns_size():
    assert judge(LABELS, np.zeros(100), np.float64(np.arange(100) < 2)).margin == pytest.approx(0.001)
    assert judge(LABELS, np.zeros(2), np.array([-1.0, 1])).margin == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("margin", "verdict"), [(None, "worse"), ("2%", "within margin"), ("1%", "worse"), ("130", "within margin")]
)
def test_only_a_margin_that_was_asked_for_passes_a_clear_loss(margin, verdict):
    noise = np.random.default_rng(0).normal(0, 5, (2, 200))
    assert judge(LABELS, 9880 + noise[0], 10_000 + noise[1], margin).verdict == verdict


@pytest.mark.parametrize("margin", [-1, "-2%", "nan", "inf%", "two", "", "2%%"])
def test_what_is_no_margin(margin):
    with pytest.raises(InvalidInput, match="a share such as 2%"):
        Terms(margin=margin)


@pytest.mark.parametrize("task", slow_but(GATE_TASKS, "FrozenLake-v1", "Taxi-v4"))
def test_the_gate_passes_an_equal_policy_and_refuses_one_two_margins_worse(task):
    returns = returns_of(task, 20_000)
    assert pass_rate(returns, 0, trials=300) >= 0.93
    assert pass_rate(returns, 2, trials=300) <= 0.01
    assert pass_rate(returns, 2, failure=returns.min(), trials=300) <= 0.01


def test_the_gate_notices_rare_falls_of_a_policy_that_is_otherwise_perfect():
    assert pass_rate(np.full(2, 500.0), 2, failure=10) <= 0.01


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize(
    ("draw", "episodes"),
    [*itertools.product(SELDOM_FAILING, [None, 2, 1000]), slow(COIN, None), (COIN, 2), (COIN, 1000)],
)
def test_a_policy_is_seldom_better_than_its_equal(draw, episodes, paired):
    assert better_rate(draw, 1000 if episodes else 500, paired, episodes=episodes) <= 0.025


@pytest.mark.parametrize(("failures", "verdict"), [(1, "within margin"), (4, "within margin"), (8, "better")])
def test_a_few_failures_of_the_baseline_alone_may_be_luck(failures, verdict):
    """Equal policies have all of k failures on one given side once in 2^k times."""
    comparison = judge(LABELS, np.ones(200), np.float64(np.arange(200) >= failures), margin=0.05)
    assert comparison.verdict == verdict
    assert (1 - comparison.unseen_failure_rate) ** 200 == pytest.approx(0.05)


def test_an_unpaired_interval_is_welchs():
    first = np.linspace(0, 10, 9)
    second = np.linspace(1, 3, 9)
    welch = scipy.stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert judge(LABELS, first, second, paired=False).interval == pytest.approx(tuple(welch))


@pytest.mark.parametrize(
    ("name", "paired"),
    [
        ("normalized_rewards", True),
        ("SharedWorld", True),
        ("OwnGenerator", False),
        slow("Diary", False),
    ],
)
def test_a_policy_ties_with_itself_and_one_that_dawdles_is_worse(name, paired):
    quick, dawdling = (table_bundle([first, *[[0, 1]] * 5], epsilon=0.2).open("walk", 1) for first in ([0, 1], [1, 0]))
    terms = Terms(Variant(f"{FILE}:{name}"), margin="2%", concurrency=4)
    tie = compare(quick, quick, terms)
    assert (tie.paired, tie.difference == 0) == (paired, paired)
    assert tie.verdict not in ("better", "worse")
    assert compare(dawdling, quick, terms).verdict == "worse"


def test_rounds_use_each_seed_once_and_end_at_the_limit():
    asked = []

    def play(seeds):
        asked.extend(seeds)
        return np.array([np.array(seeds) % 2 - 0.5, np.zeros(len(seeds))])

    assert play_rounds(LABELS, play, Terms(seed=5, margin=0)).verdict == "inconclusive"
    assert asked == list(range(5, 20_005))
    assert play_rounds(LABELS, play, Terms(episodes=300, margin=0)).episodes == 300


def test_a_candidate_plays_on_the_baselines_environment_not_its_own_easier_one():
    def lake(version, **kwargs):
        env = EnvSpec(id="FrozenLake-v1", kwargs=kwargs, max_episode_steps=100)
        return table_bundle(np.eye(4)[[1, 0, 0, 0, 1, 0, 0, 0, 2, 1, 0, 0, 0, 2, 2, 0]], env=env).open("lake", version)

    comparison = compare(lake(2, is_slippery=False), lake(1), Terms(episodes=50))
    assert comparison.candidate_mean == comparison.baseline_mean < 0.5
    assert comparison.conditions["env_kwargs"] == {}


def test_a_rule_and_chance_as_sides(tmp_path):
    (tmp_path / "rule.py").write_text(
        "def edge(state):\n    return 0 if state == 36 else 2 if state == 35 else 1\ndef crash(state):\n    1 / 0"
    )
    policy = cliff_bundle().open("cliff", 1)
    terms = Terms(episodes=10)
    comparison = compare(policy, f"{tmp_path}/rule.py:edge", terms)
    assert (comparison.difference, comparison.verdict) == (-2, "worse")
    assert compare(policy, "random", terms).verdict == "better"
    with pytest.raises(ActserveError, match="ZeroDivisionError"):
        compare(policy, f"{tmp_path}/rule.py:crash", terms)


def batch(rows, mask=None):
    masks = None if mask is None else np.tile(np.array(mask, bool), (rows, 1))
    return Batch(
        np.zeros(rows, int), masks, np.arange(rows, dtype=np.uint64), np.zeros(rows, np.uint64), np.arange(rows)
    )


def test_chance_is_uniform_over_what_is_allowed():
    actions = random_actor(from_gymnasium(gymnasium.spaces.Discrete(4, start=-1)))(batch(3000, [0, 1, 1, 1]))
    assert np.bincount(actions) / 3000 == pytest.approx([1 / 3] * 3, abs=0.03)
    parts = random_actor(from_gymnasium(gymnasium.spaces.MultiDiscrete([2, 3])))(batch(100, [0, 1, 1, 0, 1]))
    assert set(map(tuple, parts.tolist())) == {(1, 0), (1, 2)}
    box = gymnasium.spaces.Box(np.float32([2, 0, -np.inf]), np.float32([4, np.inf, np.inf]))
    draws = random_actor(from_gymnasium(box))(batch(3000))
    assert all(map(box.contains, draws))
    assert draws.mean(axis=0) == pytest.approx([3, 0.4, 0], abs=0.06)
