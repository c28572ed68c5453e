"""Spaces during an import: spelling one out, comparing two, and drawing observations when there is no environment."""

import numpy as np

from actserve_policy.actions import tightest
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Array, Box, Dict, Discrete, Leaf, MultiDiscrete, Space, Tuple, choices, leaves
from actserve_policy.wire_spaces import told_apart


def spelling(space: Space) -> str:
    """Text that `read_space` takes, with no bounds on floats."""
    match space:
        case Dict(entries):
            return f"Dict({{{', '.join(f'{name!r}: {spelling(entry)}' for name, entry in entries.items())}}})"
        case Tuple(items):
            return f"Tuple({', '.join(map(spelling, items))})"
        case Box(shape, dtype, low, high):
            bounds = "-inf, inf" if dtype.kind == "f" else f"{min(low):.0f}, {max(high):.0f}"
            return f"Box({bounds}, {shape}{'' if dtype == np.float32 else f', {dtype}'})"
        case Discrete(n):
            return f"Discrete({n})"
        case MultiDiscrete(_, nvec):
            return f"MultiDiscrete({list(nvec)})"
    return f"MultiBinary({space.shape})"


def mismatch(kind: str, own: Space, whose: str, other: Space) -> InvalidInput:
    first, second = told_apart(own, other)
    return InvalidInput(
        f"the {kind} space of {whose} is ({first[:500]}), which differs from the one that it would be served"
        f" with, ({second[:500]}). Give the same space, or with `env=` a factory that applies the wrappers of training"
    )


def check_same(kind: str, own: Space, whose: str, other: Space | None) -> Space:
    """The space to serve. Actions get the bounds that either has, as a wrapper may have hidden them from the other."""
    if other is None:
        return own
    common = tightest(own, other) if kind == "action" else own if own == other else None
    if common is None:
        raise mismatch(kind, own, whose, other)
    return common


def random_leaves(space: Space, count: int) -> list[Array]:
    """A batch that fits the space, and is the same each time."""
    rng = np.random.default_rng(0)
    return [_random_leaf(leaf, (count, *leaf.shape), rng).astype(leaf.dtype) for _, leaf in leaves(space)]


def _random_leaf(leaf: Leaf, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    if not isinstance(leaf, Box):
        counts, starts = (np.reshape(values, leaf.shape) for values in choices(leaf))
        return np.asarray(rng.integers(counts, size=shape) + starts)
    low, high = leaf.bounds()
    # The largest float often stands for "unbounded", and no model was trained on values like it.
    bounded = np.maximum(np.abs(low), np.abs(high)) < 1e6
    even = rng.uniform(np.where(bounded, low, 0), np.where(bounded, high, 0), shape)
    values = np.where(bounded, even, np.clip(rng.normal(size=shape), low, high))
    return values if leaf.dtype.kind == "f" else values.round()
