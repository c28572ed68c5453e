"""Soft actor-critic (Haarnoja et al., 2018), which maximises the return plus α times the policy's entropy.

The critics Q(s, a) learn from replayed steps, and the actor π(a|s) climbs them. The rest follows XQC (Palenicek et al.,
2026) and FlashSAC (Kim et al., 2026), which learn from far fewer steps: categorical critics, BatchNorm, weights of
length 1, and scaled rewards.
"""

import copy
import math

import torch
from torch import Tensor, nn

from actserve_trainer.algorithms.adam import Adam
from actserve_trainer.algorithms.algorithm import CLONE_STD, Setup
from actserve_trainer.algorithms.off_policy import OffPolicy
from actserve_trainer.data.hindsight import HindsightBuffer
from actserve_trainer.data.replay import Transitions
from actserve_trainer.data.return_scale import ReturnScale
from actserve_trainer.data.trajectory import Trajectory
from actserve_trainer.networks.critics import CRITICS, VALUE_LIMIT, Critics, normalize_units, projected
from actserve_trainer.networks.soft_policy import Draw, SoftPolicy
from actserve_trainer.networks.user_encoder import UserEncoder
from actserve_trainer.run.sizing import check_network_size, critic_dtype
from actserve_trainer.settings.sac import SACSettings

_ACTOR_PERIOD = 2
"""The critics take so many gradient steps for each of the actor's."""
_RETURN_STEPS = 5
"""n-step targets carry a reward back sooner, but lean towards the policy that played. A log's may be a poor one."""
_BOX_ENTROPY = -0.5
"""The target for each element of a Box."""
_DISCRETE_ENTROPY = 0.3
"""The target for discrete elements, as a share of the most that their masks allow."""
_FINAL_RATE_SHARE = 1 / 3
_WARM_UP_SPEED = 5
"""While the policy stands still, the target critics can safely follow so many times as fast."""
_IMITATION_HALF_LIFE = 5000
_STEPS_ON_A_LOG = 5000, 50_000
"""The fewest and the most gradient steps, by default. Between them, there is one for each logged step."""


