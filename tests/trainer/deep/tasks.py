"""Small made-up tasks whose answers are known, and short ways to train on them."""

import contextlib

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from actserve_evaluation.environments.making import EnvMaker
from actserve_trainer.catalogue import algorithm_named
from actserve_trainer.envs.task import Task
from tests.commands import ROOT

SHOP = f"{ROOT}/examples/own_environment/shop.py:Shop"
TENSOR_SHOP = f"{ROOT}/examples/tensor_shop.py:TensorShop"


@contextlib.contextmanager
def learning(env, algorithm="a2c", **given):
    entry = algorithm_named(algorithm)
    settings = entry.settings(**{"device": "cpu"} | given)
    task = Task.inspect(
        EnvMaker(env, settings.env_kwargs, settings.max_episode_steps), settings.masks, settings.concurrency
    )
    with contextlib.closing(entry.learner(task, settings)) as learner:
        yield learner


def advance(learner, until=1):
    """The returns of the training episodes on the way."""
    returns = []
    while learner.progress < until:
        returns += learner.advance(until).returns.tolist()
    return returns


def collected(learner):
    """The next rollout, as a trajectory and as a batch."""
    data = learner.collector.next(learner.policy)
    return data, learner.policy.prepare(data)[0]


class Tolls(gymnasium.Env):
    """Five gates, each with four lanes of which some are shut. Lorries pay double in the first two.

    The best policy takes the cheapest open lane.
    """

    observation_space = spaces.Dict(
        {
            "prices": spaces.Box(100, 900, (4,)),
            "vehicle": spaces.Discrete(2, start=7),
            "action_mask": spaces.MultiBinary(4),
        }
    )
    action_space = spaces.Discrete(4, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.gates = 0
        self.vehicle = int(self.np_random.integers(7, 9))
        return self._next_gate(), {}

    def _next_gate(self):
        draws = self.np_random.random(9)
        lanes = draws[:4] < 0.6
        lanes[int(draws[8] * 4)] = True
        prices = (100 + 800 * draws[4:8]).astype(np.float32)
        self.gate = {"prices": prices, "vehicle": self.vehicle, "action_mask": lanes.astype(np.int8)}
        return self.gate

    @staticmethod
    def costs(gate):
        return gate["prices"] * ((2, 2, 1, 1) if gate["vehicle"] == 8 else 1)

    def step(self, action):
        assert self.gate["action_mask"][action - 1], "the lane is shut"
        cost = self.costs(self.gate)[action - 1]
        self.gates += 1
        return self._next_gate(), -cost, self.gates == 5, False, {}

    @classmethod
    def best(cls, gate):
        return 1 + int(np.where(gate["action_mask"], cls.costs(gate), np.inf).argmin())


class Lock(gymnasium.Env):
    """Two dials must be set right three times running, by a key of three bits. Only the open lock pays, with 1."""

    observation_space = spaces.Tuple([spaces.Discrete(4), spaces.MultiBinary(3)])
    action_space = spaces.MultiDiscrete([2, 3], start=[0, -1])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.turn = 0
        self.right = True
        self.key = self.np_random.integers(2, size=3, dtype=np.int8)
        return (0, self.key), {}

    def step(self, action):
        self.right &= action.tolist() == self.best((self.turn, self.key)).tolist()
        self.turn += 1
        return (self.turn, self.key), float(self.right and self.turn == 3), self.turn == 3, False, {}

    @staticmethod
    def best(observation):
        turn, key = observation
        return np.array([key[turn], turn - 1])


class Tank(gymnasium.Env):
    """A tank loses 4 a step and a pump adds from 2 to 10. A step costs the distance from a level of 1,000.

    It never terminates. The best policy goes to that level as fast as the pump allows, and stays.
    """

    observation_space = spaces.Box(0, np.inf, (1,), np.float64)
    action_space = spaces.Box(2, 10, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = self.np_random.uniform(980, 1015)
        self.age = 0
        return np.array([self.level]), {}

    def step(self, action):
        assert action.dtype == np.float32
        assert 2 <= action[0] <= 10
        self.level += float(action[0]) - 4
        self.age += 1
        return np.array([self.level]), -abs(self.level - 1000), False, self.age == 20, {}

    @staticmethod
    def best(observation):
        return np.clip(1004 - observation, 2, 10).astype(np.float32)


class Cue(gymnasium.Env):
    """Shows one of two cues and then nothing, and pays 1 for naming the cue after `delay` steps."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)

    def __init__(self, delay=3):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        self.age = 0
        return self.cue + 1, {}

    def step(self, action):
        self.age += 1
        over = self.age > self.delay
        return 0, float(over and action == self.cue), over, False, {}


class Lamp(gymnasium.Env):
    """One corner of a picture is lit. Each step pays 1 for naming it."""

    observation_space = spaces.Box(0, 255, (20, 24, 3), np.uint8)
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.picture(), {}

    def step(self, action):
        reward = float(action == self.corner)
        return self.picture(), reward, False, False, {}

    def picture(self):
        self.corner = int(self.np_random.integers(4))
        pixels = np.zeros((20, 24, 3), np.uint8)
        pixels[self.corner // 2 * 8 :, self.corner % 2 * 10 :][:8, :10] = self.np_random.integers(100, 256, 3)
        return pixels


class Wages(gymnasium.Env):
    """Pays 1 on day 0 and `later` on every day after, and terminates after `days`, if that is given."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(2)

    def __init__(self, days=0, later=3.0):
        self.days = days
        self.later = later

    def reset(self, *, seed=None, options=None):
        self.day = 0
        return 0, {}

    def step(self, action):
        self.day += 1
        return 1, 1.0 if self.day == 1 else self.later, self.day == self.days, False, {}


class TensorWages:
    def __init__(self, device, days=0, later=3.0):
        self.device = device
        self.days = days
        self.later = later

    def reset(self, count, generator):
        return torch.zeros(count, dtype=torch.int64, device=self.device)

    def observe(self, state):
        return state.clamp(max=1)

    def step(self, state, action, generator):
        return state + 1, torch.where(state == 0, 1.0, self.later), state + 1 == self.days
