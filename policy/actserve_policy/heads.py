"""How a model's outputs become actions: one head for each meaning that an output can have.

Outputs are [N, width] arrays, and masks are [N, actions] booleans or None. Every row is decided on its own.
A Dict or Tuple action has a head for each leaf.
"""

import math
from abc import ABC, abstractmethod
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from actserve_policy import noise
from actserve_policy.actions import ActionPart, action_parts, same_actions
from actserve_policy.description import OUTPUT_NAMES, Description
from actserve_policy.query import Details
from actserve_policy.spaces import BRANCHES, Array, Box, Discrete, Leaf, MultiBinary, MultiDiscrete, choices, unflatten

Epsilon: TypeAlias = float | Array | None
"""One for all rows, one for each, or the policy's own."""

_NEARLY_ONE = 1 - 2.0**-25  # beyond it, a float32 is rounded to 1


class Draw(NamedTuple):
    actions: Any
    log_probs: Array | None = None
    unclipped: Any = None


class Head(ABC):
    first_uniform = 0
    uniforms = 0
    """How many of a draw's uniform numbers it uses, from the `first_uniform` on."""

    @abstractmethod
    def greedy(self, outputs: list[Array], masks: Array | None) -> Any:
        """The best action of each row."""

    @abstractmethod
    def sample(self, outputs: list[Array], masks: Array | None, seeds: Array, steps: Array, epsilon: Epsilon) -> Draw:
        """A drawn action for each row."""

    @abstractmethod
    def log_probs(self, outputs: list[Array], masks: Array | None, actions: list[Array], epsilon: Epsilon) -> Array:
        """What `sample` would report, had it drawn the actions with these leaves. -inf where it never would."""

    def details(self, outputs: list[Array], masks: Array | None, epsilon: Epsilon) -> Details:
        return Details()


def _masked(scores: Array, masks: Array | None) -> Array:
    return scores if masks is None else np.where(masks, scores, -np.inf)


class _DiscreteHead(Head):
    """Discrete, MultiDiscrete and MultiBinary actions, with one score per action and the parts end to end."""

    def __init__(self, space: Discrete | MultiDiscrete | MultiBinary) -> None:
        counts, starts = choices(space)
        self._shape = space.shape
        self._dtype = space.dtype
        self._starts = np.array(starts)
        self._parts = [slice(a, b) for a, b in pairwise(accumulate(counts, initial=0))]
        self._start = space.start if isinstance(space, Discrete) else None
        self.uniforms = len(counts)

    @abstractmethod
    def _probabilities(self, scores: Array, masks: Array | None, epsilon: Epsilon) -> Array:
        """[N, n] float64 probabilities for one part of the action."""

    def greedy(self, outputs: list[Array], masks: Array | None) -> Array:
        scores = _masked(outputs[0], masks)
        return self._actions([scores[:, part].argmax(axis=1) for part in self._parts])

    def sample(self, outputs: list[Array], masks: Array | None, seeds: Array, steps: Array, epsilon: Epsilon) -> Draw:
        u = noise.uniform(seeds, steps, self.uniforms, self.first_uniform)
        rows = np.arange(len(u))
        picks = []
        log_probs = np.zeros(len(u))
        for i, probabilities in enumerate(self._by_part(outputs[0], masks, epsilon)):
            # The first action whose cumulative probability reaches u. As u > 0, its own probability is never 0.
            cumulative = probabilities.cumsum(axis=1)
            picks.append((cumulative < u[:, i, None] * cumulative[:, -1:]).sum(axis=1))
            log_probs += np.log(probabilities[rows, picks[-1]])
        return Draw(self._actions(picks), log_probs)

    def log_probs(self, outputs: list[Array], masks: Array | None, actions: list[Array], epsilon: Epsilon) -> Array:
        picks = actions[0].reshape(len(actions[0]), -1) - self._starts
        log_probs = np.zeros(len(picks))
        for i, probabilities in enumerate(self._by_part(outputs[0], masks, epsilon)):
            picked = np.arange(probabilities.shape[1]) == picks[:, i, None]
            with np.errstate(divide="ignore"):
                log_probs += np.log(probabilities.sum(axis=1, where=picked))
        return log_probs

    def details(self, outputs: list[Array], masks: Array | None, epsilon: Epsilon) -> Details:
        return Details(probabilities=np.hstack(self._by_part(outputs[0], masks, epsilon)))

    def _by_part(self, scores: Array, masks: Array | None, epsilon: Epsilon) -> list[Array]:
        return [self._probabilities(scores[:, p], None if masks is None else masks[:, p], epsilon) for p in self._parts]

    def _actions(self, picks: list[Array]) -> Array:
        if self._start is not None:
            return picks[0] + self._start if self._start else picks[0]
        actions: Array = np.stack(picks, axis=1) + self._starts
        return actions.reshape(-1, *self._shape).astype(self._dtype, copy=False)


