"""Converts a network whose action bounds differ from today's. Earlier releases believed wrappers that hide them.

A Gaussian's outputs are in units where the bounds are -1 and 1, so the same actions need other weights.
"""

import numpy as np

from actserve_policy.spaces import Array, Space
from actserve_trainer.networks.distributions import Gaussian
from actserve_trainer.networks.heads import ActionHeads
from actserve_trainer.run.learner import Arrays


def rebounded(weights: Arrays, earlier: Space, heads: ActionHeads) -> Arrays:
    """Converts weights for the action space `earlier`, so that `heads` gives the same means and deviations."""
    if earlier == heads.space:
        return weights
    scale, shift = change_of_units(earlier, heads)
    changed = {
        "actor_output.weight": weights["actor_output.weight"] * scale[:, None],
        "actor_output.bias": weights["actor_output.bias"] * scale + shift,
    }
    start = 0
    for number, head in enumerate(heads.heads):
        if isinstance(head, Gaussian):
            name = f"heads.{number}.log_std"
            changed[name] = weights[name] + np.log(scale[start : start + head.width])
        start += head.width
    return weights | changed


def change_of_units(earlier: Space, heads: ActionHeads) -> tuple[Array, Array]:
    """For each of the actor's outputs: now = scale × earlier + shift."""
    old_center, old_radius = _units(ActionHeads(earlier, initial_std=1))
    center, radius = _units(heads)
    return old_radius / radius, (old_center - center) / radius


def _units(heads: ActionHeads) -> tuple[Array, Array]:
    centers = []
    radii = []
    for head in heads.heads:
        if isinstance(head, Gaussian):
            centers.append(head.center.numpy(force=True))
            radii.append(head.radius.numpy(force=True))
        else:
            centers.append(np.zeros(head.width, np.float32))
            radii.append(np.ones(head.width, np.float32))
    return np.concatenate(centers), np.concatenate(radii)
