"""Returns and advantages. Time runs along the first axis."""

import torch
from torch import Tensor


def running_sums(terms: Tensor, factors: Tensor, start: Tensor) -> Tensor:
    """y[t] = terms[t] + factors[t] y[t - 1], from y[-1] = start."""
    sums = [start]
    for term, factor in zip(terms.unbind(), factors.unbind(), strict=True):
        sums.append(term.addcmul(factor, sums[-1]))
    return torch.stack(sums[1:])


def lambda_returns(
    rewards: Tensor, next_values: Tensor, terminated: Tensor, ended: Tensor, discount: float, lam: float
) -> Tensor:
    """G[t] = r[t] + γ ((1 - λ) V(s[t + 1]) + λ G[t + 1]) (Sutton and Barto, 2018, chapter 12).

    G[t] - V(s[t]) is the generalised advantage estimate (Schulman et al., 2016).

    Where there is no G[t + 1], at a time limit or the end of the rollout, V takes its place; after termination,
    nothing does. So λ = 1 gives n-step returns, and over whole episodes Monte Carlo returns.
    """
    onward = ~ended * (discount * lam)
    next_values = next_values.masked_fill(terminated, 0)
    terms = rewards.addcmul(discount - onward, next_values)
    return running_sums(terms.flip(0), onward.flip(0), next_values[-1]).flip(0)


def mean(values: Tensor, valid: Tensor | None = None) -> Tensor:
    """Over the valid steps."""
    if valid is None:
        return values.mean()
    return torch.where(valid, values, 0).sum() / valid.sum().clamp(min=1)


def standardized(values: Tensor, floor: float = 0, valid: Tensor | None = None) -> Tensor:
    """With a mean of 0 and a deviation of 1. Equal values, or a single one, become 0.

    Values whose deviation is below `floor` are scaled as if it were that.
    """
    centered = values - mean(values, valid)
    deviation = mean(centered.square(), valid).sqrt()
    return centered / deviation.clamp(min=max(floor, 1e-8))


def standardized_by_episode(returns: Tensor, ended: Tensor) -> Tensor:
    """For whole episodes that lie end to end."""
    ends = (ended.flatten().nonzero().flatten() + 1).tolist()
    return torch.cat([standardized(episode) for episode in returns.tensor_split(ends[:-1])])
