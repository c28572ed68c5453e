"""Muon (Jordan et al., 2024): a matrix moves equally far in every direction of its gradient's running mean.

Adam's step is mostly in a few directions, so the rare ones are learnt slowly. All other parameters keep Adam's step.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from actserve_trainer.algorithms.adam import Adam

_NEWTON_SCHULZ_STEPS = 5
_ADAMS_STEP = 0.2
"""The root mean square of a usual step of Adam, as a share of its learning rate (Liu et al., 2025)."""


def orthogonalized(matrices: Tensor) -> Tensor:
    """[N, rows, columns] with the same singular vectors, and all but the tiniest singular values near 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp_(min=1e-12)
    for _ in range(_NEWTON_SCHULZ_STEPS):  # each takes a singular value s to 3.4445 s - 4.775 s³ + 2.0315 s⁵
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if is_tall else x


class Muon(Adam):
    def __init__(
        self, groups: Sequence[Mapping[nn.Parameter, float]], max_norm: float, matrices: Collection[Tensor]
    ) -> None:
        super().__init__(groups, max_norm)
        self.by_shape: defaultdict[torch.Size, list[int]] = defaultdict(list)
        """The matrices' indices in `trained`. Those of one shape are orthogonalised together."""
        for index, weights in enumerate(self.trained):
            if any(weights is matrix for matrix in matrices):
                self.by_shape[weights.shape].append(index)

    def _changes(self, rates: Tensor) -> list[Tensor]:
        changes = super()._changes(rates)
        means = self._by_parameter(self.mean)
        own_rates = self._by_parameter(rates)
        for shape, indices in self.by_shape.items():
            directions = orthogonalized(torch.stack([means[index] for index in indices]))
            directions.mul_(_ADAMS_STEP * math.sqrt(max(shape)))
            for index, direction in zip(indices, directions.unbind(), strict=True):
                torch.mul(direction, own_rates[index], out=changes[index])
        return changes
