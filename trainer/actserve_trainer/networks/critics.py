"""Two categorical critics (Bellemare et al., 2017), built as in XQC (Palenicek et al., 2026).

Both run in one set of matrix products. Activations are [critic, feature, row]: a product then needs no transpose, and
each feature's statistics are taken along memory.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

CRITICS = 2
ATOMS = 101
VALUE_LIMIT = 5.0
"""The atoms lie evenly between minus this and this."""
BATCH_NORM_MOMENTUM = 0.01
BATCH_NORM_EPSILON = 1e-3
_FIXED_POINT = 2.0**40


def _weights(inputs: int, outputs: int) -> nn.Parameter:
    matrices = [nn.init.orthogonal_(torch.empty(outputs, inputs)) for _ in range(CRITICS)]
    return nn.Parameter(nn.functional.normalize(torch.stack(matrices), dim=2))


class _Layer(nn.Module):
    """A linear layer with no bias, then BatchNorm, then ReLU."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = _weights(inputs, outputs)
        self.gain = nn.Parameter(torch.ones(CRITICS * outputs))
        self.bias = nn.Parameter(torch.zeros(CRITICS * outputs))
        self.mean = nn.Buffer(torch.zeros(CRITICS * outputs))
        self.variance = nn.Buffer(torch.ones(CRITICS * outputs))

    def by_batch(self, x: Tensor) -> Tensor:
        """With the batch's statistics. GroupNorm with a group for each feature is that, in a third of the time."""
        weight, gain, bias = (part.to(x.dtype) for part in (self.weight, self.gain, self.bias))
        linear = torch.bmm(weight, x)
        features = len(self.gain)
        rows = x.shape[2]
        normalized, mean, inverse_deviation = torch.native_group_norm(
            linear.view(1, features, rows), gain, bias, 1, features, rows, features, BATCH_NORM_EPSILON
        )
        self.mean.lerp_(mean.detach()[0].float(), BATCH_NORM_MOMENTUM)
        self.variance.lerp_(inverse_deviation.detach()[0].float().pow(-2), BATCH_NORM_MOMENTUM)
        return normalized.relu_().view_as(linear)

    def forward(self, x: Tensor) -> Tensor:
        """With the running statistics, which fold into the weights. Only x gets a gradient."""
        with torch.no_grad():
            scale = self.gain * self.variance.rsqrt()
            shift = self.bias.addcmul(self.mean, scale, value=-1)
            weight = self.weight * scale.view(CRITICS, -1, 1)
        return torch.baddbmm(shift.view(CRITICS, -1, 1).to(x.dtype), weight.to(x.dtype), x).relu_()


class Critics(nn.Module):
    """From rows that each hold a state's features and an action, to the distribution of the return."""

    def __init__(self, inputs: int, hidden: Sequence[int], dtype: torch.dtype = torch.float32) -> None:
        """`dtype` is that of the hidden layers' arithmetic. Weights and logits are float32."""
        super().__init__()
        self.dtype = dtype
        widths = [inputs, *hidden]
        self.layers = [_Layer(*sizes) for sizes in pairwise(widths)]
        for number, layer in enumerate(self.layers):
            self.add_module(str(number), layer)
        self.weight = _weights(widths[-1], ATOMS)
        self.bias = nn.Parameter(torch.zeros(CRITICS, ATOMS, 1))
        self.atoms = nn.Buffer(torch.linspace(-VALUE_LIMIT, VALUE_LIMIT, ATOMS), persistent=False)

    def logits(self, rows: Tensor, wanted: slice) -> Tensor:
        """[critics, atoms, wanted rows], in training mode: all of the rows make up the batch's statistics."""
        x = rows.T.to(self.dtype).expand(CRITICS, -1, -1)
        for layer in self.layers:
            x = layer.by_batch(x)
        return torch.baddbmm(self.bias, self.weight, x[:, :, wanted].float())

    def lower_value(self, rows: Tensor) -> Tensor:
        """min Q of each row, in evaluation mode."""
        x = rows.T.to(self.dtype).expand(CRITICS, -1, -1)
        for layer in self.layers:
            x = layer.forward(x)
        logits = torch.baddbmm(self.bias.detach(), self.weight.detach(), x.float())
        return torch.minimum(*self.means(logits.softmax(1)))

    def means(self, probabilities: Tensor) -> Tensor:
        return (probabilities * self.atoms[:, None]).sum(-2)

    def matrices(self) -> list[Tensor]:
        return [*(layer.weight for layer in self.layers), self.weight]


def projected(returns: Tensor, probabilities: Tensor) -> Tensor:
    """From [atoms, B] returns with these probabilities, to probabilities of the atoms themselves.

    A return's probability is shared between the two atoms around it, so that the mean stays.
    """
    positions = (returns.nan_to_num() + VALUE_LIMIT).mul_((ATOMS - 1) / (2 * VALUE_LIMIT)).clamp_(0, ATOMS - 1)
    below = positions.long().clamp_(max=ATOMS - 2)
    # Summed as integers: a GPU adds in any order, and a seed must give the same policy.
    masses = probabilities * _FIXED_POINT
    upper_masses = masses * (positions - below)
    sums = torch.zeros_like(below).scatter_add_(0, below, (masses - upper_masses).long())
    sums[1:].scatter_add_(0, below, upper_masses.long())
    return sums / _FIXED_POINT


@torch.no_grad()
def normalize_units(matrices: Sequence[Tensor]) -> None:
    """Sets each unit's weights back to length 1. Under BatchNorm they would grow, and learning would slow down."""
    for weights in matrices:
        weights.div_(torch.linalg.vector_norm(weights, dim=-1, keepdim=True).clamp_(min=1e-8))
