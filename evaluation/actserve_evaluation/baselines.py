"""Baselines to compare a policy with: random actions, or a rule that the user wrote."""

import numpy as np

from actserve_evaluation.episodes import Actor, Batch
from actserve_evaluation.rules import rule_actor
from actserve_policy import noise
from actserve_policy.actions import ActionPart, action_parts, continuous_size, packed
from actserve_policy.errors import InvalidInput, brief
from actserve_policy.spaces import Array, Box, Space, choices, mask_size

RANDOM = "random"


def is_baseline(name: str) -> bool:
    return name == RANDOM or ".py:" in name


def check_baseline(name: str) -> None:
    if not is_baseline(name):
        raise InvalidInput(f"{brief(name)} is no baseline: give random, or a rule as file.py:function")


def baseline_actor(name: str, observation_space: Space, space: Space, accepted: Space | None = None) -> Actor:
    """`accepted` is the environment's declared action space, which behind a clipping wrapper is wider than `space`."""
    check_baseline(name)
    return random_actor(space) if name == RANDOM else rule_actor(name, observation_space, accepted or space)


def random_actor(space: Space) -> Actor:
    """Uniform among the allowed actions, and standard normal where a Box is unbounded. The seed decides each draw."""
    actors = []
    first_uniform = 0
    for part in action_parts(space):
        actors.append(_random_leaf(part, first_uniform))
        first_uniform += mask_size(part.leaf) + 2 * continuous_size(part.leaf)
    return lambda batch: packed([act(batch) for act in actors])


def _random_leaf(part: ActionPart, first_uniform: int) -> Actor:
    space = part.leaf
    counts, starts = choices(space)

    def choose(batch: Batch) -> Array:
        draws = noise.uniform(batch.seeds, batch.steps, sum(counts), first_uniform)
        allowed = draws if batch.masks is None else draws * batch.masks[:, part.columns]
        parts = np.split(allowed, np.cumsum(counts)[:-1], axis=1)
        actions: Array = np.stack([part.argmax(axis=1) for part in parts], axis=1) + starts
        return actions.reshape(-1, *space.shape)

    if not isinstance(space, Box):
        return choose
    low, high = (bound.ravel() for bound in space.bounds())
    bounded = np.isfinite(low) & np.isfinite(high)
    padding = 0.0 if space.dtype.kind == "f" else 0.5  # so that rounding gives the ends their full share

    def draw(batch: Batch) -> Array:
        actions = noise.normal(batch.seeds, batch.steps, len(low), first_uniform)
        shares = noise.uniform(batch.seeds, batch.steps, len(low), first_uniform)[:, bounded]
        actions[:, bounded] = (low[bounded] - padding) * (1 - shares) + (high[bounded] + padding) * shares
        return space.fitted(actions.reshape(-1, *space.shape))

    return draw
