"""A network's input batch, and its predictions for that."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from actserve_trainer.data.returns import mean
from actserve_trainer.data.trajectory import Leaves, Trajectory, selected


class Batch(NamedTuple):
    """N sequences of T steps. They lie flat, as [T × N, ...]: the first step of each, then the second, and so on."""

    inputs: list[Tensor]
    """The preprocessed observations."""
    masks: Tensor | None
    actions: Leaves
    valid: Tensor | None
    first_memory: Tensor | None
    """[N, size]: the recurrent state before each sequence."""
    keep: Tensor | None
    """With memory, [T, N, 1]: 0 where that state is cleared before a step, as an episode begins."""

    def mean(self, values: Tensor) -> Tensor:
        """The mean over the valid steps."""
        return mean(values, self.valid)

    def sequences(self, indices: Tensor, memories: Tensor | None) -> "Batch":
        """The sequences whose steps are at these [steps, sequences] indices. `memories` are a `Prediction`'s."""
        steps = indices.flatten()
        first_memory = None
        keep = None
        if memories is not None and self.first_memory is not None and self.keep is not None:
            memories_before = torch.cat([self.first_memory, memories])
            first_memory = memories_before.index_select(0, indices[0])
            keep = self.keep.take(indices)[..., None]
        return Batch(
            inputs=selected(self.inputs, steps),
            masks=None if self.masks is None else self.masks.index_select(0, steps),
            actions=selected(self.actions, steps),
            valid=None if self.valid is None else self.valid.index_select(0, steps),
            first_memory=first_memory,
            keep=keep,
        )


def minibatches(data: Trajectory, length: int, count: int, generator: torch.Generator) -> Iterator[Tensor]:
    """One pass in random order, as [length, sequences] indices of the flattened steps."""
    rewards = data.rewards
    indices = torch.arange(rewards.numel(), device=rewards.device)
    sequences = indices.view(-1, length, rewards.shape[1]).transpose(0, 1).flatten(1)
    order = rewards.new_empty(sequences.shape[1]).uniform_(generator=generator).argsort()
    yield from sequences.index_select(1, order).tensor_split(min(count, sequences.shape[1]), 1)


class Prediction(NamedTuple):
    log_probs: Tensor
    """log π(a|s) of each step's action."""
    values: Tensor
    """V(s) of each step, in the critic's unit."""
    entropy: Tensor
    """The mean over the steps."""
    overshoot: Tensor | float
    """How far Gaussian means lie outside their bounds: the mean squared distance."""
    memories: Tensor | None
    """The recurrent state after each step."""
