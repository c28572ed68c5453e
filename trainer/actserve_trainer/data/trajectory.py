"""Experience as every source gives it and every algorithm takes it."""

from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from actserve_policy.spaces import Array

_CPU = torch.device("cpu")

Leaves: TypeAlias = list[Tensor]
"""A batch of observations or actions: one tensor for each leaf of the space, in the order of `spaces.leaves`."""

State: TypeAlias = dict[str, Tensor]
"""What a batch of episodes carries from step to step, under the names that a bundle gives it. It may be empty."""


class Trajectory(NamedTuple):
    """T steps in each of N slots, as [T, N, ...]. After an episode's last step, the slot's next step begins another.

    It is raw: nothing in it depends on a critic or a normaliser.
    """

    observations: Leaves
    masks: Tensor | None
    actions: Leaves
    """In the environment's units, as they were drawn. For a Box, that is before clipping and rounding."""
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    """Cut off by a time limit. If a step is also terminated, that takes precedence."""
    final_indices: Tensor
    """[K] distinct indices into the flattened [T, N]. They include each slot's last step, and every truncated one."""
    final_observations: Leaves
    """[K, ...]: what those steps led to, before any reset. Any other step led to its slot's next observation."""
    first_state: State
    """[N, ...]: the policy's state before the first step."""
    log_probs: Tensor | None = None
    """Each action's, under the behaviour policy. None if that is the learner's current policy."""
    valid: Tensor | None = None
    """False for a step between episodes that no loss may count, such as padding. None if all count.

    Running statistics still see such a step, so it should repeat a real one.
    """
    final_masks: Tensor | None = None
    """[K, ...]: those of `final_observations`, if there are masks. Where one is not known, it is the step's own."""
    lost: Tensor | None = None
    """True for a truncated step whose last observation the simulator has lost. Its own observation stands in."""

    @property
    def ended(self) -> Tensor:
        return self.terminated | self.truncated


def as_tensor(array: Array, device: torch.device | None = None) -> Tensor:
    """On the CPU it shares the array's memory. torch cannot index its wider unsigned types, so those become float64."""
    is_wide_unsigned = array.dtype.kind == "u" and array.itemsize > 1
    tensor = torch.from_numpy(array.astype(np.float64) if is_wide_unsigned else array)
    return tensor if device in (None, _CPU) else tensor.to(device)


def flat(leaves: Leaves) -> Leaves:
    """From [T, N, ...] to [T × N, ...]."""
    return [leaf.flatten(0, 1) for leaf in leaves]


def selected(leaves: Leaves, indices: Tensor) -> Leaves:
    return [leaf.index_select(0, indices) for leaf in leaves]


def restarted(state: State, ended: Tensor) -> State:
    """Zeros, which begin an episode, in the slots where one has ended."""
    return {name: held.masked_fill(ended.view(-1, *[1] * (held.ndim - 1)), 0) for name, held in state.items()}
