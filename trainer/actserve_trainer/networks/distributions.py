"""What the actor's outputs mean for one leaf of an action: how to draw it, and how likely a given one is.

Actions are [N, *the leaf's shape], in the environment's units.
"""

import math
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from actserve_policy.spaces import Array, Box, Discrete, MultiBinary, MultiDiscrete, choices

_FORBIDDEN = -1e30  # its probability is exactly 0, but unlike -inf it keeps 0 × log 0 finite
_LARGEST = 3e38  # about the largest float32
_LOG_STD_LIMITS = -7.0, 2.0


class Likelihood(NamedTuple):
    """Each has a value for each step, or one for all."""

    log_probs: Tensor
    entropies: Tensor
    overshoots: Tensor | None
    """How far a Gaussian's mean is beyond the bounds, squared. There all draws clip alike, so no gradient leads back.
    """


class Categorical(nn.Module):
    """For Discrete, MultiDiscrete and MultiBinary. The outputs are the logits of each element, end to end."""

    def __init__(self, space: Discrete | MultiDiscrete | MultiBinary) -> None:
        super().__init__()
        counts, starts = choices(space)
        self.width = sum(counts)
        self.mask_width = self.width
        self.shape = space.shape
        self.elements = [slice(*ends) for ends in pairwise(accumulate(counts, initial=0))]
        self.has_starts = any(starts)
        self.starts = nn.Buffer(torch.tensor(starts).view(space.shape), persistent=False)
        first_logits = torch.tensor([element.start for element in self.elements]).view(space.shape)
        self.logit_offsets = nn.Buffer(first_logits - self.starts, persistent=False)
        """From an element's value to the index of its logit."""

    def noise(self, empty: Tensor, generator: torch.Generator) -> Tensor:
        return gumbel_noise(empty, generator)

    def choose(self, logits: Tensor, masks: Tensor | None) -> Tensor:
        logits = _masked(logits, masks)
        if self.shape:
            indices = torch.stack([logits[:, element].argmax(1) for element in self.elements], 1).view(-1, *self.shape)
        else:
            indices = logits.argmax(1)
        return indices + self.starts if self.has_starts else indices

    def clip(self, actions: Tensor) -> Tensor:
        return actions

    def likelihood(self, logits: Tensor, masks: Tensor | None, actions: Tensor) -> Likelihood:
        """The elements are independent, so their log-probabilities and entropies add up."""
        logits = _masked(logits, masks).T  # so that the long axis is the vectorised one
        indices = (actions + self.logit_offsets).view(len(actions), -1).T
        if len(self.elements) == 1:
            log_p = logits.log_softmax(0)
        else:
            log_p = torch.cat([logits[element].log_softmax(0) for element in self.elements])
        return Likelihood(log_p.gather(0, indices).sum(0), -(log_p.exp() * log_p).sum(0), overshoots=None)

    def exported(self, logits: Tensor) -> dict[str, Tensor]:
        return {"logits": logits}


def gumbel_noise(empty: Tensor, generator: torch.Generator) -> Tensor:
    """Fills a tensor for the Gumbel-max trick: the largest of logits + noise is a draw from softmax(logits)."""
    uniform = empty.uniform_(generator=generator).clamp_(1e-20, 1 - 2**-24)
    return uniform.log_().neg_().log_().neg_()


def _masked(logits: Tensor, masks: Tensor | None) -> Tensor:
    return logits if masks is None else torch.where(masks, logits, _FORBIDDEN)


class Gaussian(nn.Module):
    """For a Box. The outputs are the mean, in units where finite bounds are -1 and 1. log σ is a parameter."""

    mask_width = 0

    def __init__(self, space: Box, initial_std: float, scaled: bool = True) -> None:
        """Unless it is `scaled`, the outputs are in the environment's units, and the bounds only clip."""
        super().__init__()
        self.width = math.prod(space.shape)
        self.shape = space.shape
        self.log_std = nn.Parameter(torch.full((self.width,), math.log(initial_std)))
        low, high = (np.clip(bound.ravel(), -_LARGEST, _LARGEST) for bound in space.bounds())
        # The largest number that a type holds stands for "no bound", and says nothing about the size of a good action.
        largest = np.iinfo(space.dtype).max if space.dtype.kind in "iu" and space.dtype.itemsize >= 4 else _LARGEST
        bounded = scaled & (low < high) & (np.maximum(-low, high) < largest)
        center = np.where(bounded, (low + high) / 2, np.clip(0, low, high))
        radius = np.where(bounded, (high - low) / 2, 1)
        self.center = _constant(center)
        self.radius = _constant(radius)
        self.low = _constant(low.reshape(space.shape))
        self.high = _constant(high.reshape(space.shape))
        self.lowest_mean = _constant((low - center) / radius)
        self.highest_mean = _constant((high - center) / radius)
        self.log_volume = float(np.log(radius).sum())
        """The log-Jacobian of the scaling from [-1, 1] to the environment's units."""

    def noise(self, empty: Tensor, generator: torch.Generator) -> Tensor:
        return empty.normal_(generator=generator).mul_(self.log_std.exp())

    def choose(self, mean: Tensor, masks: Tensor | None) -> Tensor:
        return torch.addcmul(self.center, mean, self.radius).view(-1, *self.shape)

    def clip(self, actions: Tensor) -> Tensor:
        return actions.clamp(self.low, self.high)

    def likelihood(self, mean: Tensor, masks: Tensor | None, actions: Tensor) -> Likelihood:
        """log p = Σ (-z² / 2 - log σ - log √2π), with z = (action - mean) / σ. The entropy is Σ (log σ + log √2πe)."""
        scaled_actions = ((actions.reshape(len(actions), -1) - self.center) / self.radius).float()
        z = (scaled_actions - mean) / self.log_std.exp()
        log_normalizer = self.log_std.sum() + self.width * math.log(2 * math.pi) / 2
        beyond = mean - mean.detach().clamp(self.lowest_mean, self.highest_mean)
        return Likelihood(
            log_probs=(z * z).sum(1) * -0.5 - (log_normalizer + self.log_volume),
            entropies=log_normalizer + self.width / 2,
            overshoots=(beyond * beyond).sum(1),
        )

    def limit_std(self) -> None:
        self.log_std.detach().clamp_(*_LOG_STD_LIMITS)

    def exported(self, mean: Tensor) -> dict[str, Tensor]:
        """In the environment's units."""
        log_std = self.log_std + self.radius.log()
        return {"mean": self.center + mean * self.radius, "log_std": log_std.expand_as(mean)}


def _constant(array: Array) -> Tensor:
    return nn.Buffer(torch.tensor(array, dtype=torch.float32), persistent=False)
