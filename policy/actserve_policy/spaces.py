"""The sets that observations and actions come from: gymnasium's spaces as plain data, without gymnasium.

A space is a tree whose leaves hold arrays. Models see a value as the list of its leaves, in the tree's order.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from actserve_policy.errors import InvalidInput, brief

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

MASK_ENTRY = "action_mask"
"""The entry of a Dict observation that holds the action mask, if there is one."""

MAX_ELEMENTS = 2**24
MAX_DEPTH = 16
_INT32 = np.iinfo(np.int32)


def _check_shape(shape: Shape) -> None:
    if len(shape) > 16 or not 1 <= math.prod(shape) <= MAX_ELEMENTS:
        raise InvalidInput(f"a space has shape {brief(list(shape))}; 1 to {MAX_ELEMENTS} elements on 16 axes fit")


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InvalidInput(f"a space has more than {MAX_DEPTH} levels of Tuple and Dict inside each other")


def _check_range(start: int, n: int) -> None:
    if not 1 <= n <= _INT32.max or start < _INT32.min or start + n - 1 > _INT32.max:
        raise InvalidInput(f"a discrete space has {n} values from {start}; at least one fits, all within 32 bits")


@dataclass(frozen=True)
class Discrete:
    n: int
    start: int = 0

    shape: ClassVar[Shape] = ()
    dtype: ClassVar[np.dtype[Any]] = np.dtype(np.int64)

    def __post_init__(self) -> None:
        _check_range(self.start, self.n)

    def __str__(self) -> str:
        return f"Discrete, {self.start} to {self.start + self.n - 1}"


@dataclass(frozen=True)
class Box:
    """`low` and `high` are flattened, or hold one bound for all elements. `Box.of` takes arrays."""

    shape: Shape
    dtype: np.dtype[Any]
    low: tuple[float, ...]
    high: tuple[float, ...]

    def __post_init__(self) -> None:
        _check_shape(self.shape)
        if self.dtype.kind not in "biuf" or self.dtype.itemsize > 8:
            raise InvalidInput(f"a Box has dtype {self.dtype}; booleans, integers and floats of up to 64 bits fit")
        if not {len(self.low), len(self.high)} <= {1, math.prod(self.shape)}:
            raise InvalidInput(f"a Box of shape {list(self.shape)} needs one bound, or one per element")
        if not np.all(np.less_equal(self.low, self.high)):
            raise InvalidInput("a Box has a lower bound that is above its upper bound, or is not a number")

    @classmethod
    def of(cls, low: Any, high: Any, shape: Sequence[int], dtype: Any = np.float32) -> "Box":
        def bound(values: Any) -> tuple[float, ...]:
            flat = np.asarray(values, dtype).astype(np.float64).ravel()
            return tuple((flat[:1] if (flat == flat[:1]).all() else flat).tolist())

        return cls(tuple(map(int, shape)), np.dtype(dtype), bound(low), bound(high))

    def bounds(self) -> tuple[Array, Array]:
        """The lower and upper bounds as float64 arrays of the space's shape."""
        size = math.prod(self.shape)
        return np.broadcast_to(self.low, size).reshape(self.shape), np.broadcast_to(self.high, size).reshape(self.shape)

    def fitted(self, values: Array) -> Array:
        """The nearest values in the Box, in its dtype, for values of its shape or a batch of them."""
        low, high = self._limits
        whole = self.dtype.kind != "f"
        nearest: Array = np.minimum(np.maximum(np.rint(values) if whole else values, low), high)
        return nearest.astype(self.dtype)

    @cached_property
    def _limits(self) -> tuple[Array, Array]:
        low, high = self.bounds()
        if self.dtype.kind in "iu":  # as a float64, the largest 64-bit integer is rounded up to one that overflows
            return low, np.minimum(high, np.nextafter(np.iinfo(self.dtype).max + 1.0, 0))
        return low, high

    def __str__(self) -> str:
        return f"Box, shape {list(self.shape)}" + ("" if self.dtype == np.float32 else f", {self.dtype}")


@dataclass(frozen=True)
class MultiDiscrete:
    """`nvec` and `start` are flattened. `MultiDiscrete.of` takes arrays."""

    shape: Shape
    nvec: tuple[int, ...]
    start: tuple[int, ...]
    dtype: np.dtype[Any] = field(default=Discrete.dtype, compare=False)
    """What actions come in. It is no part of the set of values, so versions of a policy may differ in it."""

    def __post_init__(self) -> None:
        _check_shape(self.shape)
        if not len(self.nvec) == len(self.start) == math.prod(self.shape):
            raise InvalidInput(f"a MultiDiscrete of shape {list(self.shape)} needs one nvec and start per element")
        for start, n in zip(self.start, self.nvec, strict=True):
            _check_range(start, n)
        if self.dtype.kind not in "iu":
            raise InvalidInput(f"a MultiDiscrete has dtype {self.dtype}, but an integer type is needed")

    @classmethod
    def of(cls, nvec: Any, start: Any = 0) -> "MultiDiscrete":
        counts = np.asarray(nvec)
        starts = np.broadcast_to(start, counts.shape)
        return cls(counts.shape, tuple(counts.ravel().tolist()), tuple(starts.ravel().tolist()))

    def __str__(self) -> str:
        return f"MultiDiscrete, sizes {brief(list(self.nvec))}" + (
            f" from {brief(list(self.start))}" if any(self.start) else ""
        )


