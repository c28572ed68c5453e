"""Terms of losses, and measures of how learning goes."""

import torch
from torch import Tensor

from actserve_trainer.data.returns import mean


def clipped_objective(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """PPO's min(r A, clip(r, 1 - ε, 1 + ε) A) for each step, with r = π(a|s) / π_old(a|s)."""
    ratio = (log_probs - old_log_probs).exp()
    return torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def approximate_kl(log_probs: Tensor, old_log_probs: Tensor, valid: Tensor | None = None) -> Tensor:
    """KL(π_old ‖ π) from actions that π_old drew: the mean of r - 1 - log r, never negative (Schulman, 2020)."""
    log_ratio = log_probs - old_log_probs
    return mean(log_ratio.expm1() - log_ratio, valid)


def explained_variance(values: Tensor, returns: Tensor) -> Tensor:
    """1 - Var(G - V) / Var(G): 1 for a perfect critic, and 0 for a constant one."""
    unexplained = (returns - values).var(correction=0) / returns.var(correction=0)
    return 1 - unexplained.nan_to_num(nan=0, posinf=1)
