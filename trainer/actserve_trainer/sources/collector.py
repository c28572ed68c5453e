"""Plays the policy in a batch of environments."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from actserve_trainer.data.episode_totals import EpisodeTotals
from actserve_trainer.data.trajectory import Leaves, State, Trajectory, flat, restarted, selected
from actserve_trainer.envs.batch import EnvBatch, Observed, TimeStep
from actserve_trainer.networks.policy import PolicyNetwork
from actserve_trainer.run.learner import Arrays
from actserve_trainer.settings.networks import NetworkSettings
from actserve_trainer.sources.source import Rollouts


def rollout_length(settings: NetworkSettings, slots: int) -> int:
    """With fewer slots than `envs`, each plays for longer, so that an update has as many steps."""
    sequences = math.ceil(settings.envs * settings.rollout_steps / (slots * settings.sequence_length))
    return sequences * settings.sequence_length


class Collector(Rollouts):
    """With a tensor environment it reads no tensor's value, so a CUDA graph can hold it."""

    def __init__(
        self,
        envs: EnvBatch,
        settings: NetworkSettings,
        first_state: State,
        generator: torch.Generator,
        acting: Callable[[], AbstractContextManager[None]],
        fixed_shapes: bool = False,
    ) -> None:
        """`acting` is the mode that torch plays in. With `fixed_shapes`, a CUDA graph can take the trajectories."""
        self.envs = envs
        self.engine = envs.engine
        self._carried = first_state
        """What the next rollout starts from."""
        self._settings = settings
        self._length = rollout_length(settings, envs.size)
        self.steps = self._length * envs.size
        self._totals = EpisodeTotals(envs.size).to(envs.observe().observations[0].device)
        self._generator = generator
        self._acting = acting
        self._fixed_shapes = fixed_shapes

    def next(self, policy: PolicyNetwork) -> Trajectory:
        """A rollout of `rollout_steps`, or of `envs` whole episodes that lie end to end in one slot."""
        seen: list[Observed] = []
        taken: list[Leaves] = []
        steps: list[TimeStep] = []
        state = self._carried
        episodes = 0
        whole_episodes = self._settings.whole_episodes
        heads = policy.heads
        with self._acting():
            for noise in self._noises(policy):
                observed = self.envs.observe()
                actions, state = policy.act(observed.observations, observed.masks, state, noise)
                step = self.envs.step(heads.clip(actions))
                seen.append(observed)
                taken.append(actions)
                steps.append(step)
                if state:
                    state = restarted(state, step.terminated | step.truncated)
                if whole_episodes:
                    episodes += bool(step.terminated | step.truncated)
                    if episodes == self._settings.envs:
                        break
                elif len(steps) == self._length:
                    break
        data = self._trajectory(seen, taken, steps)  # outside inference_mode: autograd rejects inference tensors
        self.envs.mark()
        self.steps = data.rewards.numel()
        for name, held in self._carried.items():
            held.copy_(state[name])
        return data

    def totals(self, data: Trajectory) -> dict[str, Tensor]:
        return self._totals.forward(data)

    def take_scalars(self) -> dict[str, float]:
        return self.envs.take_scalars()

    def rewind(self) -> bool:
        if self.envs.rewind():
            return True
        for held in self.tensors().values():
            held.zero_()
        return False

    def tensors(self) -> dict[str, Tensor]:
        return {f"carried.{name}": held for name, held in self._carried.items()} | {"open_episodes": self._totals.open}

    def state(self) -> Arrays:
        return self.envs.state()

    def restore(self, state: Arrays) -> None:
        self.envs.restore(state)

    def _noises(self, policy: PolicyNetwork) -> Iterator[Tensor]:
        """Exploration noise for one step after another, drawn `rollout_steps` at a time."""
        held = self._settings.held_noise_steps
        draws = math.ceil(self._settings.rollout_steps / held)
        while True:
            for noise in policy.heads.noise(policy.value_unit, draws, self.envs.size, self._generator).unbind():
                yield from [noise] * held

    def _trajectory(self, seen: list[Observed], taken: list[Leaves], steps: list[TimeStep]) -> Trajectory:
        masks = [observed.masks for observed in seen if observed.masks is not None]
        truncated = torch.stack([step.truncated for step in steps])
        final_indices = self._final_indices(truncated)
        return Trajectory(
            observations=_stacked([observed.observations for observed in seen]),
            masks=torch.stack(masks) if masks else None,
            actions=_stacked(taken),
            rewards=torch.stack([step.rewards for step in steps]).float(),
            terminated=torch.stack([step.terminated for step in steps]),
            truncated=truncated,
            valid=_stacked_if_given([step.valid for step in steps]),
            lost=_stacked_if_given([step.lost for step in steps]),
            final_indices=final_indices,
            final_observations=selected(flat(_stacked([step.final_observations for step in steps])), final_indices),
            first_state={name: held.clone() for name, held in self._carried.items()},
            final_masks=self._next_masks(masks, steps).index_select(0, final_indices) if masks else None,
        )

    def _next_masks(self, masks: list[Tensor], steps: list[TimeStep]) -> Tensor:
        """[T × N, ...]: those of the observations that the steps led to."""
        newest = self.envs.observe().masks
        assert newest is not None
        pairs = zip(masks, steps, strict=True)
        at_time_limits = torch.cat([own if step.final_masks is None else step.final_masks for own, step in pairs])
        truncated = torch.cat([step.truncated for step in steps])
        return torch.where(truncated[:, None], at_time_limits, torch.cat([*masks[1:], newest]))

    def _final_indices(self, truncated: Tensor) -> Tensor:
        if not self._fixed_shapes:
            is_final = truncated.clone()
            is_final[-1].fill_(True)
            return is_final.view(-1).nonzero().view(-1)
        length, slots = truncated.shape
        indices = torch.arange(length * slots, device=truncated.device).view(length, slots)
        if self.envs.step_limit is None:  # any step may be truncated
            return indices.flatten()
        # Listing the truncated steps would wait for the device. But each slot has at most this many.
        most = math.ceil((length - 1) / self.envs.step_limit)
        times = truncated[:-1].float().topk(most, 0).indices
        return torch.cat([indices.gather(0, times).flatten(), indices[-1]])


def _stacked_if_given(steps: Sequence[Tensor | None]) -> Tensor | None:
    given = [step for step in steps if step is not None]
    return torch.stack(given) if given else None


def _stacked(steps: Sequence[Leaves]) -> Leaves:
    return [torch.stack(leaf) for leaf in zip(*steps, strict=True)]
