"""One small task as a batched simulator of every kind, and tasks that show what a batch can get wrong.

All of them overwrite their arrays in each call. Those that stand in for Isaac Lab, mjlab and ManiSkill are written from
what the sources of those do; the real ones are not imported.
"""

from types import SimpleNamespace

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

START, RICH, POOR = range(3)


class Doors(gymnasium.Env):
    """Each episode is cut off after one step, and begins at the start or in one of two rooms.

    At the start, door 0 pays 0.2 and leads to the poor room. Door 1 pays nothing, and leads to the rich room, where
    every step pays 1. So door 1 is right, which only the observation after the time limit shows: both the step's own
    observation and the next episode's first make the doors look alike, but for the 0.2.
    """

    observation_space = Box(0, 1, (3,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.room = int(self.np_random.integers(3))
        return self.observation(), {}

    def step(self, action):
        reward = {START: 0.2 * (action == 0), RICH: 1.0, POOR: 0.0}[self.room]
        if self.room == START:
            self.room = RICH if action == 1 else POOR
        return self.observation(), float(reward), False, True, {}

    def observation(self):
        return np.eye(3, dtype=np.float32)[self.room]


class NumberedDoors(Doors):
    observation_space = Discrete(3)

    def observation(self):
        return self.room


class Fuse(gymnasium.Env):
    """Half of the episodes last 1 step, and half 19. Action 1 pays 1 a step, so it earns 10 on average."""

    observation_space = Box(0, 20, (1,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = int(self.np_random.choice([1, 19]))
        self.length = 0
        return np.array([self.left], np.float32), {}

    def step(self, action):
        self.left -= 1
        self.length += 1
        return np.array([self.left], np.float32), float(action), self.left == 0, False, {"length": self.length}


class Clock(gymnasium.Env):
    """Never ends. It shows its episode's steps so far, and pays 1 for each."""

    observation_space = Box(0, 10_000, (1,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.array([self.steps], np.float32), 1.0, False, False, {}


class Gates(gymnasium.Env):
    """One of three actions is allowed at a time, and another is an error. Episodes last 1 to 3 steps."""

    observation_space = Discrete(3)
    action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(1, 4)
        return self.draw()

    def step(self, action):
        assert action == self.open, "an action that the mask forbids"
        self.left -= 1
        observation, info = self.draw()
        return observation, 1.0, self.left == 0, False, info if self.left else {}

    def draw(self):
        self.open = int(self.np_random.integers(3))
        return 0, {"action_mask": np.arange(3) == self.open}


TASKS = {task.__name__: task for task in (Doors, NumberedDoors, Fuse, Clock, Gates)}


def _vector(task, slots, mode):
    return SyncVectorEnv([TASKS[task]] * slots, copy=False, autoreset_mode=mode)


def next_step(num_envs=16, task="Doors"):
    return _vector(task, num_envs, AutoresetMode.NEXT_STEP)


def same_step(num_envs=16, task="Doors"):
    return _vector(task, num_envs, AutoresetMode.SAME_STEP)


def disabled(num_envs=16, task="Doors"):
    return _vector(task, num_envs, AutoresetMode.DISABLED)


def sb3(num_envs=16, task="Doors"):
    from stable_baselines3.common.vec_env import DummyVecEnv

    return DummyVecEnv([TASKS[task]] * num_envs)


class _OnTensors:
    """Slots whose results are torch tensors, each written into the same memory every time."""

    def __init__(self, num_envs=16, task="Doors"):
        self.num_envs = num_envs
        self.slots = [TASKS[task]() for _ in range(num_envs)]
        self.single_observation_space = self.slots[0].observation_space
        self.single_action_space = self.slots[0].action_space
        self.seen = torch.zeros(num_envs, *self.single_observation_space.shape)
        self.rewards = torch.zeros(num_envs)
        self.terminated = torch.zeros(num_envs, dtype=torch.bool)
        self.truncated = torch.zeros(num_envs, dtype=torch.bool)

    def reset_slots(self, slots, seed=None):
        for slot in slots:
            self.seen[slot] = torch.as_tensor(self.slots[slot].reset(seed=None if seed is None else seed + slot)[0])

    def step_slots(self, actions):
        """Gives the slots whose episodes ended."""
        assert isinstance(actions, torch.Tensor)
        assert not torch.is_inference_mode_enabled()
        results = [slot.step(action)[:4] for slot, action in zip(self.slots, actions.tolist(), strict=True)]
        columns = zip(*results, strict=True)
        for tensor, column in zip((self.seen, self.rewards, self.terminated, self.truncated), columns, strict=True):
            tensor.copy_(torch.as_tensor(np.array(column)))
        actions.fill_(-1)
        return (self.terminated | self.truncated).nonzero().flatten().tolist()


class ManiSkill(_OnTensors, VectorEnv):
    """Its metadata names no reset mode."""

    auto_reset = True

    def reset(self, *, seed=None, options=None):
        self.reset_slots(range(self.num_envs), seed)
        return self.seen, {}

    def step(self, actions):
        info = {}
        if ended := self.step_slots(actions):
            info = {"final_observation": self.seen.clone(), "_final_observation": self.terminated | self.truncated}
            self.reset_slots(ended)
        return self.seen, self.rewards, self.terminated, self.truncated, info


class IsaacLab(_OnTensors, gymnasium.Env):
    """Observations come in groups. `extras` is one dict throughout, so its `final_obs` stays until the next reset."""

    def __init__(self, num_envs=16, task="Doors", compute_final_obs=True, auto_reset=True):
        super().__init__(num_envs, task)
        self.cfg = SimpleNamespace(compute_final_obs=compute_final_obs, auto_reset=auto_reset)
        self.single_observation_space = Dict(policy=self.single_observation_space)
        self.extras = {}

    def reset(self, seed=None, env_ids=None, options=None):
        self.reset_slots(range(self.num_envs) if env_ids is None else env_ids.tolist(), seed)
        return {"policy": self.seen}, self.extras

    def step(self, action):
        ended = self.step_slots(action)
        if ended and self.cfg.auto_reset:
            if self.cfg.compute_final_obs:
                self.extras["final_obs"] = {"policy": self.seen.clone()}
            self.reset_slots(ended)
        return {"policy": self.seen}, self.rewards, self.terminated, self.truncated, self.extras


def isaac_lab_by_default(num_envs=16, task="Doors"):
    """It loses the last observation."""
    return IsaacLab(num_envs, task, compute_final_obs=False)


def mjlab_without_resets(num_envs=16, task="Doors"):
    return IsaacLab(num_envs, task, compute_final_obs=False, auto_reset=False)


class Reach(gymnasium.Env):
    """Of the Isaac Lab kind, and quick with thousands of slots. It pays for an action near the `policy` group's value.

    It takes no seed, and pays `drift` more with every reset of the whole batch, as a curriculum might.
    """

    single_observation_space = Dict(policy=Box(-np.inf, np.inf, (1,)), critic=Box(-np.inf, np.inf, (2,)))
    single_action_space = Box(-np.inf, np.inf, (1,))
    device = "cpu"

    def __init__(self, num_envs=64, max_episode_length=5, drift=0.0):
        self.num_envs = num_envs
        self.max_episode_length = max_episode_length
        self.drift = drift
        self.bonus = 0.0
        self.calls = 0
        self.generator = torch.Generator().manual_seed(0)

    def reset(self, seed=None, options=None):
        self.bonus += self.drift
        self.episode_length_buf = torch.zeros(self.num_envs, dtype=torch.long)
        return self.observe(), {}

    def step(self, action):
        self.calls += 1
        rewards = self.bonus - (action - self.goal).square().sum(1)
        self.episode_length_buf += 1
        time_outs = self.episode_length_buf >= self.max_episode_length
        self.episode_length_buf[time_outs] = 0
        return self.observe(), rewards, torch.zeros_like(time_outs), time_outs, {"log": {"bonus": self.bonus}}

    def observe(self):
        self.goal = torch.rand(self.num_envs, 1, generator=self.generator) * 2 - 1
        return {"policy": self.goal, "critic": torch.cat([self.goal, self.episode_length_buf[:, None]], 1)}


WITH_LAST_OBSERVATIONS = [next_step, same_step, disabled, sb3, ManiSkill, IsaacLab, mjlab_without_resets]
ALL_KINDS = [*WITH_LAST_OBSERVATIONS, isaac_lab_by_default]
IN_NUMPY = [next_step, same_step, disabled, sb3]
