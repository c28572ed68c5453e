"""The true bounds of actions, where a wrapper such as ClipAction declares none.

A server's callers may not have that wrapper, so a policy must keep to the bounds itself.
"""

import copy
from contextlib import closing, suppress
from typing import Any, NoReturn

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorActionWrapper, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import VectorizeTransformAction

from actserve_evaluation.environments.making import Env, layers
from actserve_evaluation.environments.spaces import action_space_from_gymnasium
from actserve_policy.actions import limits, open_sides, packed, unpacked, unpacked_one
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Array, Box, Leaf, Space, choices, flatten, leaves, with_leaves

_FAR = 1e30
_RANDOM_TRIALS = 8


def true_action_space(env: Env) -> Space:
    """The action space, with real bounds in place of infinite ones where the wrappers only clip and scale.

    Behind any other change, such as a tanh, every value is a different action, so the bound stays infinite.
    """
    space = action_space_from_gymnasium(env.action_space)
    if not isinstance(env, gymnasium.Wrapper) or not _is_open(space):
        return space
    try:
        return _with_inner_bounds(env, true_action_space(env.env))
    except InvalidInput:  # the wrapper is there to turn actions into some other kind
        return space


def true_slot_action_space(batch: VectorEnv[Any, Any, Any]) -> Space:
    """As `true_action_space`, for one slot of a vector environment."""
    space = action_space_from_gymnasium(batch.single_action_space)
    if not _is_open(space):
        return space
    if isinstance(batch, SyncVectorEnv):
        return true_action_space(batch.envs[0])
    if isinstance(batch, AsyncVectorEnv):  # it has made such an instance itself, to learn the spaces
        with closing(batch.env_fns[0]()) as env:
            return true_action_space(env)
    if isinstance(batch, VectorizeTransformAction):
        with suppress(InvalidInput):
            return _with_inner_bounds(batch.wrapper, true_slot_action_space(batch.env))
    if not isinstance(batch, VectorWrapper) or isinstance(batch, VectorActionWrapper):
        return space
    return true_slot_action_space(batch.env) if batch.single_action_space == batch.env.single_action_space else space


def _is_open(space: Space) -> bool:
    return any(np.any(open_sides(leaf)) for _, leaf in leaves(space))


def _with_inner_bounds(env: gymnasium.Wrapper[Any, Any, Any, Any], inner: Space) -> Space:
    """The wrapper's action space, with the bounds that follow from the true ones inside it."""
    space = action_space_from_gymnasium(env.action_space)
    if _form(inner) != _form(space):
        return space
    sent = _trial_actions(space)
    received = _passed_on(env, space, sent)
    if received is None:  # a wrapper that keeps the space rarely changes the action
        return inner if env.action_space == env.env.action_space else space
    low, high = _bounds_before(sent, received, *_limits(inner))
    ends = np.cumsum([np.prod(leaf.shape, dtype=int) for _, leaf in leaves(space)])[:-1]
    parts = zip(leaves(space), np.split(low, ends), np.split(high, ends), strict=True)
    return with_leaves(space, (_closed(leaf, own_low, own_high) for (_, leaf), own_low, own_high in parts))


def _form(space: Space) -> list[Any]:
    return [(path, leaf.shape, choices(leaf)) for path, leaf in leaves(space)]


def _limits(space: Space) -> tuple[Array, Array]:
    """The lowest and highest value of every element, as flat arrays."""
    low, high = np.hstack([np.reshape(limits(leaf), (2, -1)) for _, leaf in leaves(space)])
    return low, high


def _rows(space: Space, actions: Any) -> Array:
    parts = [np.asarray(part) for part in flatten(space, actions)]
    return packed(parts).reshape(len(parts[0]), -1).astype(np.float64)


def _trial_actions(space: Space) -> Array:
    """Actions to probe a wrapper with: far below, far above, 0, 1 and random ones, all clipped to the space."""
    low, high = _limits(space)
    largest = np.hstack([np.full(np.prod(leaf.shape, dtype=int), _largest(leaf)) for _, leaf in leaves(space)])
    scattered = 3 * np.random.default_rng(0).normal(size=(_RANDOM_TRIALS, len(low)))
    rows = np.vstack([-largest, largest, np.zeros_like(low), np.ones_like(low), scattered])
    return _rows(space, unpacked(space, rows.clip(low, high)))


def _largest(leaf: Leaf) -> float:
    """A huge value for the leaf's dtype, with room for a wrapper to scale it."""
    if leaf.dtype.kind == "b":
        return 1
    return min(_FAR, float((np.finfo if leaf.dtype.kind == "f" else np.iinfo)(leaf.dtype).max) / 2)


class _Received(Exception):
    """Carries the action that reached the stand-in."""


class _StandIn(Env):
    """Takes the place of all that a wrapper wraps, so that no trial reaches the environment."""

    def __init__(self, env: Env) -> None:
        for name in "observation_space", "action_space":
            setattr(self, name, getattr(env, name, None))

    def step(self, action: Any) -> NoReturn:
        raise _Received(action)


def _passed_on(wrapper: gymnasium.Wrapper[Any, Any, Any, Any], space: Space, sent: Array) -> Array | None:
    """The actions that a copy of the wrapper passes on. None if it cannot run without its environment."""
    stand_in = _StandIn(wrapper.env)
    rows = []
    try:
        isolated = copy.deepcopy(wrapper, {id(layer): stand_in for layer in layers(wrapper.env)})
        for row in sent:
            try:
                with np.errstate(all="ignore"):
                    copy.copy(isolated).step(unpacked_one(space, row))
            except _Received as received:
                rows.append(np.hstack([np.ravel(part) for part in flatten(space, received.args[0])]))
        return np.array(rows, np.float64).reshape(sent.shape)
    except Exception:  # users' code can raise anything
        return None


def _bounds_before(sent: Array, received: Array, inner_low: Array, inner_high: Array) -> tuple[Array, Array]:
    """Fits received = clip(slope × sent + offset) to each element, and returns the sent values where clipping
    begins."""
    low = np.full(sent.shape[1], -np.inf)
    high = np.full(sent.shape[1], np.inf)
    floor = received[:2].min(axis=0)
    ceiling = received[:2].max(axis=0)
    with np.errstate(all="ignore"):
        measured = (received[3] - received[2]) / (sent[3] - sent[2])
        for slope, offset in (measured, received[2] - measured * sent[2]), (1, 0):
            fits = np.isclose((slope * sent + offset).clip(floor, ceiling), received, atol=1e-5).all(axis=0)
            ends = (np.array([np.maximum(floor, inner_low), np.minimum(ceiling, inner_high)]) - offset) / slope
            fits &= (ends[1] - ends[0]) * slope > 0
            ends.sort(axis=0)
            low = np.where(fits & (ends[0] > sent[0] / 2), ends[0], low)
            high = np.where(fits & (ends[1] < sent[1] / 2), ends[1], high)
    return low, high


def _closed(leaf: Leaf, low: Array, high: Array) -> Leaf:
    if not isinstance(leaf, Box):
        return leaf
    found = np.reshape([low, high], (2, *leaf.shape))
    closed = np.where(np.array(open_sides(leaf)) & np.isfinite(found), found, leaf.bounds())
    return leaf if np.array_equal(closed, leaf.bounds()) else Box.of(closed[0], closed[1], leaf.shape, leaf.dtype)