class SAC(OffPolicy):
    policy: SoftPolicy

    def __init__(self, setup: Setup, settings: SACSettings) -> None:
        super().__init__(setup, settings)
        self.settings = settings
        self.sizes = settings.sizes(setup.slots, setup.device.type == "cuda")
        self.discount = settings.discount_for(setup.task.spec.max_episode_steps if setup.task else None)
        self.return_steps = settings.return_steps or (_RETURN_STEPS if setup.source == "simulator" else 1)
        as_critics = settings.model_copy(update={"hidden": self.sizes.critic_hidden})
        check_network_size(setup.spaces, as_critics, 2 * CRITICS * self.sizes.batch_size)
        self.policy = SoftPolicy(setup.spaces, settings)
        dtype = critic_dtype(settings.precision, self.sizes.critic_hidden, setup.device)
        self.critics = Critics(self.policy.encoder.width + self.policy.heads.width, self.sizes.critic_hidden, dtype)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_temperatures = nn.Parameter(torch.full((2,), math.log(settings.initial_temperature)))
        """log α for the Box elements, and for the discrete ones, whose entropy has another scale."""
        self.return_scale = ReturnScale(self.discount, setup.slots, VALUE_LIMIT)
        self.to(setup.device)

        # The encoder learns from the critics' loss alone (Yarats et al., 2021).
        encoder = {*self.policy.encoder.parameters()}
        trained = [weights for weights in self.policy.parameters() if weights.requires_grad]
        of_critics = [*self.critics.parameters(), *(weights for weights in trained if weights in encoder)]
        of_actor = [self.log_temperatures, *(weights for weights in trained if weights not in encoder)]
        self.critic_optimizer = Adam([dict.fromkeys(of_critics, settings.learning_rate)], max_norm=0)
        self.actor_optimizer = Adam([dict.fromkeys(of_actor, settings.learning_rate)], max_norm=0)

    def take(self, data: Trajectory, is_log: bool) -> None:
        super().take(data, is_log)
        self.return_scale.observe(data, is_log)
        if isinstance(self.buffer, HindsightBuffer):
            self.return_scale.make_room(self.buffer.largest_reward / (1 - self.discount))

    def forget_open_episodes(self) -> None:
        super().forget_open_episodes()
        self.return_scale.forget_open_episodes()

    @torch.no_grad()
    def start_exploring(self) -> None:
        self.policy.log_std_output.weight.zero_()
        self.policy.log_std_output.bias.fill_(math.log(CLONE_STD))

    def steps_of_a_fixed_log(self, steps: int, passes: float | None) -> int:
        fewest, most = _STEPS_ON_A_LOG
        gradient_steps = passes * steps / self.sizes.batch_size if passes else min(max(steps, fewest), most)
        if self.is_inherited:
            gradient_steps += self.settings.warm_up
        return math.ceil(gradient_steps / self.sizes.updates_per_step)

    def replay(self, steps: int, progress: Tensor, critics_only: bool = False) -> dict[str, Tensor]:
        policy = self.policy
        rate_share = 1 - (1 - _FINAL_RATE_SHARE) * progress
        target_rate = min(1, self.settings.target_rate * (_WARM_UP_SPEED if critics_only else 1))
        unit = self.return_scale.unit
        scalars = {"critic/reward_unit": unit}
        updates = max(1, round(steps * self.sizes.updates_per_step))
        for update in range(updates):
            batch = self.buffer.sample(self.sizes.batch_size, self.generator, self.return_steps, self.discount)
            inputs = policy.preprocessor.of_stacks(batch.observations)
            with torch.set_grad_enabled(not critics_only):
                features = policy.encoder.forward(inputs)

            critic_loss = self.critic_loss(batch, features, unit)
            self.critic_optimizer.step(critic_loss, rate_share)
            normalize_units(self.critics.matrices())
            self._move_targets(target_rate)
            scalars["loss/value"] = critic_loss.detach()

            if update % _ACTOR_PERIOD == 0 and not critics_only:
                actor_loss, measures = self.actor_loss(batch, features.detach(), progress)
                self.actor_optimizer.step(actor_loss, rate_share)
                self._constrain_actor()
                scalars |= measures
        self.critic_steps.add_(updates)
        if isinstance(policy.encoder, UserEncoder) and not critics_only:
            with torch.no_grad():
                policy.encoder.observe(inputs)
        return scalars

    def critic_loss(self, batch: Transitions, features: Tensor, unit: Tensor) -> Tensor:
        """The cross-entropy towards the distribution of R + γⁿ (Z(s', a') + α H(s')), for a' drawn from π.

        R is the discounted reward of the n steps from s to s', and Z is the target critic with the lower mean.
        """
        policy = self.policy
        size = len(features)
        with torch.no_grad():
            next_features = policy.encoder.forward(policy.preprocessor.of_stacks(batch.next_observations))
            draw = policy.draw(next_features, batch.next_masks, self.generator)
            next_picks = policy.choices.draw(draw.log_probs, self.generator)
        # (s, a) and (s', a') are one batch, so that BatchNorm measures both alike (Bhatt et al., 2024).
        taken = self._rows(features, *policy.coded(batch.actions))
        rows = torch.cat([taken, self._rows(next_features, draw.continuous, next_picks)])

        with torch.no_grad():
            both = self.target_critics.logits(rows, slice(size, None)).softmax(1)
            first_is_lower = torch.lt(*self.critics.means(both))
            bonus = (self.log_temperatures.exp()[:, None] * _entropies(draw)).sum(0)
            onward = self.discount**batch.steps * ~batch.terminated
            returns = batch.rewards / unit + onward * (self.critics.atoms[:, None] + bonus)
            target = projected(returns, torch.where(first_is_lower, both[0], both[1]))
        log_probs = self.critics.logits(rows, slice(size)).log_softmax(1)
        return (target * log_probs).sum() / -size

    def actor_loss(self, batch: Transitions, features: Tensor, progress: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """E[α log π(a|s) - min Q(s, a)] for a drawn from π, and the loss that moves α towards the target entropy.

        For discrete elements, the mean is taken over their choices (Christodoulou, 2019).
        """
        policy = self.policy
        box_temperature, discrete_temperature = self.log_temperatures.detach().exp()
        draw = policy.draw(features, batch.masks, self.generator, by_batch=not self.is_inherited)
        picks, log_probs = policy.choices.alternatives(draw.log_probs, self.generator)
        values = self.critics.lower_value(self._rows(features, draw.continuous, picks)).view_as(log_probs)
        costs = box_temperature * draw.log_density + discrete_temperature * log_probs - values
        policy_loss = (log_probs.exp() * costs).sum(0).mean()
        if self.source == "fixed log" or self.is_inherited:
            # Critics overrate actions that they have not seen, so stay near those they have (Fujimoto and Gu, 2021).
            weight = self._imitation_weight(progress) * values.detach().abs().mean().clamp(min=1)
            policy_loss = policy_loss + weight * _distance(draw, *policy.coded(batch.actions))

        entropies = _entropies(draw).detach().mean(1)
        temperature_loss = self.log_temperatures @ (entropies - self._target_entropies(batch.masks))

        return policy_loss + temperature_loss, {
            "loss/policy": policy_loss.detach(),
            "policy/entropy": entropies.sum(),
            "policy/temperature": box_temperature if len(policy.box_columns) else discrete_temperature,
            "critic/value": values.detach()[0].mean(),
        }

    def _rows(self, features: Tensor, continuous: Tensor, picks: Tensor) -> Tensor:
        """What the critics take. Picks may have a further axis in front, for several actions in each state."""
        codes = self.policy.choices.one_hot(picks)
        shared = [part.expand(*codes.shape[:-1], -1) for part in (features, continuous)]
        return torch.cat([*shared, codes], -1).flatten(0, -2)

    def _target_entropies(self, masks: Tensor) -> Tensor:
        most = self.policy.choices.allowed(masks).sum(2).log().sum(1).mean()
        return torch.stack(
            [torch.full_like(most, _BOX_ENTROPY * len(self.policy.box_columns)), _DISCRETE_ENTROPY * most]
        )

    def _imitation_weight(self, progress: Tensor) -> Tensor | float:
        """It fades where the policy can try its actions out."""
        if self.source == "fixed log":
            return self.settings.imitation_weight
        return self.settings.imitation_weight * (1 - progress) * torch.exp2(self.critic_steps / -_IMITATION_HALF_LIFE)

    @torch.no_grad()
    def _constrain_actor(self) -> None:
        if not self.is_inherited:  # whose weights and statistics must go on meaning what they did
            normalize_units(self.policy.matrices())
        if self.source == "fixed log":  # there is nothing to explore, and more entropy would lead away from the log
            self.log_temperatures.clamp_(max=math.log(self.settings.initial_temperature))

    @torch.no_grad()
    def _move_targets(self, rate: float) -> None:
        torch._foreach_lerp_([*self.target_critics.parameters()], [*self.critics.parameters()], rate)


def _distance(draw: Draw, continuous: Tensor, picks: Tensor) -> Tensor:
    """From given actions: the squared error of a Box element, or the cross-entropy of a discrete one, on average."""
    errors = (draw.continuous - continuous).square()
    surprises = -draw.log_probs.gather(2, picks[..., None])[..., 0]
    return torch.cat([errors, surprises], 1).mean()


def _entropies(draw: Draw) -> Tensor:
    """[2, B]: an estimate for the Box elements, and the exact entropy of the discrete ones."""
    return -torch.stack([draw.log_density, (draw.log_probs.exp() * draw.log_probs).sum((1, 2))])
