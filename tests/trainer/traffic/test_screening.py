"""Which values are wild."""

import numpy as np
import pytest

from actserve_policy.spaces import Box, Discrete
from actserve_trainer.traffic.screening import Screen
from tests.trainer.traffic.played import episodes_of

RNG = np.random.default_rng(0)


def earning(rewards):
    return episodes_of([[(0, 0, 0.5, reward)] for reward in rewards])


def seeing(values):
    return episodes_of([[([value], 0, 0.5, 0)] for value in values])


@pytest.mark.parametrize(
    "rewards",
    [
        RNG.random(5000) < 0.002,
        RNG.lognormal(5, 1.5, 5000) * (RNG.random(5000) < 0.05),
        RNG.normal(1e7, 5, 5000),
        RNG.normal(0, 1e-9, 5000),
        RNG.choice([-1, -100], 5000, p=[0.999, 0.001]),
    ],
    ids=["clicks", "sales", "constant", "tiny", "cliff"],
)
def test_ordinary_rewards_are_not_wild(rewards):
    screen = Screen(Discrete(1))
    assert not any(screen.wild(earning(part)).any() for part in np.split(rewards, 25))


def test_a_large_reward_counts_once_it_has_come_five_times_also_across_restarts():
    screen = Screen(Discrete(1))
    wild = []
    for _ in range(7):
        wild.append(screen.wild(earning([1] * 1000 + [-1e6])).sum())
        screen = Screen(Discrete(1), screen.sizes)
    assert wild == [1, 1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("bound", "times", "wild"), [(10, 1, 1), (10, 20, 20), (np.inf, 1, 1), (np.inf, 20, 0), (1e7, 1, 0)]
)
def test_an_observation_far_beyond_the_others_is_wild_unless_its_space_allows_for_it(bound, times, wild):
    values = [*RNG.uniform(-11, 11, 1000), *[1e6] * times]
    assert Screen(Box.of(-bound, bound, (1,))).wild(seeing(values)).sum() == wild


def test_observations_that_are_all_beyond_their_bounds_are_ordinary():
    assert not Screen(Box.of(0, 1, (1,))).wild(seeing(RNG.uniform(0, 255, 1000))).any()
