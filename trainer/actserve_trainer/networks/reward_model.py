"""A bandit's policy: a model of each action's reward, and a rule that explores by the gaps between those."""

import torch
from torch import Tensor, nn

from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Discrete
from actserve_trainer.data.trajectory import Leaves, State
from actserve_trainer.envs.task import Spaces
from actserve_trainer.networks.policy import PolicyNetwork
from actserve_trainer.settings.bandit import BanditSettings

_GREED = 10.0
_MOST_EVIDENCE = 100_000  # so that it never stops exploring
_RAREST = 1e-6


class RewardRange(nn.Module):
    """A reward as a share of the way from the lowest to the highest, so that clicks and sums of money have one loss."""

    def __init__(self) -> None:
        super().__init__()
        self.lowest = nn.Buffer(torch.zeros(()))
        self.highest = nn.Buffer(torch.ones(()))
        self.mean = nn.Buffer(torch.full((), 0.5))
        self.variance = nn.Buffer(torch.ones(()))

    def observe(self, rewards: Tensor, weight: float) -> None:
        """`weight` is their part of all the rewards that count. At 1, the earlier ones are forgotten."""
        lowest, highest = rewards.aminmax()
        self.lowest.copy_(lowest if weight == 1 else lowest.minimum(self.lowest))
        self.highest.copy_(highest if weight == 1 else highest.maximum(self.highest))
        shift = rewards.mean() - self.mean
        self.variance.lerp_(rewards.var(correction=0) + (1 - weight) * shift.square(), weight)
        self.mean.lerp_(rewards.mean(), weight)

    @property
    def width(self) -> Tensor:
        return torch.where(self.highest > self.lowest, self.highest - self.lowest, 1)

    @property
    def deviation(self) -> Tensor:
        """As a share."""
        return (self.variance.sqrt() / self.width).clamp(min=_RAREST)

    @property
    def mean_share(self) -> Tensor:
        return self.shares(self.mean).clamp(_RAREST, 1 - _RAREST)

    @property
    def logit_unit(self) -> Tensor:
        """Near the mean, so large a change of a share's logit is one deviation."""
        mean = self.mean_share
        return self.deviation / (mean * (1 - mean))

    def shares(self, rewards: Tensor) -> Tensor:
        return (rewards - self.lowest) / self.width


class RewardModel(PolicyNetwork):
    """A linear model beside a network, each with an output for every action and one that all actions share.

    So a small log gets what a linear model can find, and what moves every action's reward alike is learnt only once.
    """

    def __init__(self, spaces: Spaces, settings: BanditSettings) -> None:
        if not isinstance(spaces.action_space, Discrete):
            raise InvalidInput(f"a bandit needs Discrete actions, but they are ({spaces.action_space}). Use ppo")
        super().__init__(spaces, settings)
        del self.actor_output, self.critic_output
        self.output = "inverse_gap"
        self.first_action = spaces.action_space.start
        widths = [self.encoder.width, *settings.hidden]
        self.linear_output = nn.Linear(widths[0], 1 + self.heads.width)
        self.hidden_output = nn.Linear(widths[-1], 1 + self.heads.width, bias=False)
        for weights in *self.linear_output.parameters(), *self.hidden_output.parameters():
            nn.init.zeros_(weights)  # all actions start equally likely
        self.evidence = nn.Buffer(torch.zeros(()))
        """How many decisions the weights stand for."""
        self.range = RewardRange()
        self._greed = _GREED / settings.exploration

    def outputs(self, observations: Leaves) -> Tensor:
        """[N, actions]. An output of 0 predicts the mean reward, and one of 1 about a deviation more."""
        features, _ = self.step(observations, {})
        outputs = self.linear_output.forward(features) + self.hidden_output.forward(self.actor.forward(features))
        return outputs[:, :1] + outputs[:, 1:]

    def shares(self, observations: Leaves) -> Tensor:
        """[N, actions]: the predicted rewards, as shares of their range."""
        logits = self.range.mean_share.logit() + self.range.logit_unit * self.outputs(observations)
        return 1 / (1 + (-logits).exp())  # onnxruntime's own sigmoid is too coarse for rare clicks

    def matrices(self) -> list[Tensor]:
        """The linear model's weights, and then the network's."""
        hidden = [layer.get_parameter("weight") for layer in self.actor]
        return [self.linear_output.weight, *hidden, self.hidden_output.weight]

    def forward(self, *arguments: Tensor) -> dict[str, Tensor]:
        return {"scores": self._scores(list(arguments))}

    def act(
        self, observations: Leaves, masks: Tensor | None, state: State, noise: Tensor | None = None
    ) -> tuple[Leaves, State]:
        scores = self._scores(observations)
        if noise is not None:
            scores = inverse_gap_probabilities(scores, masks).log() + noise
        return self.heads.choose(scores, masks), state

    def _scores(self, observations: Leaves) -> Tensor:
        """γ r̂, for r̂ in deviations. γ grows as the root of the evidence."""
        rewards = self.shares(observations) / self.range.deviation
        return self._greed * self.evidence.clamp(max=_MOST_EVIDENCE).sqrt() * rewards


def inverse_gap_probabilities(scores: Tensor, masks: Tensor | None) -> Tensor:
    """p(a) = 1 / (K + the best score - a's) for each of the K allowed actions but the best, which takes the rest."""
    allowed = torch.ones_like(scores, dtype=torch.bool) if masks is None else masks
    scores = scores.masked_fill(~allowed, -torch.inf)
    best = scores.max(1, keepdim=True)
    probabilities = 1 / (allowed.sum(1, keepdim=True) + (best.values - scores))
    return probabilities.scatter_add(1, best.indices, 1 - probabilities.sum(1, keepdim=True))
