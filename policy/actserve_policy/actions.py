"""An action is a tree of leaves, as an observation is. A batch of them is that tree with an [N, ...] array at each."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from actserve_policy.spaces import (
    BRANCHES,
    Array,
    Box,
    Dict,
    Discrete,
    Leaf,
    Space,
    Tuple,
    choices,
    flatten,
    leaves,
    mask_size,
    unflatten,
    with_leaves,
)

_TOLERANCE = 1e-4
"""The absolute and relative tolerance within which continuous actions are the same."""


class ActionPart(NamedTuple):
    path: str
    leaf: Leaf
    columns: slice
    """For a discrete leaf, its columns of the logits and the mask. For a Box, those of the continuous outputs."""


def action_parts(space: Space) -> list[ActionPart]:
    parts = []
    ends = {True: 0, False: 0}
    for path, leaf in leaves(space, "action"):
        continuous = isinstance(leaf, Box)
        start = ends[continuous]
        ends[continuous] += mask_size(leaf) or math.prod(leaf.shape)
        parts.append(ActionPart(path, leaf, slice(start, ends[continuous])))
    return parts


def boxes(space: Space) -> list[Box]:
    """The continuous leaves."""
    return [leaf for _, leaf in leaves(space) if isinstance(leaf, Box)]


def continuous_size(space: Space) -> int:
    return sum(math.prod(box.shape) for box in boxes(space))


def unclipped_space(space: Space) -> Space:
    """Where a Gaussian's draws lie before they are clipped. Discrete leaves stay as they are."""

    def unclipped(leaf: Leaf) -> Leaf:
        return Box.of(-np.inf, np.inf, leaf.shape, np.float64) if isinstance(leaf, Box) else leaf

    return with_leaves(space, (unclipped(leaf) for _, leaf in leaves(space)))


def limits(leaf: Leaf) -> tuple[Array, Array]:
    """The lowest and the highest value of each element, in the leaf's shape."""
    if isinstance(leaf, Box):
        return leaf.bounds()
    counts, starts = choices(leaf)
    low = np.reshape(starts, leaf.shape)
    return low, low + np.reshape(counts, leaf.shape) - 1


def open_sides(leaf: Leaf) -> tuple[Array, Array]:
    """Where a leaf has no lower bound, and no upper one. The largest number that a type holds stands for none."""
    low, high = limits(leaf)
    largest = np.inf
    if isinstance(leaf, Box) and leaf.dtype.kind in "fi":
        largest = float(np.finfo(leaf.dtype).max if leaf.dtype.kind == "f" else np.iinfo(leaf.dtype).max)
    return low <= -largest, high >= largest


def tightest(first: Space, second: Space) -> Space | None:
    """If two action spaces differ only in bounds that one of them leaves open: the space with all those bounds.

    The order of a Dict's entries counts, as a mask follows it.
    """
    if [path for path, _ in leaves(first)] != [path for path, _ in leaves(second)]:
        return None
    merged = [_tightest(one, other) for (_, one), (_, other) in zip(leaves(first), leaves(second), strict=True)]
    return with_leaves(first, filter(None, merged)) if all(merged) else None


def _tightest(one: Leaf, other: Leaf) -> Leaf | None:
    if one == other:
        return one
    if not isinstance(one, Box) or not isinstance(other, Box) or (one.shape, one.dtype) != (other.shape, other.dtype):
        return None
    others = np.array(other.bounds())
    bounds = np.where(open_sides(one), others, one.bounds())
    agreed = (bounds == others) | np.array(open_sides(other))
    if not agreed.all() or (bounds[0] > bounds[1]).any():
        return None
    return Box.of(bounds[0], bounds[1], one.shape, one.dtype)


def action_at(space: Space, actions: Any, row: int) -> Any:
    """One action of a batch, as `env.step` takes it."""
    if type(space) is Discrete:
        return actions.item(row)
    if type(space) is Dict:
        return {name: action_at(entry, actions[name], row) for name, entry in space.entries.items()}
    if type(space) is Tuple:
        return tuple(action_at(item, part, row) for item, part in zip(space.items, actions, strict=True))
    return actions[row, ...]


def concatenated(space: Space, batches: Sequence[Any]) -> list[Array]:
    """The leaves of several batches, with their rows end to end."""
    if not isinstance(space, BRANCHES):
        return [np.concatenate(batches)]
    columns = zip(*(flatten(space, batch) for batch in batches), strict=True)
    return [np.concatenate(column) for column in columns]


def packed(parts: Sequence[Array]) -> Array:
    """The leaves of a batch as one array: a lone leaf as it is, or else all elements end to end, as float64."""
    if len(parts) == 1:
        return parts[0]
    return np.hstack([part.reshape(len(part), -1) for part in parts], dtype=np.float64)


def unpacked(space: Space, rows: Array) -> Any:
    """The batch that was `packed`, in the leaves' dtypes."""
    elements = rows.reshape(len(rows), -1)
    parts = []
    start = 0
    for _, leaf in leaves(space):
        end = start + math.prod(leaf.shape)
        parts.append(elements[:, start:end].reshape(-1, *leaf.shape).astype(leaf.dtype))
        start = end
    return unflatten(space, iter(parts))


def unpacked_one(space: Space, row: Any) -> Any:
    """One row of a batch that was `packed`, as `env.step` takes it."""
    return action_at(space, unpacked(space, np.array([row])), 0)


def same_actions(first: list[Array], second: list[Array]) -> Array:
    """[N] booleans: the rows in which every leaf agrees."""
    same = np.ones(len(first[0]), bool)
    for one, other in zip(first, second, strict=True):
        equal = np.isclose(one, other, _TOLERANCE, _TOLERANCE) if one.dtype.kind == "f" else one == other
        same &= equal.reshape(len(same), -1).all(axis=1)
    return same