@dataclass(frozen=True)
class MultiBinary:
    shape: Shape

    dtype: ClassVar[np.dtype[Any]] = np.dtype(np.int8)

    def __post_init__(self) -> None:
        _check_shape(self.shape)

    def __str__(self) -> str:
        return f"MultiBinary, shape {list(self.shape)}"


@dataclass(frozen=True)
class Tuple:
    items: tuple["Space", ...]

    def __post_init__(self) -> None:
        if not self.items:
            raise InvalidInput("a Tuple space has no parts")

    def __str__(self) -> str:
        return "Tuple of " + ", ".join(f"({item})" for item in self.items)


@dataclass(frozen=True)
class Dict:
    """Values go by name. The order of `entries` is that in which a model takes or gives them, and that of a mask."""

    entries: dict[str, "Space"]

    def __post_init__(self) -> None:
        if not self.entries or not all(isinstance(name, str) for name in self.entries):
            raise InvalidInput("a Dict space needs at least one entry, and text for every key")

    def __str__(self) -> str:
        return "Dict of " + ", ".join(f"{name} ({entry})" for name, entry in self.entries.items())


Leaf: TypeAlias = Discrete | Box | MultiDiscrete | MultiBinary
Space: TypeAlias = Leaf | Tuple | Dict
BRANCHES = Tuple, Dict


def leaves(space: Space, path: str = "observation") -> list[tuple[str, Leaf]]:
    """Each leaf with its path, such as `observation.stock` or `observation[1]`."""
    if isinstance(space, Tuple):
        return [leaf for i, item in enumerate(space.items) for leaf in leaves(item, f"{path}[{i}]")]
    if isinstance(space, Dict):
        return [leaf for name, entry in space.entries.items() for leaf in leaves(entry, f"{path}.{name}")]
    return [(path, space)]


def with_leaves(space: Space, new_leaves: Iterator[Leaf]) -> Space:
    """The same tree with other leaves."""
    if isinstance(space, Tuple):
        return Tuple(tuple(with_leaves(item, new_leaves) for item in space.items))
    if isinstance(space, Dict):
        return Dict({name: with_leaves(entry, new_leaves) for name, entry in space.entries.items()})
    return next(new_leaves)


def element_count(space: Space) -> int:
    """How many numbers a value holds, over all its leaves."""
    return sum(math.prod(leaf.shape) for _, leaf in leaves(space))


def byte_count(space: Space) -> int:
    """How many bytes those numbers take."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for _, leaf in leaves(space))


def flatten(space: Space, value: Any) -> list[Any]:
    """The leaves of a value, or of a batch, that is known to fit the space."""
    if isinstance(space, Tuple):
        return [leaf for item, part in zip(space.items, value, strict=True) for leaf in flatten(item, part)]
    if isinstance(space, Dict):
        return [leaf for name, entry in space.entries.items() for leaf in flatten(entry, value[name])]
    return [value]


def unflatten(space: Space, parts: Iterator[Any]) -> Any:
    """The value, or batch, whose leaves these are."""
    if isinstance(space, Tuple):
        return tuple(unflatten(item, parts) for item in space.items)
    if isinstance(space, Dict):
        return {name: unflatten(entry, parts) for name, entry in space.entries.items()}
    return next(parts)


def stack(space: Space, values: Sequence[Any]) -> Any:
    """Values as one batch in gymnasium's vector layout: the same tree, with an [N, ...] array at each leaf."""
    if not isinstance(space, Tuple | Dict):
        return np.array(values)
    columns = zip(*(flatten(space, value) for value in values), strict=True)
    return unflatten(space, (np.array(column) for column in columns))


def plain(space: Space, value: Any) -> Any:
    """A value as JSON would hold it. Policies take this form too."""
    return unflatten(space, (np.asarray(part).tolist() for part in flatten(space, value)))


def choices(space: Space) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """How many values each discrete element has, and its lowest one. A Box has no such elements."""
    if isinstance(space, BRANCHES):
        counts, starts = zip(*(choices(leaf) for _, leaf in leaves(space)), strict=True)
        return tuple(chain.from_iterable(counts)), tuple(chain.from_iterable(starts))
    if isinstance(space, Discrete):
        return (space.n,), (space.start,)
    if isinstance(space, MultiDiscrete):
        return space.nvec, space.start
    size = math.prod(space.shape) if isinstance(space, MultiBinary) else 0
    return (2,) * size, (0,) * size


def mask_size(space: Space) -> int:
    """The length of a mask: one entry per action, with the parts end to end, of which a bit has two. 0 for a Box."""
    return sum(choices(space)[0])
