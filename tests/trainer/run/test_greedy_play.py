"""What a run plays beside training, and what it then says of its policy."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from actserve_evaluation.environments.recordings import FIRST_SEED
from actserve_policy import Store
from actserve_policy.errors import BrokenBundle
from actserve_trainer import train
from actserve_trainer.run.greedy_play import lack_of_progress

SMALL = {"envs": 4, "rollout_steps": 10, "hidden": (4,)}


class Lever(gymnasium.Env):
    """Each step pays `wage`, and `bonus` more for action 1."""

    observation_space = spaces.Discrete(1)
    action_space = spaces.Discrete(2)
    steps_beside_training = 0

    def __init__(self, length=20, wage=0.0, bonus=1.0):
        self.length = length
        self.wage = wage
        self.bonus = bonus

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return 0, {}

    def step(self, action):
        self.age += 1
        Lever.steps_beside_training += 10**9 <= self.np_random_seed < FIRST_SEED - 1
        info = {"is_success": self.age == self.length, "gears": {"worn": np.float32(2)}, "note": "", "rate": np.nan}
        return 0, self.wage + self.bonus * action, self.age == self.length, False, info


@pytest.mark.parametrize("limit", [20, None])
def test_evaluations_and_the_score_take_about_as_many_steps_as_training_at_most(limit, tmp_path):
    Lever.steps_beside_training = 0
    result = train("a2c", Lever, models=tmp_path, steps=1000, max_episode_steps=limit, **SMALL)
    assert result.evaluation_steps == Lever.steps_beside_training <= 1000 + 3 * 20
    assert result.score.episodes >= 10
    assert 3 < len(result.history.evaluation.steps) < 25
    assert result.history.evaluation.steps[-1] == result.steps == 1000


@pytest.mark.parametrize(
    ("asked", "evaluated_at"), [({}, [280, 560, 800]), ({"evaluations": 5}, [*range(160, 801, 160)])]
)
def test_a_short_run_in_a_tensor_environment_is_evaluated_less_often(asked, evaluated_at, tmp_path):
    """Pendulum's limit is 200 steps, and a third of that in four environments is 266."""
    result = train("a2c", "Pendulum-v1", models=tmp_path, steps=800, **asked, **SMALL)
    assert list(result.history.evaluation.steps) == evaluated_at


def test_episodes_that_are_asked_for_are_played(tmp_path):
    asked = {"evaluations": 5, "eval_episodes": 8, "score_episodes": 30}
    result = train("a2c", Lever, models=tmp_path, steps=200, **asked, **SMALL)
    assert (len(result.history.evaluation.steps), result.score.episodes) == (5, 30)
    assert result.evaluation_steps >= (5 * 8 + 30) * 20


@pytest.mark.parametrize(
    ("rewards", "cause"),
    [({"bonus": 0}, "Every return was 0"), ({"bonus": 0, "wage": 1}, "check that actions affect"), ({}, None)],
)
def test_a_run_that_learnt_nothing_says_so(rewards, cause, tmp_path):
    warning = train("sarsa", Lever, models=tmp_path, episodes=100, env_kwargs=rewards).warning
    assert warning is None if cause is None else cause in warning


def test_a_gain_within_the_noise_is_no_progress():
    untrained = np.array([0.0, 10, 0, 10])
    assert "6 against 5, over 4 episodes. It may need more" in lack_of_progress(
        np.array([9.0, 3, 9, 3]), untrained, [1]
    )
    assert lack_of_progress(untrained + 1, untrained, [1]) is None


def test_tensorboard_gets_the_numbers_of_episodes_last_infos(tmp_path):
    result = train("a2c", Lever, models=tmp_path, steps=160, **SMALL)
    events = EventAccumulator(str(result.run_folder)).Reload()
    logged = {tag: events.Scalars(tag) for tag in events.Tags()["scalars"] if tag.startswith("info/")}
    assert {tag: [(point.step, point.value) for point in points] for tag, points in logged.items()} == {
        "info/is_success": [(80, 1), (160, 1)],
        "info/gears.worn": [(80, 2), (160, 2)],
    }


def test_a_value_is_checked_in_the_unit_of_the_rewards_that_it_met(tmp_path):
    """A value near 0 among rewards of a million is mostly rounding, which no export repeats."""
    result = train("a2c", Lever, models=tmp_path, steps=160, env_kwargs={"bonus": -1e6}, **SMALL)
    bundle = Store(tmp_path).bundle(result.name, 1)
    unit = bundle.manifest.value_unit
    assert 1e6 < unit < 1e7
    value = bundle.manifest.probes[0].outputs["value"]
    value[0] += 1e-4 * (abs(value[0]) + unit / 2)
    bundle.open(result.name, 1)
    value[0] += 2e-4 * (abs(value[0]) + unit)
    with pytest.raises(BrokenBundle, match="value of probe 0"):
        bundle.open(result.name, 1)
