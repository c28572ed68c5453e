"""Takes gymnasium's normalising wrappers off an environment.

Their running statistics make an episode depend on all the earlier ones, and a server's callers do not have them. So
policies get raw observations and normalise those themselves, and scores are in the task's own rewards.
"""

from dataclasses import dataclass, replace

import gymnasium
import numpy as np
from gymnasium import wrappers

from actserve_evaluation.environments.making import Env, layers
from actserve_evaluation.environments.spaces import from_gymnasium
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Array, Space

# These only move values about, so they work on raw observations as they did on normalised ones.
_REARRANGING = (wrappers.FlattenObservation, wrappers.ReshapeObservation, wrappers.TimeAwareObservation)


@dataclass(frozen=True)
class Statistics:
    """A normalised observation is (x - mean) / deviation, clipped to lie from `low` to `high`."""

    mean: Array
    deviation: Array
    low: Array
    high: Array


@dataclass(frozen=True)
class Normalizers:
    """What was taken off."""

    names: tuple[str, ...] = ()
    space: Space | None = None
    """The space of the normalised observations, if they were normalised."""
    frozen: Statistics | None = None
    """If the wrapper no longer updates its statistics, and nothing but clipping follows it."""


def without_normalizers(env: Env) -> tuple[Env, Normalizers]:
    """Also takes off the clipping that follows a normaliser, since that is meant for normalised values."""
    space = env.observation_space
    (inner, *outwards) = reversed(layers(env))
    names = []
    scales_rewards = False
    scales_observations = False
    frozen = None
    for layer in outwards:
        assert isinstance(layer, gymnasium.Wrapper)
        if isinstance(layer, wrappers.NormalizeObservation):
            frozen = None if layer.update_running_mean or scales_observations else _statistics(layer)
            scales_observations = True
        elif isinstance(layer, wrappers.NormalizeReward) or (
            scales_rewards and isinstance(layer, gymnasium.RewardWrapper)
        ):
            scales_rewards = True
        elif (
            scales_observations
            and isinstance(layer, gymnasium.ObservationWrapper)
            and not isinstance(layer, _REARRANGING)
        ):
            low, high = _clipping(layer)
            frozen = frozen and replace(frozen, low=frozen.low.clip(low), high=frozen.high.clip(None, high))
        else:
            if isinstance(layer, (*_REARRANGING, wrappers.FrameStackObservation)):
                frozen = None
            layer.env = inner
            inner = layer
            continue
        names.append(type(layer).__name__)
    if not scales_observations:
        return inner, Normalizers(tuple(names))
    return inner, Normalizers(tuple(names), from_gymnasium(space), frozen)


def _statistics(layer: wrappers.NormalizeObservation[Array, object, object]) -> Statistics:
    mean = np.asarray(layer.obs_rms.mean)
    deviation = np.sqrt(layer.obs_rms.var + layer.epsilon)
    return Statistics(mean, deviation, np.full(mean.shape, -np.inf), np.full(mean.shape, np.inf))


def _clipping(layer: gymnasium.ObservationWrapper[Array, object, Array]) -> tuple[Array, Array]:
    """The bounds that a wrapper clips to. One that does anything else has no meaning for raw observations."""
    shape = layer.env.observation_space.shape or ()
    values = np.array([-1e30, -7, -2, -0.5, 0, 0.25, 1, 3, 40, 1e30], np.float32)
    with np.errstate(all="ignore"):
        results = [np.asarray(layer.observation(np.full(shape, value))) for value in values]
    low = results[0]
    high = results[-1]
    if low.shape == shape and all(
        np.array_equal(got, np.full(shape, value).clip(low, high)) for value, got in zip(values, results, strict=True)
    ):
        return low, high
    raise InvalidInput(
        f"the wrapper {type(layer).__name__} changes what NormalizeObservation gives, which a server's callers could"
        " not do: take NormalizeObservation off, since networks normalise their observations themselves"
    )
