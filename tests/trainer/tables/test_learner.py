import contextlib

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.toy_text import CliffWalkingEnv

from actserve_evaluation.environments.making import EnvMaker
from actserve_policy import InvalidInput, load
from actserve_trainer import train
from actserve_trainer.envs.task import Task
from actserve_trainer.tables.exact import best_possible_return
from actserve_trainer.tables.learner import TableLearner
from actserve_trainer.tables.settings import TableSettings
from actserve_trainer.tables.transitions import transitions_of

RULES = ["sarsa", "expected-sarsa", "q-learning"]


class Treadmill(gymnasium.Env):
    """One state, and a reward of 1 for every step. It never terminates."""

    observation_space = action_space = spaces.Discrete(1)
    P = ((((1.0, 0, 1.0, False),),),)
    initial_state_distrib = (1.0,)

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 1.0, False, False, {}


class Auction(gymnasium.Env):
    """Bids run from 5 to 7, and the highest allowed one pays best. A forbidden bid is an error."""

    observation_space = spaces.Tuple((spaces.Discrete(2, start=-1), spaces.MultiDiscrete([2, 3])))
    action_space = spaces.Discrete(3, start=5)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.lot = int(self.np_random.integers(-1, 1)), self.np_random.integers([2, 3])
        return self.lot, {}

    def action_masks(self):
        return np.arange(3) <= self.lot[1][1]

    def step(self, action):
        assert self.action_masks()[action - 5]
        return self.lot, float(action), True, False, {}


class KindCliff(CliffWalkingEnv):
    def step(self, action):
        state, _, *rest = super().step(action)
        return state, -1, *rest


def tables_after(rule, env, limit=None, **settings):
    with contextlib.closing(
        TableLearner(rule, Task.inspect(EnvMaker(env, {}, limit)), TableSettings(**settings))
    ) as learner:
        while learner.progress < 1:
            learner.advance(1)
        return learner.state()["q"]


@pytest.mark.parametrize("engine", ["table", "gymnasium"])
@pytest.mark.parametrize("rule", RULES)
def test_a_time_limit_still_bootstraps(rule, engine):
    q = tables_after(rule, Treadmill, 3, engine=engine, episodes=300, discount=0.5, final_learning_rate=0.1)
    assert q.item() == pytest.approx(2)


@pytest.mark.parametrize("rule", RULES)
def test_masks_and_compound_observations_are_learnt_and_served(rule, tmp_path):
    train(rule, Auction, name="auction", models=tmp_path, episodes=3000, evaluations=2)
    policy = load(tmp_path / "auction")
    for limit in range(3):
        assert policy.predict((-1, [1, limit]), np.arange(3) <= limit).action == 5 + limit
    assert policy.manifest.observation_ranges["observation[1]"].high == [1, 2]
    with pytest.raises(InvalidInput, match="trained with masks"):
        policy.predict((0, [0, 0]))


@pytest.mark.parametrize("engine", ["table", "gymnasium"])
def test_both_engines_learn_the_values_worked_out_by_hand(engine):
    """Beside the goal, every action but Left slips into it a third of the time, so V = 1/3 + 2/3 γ V = 1/2."""

    def lake():
        return gymnasium.make("FrozenLake-v1", desc=["SG"])

    q = tables_after(
        "q-learning", lake, engine=engine, episodes=10_000, discount=0.5, epsilon_end=1, learning_rate=1e-3
    )
    assert q[0, :4] == pytest.approx([0.25, 0.5, 0.5, 0.5], abs=0.04)


def test_a_learner_does_not_depend_on_how_many_others_there_are():
    one, three = (tables_after("sarsa", "FrozenLake-v1", episodes=2000, learners=count) for count in (1, 3))
    assert np.array_equal(one[0], three[0])
    assert not np.array_equal(three[0], three[1])


@pytest.mark.parametrize(
    "maker",
    [
        EnvMaker(KindCliff),
        EnvMaker(lambda: gymnasium.wrappers.TransformReward(gymnasium.make("CliffWalking-v1"), abs)),
        EnvMaker("Taxi-v4", {"fickle_passenger": True}),
        EnvMaker(Treadmill),
    ],
)
def test_a_table_that_may_not_be_the_whole_task_is_not_used(maker):
    assert transitions_of(Task.inspect(maker), "auto") is None


@pytest.mark.parametrize(
    ("env", "limit", "best"),
    [
        ("CliffWalking-v1", 200, -13),
        ("CliffWalkingSlippery-v1", 200, -64.70),
        ("Taxi-v4", None, 7.93),
        ("FrozenLake-v1", None, 0.744),
        ("FrozenLake8x8-v1", None, 0.913),
    ],
)
def test_the_best_possible_return(env, limit, best):
    task = Task.inspect(EnvMaker(env, {}, limit))
    assert best_possible_return(transitions_of(task, "auto"), task.spec.max_episode_steps) == pytest.approx(
        best, rel=1e-3
    )


def test_the_exact_return_is_what_gymnasium_gives_and_the_best_learner_is_published(tmp_path):
    result = train("sarsa", "FrozenLake-v1", models=tmp_path, episodes=3000, learners=6, score_episodes=2000)
    returns = result.findings.learner_returns
    assert len(returns) == 6
    assert result.findings.exact_return == max(returns) > min(returns)
    assert result.score.mean_return == pytest.approx(result.findings.exact_return, abs=0.035)


def test_taxi_is_solved_with_its_masks(tmp_path):
    assert train("sarsa", "Taxi-v4", models=tmp_path).findings.exact_return >= 7.85


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {}, "sarsa does not fit CartPole-v1: a Q-table needs discrete observations.*Use a2c"),
        ("Pendulum-v1", {}, "needs Discrete actions"),
        ("Blackjack-v1", {"engine": "table"}, "the table engine needs"),
        ("Blackjack-v1", {"device": "cuda"}, "only a transition table runs on a GPU"),
        ("FrozenLake-v1", {"env_kwargs": {"map_name": None}}, "two instances of FrozenLake-v1 differ"),
        ("Taxi-v4", {"learners": 10**6}, "limit of 5 GiB"),
    ],
)
def test_what_a_table_cannot_do_is_refused_before_anything_is_written(tmp_path, env, settings, message):
    with pytest.raises(InvalidInput, match=message):
        train("sarsa", env, models=tmp_path / "models", **settings)
    assert not (tmp_path / "models").exists()
