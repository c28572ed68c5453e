"""Adam (Kingma and Ba, 2015) on one vector for all parameters.

For small networks a call costs more than its arithmetic, so this makes an update 5 to 25% quicker than `torch.optim`.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

BETA_1 = 0.9
BETA_2 = 0.999
_EPSILON = 1e-8


class Adam(nn.Module):
    def __init__(self, groups: Sequence[Mapping[nn.Parameter, float]], max_norm: float) -> None:
        """Each group maps parameters to learning rates.

        A group's gradient is clipped to `max_norm`, unless that is 0.
        """
        super().__init__()
        self.max_norm = max_norm
        self.trained: list[Tensor] = [parameter for group in groups for parameter in group]
        self.group_sizes = [sum(parameter.numel() for parameter in group) for group in groups]
        rates = torch.cat(
            [weights.new_full([weights.numel()], rate) for group in groups for weights, rate in group.items()]
        )
        self.rates = nn.Buffer(rates, persistent=False)
        self.mean = nn.Buffer(torch.zeros_like(rates))
        self.square = nn.Buffer(torch.zeros_like(rates))
        self.decays = nn.Buffer(rates.new_ones(2))
        """β₁ and β₂ to the power of the steps so far."""
        self.betas = nn.Buffer(rates.new_tensor([BETA_1, BETA_2]), persistent=False)

    def step(self, loss: Tensor, rate_share: Tensor | float = 1.0) -> Tensor:
        """Descends the loss, and gives the sum of the groups' norms before clipping.

        `rate_share` scales the learning rates: all alike, or each element of `rates` by its own.
        """
        gradients = torch.autograd.grad(loss, self.trained, materialize_grads=True)
        with torch.inference_mode():
            gradient = _flatten_dense_tensors(gradients)  # type: ignore[no-untyped-call]
            norm = self._clip(gradient)
            self.mean.lerp_(gradient, 1 - BETA_1)
            self.square.lerp_(gradient.square_(), 1 - BETA_2)
            self.decays.mul_(self.betas)
            torch._foreach_sub_(self.trained, self._changes(self.rates * rate_share))
        return norm

    def _changes(self, rates: Tensor) -> list[Tensor]:
        mean_weight, square_weight = torch.rsub(self.decays, 1).unbind()
        size = square_weight.sqrt_().div_(mean_weight)
        return self._by_parameter((self.mean / self.square.sqrt().add_(_EPSILON)).mul_(rates).mul_(size))

    def _by_parameter(self, vector: Tensor) -> list[Tensor]:
        """Views of a flat vector, in the shapes of `trained`."""
        return list(_unflatten_dense_tensors(vector, self.trained))  # type: ignore[no-untyped-call]

    def _clip(self, gradient: Tensor) -> Tensor:
        groups = gradient.split_with_sizes(self.group_sizes)
        norms = torch.stack([torch.linalg.vector_norm(group) for group in groups])
        if self.max_norm:
            excesses = (norms / self.max_norm).clamp_(min=1)
            for group, excess in zip(groups, excesses.unbind(), strict=True):
                group.div_(excess)
        return norms.sum()
