"""A contextual bandit: SquareCB (Foster and Rakhlin, 2020).

It learns to predict each action's reward, by logistic regression on the decisions that it remembers. It mostly takes
the action that seems best, and each other one in inverse proportion to how much worse that seems.
"""

import copy
import math

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from actserve_policy.spaces import byte_count
from actserve_trainer.algorithms.adam import Adam
from actserve_trainer.algorithms.algorithm import Algorithm, Setup
from actserve_trainer.algorithms.needs import Needs
from actserve_trainer.data.changes import steps_since_change
from actserve_trainer.data.decision_window import DecisionWindow
from actserve_trainer.data.reward_scale import limited
from actserve_trainer.data.trajectory import Leaves, Trajectory, flat, selected
from actserve_trainer.networks.reward_model import RewardModel
from actserve_trainer.settings.bandit import BanditSettings

_OBSERVATION_BYTES = 2**28
_MINIBATCH = 256
_STEPS_A_DECISION = 0.4
_LEAST_STEPS = 2
_FULL_EFFORT = 10_000
_FULL_RATE = 3000
"""With more decisions than these, one more changes little, so it gets fewer gradient steps, and smaller ones."""
_LINEAR_PULL = 8.0
_BIAS_PULL = 5.0
_HIDDEN_PULL = 6.0
"""The strength of the prior on each kind of weight, for a model that explains half of the rewards' variance."""
_LEAST_SIGNAL = 0.05
_RECENT = 1000
_WATCHED = 100_000
"""A change is looked for among so many of the newest decisions."""


