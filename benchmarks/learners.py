"""Our deep learner and Stable-Baselines3's behind one interface, to be timed side by side."""

import math
import time

import gymnasium
import numpy as np

from actserve_trainer.catalogue import algorithm_named
from actserve_trainer.envs.task import Task
from actserve_trainer.run.scoring import greedy_actor
from actserve_trainer.settings.resolving import resolve_settings


class Ours:
    def __init__(self, algorithm, env, seed=0, **given):
        self.settings = resolve_settings(algorithm, env, {"seed": seed, "device": "cpu"} | given)
        self.task = Task.inspect(self.settings.env_maker(env))
        self.learner = algorithm_named(algorithm).learner(self.task, self.settings)

    @property
    def steps(self):
        return self.learner.steps

    def train_to(self, steps):
        until = min(1, steps / self.settings.steps)
        while self.learner.progress < until:
            self.learner.advance(until)

    def actor(self):
        outputs = self.learner.outputs(self.learner.parameters())
        described = self.task.describe("", self.learner.output, None)
        return greedy_actor(described.model_copy(update={"state": self.learner.state_tensors}), outputs)


class Theirs:
    def __init__(self, algorithm, policy, env, seed, envs, normalize=False, **options):
        from stable_baselines3.common.env_util import make_vec_env
        from stable_baselines3.common.vec_env import VecNormalize

        # Given an id, this asks for rgb_array, and LunarLander then simulates exhaust particles.
        vector = make_vec_env(lambda: gymnasium.make(env, disable_env_checker=True), envs, seed)
        boxed = isinstance(vector.observation_space, gymnasium.spaces.Box)
        self.normalizer = VecNormalize(vector, norm_obs=boxed, gamma=options.get("gamma", 0.99)) if normalize else None
        self.model = algorithm(policy, self.normalizer or vector, seed=seed, device="cpu", **options)

    @property
    def steps(self):
        return self.model.num_timesteps

    def train_to(self, steps):
        self.model.learn(steps - self.steps, reset_num_timesteps=False)

    def actor(self):
        seen = self.normalizer.normalize_obs if self.normalizer else lambda observations: observations
        shape = getattr(self.model.policy, "lstm_hidden_state_shape", None)
        by_slot = [np.zeros((shape[0], 256, shape[2]), np.float32) for _ in "hc"] if shape else []

        def act(batch):
            state = tuple(part[:, batch.slots] for part in by_slot) or None
            actions, state = self.model.predict(seen(batch.observations), state, batch.steps == 0, deterministic=True)
            for held, part in zip(by_slot, state or (), strict=True):
                held[:, batch.slots] = part
            return actions

        return act


def timed(side, steps):
    began = time.perf_counter()
    side.train_to(steps)
    return time.perf_counter() - began


def seconds_to_threshold(side, player, threshold, every, budget, patience=math.inf):
    """Training time until 20 greedy episodes on gymnasium's environment first average the threshold."""
    seconds = 0
    while side.steps < budget and seconds < patience:
        seconds += timed(side, side.steps + every)
        if player.returns(side.actor(), range(20)).mean() >= threshold:
            return seconds
    return math.inf
