"""An `EnvBatch` of tensor environments. A rollout stays on the device, and a CUDA graph can hold it."""

import math

import torch
from torch import Tensor

from actserve_policy.spaces import MASK_ENTRY, flatten
from actserve_trainer.deep.agent import Agent
from actserve_trainer.deep.observations import Observations, Packer
from actserve_trainer.deep.rollout import Outcomes
from actserve_trainer.deep.snapshots import load, save
from actserve_trainer.envs.seeds import selection_seeds
from actserve_trainer.envs.task import Task
from actserve_trainer.envs.tensor_env import TensorEnv
from actserve_trainer.run.learner import Arrays
from actserve_trainer.settings.networks import DeepSettings


def masks_of(env: TensorEnv, state: Tensor) -> Tensor:
    masks = env.mask(state) if hasattr(env, "mask") else env.observe(state)[MASK_ENTRY]
    return (torch.cat(list(masks), 1) if isinstance(masks, tuple | list) else masks).bool()


class TensorBatch:
    engine = "the tensor environment"

    def __init__(
        self, env: TensorEnv, task: Task, settings: DeepSettings, pack: Packer, generator: torch.Generator
    ) -> None:
        self.size = settings.envs
        self._env, self._task, self._pack, self._generator = env, task, pack, generator
        self._steps, self._limit = settings.rollout_steps, task.spec.max_episode_steps
        self._state = env.reset(self.size, generator).clone(memory_format=torch.contiguous_format)
        self._columns = torch.arange(self.size, device=self._state.device)
        # The step of the coming rollout at which each episode will be cut off, and what a reset at step t sets that to.
        self._deadlines = torch.full_like(self._columns, self._limit - 1)
        clock = torch.arange(self._steps, device=self._state.device)
        self._clock = list(zip(clock, clock + self._limit, strict=True))
        self._by_state = (-1, *[1] * (self._state.ndim - 1))

    def _observe(self, state: Tensor) -> Observations:
        return self._pack(flatten(self._task.observation_space, self._env.observe(state)))

    def begin(self) -> None:
        self._starts = self._env.reset(self._steps * self.size, self._generator).chunk(self._steps)
        self._now, self._due = self._state, self._deadlines
        self._taken: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []

    def is_full(self) -> bool:
        return len(self._taken) == self._steps

    def observations(self) -> Observations:
        return self._observe(self._now)

    def masks(self) -> Tensor | None:
        return masks_of(self._env, self._now) if self._task.masked else None

    def step(self, actions: Tensor) -> None:
        (now, renewed), start = self._clock[len(self._taken)], self._starts[len(self._taken)]
        reached, rewards, terminated = self._env.step(self._now, actions, self._generator)
        ended = (self._due == now).logical_or_(terminated)
        self._due = torch.where(ended, renewed, self._due)
        self._now = torch.where(ended.view(self._by_state), start, reached)
        self._taken.append((rewards, terminated, ended, reached))

    def ended(self) -> Tensor:
        return self._taken[-1][2]

    def finish(self) -> Outcomes:
        rewards, terminated, ended, reached = map(torch.stack, zip(*self._taken, strict=True))
        # Listing the steps that were cut off would make the host wait. But each environment has at most this many.
        most = math.ceil(self._steps / self._limit)
        when = (ended & ~terminated).float().topk(most, 0).indices
        cut_steps = torch.add(self._columns, when, alpha=self.size).flatten()
        self._state.copy_(self._now)
        torch.sub(self._due, self._steps, out=self._deadlines)
        cut_observations = self._observe(reached.flatten(0, 1).index_select(0, cut_steps))
        return Outcomes(rewards.float(), terminated, ended, cut_steps, cut_observations)

    def greedy_return(self, agent: Agent, episodes: int) -> float:
        """For a task without masks: the mean over episodes that start alike in every call, apart from the batch's."""
        generator = torch.Generator(self._state.device).manual_seed(selection_seeds(1)[0])
        total = 0.0
        for done in range(0, episodes, 4096):
            state = self._env.reset(min(4096, episodes - done), generator)
            totals = state.new_zeros(len(state), dtype=torch.float64)
            over = torch.zeros_like(totals, dtype=torch.bool)
            carried = agent.initial_state(len(state))
            for step in range(self._limit):
                _, x, carried = agent.step(self._observe(state), carried)
                actions = agent.distribution.actions(agent.distribution.draw(agent.policy(x), None, None))
                state, rewards, terminated = self._env.step(state, actions, generator)
                totals += rewards.masked_fill(over, 0)
                over |= terminated
                if step % 16 == 15 and over.all():
                    break
            total += totals.sum().item()
        return total / episodes

    def _tensors(self) -> dict[str, Tensor]:
        return {"envs.state": self._state, "envs.deadlines": self._deadlines}

    def state(self) -> Arrays:
        return save(self._tensors())

    def restore(self, state: Arrays) -> None:
        load(self._tensors(), state)

    def resume(self) -> bool:
        return True
