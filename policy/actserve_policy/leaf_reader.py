"""Checks the values of one leaf of an observation."""

import math
from typing import Any

import numpy as np

from actserve_policy.errors import InvalidInput
from actserve_policy.numbers import first_misfit, numbers
from actserve_policy.spaces import Array, Box, Discrete, Leaf, choices

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_SMALL = 64  # up to this many elements, Python's own arithmetic is quicker than a numpy reduction


class LeafReader:
    """Reads the values of one leaf into [N, ...] arrays of the leaf's dtype."""

    def __init__(self, owner: str, field: str, space: Leaf) -> None:
        self._owner = owner
        self._field = field
        self._space = space
        self._shape = space.shape
        self._dtype = space.dtype
        self._whole = space.dtype.kind != "f"
        self._quick_floats = not self._whole and math.prod(space.shape) <= _SMALL
        self._quick_range = range(space.start, space.start + space.n) if isinstance(space, Discrete) else None
        self._low: Any
        self._high: Any
        if not isinstance(space, Box):
            counts, starts = choices(space)
            self._low = np.reshape(starts, space.shape)
            self._high = self._low + np.reshape(counts, space.shape) - 1
            self._fitting = "whole numbers in range"
        elif self._whole:
            # A Box's own bounds are no limit: an observation a little outside them is ordinary.
            limits = None if space.dtype.kind == "b" else np.iinfo(space.dtype)
            self._low, self._high = (limits.min, limits.max) if limits else (0, 1)
            self._fitting = f"whole numbers from {self._low} to {self._high}"
        else:
            self._high = min(float(np.finfo(space.dtype).max), _FLOAT32_MAX)  # networks compute in float32
            self._low = -self._high
            self._fitting = f"finite numbers of at most {self._high:.2g}"

    def one(self, value: Any) -> Array:
        if self._quick_range is not None and type(value) is int and value in self._quick_range:
            return np.array((value,), np.int64)
        if type(value) is list and self._quick_floats and (len(value),) == self._shape:
            try:
                if math.hypot(*value) <= self._high:
                    return np.array((value,), self._dtype)
            except (TypeError, OverflowError):
                pass  # the checks below name what is wrong
        array = numbers(value, self._field)
        if array.shape != self._shape:
            if array.ndim or math.prod(self._shape) != 1:
                raise self.misshapen(array.shape)
            array = array.reshape(self._shape)  # many environments give a lone number bare
        # The norm is NaN or infinite if any element is, and is no smaller than any.
        if self._quick_floats and math.hypot(*array.ravel().tolist()) <= self._high:
            return array.astype(self._dtype, copy=False)[None]
        return self._converted(array, self._field)[None]

    def many(self, values: Any) -> Array:
        field = self._field.replace("observation", "observations", 1)
        array = numbers(values, field)
        if array.ndim == 0 or array.shape[1:] != self._shape or len(array) == 0:
            fits = ", ".join(["N", *map(str, self._shape)])
            raise InvalidInput(
                f"{field} has shape {list(array.shape)}, but {self._owner} takes [{fits}] with N of at least 1"
                f" ({self._space})"
            )
        return self._converted(array, field)

    def misshapen(self, shape: tuple[int, ...]) -> InvalidInput:
        size = math.prod(shape)
        fitting_size = math.prod(self._shape)
        if size != fitting_size:
            came = f"{size} value{'' if size == 1 else 's'}"
            fits = str(fitting_size)
        else:
            came = f"shape {list(shape)}"
            fits = f"shape {list(self._shape)}" if self._shape else "one bare number"
        return InvalidInput(f"{self._field} has {came}, but {self._owner} takes {fits} ({self._space})")

    def _converted(self, array: Array, field: str) -> Array:
        if isinstance(self._space, Box) and self._whole and array.dtype == self._dtype:
            return array
        # Either extreme is NaN if any element is.
        if not self._whole and self._low <= float(array.min()) and float(array.max()) <= self._high:
            return array.astype(self._dtype, copy=False)
        wide = array.astype(np.float32) if array.dtype == np.float16 else array
        wide = wide.astype(np.uint8) if wide.dtype.kind == "b" else wide
        fits = (wide >= self._low) & (wide <= self._high)
        if self._whole and wide.dtype.kind == "f":
            fits &= (wide == np.floor(wide)) & (np.abs(wide) < 2.0**63)
        if np.count_nonzero(fits) < fits.size:
            raise InvalidInput(
                f"{first_misfit(array, fits, field)}, but {self._owner} takes {self._fitting} ({self._space})"
            )
        return array.astype(self._dtype, copy=False)
