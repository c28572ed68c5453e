"""What algorithms with a replay buffer share. A step is remembered once, and learnt from many times."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from actserve_policy.errors import InvalidInput
from actserve_trainer.algorithms.algorithm import Algorithm, Setup
from actserve_trainer.algorithms.needs import Needs
from actserve_trainer.data.hindsight import HindsightBuffer
from actserve_trainer.data.replay import ReplayBuffer
from actserve_trainer.data.trajectory import Trajectory, flat
from actserve_trainer.envs.goals import Goals
from actserve_trainer.settings.sac import OffPolicySettings

_FIRST_STEPS_OF_A_SLOT = 10


class OffPolicy(Algorithm):
    needs = Needs(probabilities=False, fresh=False)

    def __init__(self, setup: Setup, settings: OffPolicySettings) -> None:
        super().__init__()
        self.generator = torch.Generator(setup.generator.device).manual_seed(setup.generator.initial_seed() + 1)
        """A generator of its own, since the run's is used for exploring in another thread."""
        self.source = setup.source
        self.is_inherited = settings.start_from is not None
        """Whether the policy began as an earlier version's."""
        self.critic_steps = nn.Buffer(torch.zeros((), dtype=torch.int64))
        """Gradient steps so far, which `replay` counts."""
        self._critic_warm_up = settings.warm_up
        self._first_steps = max(settings.warm_up, _FIRST_STEPS_OF_A_SLOT * setup.slots)
        if setup.source == "fixed log":
            self._first_steps = 1
        sizes: dict[str, Any] = {
            "slots": setup.slots,
            "frames": settings.frames,
            "megabytes": settings.buffer_megabytes,
            "device": setup.device,
        }
        if settings.her:
            if setup.task is None:
                raise InvalidInput("`her=True` needs an environment, to ask for the rewards of other goals")
            self.buffer: ReplayBuffer = HindsightBuffer(setup.spaces, Goals(setup.task), self.generator, **sizes)
        else:
            self.buffer = ReplayBuffer(setup.spaces, **sizes)
        self.steps_remembered = self.buffer.capacity

    @abstractmethod
    def replay(self, steps: int, progress: Tensor, critics_only: bool = False) -> dict[str, Tensor]:
        """Learns from the buffer, as much as so many new steps call for. The rules of `update` hold.

        It needs no trajectory, so a run can collect the next one meanwhile.
        """

    @abstractmethod
    def steps_of_a_fixed_log(self, steps: int, passes: float | None) -> int:
        """How many steps to `replay` in all, for a log of this many."""

    @property
    def is_warm(self) -> bool:
        """Whether the policy learns too. An inherited policy first waits for its new critics."""
        return self._has_enough and not (self.is_inherited and int(self.critic_steps) < self._critic_warm_up)

    def learn(self, steps: int, progress: Tensor) -> dict[str, Tensor]:
        return self.replay(steps, progress, critics_only=not self.is_warm) if self._has_enough else {}

    def update(self, data: Trajectory, progress: Tensor) -> dict[str, Tensor]:
        return self.learn(data.rewards.numel(), progress)

    def remember(self, data: Trajectory) -> None:
        self.take(data, is_log=not len(self.buffer.latest))

    def keep(self, log: Iterable[Trajectory]) -> None:
        """Takes a log to learn from beside a simulator. Half of each batch comes from it (Ball et al., 2023)."""
        for data in log:
            self.take(data, is_log=True)
        self.buffer.pin()

    def take(self, data: Trajectory, is_log: bool) -> None:
        self.buffer.add(data, is_log)
        observations = flat(data.observations)
        self.policy.preprocessor.observe(observations)
        if isinstance(self.buffer, HindsightBuffer):  # or a goal that never varies would be normalised away
            goals = self.buffer.goals
            observations[goals.desired] = observations[goals.achieved]
            self.policy.preprocessor.observe(observations)

    def forget_open_episodes(self) -> None:
        self.buffer.forget_open_episodes()

    @property
    def _has_enough(self) -> bool:
        return int(self.buffer.count - self.buffer.pinned) >= self._first_steps