class EpsilonGreedy(_DiscreteHead):
    def __init__(self, space: Discrete | MultiDiscrete | MultiBinary, epsilon: float) -> None:
        super().__init__(space)
        self._epsilon = epsilon

    def _probabilities(self, scores: Array, masks: Array | None, epsilon: Epsilon) -> Array:
        """p(a) = (1 - ε) [a is greedy] + ε / allowed actions."""
        epsilon = self._epsilon if epsilon is None else epsilon
        allowed = np.ones(scores.shape) if masks is None else masks
        probabilities: Array = allowed * (epsilon / allowed.sum(axis=1))[:, None]
        probabilities[np.arange(len(scores)), _masked(scores, masks).argmax(axis=1)] += 1 - epsilon
        return probabilities

    def details(self, outputs: list[Array], masks: Array | None, epsilon: Epsilon) -> Details:
        q_values = outputs[0].astype(np.float64)
        probabilities = super().details(outputs, masks, epsilon).probabilities
        return Details(q_values=q_values, probabilities=probabilities, value=_masked(q_values, masks).max(axis=1))


class Categorical(_DiscreteHead):
    def _probabilities(self, scores: Array, masks: Array | None, epsilon: Epsilon) -> Array:
        logits = _masked(scores.astype(np.float64), masks)
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        probabilities: Array = weights / weights.sum(axis=1, keepdims=True)
        return probabilities


class InverseGap(_DiscreteHead):
    """Inverse gap weighting (Foster and Rakhlin, 2020). Unlike logits, it favours the best action under any mask."""

    def _probabilities(self, scores: Array, masks: Array | None, epsilon: Epsilon) -> Array:
        """p(a) = 1 / (allowed actions + the best score - a's), and the best action takes the rest."""
        allowed = scores.shape[1] if masks is None else masks.sum(axis=1, keepdims=True)
        scores = _masked(scores.astype(np.float64), masks)
        probabilities: Array = 1 / (allowed + (scores.max(axis=1, keepdims=True) - scores))
        probabilities[np.arange(len(scores)), scores.argmax(axis=1)] += 1 - probabilities.sum(axis=1)
        return probabilities


class Deterministic(Head):
    """The output is the action, which only needs clipping to the bounds, and rounding in a Box of integers."""

    def __init__(self, space: Box) -> None:
        self._space = space
        self._low, self._high = (bound.ravel() for bound in space.bounds())

    def greedy(self, outputs: list[Array], masks: Array | None) -> Array:
        return self._space.fitted(self._shaped(outputs[0]))

    def sample(self, outputs: list[Array], masks: Array | None, seeds: Array, steps: Array, epsilon: Epsilon) -> Draw:
        return Draw(self.greedy(outputs, masks))

    def log_probs(self, outputs: list[Array], masks: Array | None, actions: list[Array], epsilon: Epsilon) -> Array:
        return certainty([self.greedy(outputs, masks)], actions)

    def _shaped(self, rows: Array) -> Array:
        return rows.reshape(-1, *self._space.shape)


def certainty(chosen: list[Array], actions: list[Array]) -> Array:
    """The log-probabilities of actions under a policy that always takes the chosen ones."""
    return np.where(same_actions(chosen, actions), 0.0, -np.inf)


def _log_density(z: Array, log_std: Array) -> Array:
    """Of each element of x = mean + σ z."""
    log_density: Array = -0.5 * z**2 - log_std - 0.5 * math.log(2 * math.pi)
    return log_density


def _log_density_at(x: Array, mean: Array, log_std: Array) -> Array:
    log_std = log_std.astype(np.float64)
    return _log_density((x - mean) / np.exp(log_std), log_std)


class _Gaussian(Deterministic):
    def __init__(self, space: Box) -> None:
        super().__init__(space)
        self.uniforms = 2 * math.prod(space.shape)

    def _draw(self, mean: Array, log_std: Array, seeds: Array, steps: Array) -> tuple[Array, Array]:
        """Draws x = mean + σ z, and gives each element's log-density."""
        z = noise.normal(seeds, steps, mean.shape[1], self.first_uniform)
        log_std = log_std.astype(np.float64)
        return mean + np.exp(log_std) * z, _log_density(z, log_std)


class ClippedGaussian(_Gaussian):
    def sample(self, outputs: list[Array], masks: Array | None, seeds: Array, steps: Array, epsilon: Epsilon) -> Draw:
        x, log_density = self._draw(outputs[0], outputs[1], seeds, steps)
        return Draw(self.greedy([x], None), log_density.sum(axis=1), self._shaped(x))

    def log_probs(self, outputs: list[Array], masks: Array | None, actions: list[Array], epsilon: Epsilon) -> Array:
        """Of unclipped draws."""
        x = actions[0].reshape(outputs[0].shape).astype(np.float64)
        log_probs: Array = _log_density_at(x, outputs[0], outputs[1]).sum(axis=1)
        return log_probs


