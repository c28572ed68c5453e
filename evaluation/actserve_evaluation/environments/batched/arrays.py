"""A simulator's arrays, in whichever library it uses. None of those libraries is imported here."""

import sys
from typing import Any

import numpy as np

from actserve_policy.spaces import Array

_DLPACK_CUDA = 2


def _is_torch(array: Any) -> bool:
    return type(array) is not np.ndarray and "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def to_numpy(array: Any) -> Array:
    """It may share the array's memory."""
    return np.asarray(array.numpy(force=True) if _is_torch(array) else array)


def rows_of(array: Any, rows: Array) -> Array:
    """A copy in numpy. JAX would compile its indexing anew for each number of rows."""
    return to_numpy(array[rows]) if _is_torch(array) and not array.is_cpu else to_numpy(array)[rows]


def copied(array: Any) -> Any:
    return array.clone() if _is_torch(array) else array.copy()


def like(example: Any, values: Any, dtype: np.dtype[Any]) -> Any:
    """A copy of an array of numpy or torch, in the example's library and on its device."""
    if isinstance(example, np.ndarray):
        return to_numpy(values).astype(dtype)
    if _is_torch(example):
        torch = sys.modules["torch"]
        return torch.as_tensor(values).to(example.device, getattr(torch, dtype.name), copy=True)
    library = example.__array_namespace__()
    if _is_torch(values) and values.is_cuda and device_of(example) != "cpu":
        return library.from_dlpack(like(values, values, dtype))
    return library.asarray(to_numpy(values).astype(dtype), device=example.device)


def device_of(array: Any) -> str:
    """As torch names it."""
    if _is_torch(array):
        return str(array.device)
    kind, number = array.__dlpack_device__()
    return f"cuda:{number}" if kind == _DLPACK_CUDA else "cpu"
