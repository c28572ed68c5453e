"""SAC's actor: a tanh Gaussian for Box actions, whose σ depends on the state, and a softmax for discrete ones."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm, softplus

from actserve_policy.actions import boxes
from actserve_policy.description import output_for
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Box
from actserve_trainer.data.trajectory import Leaves, State
from actserve_trainer.envs.task import Spaces
from actserve_trainer.networks.choices import Choices
from actserve_trainer.networks.critics import BATCH_NORM_EPSILON, BATCH_NORM_MOMENTUM
from actserve_trainer.networks.distributions import Categorical, Gaussian
from actserve_trainer.networks.layers import orthogonal
from actserve_trainer.networks.modules import Linear
from actserve_trainer.networks.policy import PolicyNetwork
from actserve_trainer.networks.rows import joined
from actserve_trainer.settings.sac import SACSettings

_LOG_STD_LIMITS = -10.0, 2.0
_OUTPUT_GAIN = 0.01  # so that it starts by trying all actions about equally often


class _Layer(nn.Module):
    """A linear layer with no bias, then BatchNorm, then ReLU."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.matrix = nn.Parameter(nn.functional.normalize(nn.init.orthogonal_(torch.empty(outputs, inputs))))
        self.gain = nn.Parameter(torch.ones(outputs))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.mean = nn.Buffer(torch.zeros(outputs))
        self.variance = nn.Buffer(torch.ones(outputs))

    def forward(self, x: Tensor, by_batch: bool) -> Tensor:
        linear = nn.functional.linear(x, self.matrix)
        return batch_norm(
            linear, self.mean, self.variance, self.gain, self.bias, by_batch, BATCH_NORM_MOMENTUM, BATCH_NORM_EPSILON
        ).relu_()


class NormalizedLayers(nn.ModuleList):
    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__(_Layer(*sizes) for sizes in pairwise(widths))

    def forward(self, x: Tensor, by_batch: bool = False) -> Tensor:
        """Only an update may use the batch's statistics, or an action would depend on the other calls beside it."""
        for layer in self:
            x = layer.forward(x, by_batch)
        return x


class Draw(NamedTuple):
    """What the actor makes of B states. A space without Box elements or discrete ones has 0 of those."""

    continuous: Tensor
    """[B, Box elements], between -1 and 1. A gradient passes through the draw (Kingma and Welling, 2014)."""
    log_density: Tensor
    """Of that draw."""
    log_probs: Tensor
    """[B, discrete elements, choices]"""