class SquashedGaussian(_Gaussian):
    """a = low + (tanh x + 1) (high - low) / 2, with x Gaussian."""

    def greedy(self, outputs: list[Array], masks: Array | None) -> Array:
        squashed = np.tanh(outputs[0], dtype=np.float64)
        return super().greedy([self._low + (squashed + 1) * (self._high - self._low) / 2], masks)

    def sample(self, outputs: list[Array], masks: Array | None, seeds: Array, steps: Array, epsilon: Epsilon) -> Draw:
        x, log_density = self._draw(outputs[0], outputs[1], seeds, steps)
        return Draw(self.greedy([x], None), (log_density - self._log_derivative(x)).sum(axis=1))

    def log_probs(self, outputs: list[Array], masks: Array | None, actions: list[Array], epsilon: Epsilon) -> Array:
        squashed = 2 * (actions[0].reshape(outputs[0].shape) - self._low) / (self._high - self._low) - 1
        x = np.arctanh(squashed.clip(-_NEARLY_ONE, _NEARLY_ONE))
        log_density = _log_density_at(x, outputs[0], outputs[1]) - self._log_derivative(x)
        log_probs: Array = np.where(np.abs(squashed) <= 1, log_density, -np.inf).sum(axis=1)
        return log_probs

    def _log_derivative(self, x: Array) -> Array:
        """ln da/dx, with ln(1 - tanh² x) in a form that stays finite for large x."""
        log_derivative: Array = 2 * (math.log(2) - x - np.logaddexp(0, -2 * x)) + np.log((self._high - self._low) / 2)
        return log_derivative


class _LeafHead(NamedTuple):
    head: Head
    part: ActionPart
    outputs: list[int]
    """Which of the model's outputs it reads."""

    def own(self, outputs: list[Array], masks: Array | None) -> tuple[list[Array], Array | None]:
        columns = self.part.columns
        own_masks = None if masks is None or isinstance(self.part.leaf, Box) else masks[:, columns]
        return [outputs[i][:, columns] for i in self.outputs], own_masks


class Composite(Head):
    """Dict and Tuple actions. The leaves are drawn independently, so their log-probabilities add up."""

    def __init__(self, description: Description) -> None:
        self._space = description.action_space
        self._leaves: list[_LeafHead] = []
        names = OUTPUT_NAMES[description.output]
        for part in action_parts(self._space):
            head = head_of_leaf(description, part.leaf)
            head.first_uniform = self.uniforms
            self.uniforms += head.uniforms
            own_names = OUTPUT_NAMES[description.output_of(part.leaf)]
            self._leaves.append(_LeafHead(head, part, [names.index(name) for name in own_names]))

    def greedy(self, outputs: list[Array], masks: Array | None) -> Any:
        return unflatten(self._space, (leaf.head.greedy(*leaf.own(outputs, masks)) for leaf in self._leaves))

    def sample(self, outputs: list[Array], masks: Array | None, seeds: Array, steps: Array, epsilon: Epsilon) -> Draw:
        draws = [leaf.head.sample(*leaf.own(outputs, masks), seeds, steps, epsilon) for leaf in self._leaves]
        log_probs = [draw.log_probs for draw in draws if draw.log_probs is not None]
        unclipped = None
        if any(draw.unclipped is not None for draw in draws):
            parts = (draw.actions.copy() if draw.unclipped is None else draw.unclipped for draw in draws)
            unclipped = unflatten(self._space, parts)
        actions = unflatten(self._space, (draw.actions for draw in draws))
        return Draw(actions, reduce(np.add, log_probs) if log_probs else None, unclipped)

    def log_probs(self, outputs: list[Array], masks: Array | None, actions: list[Array], epsilon: Epsilon) -> Array:
        pairs = zip(self._leaves, actions, strict=True)
        parts = [leaf.head.log_probs(*leaf.own(outputs, masks), [action], epsilon) for leaf, action in pairs]
        return reduce(np.add, parts)

    def details(self, outputs: list[Array], masks: Array | None, epsilon: Epsilon) -> Details:
        parts = (leaf.head.details(*leaf.own(outputs, masks), epsilon).probabilities for leaf in self._leaves)
        probabilities = [part for part in parts if part is not None]
        return Details(probabilities=np.hstack(probabilities) if probabilities else None)


def head_of_leaf(description: Description, leaf: Leaf) -> Head:
    if isinstance(leaf, Box):
        continuous = {"gaussian": ClippedGaussian, "squashed_gaussian": SquashedGaussian, "action": Deterministic}
        return continuous[description.output_of(leaf)](leaf)
    if description.output == "inverse_gap":
        return InverseGap(leaf)
    return Categorical(leaf) if description.epsilon is None else EpsilonGreedy(leaf, description.epsilon)


def head_for(description: Description) -> Head:
    space = description.action_space
    return Composite(description) if isinstance(space, BRANCHES) else head_of_leaf(description, space)
