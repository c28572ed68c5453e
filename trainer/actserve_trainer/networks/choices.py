"""The discrete elements of an action, as a critic of actions takes them: each choice as a one-hot code."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from actserve_trainer.networks.distributions import Categorical, gumbel_noise

_FORBIDDEN = -1e9
_MOST_ALTERNATIVES = 8


class Alternatives(NamedTuple):
    """K actions for each of B states, which differ in one element."""

    picks: Tensor
    """[K, B, elements]"""
    log_probs: Tensor
    """[K, B]: each alternative's, given that one of the K is taken."""


class Choices(nn.Module):
    """Logits lie in a table [B, elements, choices], and a pick is an element's choice, counted from 0."""

    def __init__(self, heads: Sequence[Categorical]) -> None:
        super().__init__()
        counts = [element.stop - element.start for head in heads for element in head.elements]
        self.elements = len(counts)
        self.width = sum(counts)
        firsts = torch.tensor([*accumulate(counts, initial=0)][:-1], dtype=torch.int64)
        choices = torch.arange(max(counts, default=1))
        exists = choices < torch.tensor(counts).view(-1, 1)
        self.firsts = nn.Buffer(firsts, persistent=False)
        self.exists = nn.Buffer(exists, persistent=False)
        self.columns = nn.Buffer(firsts[:, None] + choices * exists, persistent=False)

    def allowed(self, masks: Tensor) -> Tensor:
        return self._table(masks) & self.exists

    def log_probs(self, logits: Tensor, masks: Tensor) -> Tensor:
        """A mask that allows nothing, as an episode's last may, leaves an even choice among those that exist."""
        masked = torch.where(self._table(masks), self._table(logits), _FORBIDDEN)
        return torch.where(self.exists, masked, 2 * _FORBIDDEN).log_softmax(2)

    def one_hot(self, picks: Tensor) -> Tensor:
        """From [..., elements] to [..., width]."""
        codes = picks.new_zeros(*picks.shape[:-1], self.width, dtype=torch.float32)
        return codes.scatter_(-1, picks + self.firsts, 1.0)

    def draw(self, log_probs: Tensor, generator: torch.Generator) -> Tensor:
        return _with_gumbel_noise(log_probs, generator).argmax(2)

    def alternatives(self, log_probs: Tensor, generator: torch.Generator) -> Alternatives:
        """Draws an action for each state, and lets one of its elements take each of its choices in turn.

        For a Discrete space of up to 8 actions those are all, so a mean over them is exact. Of more, 8 are drawn
        without replacement (Kool et al., 2019). The best policy is the same: π ∝ exp(Q / α) holds within any subset.
        """
        rows = len(log_probs)
        scores = _with_gumbel_noise(log_probs, generator)
        picks = scores.argmax(2)[None]
        if not self.elements:
            return Alternatives(picks, log_probs.new_zeros(1, rows))
        count = min(_MOST_ALTERNATIVES, log_probs.shape[2])
        varied = picks.new_empty(rows, 1, 1).random_(self.elements, generator=generator)
        across = varied.expand(rows, 1, log_probs.shape[2])
        others = scores.gather(1, across)[:, 0].topk(count).indices
        other_log_probs = log_probs.gather(1, across)[:, 0].gather(1, others).log_softmax(1)
        # A choice that is masked or does not exist has no probability, but its code must still be a real one.
        others = torch.where(other_log_probs > _FORBIDDEN / 2, others, others[:, :1])
        picks = picks.repeat(count, 1, 1).scatter_(
            2, varied.view(1, rows, 1).expand(count, -1, -1), others.T[..., None]
        )
        return Alternatives(picks, other_log_probs.T)

    def _table(self, values: Tensor) -> Tensor:
        return values.index_select(1, self.columns.flatten()).view(len(values), *self.columns.shape)


def _with_gumbel_noise(log_probs: Tensor, generator: torch.Generator) -> Tensor:
    """The largest of these is a draw, and the k largest are k draws without replacement."""
    return log_probs.detach() + gumbel_noise(torch.empty_like(log_probs), generator)
