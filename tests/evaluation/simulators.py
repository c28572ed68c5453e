"""Environments with the habits that real ones have. Worker processes import this file, so it imports little."""

import collections
import os
import random
import signal
import sys
import time
import types
from pathlib import Path
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

FILE = __file__


class Walk(gymnasium.Env):
    """Well behaved. Action 1 moves towards cell 5 four times in five, and each step costs 1, for at most 12 steps."""

    observation_space = spaces.Discrete(6)
    action_space = spaces.Discrete(2)

    def __init__(self, wait=0.0):
        self.wait = wait
        self.world = {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seed = seed
        self.steps = 0
        self.world["cell"] = 0
        return 0, {}

    def chance(self):
        return self.np_random.random()

    def step(self, action):
        time.sleep(self.wait) if self.wait else None
        self.steps += 1
        cell = self.world["cell"] = min(5, self.world["cell"] + int(action == 1 and self.chance() < 0.8))
        return cell, -1.0, cell == 5, self.steps == 12, {"cell": cell, "stock": {"moved": action}}


class SharedWorld(Walk):
    WORLD: ClassVar = {}

    def __init__(self):
        self.wait = 0
        self.world = self.WORLD


class SharedArray(Walk):
    """Every instance writes its observation into one array."""

    observation_space = spaces.MultiDiscrete([6])
    SHOWN = np.zeros(1, int)

    def reset(self, **options):
        self.SHOWN[0], info = super().reset(**options)
        return self.SHOWN, info

    def step(self, action):
        self.SHOWN[0], *rest = super().step(action)
        return self.SHOWN, *rest


class OnePerProcess(Walk):
    open = False

    def __init__(self):
        if OnePerProcess.open:
            raise RuntimeError("the simulator is in use")
        OnePerProcess.open = True
        super().__init__()

    def close(self):
        OnePerProcess.open = False


class Licensed(Walk):
    """Holds one of so many lock files while it is open, and notes the most that were ever held."""

    def __init__(self, folder, seats=1, wait=0.0):
        super().__init__(wait)
        for number in range(seats):
            self.seat = Path(folder, f"seat-{number}")
            try:
                self.seat.touch(exist_ok=False)
            except FileExistsError:
                continue
            Path(folder, f"used-{number}").touch()
            return
        raise RuntimeError("no licence is free")

    def close(self):
        self.seat.unlink()


class GlobalNumpy(Walk):
    def chance(self):
        return np.random.random()


class GlobalRandom(Walk):
    def chance(self):
        return random.random()


class OwnGenerator(Walk):
    def __init__(self, own_seed=42):
        super().__init__()
        self.rng = random.Random(own_seed)

    def chance(self):
        return self.rng.random()


class RareAccident(Walk):
    """One episode in 200 costs 100 more, by a generator that no short trial is likely to give away."""

    def __init__(self):
        super().__init__()
        self.luck = np.random.default_rng(7)

    def step(self, action):
        cell, reward, *rest = super().step(action)
        return cell, reward - 100 * (self.steps == 1 and self.luck.random() < 0.005), *rest


class Prize(Walk):
    """Reaching the end without a wasted step, as random play hardly does, wins a prize from a simulator's generator."""

    def __init__(self):
        super().__init__()
        self.simulator = types.SimpleNamespace(parts={"lottery": np.random.default_rng(7)})

    def step(self, action):
        cell, _, ended, *rest = super().step(action)
        self.wasted = action == 0 or (self.steps > 1 and self.wasted)
        return cell, self.simulator.parts["lottery"].random() if ended and not self.wasted else 0, ended, *rest


class Diary(Walk):
    """Goes through recorded days, of which every second one is harder."""

    day = 0

    def reset(self, **options):
        self.day += 1
        return super().reset(**options)

    def step(self, action):
        cell, reward, *rest = super().step(action)
        return cell, reward * (1 + self.day % 2), *rest


class RandomCosts(Walk):
    def __init__(self):
        super().__init__()
        self.cost = np.random.random()

    def step(self, action):
        cell, _, *rest = super().step(action)
        return cell, -self.cost, *rest


class Wanders(Walk):
    """Works in a folder of its own, and reads a file there at every step."""

    def __init__(self):
        super().__init__()
        Path("simulator").mkdir(exist_ok=True)
        os.chdir("simulator")
        Path("model.dat").touch()

    def step(self, action):
        Path("model.dat").read_bytes()
        return super().step(action)


class Fragile(Walk):
    """Goes wrong once the file `trigger` exists, in an episode that is not the check's."""

    metadata: ClassVar = {"step_timeout": 1}

    def __init__(self, how, trigger, wait=0.001):
        super().__init__(wait)
        self.how = how
        self.trigger = Path(trigger)

    def step(self, action):
        if not 1_069_999_999 <= self.seed < 2**30 and self.trigger.exists():
            match self.how:
                case "crash":
                    os.kill(os.getpid(), signal.SIGKILL)
                case "hang":
                    time.sleep(60)
                case "exit":
                    sys.exit(0)
                case "pipe":
                    raise BrokenPipeError(32, "Broken pipe")
        return super().step(action)


class RunningMean(gymnasium.RewardWrapper):
    count = total = 0

    def reward(self, reward):
        self.count = self.count + 1
        self.total = self.total + reward
        return reward / (1 + abs(self.total) / 100)


def own_normalizer():
    return wrappers.RecordEpisodeStatistics(RunningMean(Walk()))


def normalized_rewards():
    return wrappers.ClipReward(wrappers.NormalizeReward(Walk()), -0.5, 0.5)


class Prices(gymnasium.Env):
    """Four offers of about 1,000. Taking one below that, or leaving one above, pays 1."""

    observation_space = spaces.Box(0, 2000, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 4
        return self.offer(), {}

    def offer(self):
        self.price = self.np_random.uniform(950, 1050)
        return np.float32([self.price])

    def step(self, action):
        reward = float(action == (self.price < 1000))
        self.left = self.left - 1
        return self.offer(), reward, not self.left, False, {}


def normalized_prices(frozen=False):
    """The usual stack of wrappers for continuous control."""
    env = wrappers.NormalizeObservation(Prices())
    if frozen:
        env.obs_rms.mean = np.float32([1000])
        env.obs_rms.var = np.float32([900])
        env.update_running_mean = False
    env = wrappers.TransformObservation(env, lambda x: np.clip(x, -1, 1), env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda reward: np.clip(reward, -10, 10))


class Computing(Walk):
    def step(self, action):
        sum(range(100_000))
        return super().step(action)


class Recall(gymnasium.Env):
    """Shows 0 or 1, and then 2 for a few steps. The last action earns 1 if it is what was shown first."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        self.left = self.np_random.integers(2, 6)
        return self.cue, {}

    def step(self, action):
        self.left -= 1
        return 2, float(not self.left and action == self.cue), not self.left, False, {}


class Curriculum(Walk):
    """Steps cost more at each level. Whatever it goes `by`, it counts everything, as one would for a log."""

    steps_of_all = 0

    def __init__(self, by=None):
        super().__init__()
        self.by = by
        self.counts = types.SimpleNamespace(steps=0, episodes=0, wins=0)
        self.raised = 0
        self.wear = 0.0
        self.recent = collections.deque(maxlen=50)

    def reset(self, **options):
        self.counts.episodes += 1
        if self.by == "round numbers" and self.counts.episodes % 250_000 == 0:
            self.raised += 1
        if self.by == "recent wins" and sum(self.recent) == 50:
            self.raised += 1
        self.flawless = True
        return super().reset(**options)

    def step(self, action):
        cell, reward, terminated, *rest = super().step(action)
        Curriculum.steps_of_all += 1
        self.counts.steps += 1
        self.wear += 1e-7
        self.flawless &= action == 1
        if terminated and self.flawless:
            self.counts.wins += 1
            self.recent.append(1)
        levels = {
            "steps": self.counts.steps // 2000,
            "many steps": self.counts.steps // 5_000_000,
            "all steps": self.steps_of_all // 5_000_000,
            "wear": int(self.wear),
            "wins": self.counts.wins // 1000,
        }
        return cell, reward * (1 + levels.get(self.by, self.raised)), terminated, *rest


class CountingGlobalNumpy(Curriculum, GlobalNumpy):
    pass