class SoftPolicy(PolicyNetwork):
    """It sees observations as any policy does, and has no critic of states."""

    actor: NormalizedLayers  # type: ignore[assignment]

    def __init__(self, spaces: Spaces, settings: SACSettings) -> None:
        super().__init__(spaces, settings)
        del self.critic_output
        heads = self.heads.heads
        for gaussian, box in zip(self.heads.gaussians, boxes(spaces.action_space), strict=True):
            gaussian.log_std.requires_grad_(False)  # it stays 0, so the heads' noise is standard
            _fit_bounds(gaussian, box, settings.action_limit)
        self.choices = Choices([head for head in heads if isinstance(head, Categorical)])
        is_box = np.repeat([isinstance(head, Gaussian) for head in heads], [head.width for head in heads])
        self.is_box = nn.Buffer(torch.tensor(is_box), persistent=False)
        self.box_columns = nn.Buffer(torch.tensor(np.flatnonzero(is_box)), persistent=False)
        self.logit_columns = nn.Buffer(torch.tensor(np.flatnonzero(~is_box)), persistent=False)
        self._is_squashed = _spans_its_boxes(spaces, settings)
        self.output = output_for(spaces.action_space, "squashed_gaussian" if self._is_squashed else "gaussian")

        widths = [self.encoder.width, *settings.hidden]
        self.actor = NormalizedLayers(widths)
        self.actor_output = orthogonal(Linear(widths[-1], self.heads.width), _OUTPUT_GAIN)
        self.log_std_output = orthogonal(Linear(widths[-1], self.heads.width), _OUTPUT_GAIN)

    def act(
        self, observations: Leaves, masks: Tensor | None, state: State, noise: Tensor | None = None
    ) -> tuple[Leaves, State]:
        features, next_state = self.step(observations, state)
        outputs, log_std = self._outputs(features)
        if noise is not None:
            outputs = outputs + noise * torch.where(self.is_box, log_std.exp(), 1)
        return self.heads.choose(self._squashed(outputs), masks), next_state

    def draw(self, features: Tensor, masks: Tensor, generator: torch.Generator, by_batch: bool = False) -> Draw:
        """a = tanh x for x = μ + σ ε, so log π(a) = log N(x) - log(1 - tanh² x)."""
        outputs, log_std = self._outputs(features, by_batch)
        mean = outputs.index_select(1, self.box_columns)
        log_std = log_std.index_select(1, self.box_columns)
        noise = torch.empty_like(mean).normal_(generator=generator)
        x = mean.addcmul(noise, log_std.exp())
        log_densities = (noise.square() + math.log(2 * math.pi)) / -2 - log_std - _log_tanh_slope(x)
        log_probs = self.choices.log_probs(outputs.index_select(1, self.logit_columns), masks)
        return Draw(x.tanh(), log_densities.sum(1), log_probs)

    def coded(self, actions: Leaves) -> tuple[Tensor, Tensor]:
        """Actions as the environment took them: the Box elements between -1 and 1, and the choices counted from 0."""
        rows = len(actions[0])
        continuous = [self.value_unit.new_empty(rows, 0)]
        picks = [self.box_columns.new_empty(rows, 0)]
        for head, leaf in zip(self.heads.heads, actions, strict=True):
            if isinstance(head, Gaussian):
                continuous.append((head.clip(leaf).reshape(rows, -1) - head.center) / head.radius)
            else:
                picks.append((leaf - head.starts).reshape(rows, -1))
        return joined(continuous), joined(picks)

    def forward(self, *arguments: Tensor) -> dict[str, Tensor]:
        leaves = len(self.layout.leaves)
        state = dict(zip(self.initial_state(0), arguments[leaves:], strict=True))
        features, next_state = self.step(list(arguments[:leaves]), state)
        outputs, log_std = self._outputs(features)
        named = self.heads.exported(self._squashed(outputs))
        mean = outputs.index_select(1, self.box_columns)
        log_std = log_std.index_select(1, self.box_columns)
        if self._is_squashed:
            named |= {"mean": mean, "log_std": log_std}
        elif "mean" in named:  # the Gaussian that has the tanh's value and slope at the mean
            named["log_std"] = named["log_std"] + log_std + _log_tanh_slope(mean).clamp(min=_LOG_STD_LIMITS[0])
        return named | {f"next_state.{name}": tensor for name, tensor in next_state.items()}

    def matrices(self) -> list[Tensor]:
        hidden = [layer.get_parameter("matrix") for layer in self.actor]
        return [*hidden, self.actor_output.weight, self.log_std_output.weight]

    def _outputs(self, features: Tensor, by_batch: bool = False) -> tuple[Tensor, Tensor]:
        """The means or logits, and log σ, each as wide as the heads."""
        hidden = self.actor.forward(features, by_batch)
        return self.actor_output.forward(hidden), self.log_std_output.forward(hidden).clamp(*_LOG_STD_LIMITS)

    def _squashed(self, outputs: Tensor) -> Tensor:
        return torch.where(self.is_box, outputs.tanh(), outputs)

    def _actor_outputs(self, features: Tensor) -> Tensor:
        outputs, _ = self._outputs(features)
        return self._squashed(outputs)


def _log_tanh_slope(x: Tensor) -> Tensor:
    """log(1 - tanh² x), in a form that stays finite for large x."""
    return 2 * (math.log(2) - x.abs() - softplus(-2 * x.abs()))


def _fit_bounds(gaussian: Gaussian, box: Box, limit: float | None) -> None:
    """Makes -1 and 1 stand for the Box's bounds, or for the limit where that is narrower."""
    low, high = (bound.ravel().astype(np.float64) for bound in box.bounds())
    if limit is None:
        largest = np.iinfo(box.dtype).max if box.dtype.kind in "iu" and box.dtype.itemsize >= 4 else 3e38
        if (np.maximum(-low, high) >= largest).any():
            raise InvalidInput(
                f"SAC draws actions between bounds, but the action space ({box}) lacks some. Give `action_limit=`,"
                " the largest size of a useful action"
            )
        return
    if (low >= limit).any() or (high <= -limit).any():
        raise InvalidInput(f"`action_limit={limit:g}` leaves no room in the action space ({box})")
    low = low.clip(min=-limit)
    high = high.clip(max=limit)
    gaussian.center.copy_(torch.tensor((low + high) / 2))
    gaussian.radius.copy_(torch.tensor(np.where(low < high, (high - low) / 2, 1)))


def _spans_its_boxes(spaces: Spaces, settings: SACSettings) -> bool:
    """Whether a bundle can say exactly what it does: a bundle's squashed Gaussian goes from bound to bound."""
    has_room = [np.less(*box.bounds()).all() for box in boxes(spaces.action_space)]
    return settings.action_limit is None and bool(has_room) and all(has_room)
