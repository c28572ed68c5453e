"""One distribution for each leaf of the action space."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from actserve_policy.spaces import Box, Space, leaves
from actserve_trainer.data.trajectory import Leaves
from actserve_trainer.networks.distributions import Categorical, Gaussian, Likelihood
from actserve_trainer.networks.rows import joined


class ActionHeads(nn.Module):
    """The actor's outputs are those of each head, end to end, and so are the masks of the discrete ones."""

    def __init__(self, space: Space, initial_std: float, scaled: bool = True) -> None:
        super().__init__()
        self.space = space
        self.heads = [
            Gaussian(leaf, initial_std, scaled) if isinstance(leaf, Box) else Categorical(leaf)
            for _, leaf in leaves(space)
        ]
        for number, head in enumerate(self.heads):
            self.add_module(str(number), head)
        self.gaussians = [head for head in self.heads if isinstance(head, Gaussian)]
        self.width = sum(head.width for head in self.heads)

    def noise(self, like: Tensor, steps: int, slots: int, generator: torch.Generator) -> Tensor:
        """[steps, slots, width]. To choose from outputs + noise is to draw from the distribution."""
        noises = [head.noise(like.new_empty(steps, slots, head.width), generator) for head in self.heads]
        return torch.cat(noises, 2)

    def choose(self, outputs: Tensor, masks: Tensor | None) -> Leaves:
        """The likeliest actions."""
        return [head.choose(own, mask) for head, own, mask in self._split(outputs, masks)]

    def clip(self, actions: Leaves) -> Leaves:
        """What an environment takes."""
        return [head.clip(leaf) for head, leaf in zip(self.heads, actions, strict=True)]

    def likelihood(self, outputs: Tensor, masks: Tensor | None, actions: Leaves) -> Likelihood:
        """The leaves are independent, so all three add up."""
        pairs = zip(self._split(outputs, masks), actions, strict=True)
        parts = [head.likelihood(own, mask, leaf) for (head, own, mask), leaf in pairs]
        overshoots = [part.overshoots for part in parts if part.overshoots is not None]
        return Likelihood(
            log_probs=_sum(part.log_probs for part in parts),
            entropies=_sum(part.entropies for part in parts),
            overshoots=_sum(overshoots) if overshoots else None,
        )

    def exported(self, outputs: Tensor) -> dict[str, Tensor]:
        """A bundle's outputs by name."""
        by_name = defaultdict(list)
        for head, own, _ in self._split(outputs, None):
            for name, tensor in head.exported(own).items():
                by_name[name].append(tensor)
        return {name: joined(tensors) for name, tensors in by_name.items()}

    def _split(
        self, outputs: Tensor, masks: Tensor | None
    ) -> Sequence[tuple[Categorical | Gaussian, Tensor, Tensor | None]]:
        heads = self.heads
        if len(heads) == 1:
            return [(heads[0], outputs, masks)]
        own_outputs = outputs.split_with_sizes([head.width for head in heads], 1)
        mask_widths = [head.mask_width for head in heads]
        own_masks = [None] * len(heads) if masks is None else masks.split_with_sizes(mask_widths, 1)
        return list(zip(heads, own_outputs, own_masks, strict=True))


def _sum(tensors: Iterable[Tensor]) -> Tensor:
    """Python's `sum` would spend a call on adding 0."""
    total: Tensor = reduce(operator.add, tensors)
    return total
