"""A GRU and an LSTM over T steps of N sequences, by the equations of torch's cells, with episodes that end midway.

torch's own layers cannot clear a state inside a sequence, and autograd through a loop of its cells takes five times as
long as these. So each is one operation with a backward pass of its own, which the tests hold to autograd's.

Both take the input's share of the gates as [T, N, gates × size], the first state, the recurrent weight and bias, and
`keep`, which is [T, N, 1] and 0 where a step begins an episode. They give h for every step, and the state after it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear


class GRUStep(NamedTuple):
    h_before: Tensor
    r: Tensor
    z: Tensor
    n: Tensor
    h_n: Tensor
    h: Tensor

    @property
    def state(self) -> Tensor:
        return self.h


class GRU(torch.autograd.Function):
    """r, z = σ(x + W h + b);  n = tanh(x + r (W h + b));  h' = (1 - z) n + z h  (Cho et al., 2014)."""

    gates = 3
    states = 1

    @staticmethod
    def step(x: Tensor, h: Tensor, weight: Tensor, bias: Tensor) -> GRUStep:
        widths = [2 * h.shape[1], h.shape[1]]
        x_gates, x_n = x.split_with_sizes(widths, 1)
        h_gates, h_n = linear(h, weight, bias).split_with_sizes(widths, 1)
        r, z = (x_gates + h_gates).sigmoid().chunk(2, 1)
        n = torch.addcmul(x_n, r, h_n).tanh()
        return GRUStep(h_before=h, r=r, z=z, n=n, h_n=h_n, h=torch.addcmul(n, z, h - n))

    @staticmethod
    def forward(ctx: Any, x: Tensor, h: Tensor, weight: Tensor, bias: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
        steps = []
        for own, kept in zip(x.unbind(), keep.unbind(), strict=True):
            steps.append(GRU.step(own, h * kept, weight, bias))
            h = steps[-1].h
        ctx.steps = steps
        ctx.save_for_backward(weight, keep)
        outputs = torch.stack([step.h for step in steps])
        states = outputs.clone()
        ctx.mark_non_differentiable(states)
        return outputs, states

    @staticmethod
    def backward(ctx: Any, grad_h: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        weight, keep = ctx.saved_tensors
        before, r, z, n, h_n, _ = map(torch.stack, zip(*ctx.steps, strict=True))
        # The derivatives of h' by each gate's pre-activation, for all steps at once.
        via_n = (1 - z) * (1 - n * n)
        jacobian = torch.stack([via_n * h_n * r * (1 - r), (before - n) * z * (1 - z), via_n * r], 2)
        carried = torch.zeros_like(grad_h[0])
        totals = []
        for own, factors, through, kept in _backwards(grad_h, jacobian, z, keep):
            total = own + carried
            totals.append(total)
            carried = (total * through).addmm_((factors * total[:, None]).flatten(1), weight).mul_(kept)
        total = torch.stack(totals[::-1])
        grad_state = (jacobian * total[:, :, None]).flatten(2)
        grad_x = torch.cat([grad_state[..., : 2 * total.shape[2]], via_n * total], 2)
        return grad_x, None, grad_state.flatten(0, 1).T @ before.flatten(0, 1), grad_state.sum((0, 1)), None


class LSTMStep(NamedTuple):
    before: Tensor
    i: Tensor
    f: Tensor
    g: Tensor
    o: Tensor
    tanh_c: Tensor
    h: Tensor
    state: Tensor


class LSTM(torch.autograd.Function):
    """i, f, o = σ(x + W h + b);  g = tanh(x + W h + b);  c' = f c + i g;  h' = o tanh c'  (Gers et al., 2000).

    The state is h beside c.
    """

    gates = 4
    states = 2

    @staticmethod
    def step(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> LSTMStep:
        h, c = state.chunk(2, 1)
        size = h.shape[1]
        sums = x + linear(h, weight, bias)
        i, f, _, o = sums.sigmoid().chunk(4, 1)
        g = sums[:, 2 * size : 3 * size].tanh()
        c = torch.addcmul(f * c, i, g)
        tanh_c = c.tanh()
        h = o * tanh_c
        return LSTMStep(before=state, i=i, f=f, g=g, o=o, tanh_c=tanh_c, h=h, state=torch.cat([h, c], 1))

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, state: Tensor, weight: Tensor, bias: Tensor, keep: Tensor
    ) -> tuple[Tensor, Tensor]:
        steps = []
        for own, kept in zip(x.unbind(), keep.unbind(), strict=True):
            steps.append(LSTM.step(own, state * kept, weight, bias))
            state = steps[-1].state
        ctx.steps = steps
        ctx.save_for_backward(weight, keep)
        states = torch.stack([step.state for step in steps])
        ctx.mark_non_differentiable(states)
        return torch.stack([step.h for step in steps]), states

    @staticmethod
    def backward(ctx: Any, grad_h: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        weight, keep = ctx.saved_tensors
        before, i, f, g, o, tanh_c = map(torch.stack, list(zip(*ctx.steps, strict=True))[:6])
        h_before, c_before = before.chunk(2, 2)
        # The derivatives of c' by the first three pre-activations and of h' by the fourth, and then of h' by c'.
        jacobian = torch.cat([g * i * (1 - i), c_before * f * (1 - f), i * (1 - g * g), tanh_c * o * (1 - o)], 2)
        dh_dc = o * (1 - tanh_c * tanh_c)
        carried_h = torch.zeros_like(grad_h[0])
        carried_c = torch.zeros_like(grad_h[0])
        grad_sums = []
        for own, factors, via_c, through, kept in _backwards(grad_h, jacobian, dh_dc, f * keep, keep):
            total_h = own + carried_h
            total_c = carried_c.addcmul(total_h, via_c)
            grad_sums.append(torch.cat([total_c, total_c, total_c, total_h], 1).mul_(factors))
            carried_h = (grad_sums[-1] @ weight).mul_(kept)
            carried_c = total_c * through
        grad_x = torch.stack(grad_sums[::-1])
        return grad_x, None, grad_x.flatten(0, 1).T @ h_before.flatten(0, 1), grad_x.sum((0, 1)), None


def _backwards(*sequences: Tensor) -> list[tuple[Tensor, ...]]:
    """Their steps side by side, from the last to the first."""
    return list(zip(*(sequence.unbind() for sequence in sequences), strict=True))[::-1]
