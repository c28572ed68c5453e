"""Bounds that wrappers hide."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import ClipAction, RescaleAction, TransformAction

from actserve_evaluation.environments.bounds import true_action_space
from actserve_evaluation.environments.checking import check
from actserve_evaluation.environments.instance import EnvRecipe
from actserve_evaluation.environments.making import EnvMaker
from actserve_policy.actions import tightest
from actserve_policy.spaces import Box, Dict, Discrete

INF = np.inf
OPEN = spaces.Box(-INF, INF, (2,))


class Arm(gymnasium.Env):
    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, low=(-2, 2), high=(2, 8), dtype=np.float32):
        self.action_space = spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)

    def step(self, action):
        pytest.fail("a trial action reached the environment")


class Halving(gymnasium.Wrapper):
    def step(self, action):
        return self.env.step(action / 2)


class Counting(gymnasium.Wrapper):
    """It cannot step before a reset."""

    def step(self, action):
        self.steps += 1
        return self.env.step(action)


def behind(change, env):
    return TransformAction(env, change, OPEN)


@pytest.mark.parametrize(
    ("env", "low", "high"),
    [
        (ClipAction(Arm()), [-2, 2], [2, 8]),
        (ClipAction(ClipAction(Arm())), [-2, 2], [2, 8]),
        (Counting(wrappers.NormalizeReward(wrappers.OrderEnforcing(ClipAction(Arm())))), [-2, 2], [2, 8]),
        (ClipAction(RescaleAction(Arm(), np.float32(-1), np.float32(1))), -1, 1),
        (Halving(ClipAction(Arm())), [-4, 4], [4, 16]),
        (behind(lambda action: action, Arm()), [-2, 2], [2, 8]),
        (behind(lambda action: 1 - 2 * action, ClipAction(Arm())), [-0.5, -3.5], [1.5, -0.5]),
        (behind(lambda action: action.clip(-1, 3), Arm(-INF * np.ones(2), INF * np.ones(2))), -1, 3),
        (ClipAction(Arm((0, -INF), (INF, INF))), [0, -INF], INF),
        (behind(lambda action: np.array([0, 5]) + 2 * np.tanh(action), Arm()), -INF, INF),
        (behind(lambda action: action[::-1], ClipAction(Arm())), -INF, INF),
        (behind(np.zeros_like, ClipAction(Arm())), -INF, INF),
        (TransformAction(Arm(), lambda action: action, spaces.Box(-9, 9, (2,))), -9, 9),
    ],
)
def test_an_open_side_is_closed_where_more_makes_no_difference(env, low, high):
    assert true_action_space(env) == Box.of(low, high, [2])


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_the_dtype_stays(dtype):
    assert true_action_space(ClipAction(Arm(dtype=dtype))) == Box.of([-2, 2], [2, 8], [2], dtype)


def test_the_continuous_part_of_a_dict_action_gets_its_bounds():
    arm = Arm()
    arm.action_space = spaces.Dict({"grip": spaces.Discrete(2, start=3), "turn": arm.action_space})
    env = TransformAction(arm, dict, spaces.Dict({"grip": arm.action_space["grip"], "turn": OPEN}))
    assert true_action_space(env) == Dict({"grip": Discrete(2, 3), "turn": Box.of([-2, 2], [2, 8], [2])})


def test_two_action_spaces_agree_only_where_one_leaves_a_bound_open():
    assert tightest(Box.of(-INF, 2, [1]), Box.of(-2, INF, [1])) == Box.of(-2, 2, [1])
    assert tightest(Box.of(-INF, 2, [1]), Box.of(-2, 3, [1])) is None
    assert tightest(Box.of(-INF, 2, [1]), Box.of(3, INF, [1])) is None
    assert tightest(Box.of(-INF, INF, [1]), Box.of(-2, 2, [2])) is None


def clipped_pendulum():
    return ClipAction(gymnasium.make("Pendulum-v1"))


@pytest.mark.parametrize(
    "make",
    [
        lambda: wrappers.NormalizeObservation(clipped_pendulum()),
        lambda: wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([clipped_pendulum] * 2)),
        lambda: AsyncVectorEnv([clipped_pendulum] * 2, context="spawn"),
        lambda: wrappers.vector.ClipAction(gymnasium.make_vec("Pendulum-v1", 2)),
    ],
)
def test_a_checked_environment_has_the_true_bounds(make):
    assert check(EnvRecipe(EnvMaker(make, max_episode_steps=5))).facts.action_space == Box.of(-2, 2, [1])
