"""Behaviour cloning (Pomerleau, 1989): make the given actions as likely as possible."""

import math

import torch
from torch import Tensor, nn

from actserve_trainer.algorithms.adam import Adam
from actserve_trainer.algorithms.algorithm import Algorithm, Setup
from actserve_trainer.algorithms.needs import Needs
from actserve_trainer.data.trajectory import Trajectory
from actserve_trainer.networks.batch import Batch, minibatches
from actserve_trainer.networks.distributions import Gaussian
from actserve_trainer.networks.policy import PolicyNetwork
from actserve_trainer.settings.cloning import CloningSettings

_MAX_GRADIENT_NORM = 1.0
_LEAST_STD = 0.01
"""As a share of the actions' own deviation. Without a limit, an element that is easy to fit would drown the others."""


class Cloning(Algorithm):
    needs = Needs(rewards=False, probabilities=False, fresh=False)

    def __init__(self, setup: Setup, settings: CloningSettings, policy: PolicyNetwork | None = None) -> None:
        """Pass another algorithm's `policy` to train that as a clone."""
        super().__init__()
        self.settings = settings
        self.generator = setup.generator
        self.policy = policy or PolicyNetwork(setup.spaces, settings).to(setup.device)
        self.is_new = nn.Buffer(torch.tensor(policy is not None or not settings.start_from, device=setup.device))
        self.scales = nn.Buffer(torch.ones(self.policy.heads.width, device=setup.device))
        """The standard deviation of the teacher's actions, for each of the actor's outputs."""
        named = self.policy.named_parameters()
        trained = [weights for name, weights in named if weights.requires_grad and not name.startswith("critic")]
        self.optimizer = Adam([dict.fromkeys(trained, settings.learning_rate)], _MAX_GRADIENT_NORM)

    def remember(self, data: Trajectory) -> None:
        batch, _ = self.policy.prepare(data)
        self.policy.observe(data, batch)
        if self.is_new:
            self._start_at_the_mean(batch)
            self.is_new.fill_(False)

    def update(self, data: Trajectory, progress: Tensor) -> dict[str, Tensor]:
        batch, _ = self.policy.prepare(data)
        with torch.no_grad():
            memories = self.policy.predict(batch).memories if self.policy.memory else None
        count = self.gradient_steps(data.rewards.numel())
        losses = []
        for indices in minibatches(data, self.settings.sequence_length, count, self.generator):
            minibatch = batch.sequences(indices, memories)
            loss = -minibatch.mean(self.policy.log_probs(minibatch))
            self._descend(loss, 1 - progress)
            losses.append(loss.detach())
        return {"loss/policy": torch.stack(losses).mean()}

    def gradient_steps(self, steps: int) -> int:
        """The gradient steps in an update on this many steps."""
        return math.ceil(steps / self.settings.minibatch_steps)

    def passes(self, updates_in_a_pass: float) -> float:
        steps = round(updates_in_a_pass * self.settings.envs * self.settings.rollout_steps)
        return self.settings.gradient_steps_for(steps) / self.gradient_steps(steps)

    def _descend(self, loss: Tensor, rate_share: Tensor) -> None:
        """Adam moves all weights about equally far, so each output's are moved in proportion to its scale."""
        output = self.policy.actor_output
        weight = output.weight.detach().clone()
        bias = output.bias.detach().clone()
        self.optimizer.step(loss, rate_share)
        with torch.no_grad():
            output.weight.lerp_(weight, 1 - self.scales[:, None])
            output.bias.lerp_(bias, 1 - self.scales)
            for _, gaussian, columns in self._gaussians():
                gaussian.log_std.clamp_(min=(self.scales[columns] * _LEAST_STD).log())

    @torch.no_grad()
    def _start_at_the_mean(self, batch: Batch) -> None:
        """Initialises the output to the actions' mean and deviation, since a Box's bounds may be absent or far too
        wide.
        """
        output = self.policy.actor_output
        for leaf, gaussian, columns in self._gaussians():
            actions = (batch.actions[leaf].reshape(-1, gaussian.width) - gaussian.center) / gaussian.radius
            deviation = actions.std(0, correction=0).float()
            self.scales[columns] = torch.where(deviation > 0, deviation, 1)
            output.weight[columns] *= self.scales[columns, None]
            output.bias[columns] = actions.mean(0)
            gaussian.log_std.copy_(self.scales[columns].log())

    def _gaussians(self) -> list[tuple[int, Gaussian, slice]]:
        """The Gaussian heads that learn σ, each with its leaf's index and its columns of the actor's outputs."""
        found = []
        start = 0
        for leaf, head in enumerate(self.policy.heads.heads):
            if isinstance(head, Gaussian) and head.log_std.requires_grad:
                found.append((leaf, head, slice(start, start + head.width)))
            start += head.width
        return found
