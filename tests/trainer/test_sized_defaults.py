"""Defaults that follow the number of environments, and the kind of simulator."""

import gymnasium
import numpy as np
import pytest

from actserve_policy.spaces import Box, Discrete
from actserve_trainer.settings.networks import BatchTraits
from actserve_trainer.settings.resolving import on_a_batch, on_an_ordinary_env, resolve_settings
from tests.trainer.deep.tasks import advance, learning


def updates(settings):
    return settings.steps / (settings.envs * settings.rollout_steps)


@pytest.mark.parametrize("algorithm", ["a2c", "ppo"])
def test_thousands_of_environments_still_get_hundreds_of_updates(algorithm):
    given = resolve_settings(algorithm, "CartPole-v1", {"envs": 4096})
    found = on_a_batch(
        resolve_settings(algorithm, "robots.py:make"), BatchTraits(4096, False, Discrete(3), Discrete(2))
    )
    for settings in given, found:
        assert (settings.envs, updates(settings)) == (4096, 300)
        assert settings.rollout_steps <= 32


def test_what_is_given_wins_over_those_defaults():
    given = {"envs": 4096, "steps": 10**6, "rollout_steps": 8, "epochs": 2, "hidden": (8,), "scale_actions": True}
    settings = on_a_batch(
        resolve_settings("ppo", "", given), BatchTraits(4096, True, Discrete(3), Box.of(-100, 100, (2,)))
    )
    assert settings.model_dump(include=set(given)) == given
    assert updates(resolve_settings("ppo", "", {"envs": 4096, "rollout_steps": 8})) == 300


def test_a_resumed_run_keeps_its_settings_whatever_a_batchs_defaults_are_now():
    began = resolve_settings("ppo", "").model_copy(update={"envs": 4096})
    assert (
        on_a_batch(type(began).model_validate(began.model_dump()), BatchTraits(4096, True, Discrete(3), Discrete(2)))
        == began
    )


@pytest.mark.parametrize(
    ("given", "initial_std", "rollout_steps"),
    [
        ({}, 0.5, 128),
        ({"steps": 2_000_000}, 1, 256),
        ({"steps": 50_000_000}, 1, 512),
        ({"steps": 5_000_000, "initial_std": 0.5, "rollout_steps": 128}, 0.5, 128),
        ({"steps": 5_000_000, "envs": 256}, 1, 32),
        ({"max_seconds": 60}, 0.5, 128),
    ],
)
def test_a_long_run_explores_for_longer(given, initial_std, rollout_steps):
    settings = on_an_ordinary_env(resolve_settings("ppo", "BipedalWalker-v3", given))
    assert (settings.initial_std, settings.rollout_steps) == (initial_std, rollout_steps)


@pytest.mark.parametrize(("low", "high", "scaled"), [(-100, 100, False), (0, 100, True), (-2, 2, True)])
def test_only_a_batchs_bounds_of_a_hundred_say_nothing_about_an_actions_size(low, high, scaled):
    assert (
        on_a_batch(
            resolve_settings("ppo", ""), BatchTraits(64, False, Discrete(3), Box.of(low, high, (2,)))
        ).scale_actions
        == scaled
    )


class Aim(gymnasium.Env):
    """The best action is 1.5."""

    observation_space = gymnasium.spaces.Discrete(1)

    def __init__(self, bound):
        self.action_space = gymnasium.spaces.Box(-float(bound), float(bound), (1,))

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, -abs(float(action[0]) - 1.5), True, False, {}


@pytest.mark.parametrize(("bound", "given"), [("inf", {}), ("100", {"scale_actions": False})])
def test_actions_with_no_real_bounds_are_explored_in_their_own_units(bound, given):
    small = {"steps": 4000, "rollout_steps": 2, "hidden": (8,), "learning_rate": 0.02}
    with learning(Aim, env_kwargs={"bound": bound}, **small | given) as learner:
        assert min(advance(learner)) > -3
    assert learner.outputs(learner.parameters())([np.zeros(1, np.int64)])["mean"] == pytest.approx(1.5, abs=0.1)
