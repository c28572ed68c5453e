"""A reply's actions as batches, if they are in the space that the caller knows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from actserve_policy.actions import limits
from actserve_policy.spaces import BRANCHES, Array, Box, Leaf, Space, flatten, leaves, unflatten


class OtherActions(Exception):
    """The reply is for another action space."""


class LeafActions:
    def __init__(self, space: Leaf) -> None:
        low, high = limits(space)
        continuous = isinstance(space, Box)
        self._space = space
        self._low = space.fitted(low) if isinstance(space, Box) else low
        self._high = space.fitted(high) if isinstance(space, Box) else high
        self._unclipped_dtype = np.float64 if continuous else space.dtype
        self._forms = (list, np.ndarray) if continuous or space.shape else (int, np.ndarray)

    def one(self, value: Any) -> Array:
        if not isinstance(value, self._forms):
            raise OtherActions
        return self._checked(np.array([value]))

    def many(self, values: Any) -> Array:
        if not isinstance(values, np.ndarray) or (values.dtype.kind == "f") != (self._space.dtype.kind == "f"):
            raise OtherActions
        return self._checked(values)

    def one_unclipped(self, value: Any) -> Array:
        return np.array([value], self._unclipped_dtype)

    def many_unclipped(self, values: Any) -> Array:
        return np.array(values, self._unclipped_dtype)

    def _checked(self, given: Array) -> Array:
        """A copy in the space's dtype."""
        if given.shape[1:] == self._space.shape and ((given >= self._low) & (given <= self._high)).all():
            actions = given.astype(self._space.dtype)
            if actions.dtype.kind == "f" or (actions == given).all():
                return actions
        raise OtherActions


class NestedActions:
    def __init__(self, space: Space) -> None:
        self._space = space
        self._leaves = [LeafActions(leaf) for _, leaf in leaves(space)]

    def one(self, value: Any) -> Any:
        return self._each(LeafActions.one, value)

    def many(self, values: Any) -> Any:
        return self._each(LeafActions.many, values)

    def one_unclipped(self, value: Any) -> Any:
        return self._each(LeafActions.one_unclipped, value)

    def many_unclipped(self, values: Any) -> Any:
        return self._each(LeafActions.many_unclipped, values)

    def _each(self, read: Callable[[LeafActions, Any], Array], value: Any) -> Any:
        try:
            parts = flatten(self._space, value)
        except (LookupError, TypeError, ValueError):
            raise OtherActions from None
        return unflatten(self._space, map(read, self._leaves, parts))


def reader_for(space: Space) -> LeafActions | NestedActions:
    return NestedActions(space) if isinstance(space, BRANCHES) else LeafActions(space)