class Bandit(Algorithm):
    needs = Needs(probabilities=False, fresh=False)
    policy: RewardModel

    def __init__(self, setup: Setup, settings: BanditSettings) -> None:
        super().__init__()
        self.settings = settings
        self.generator = setup.generator
        self.policy = RewardModel(setup.spaces, settings)
        self.prior = copy.deepcopy(self.policy).requires_grad_(False)
        """The untrained policy, or a version that it goes on from and that stands for decisions before the window."""
        self._untrained = copy.deepcopy(self.policy.state_dict())
        trained = [weights for weights in self.policy.parameters() if weights.requires_grad]
        self.optimizer = Adam([dict.fromkeys(trained, settings.learning_rate)], max_norm=0)

        space = setup.spaces.observation_space
        capacity = min(settings.history, _OBSERVATION_BYTES // byte_count(space) + 1)
        if setup.source == "simulator":
            capacity = min(capacity, settings.steps)
        self.window = DecisionWindow(space, capacity)
        self.recent_errors = nn.Buffer(torch.ones(2))
        """The mean squared error on new decisions: the model's, and that of the mean reward."""
        self.signal = nn.Buffer(torch.zeros(()))
        """The share of the rewards' variance that can be foreseen."""
        self._is_fixed_log = setup.source == "fixed log"
        self._log_size = 0

    def passes(self, updates_in_a_pass: float) -> float:
        """It learns a fixed log as it would a stream: each update replays all that it has been given."""
        return 1

    def remember(self, data: Trajectory) -> None:
        self._log_size += len(_valid_steps(data))

    def update(self, data: Trajectory, progress: Tensor) -> dict[str, Tensor]:
        if not self.window.end:
            self._take_start_as_prior()
        is_new = not self._is_fixed_log or self.window.end < self._log_size
        if is_new and len(_valid_steps(data)):
            self._take_in(data)
            if self.settings.forget and not self._is_fixed_log:
                self._forget_before_a_change()
        rate_share = min(1, 5 * (1 - float(progress))) if self._is_fixed_log else 1
        loss = self._fit(data.rewards.numel(), rate_share)
        return {
            "loss/reward": loss,
            "bandit/explained_variance": self.signal.clone(),
            "bandit/decisions_remembered": self.policy.evidence.clone(),
        }

    def _fit(self, new_decisions: int, rate_share: float) -> Tensor:
        """Some gradient steps on the window, at a rate that falls to 0."""
        policy = self.policy
        window = self.window
        rewards = policy.range
        if not len(window) or rewards.highest == rewards.lowest:  # such as before the first click
            return torch.zeros(())
        evidence = float(policy.evidence)
        steps = max(_LEAST_STEPS, round(new_decisions * _STEPS_A_DECISION * min(1, _FULL_EFFORT / evidence)))
        rate_share *= min(1, math.sqrt(_FULL_RATE / evidence))
        prior_weight = 1 - len(window) / evidence
        signal = float(self.signal)
        # A Gaussian prior on the weights, whose variance is in proportion to what the model can explain.
        pull = self.settings.regularization * (1 - signal) / (_LEAST_SIGNAL + signal) / evidence
        mean_logit = rewards.mean_share.logit()
        logit_unit = rewards.logit_unit
        loss_unit = rewards.deviation * logit_unit / 2  # near the mean, that leaves the squared error in deviations

        for step, rows in enumerate(window.random_rows((steps, _MINIBATCH), self.generator)):
            observations = window.observations_at(rows)
            logits = mean_logit + logit_unit * policy.outputs(observations)
            taken = logits.gather(1, window.choices[rows, None]).view(-1)
            shares = rewards.shares(window.rewards[rows])
            loss = binary_cross_entropy_with_logits(taken, shares)
            if prior_weight:
                loss = loss.lerp(self._disagreement_with_prior(observations, logits), prior_weight)
            self.optimizer.step(loss / loss_unit + pull * self._distance_from_prior(), rate_share * (1 - step / steps))
            window.errors[rows] = (shares - taken.detach().sigmoid()) * rewards.width
        return loss.detach()

    def _disagreement_with_prior(self, observations: Leaves, logits: Tensor) -> Tensor:
        """Half of it is on the prior's own choices, of which it knows the most."""
        shares = self.prior.shares(observations)
        targets = self.policy.range.shares(self.prior.range.lowest + self.prior.range.width * shares).clamp(0, 1)
        losses = binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return (losses.mean() + losses.gather(1, shares.argmax(1, keepdim=True)).mean()) / 2

    def _distance_from_prior(self) -> Tensor:
        pairs = zip(self.policy.matrices(), self.prior.matrices(), strict=True)
        linear, *hidden = (nn.functional.mse_loss(weights, centre, reduction="sum") for weights, centre in pairs)
        # The first output is shared by all actions, and stays free to follow the mean reward.
        biases = (self.policy.linear_output.bias - self.prior.linear_output.bias)[1:].square().sum()
        return _LINEAR_PULL * linear + _BIAS_PULL * biases + _HIDDEN_PULL * torch.stack(hidden).sum()

    @torch.no_grad()
    def _take_in(self, data: Trajectory) -> None:
        policy = self.policy
        valid = _valid_steps(data)
        observations = selected(flat(data.observations), valid)
        choices = data.actions[0].flatten()[valid].long() - policy.first_action
        rewards = self._limited(data.rewards.flatten()[valid])
        shares = policy.shares(observations).gather(1, choices[:, None]).view(-1)
        errors = rewards - (policy.range.lowest + policy.range.width * shares)
        is_first = not policy.evidence
        if is_first:  # it had no idea of the rewards' size
            errors = rewards - rewards.mean()

        self.window.add(observations, choices, rewards, errors)
        baseline_errors = errors if is_first else rewards - policy.range.mean
        squares = torch.stack([errors, baseline_errors]).square().mean(1)
        self.recent_errors.lerp_(squares, min(1, len(rewards) / min(len(self.window), _RECENT)))
        self._update_signal(len(rewards))
        policy.evidence.add_(len(rewards)).clamp_(max=self.window.capacity)
        policy.range.observe(rewards, min(1, len(rewards) / float(policy.evidence)))
        policy.observe(data, policy.prepare(data)[0])

    def _update_signal(self, new_decisions: int) -> None:
        """It falls only slowly: right after a change the model foresees nothing, but there is as much to learn."""
        model_error, mean_error = self.recent_errors.tolist()
        foreseen = 1 - model_error / mean_error if model_error < mean_error else 0.0
        self.signal.mul_(math.exp(-new_decisions / _RECENT)).clamp_(min=foreseen)

    def _limited(self, rewards: Tensor) -> Tensor:
        """One wild reward would stretch the range until all others looked alike."""
        known = self.policy.range
        origin = known.lowest if self.policy.evidence else rewards.median()
        width = known.highest - known.lowest if self.policy.evidence else torch.zeros(())
        return origin + limited(rewards - origin, width)

    def _forget_before_a_change(self) -> None:
        """A shift that is small beside the differences between the model's predictions is left to ordinary learning."""
        window = self.window
        rows = window.newest(_WATCHED)
        errors = window.errors[rows]
        steps = steps_since_change(
            errors.numpy(),
            window.choices[rows].numpy(),
            actions=self.policy.heads.width,
            earlier=float(self.policy.evidence) - len(rows),
            least_shift=float((window.rewards[rows] - errors).std(correction=0)) / 2,
        )
        if steps:
            window.keep_newest(steps)
            self.policy.evidence.fill_(steps)
            self.policy.range.observe(window.rewards[window.newest()], weight=1)
            self.prior.load_state_dict(self._untrained)

    def _take_start_as_prior(self) -> None:
        if self._is_fixed_log:  # it may be the very log that the start has learnt, which must not count twice
            self.policy.evidence.zero_()
        if self.policy.evidence:
            self.prior.load_state_dict(self.policy.state_dict())


def _valid_steps(data: Trajectory) -> Tensor:
    """Their indices among the flattened ones."""
    return torch.arange(data.rewards.numel()) if data.valid is None else data.valid.flatten().nonzero().flatten()
