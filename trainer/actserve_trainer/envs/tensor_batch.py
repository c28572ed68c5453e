"""An `EnvBatch` of tensor environments. It stays on the device, and a CUDA graph can hold it."""

from typing import Any

import torch
from torch import Tensor

from actserve_policy.spaces import MASK_ENTRY, Dict, Space, Tuple, flatten, mask_size, unflatten
from actserve_trainer.data.snapshots import load, save
from actserve_trainer.data.trajectory import Leaves
from actserve_trainer.envs.batch import EnvBatch, Observed, TimeStep
from actserve_trainer.envs.seeds import selection_seeds
from actserve_trainer.envs.task import Task
from actserve_trainer.envs.tensor_env import TensorEnv
from actserve_trainer.envs.tensor_episodes import GreedyEpisodes
from actserve_trainer.networks.policy import PolicyNetwork
from actserve_trainer.run.learner import Arrays

_EPISODES_AT_ONCE = 4096


def masks_of(env: TensorEnv, state: Tensor, actions: Space) -> Tensor:
    masks = env.mask(state) if hasattr(env, "mask") else env.observe(state)[MASK_ENTRY]
    return _flat_masks(actions, masks, state)


def _flat_masks(space: Space, masks: Any, state: Tensor) -> Tensor:
    """As `flat_mask`, for tensors on the state's device."""
    if masks is None:
        return state.new_ones(len(state), mask_size(space), dtype=torch.bool)
    if isinstance(masks, Tensor):
        return masks.bool()
    if isinstance(space, Dict) and isinstance(masks, dict):
        masks = [_flat_masks(entry, masks.get(name), state) for name, entry in space.entries.items()]
    elif isinstance(space, Tuple) and len(masks) == len(space.items):
        masks = [_flat_masks(item, part, state) for item, part in zip(space.items, masks, strict=True)]
    return torch.cat(list(masks), 1).bool()


class TensorBatch(EnvBatch):
    engine = "the tensor environment"
    step_limit: int
    _states: Tensor
    _deadlines: Tensor
    _taken: int
    """Steps since the mark."""

    def __init__(self, env: TensorEnv, task: Task, size: int, rollout_steps: int, generator: torch.Generator) -> None:
        self.size = size
        self.step_limit = task.spec.max_episode_steps
        self._env = env
        self._task = task
        self._rollout_steps = rollout_steps
        self._generator = generator
        self._greedy_generator = torch.Generator(generator.device)
        self._players: dict[int, GreedyEpisodes] = {}

    def reset(self, seed: int) -> None:
        """The generator has the run's seed already."""
        self._marked_states = self._env.reset(self.size, self._generator).clone(memory_format=torch.contiguous_format)
        device = self._marked_states.device
        # The step of the coming rollout that will truncate each episode, and what a reset at each step sets that to.
        self._marked_deadlines = torch.full((self.size,), self.step_limit - 1, device=device)
        clock = torch.arange(self._rollout_steps, device=device)
        self._clock = list(zip(clock, clock + self.step_limit, strict=True))
        self.rewind()

    def observe(self) -> Observed:
        return self._observed(self._states)

    def step(self, actions: Leaves) -> TimeStep:
        if not self._taken:  # one call for a whole rollout's resets is cheaper than one for each step
            self._starts = self._env.reset(self._rollout_steps * self.size, self._generator).chunk(self._rollout_steps)
        now, renewed_deadline = self._clock[self._taken]
        starts = self._starts[self._taken]
        step, self._states, self._deadlines = self.transition(
            self._states, self._deadlines, actions, starts, now, renewed_deadline
        )
        self._taken += 1
        return step

    def transition(
        self, states: Tensor, deadlines: Tensor, actions: Leaves, starts: Tensor, now: Tensor, renewed_deadline: Tensor
    ) -> tuple[TimeStep, Tensor, Tensor]:
        """A step, and the states and deadlines after any resets. It changes nothing, so it can be compiled."""
        action = unflatten(self._task.action_space, iter(actions))
        reached, rewards, terminated = self._env.step(states, action, self._generator)
        truncated = deadlines == now
        ended = truncated | terminated
        states = torch.where(ended.view(-1, *[1] * (reached.ndim - 1)), starts, reached)
        deadlines = torch.where(ended, renewed_deadline, deadlines)
        return TimeStep(rewards, terminated, truncated, *self._observed(reached)), states, deadlines

    def mark(self) -> None:
        self._marked_states.copy_(self._states)
        torch.sub(self._deadlines, self._taken, out=self._marked_deadlines)
        self.rewind()

    def rewind(self) -> bool:
        self._states = self._marked_states
        self._deadlines = self._marked_deadlines
        self._taken = 0
        return True

    def state(self) -> Arrays:
        return save(self._tensors())

    def restore(self, state: Arrays) -> None:
        load(self._tensors(), state)

    def greedy_returns(self, policy: PolicyNetwork, episodes: int, graphed: bool) -> Tensor:
        """The returns of episodes whose starts are the same in every call. Always pass the same `policy` object."""
        counts = [min(_EPISODES_AT_ONCE, episodes - done) for done in range(0, episodes, _EPISODES_AT_ONCE)]
        for count in set(counts) - self._players.keys():
            self._players[count] = GreedyEpisodes(
                self._env,
                self._observed,
                policy,
                count=count,
                step_limit=self.step_limit,
                generator=self._greedy_generator,
                graphed=graphed,
            )
        self._greedy_generator.manual_seed(selection_seeds(1)[0])
        return torch.cat([self._players[count].returns() for count in counts])

    def _observed(self, states: Tensor) -> Observed:
        masks = masks_of(self._env, states, self._task.action_space) if self._task.masked else None
        return Observed(self._leaves(states), masks)

    def _leaves(self, states: Tensor) -> Leaves:
        return flatten(self._task.observation_space, self._env.observe(states))

    def _tensors(self) -> dict[str, Tensor]:
        return {"envs.state": self._marked_states, "envs.deadlines": self._marked_deadlines}
