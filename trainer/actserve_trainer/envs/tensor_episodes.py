"""Whole episodes of greedy play in a tensor environment."""

from collections.abc import Callable

import torch
from torch import Tensor

from actserve_policy.spaces import unflatten
from actserve_trainer.envs.batch import Observed
from actserve_trainer.envs.tensor_env import TensorEnv
from actserve_trainer.networks.policy import PolicyNetwork
from actserve_trainer.run.cuda_graph import capture

_LONGEST_STRETCH = 32


class GreedyEpisodes:
    """Plays `count` episodes side by side, a stretch of steps at a time. On a GPU, a stretch is one CUDA graph."""

    def __init__(
        self,
        env: TensorEnv,
        observe: Callable[[Tensor], Observed],
        policy: PolicyNetwork,
        *,
        count: int,
        step_limit: int,
        generator: torch.Generator,
        graphed: bool,
    ) -> None:
        self._env = env
        self._observe = observe
        self._policy = policy
        self._generator = generator
        self._length = max(steps for steps in range(1, _LONGEST_STRETCH + 1) if step_limit % steps == 0)
        self._stretches = step_limit // self._length
        self._states = env.reset(count, generator).clone(memory_format=torch.contiguous_format)
        self._memory = policy.initial_state(count)
        self._returns = self._states.new_zeros(count, dtype=torch.float64)
        self._over = torch.zeros_like(self._returns, dtype=torch.bool)
        self._advance = capture(self._play_stretch, generator) if graphed else self._play_stretch

    def returns(self) -> Tensor:
        self._states.copy_(self._env.reset(len(self._states), self._generator))
        for held in self._returns, self._over, *self._memory.values():
            held.zero_()
        for _ in range(self._stretches):
            if self._advance():  # each look waits for the device
                break
        return self._returns.clone()

    def _play_stretch(self) -> Tensor:
        """Whether all episodes are over."""
        policy = self._policy
        states = self._states
        memory = self._memory
        for _ in range(self._length):
            actions, memory = policy.act(*self._observe(states), memory)
            action = unflatten(policy.heads.space, iter(policy.heads.clip(actions)))
            states, rewards, terminated = self._env.step(states, action, self._generator)
            self._returns += rewards.masked_fill(self._over, 0)
            self._over |= terminated
        self._states.copy_(states)
        for name, held in self._memory.items():
            held.copy_(memory[name])
        return self._over.all()
