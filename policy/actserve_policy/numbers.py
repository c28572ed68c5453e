"""A caller's values as checked numbers. Each function raises `InvalidInput`, naming the field."""

from decimal import Decimal
from typing import Any

import numpy as np

from actserve_policy.errors import InvalidInput, brief
from actserve_policy.spaces import Array

_INTEGERS = int, np.integer


def numbers(value: Any, field: str) -> Array:
    if value is None:
        raise InvalidInput(f"{field} is missing")
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        raise InvalidInput(f"{field} is {brief(value)}, but numbers in rows of equal length are needed") from None
    if array.dtype.kind not in "biuf":
        raise InvalidInput(f"{field} is {brief(value)}, but numbers of up to 64 bits are needed")
    return array


def first_misfit(array: Array, fits: Array, field: str) -> str:
    """Names the first element that does not fit."""
    index = tuple(np.argwhere(~fits)[0].tolist())
    return f"{field}{list(index) if index else ''} is {array[index]}"


def counter(value: Any, field: str) -> int:
    """A seed or a step. Readers of the decision log give its seeds as `Decimal`."""
    if type(value) is Decimal and value.is_finite() and 0 <= value < 2**64 and value == int(value):
        return int(value)
    if isinstance(value, _INTEGERS) and 0 <= (number := int(value)) < 2**64:
        return number
    raise InvalidInput(f"{field} is {brief(value)}, but a whole number from 0 to 2^64 - 1 is needed")


def counters(values: Any, rows: int, field: str) -> Array:
    """The seeds or steps of a batch, one per row."""
    if getattr(values, "dtype", None) == np.dtype(object) and np.ndim(values) == 1:
        values = list(values)
    if isinstance(values, list | tuple | range):  # numpy would round a list with large and small numbers to floats
        values = np.array([counter(value, field) for value in values], np.uint64)
    array = numbers(values, field)
    if array.shape != (rows,) or array.dtype.kind not in "iu":
        raise InvalidInput(
            f"{field} has shape {list(array.shape)} and type {array.dtype}, but [{rows}] integers are needed,"
            " one per observation"
        )
    if array.min() < 0:
        raise InvalidInput(f"{first_misfit(array, array >= 0, field)}, but whole numbers from 0 are needed")
    return array.astype(np.uint64, copy=False)
