"""Observations, actions and masks as Arrow columns, and back.

A Discrete value is an integer, an array is a list that is flattened row-major, and a Dict or a Tuple is a struct. An
image is its bytes, as a list would take longer to write than a network takes to answer it. The type depends only on
what all versions of a name share, so that their files read as one table.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from actserve_policy.spaces import Array, Dict, Leaf, MultiDiscrete, Space, Tuple

MASK_TYPE = pa.list_(pa.bool_())
_MOST_LISTED_BYTES = 1024


def column_type(space: Space) -> pa.DataType:
    if isinstance(space, Tuple | Dict):
        return pa.struct([(name, column_type(part)) for name, part in _in_stored_order(space, _parts(space))])
    if _is_image(space):
        return pa.binary()
    element = pa.from_numpy_dtype(_stored_dtype(space))
    return pa.list_(element) if space.shape else element


def to_column(space: Space, leaves: Sequence[Array]) -> pa.Array:
    """From an [N, ...] array for each leaf of the space."""
    return _to_column(space, iter(leaves))


def from_column(space: Space, column: pa.Array | pa.ChunkedArray) -> list[Array]:
    """An [N, ...] array for each leaf of the space, from a column with no nulls. They may be read-only."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if isinstance(space, Tuple | Dict):
        return [leaf for name, part in _parts(space).items() for leaf in from_column(part, column.field(name))]
    if column.type == pa.binary():
        return [np.frombuffer(b"".join(column.to_pylist()), space.dtype).reshape(len(column), *space.shape)]
    values = (column.flatten() if space.shape else column).to_numpy(zero_copy_only=False)
    return [values.reshape(len(column), *space.shape).astype(space.dtype, copy=False)]


def masks_to_column(masks: Array) -> pa.Array:
    return _lists(masks)


def masks_from_column(column: pa.Array | pa.ChunkedArray) -> Array | None:
    """[N, actions] booleans, in which a row that had no mask allows everything. None if no row had one."""
    if column.null_count == len(column):
        return None
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    given = column.flatten().to_numpy(zero_copy_only=False).reshape(len(column) - column.null_count, -1)
    masks = np.ones((len(column), given.shape[1]), bool)
    masks[column.is_valid().to_numpy(zero_copy_only=False)] = given
    return masks


def _parts(space: Tuple | Dict) -> dict[str, Space]:
    return space.entries if isinstance(space, Dict) else {str(i): item for i, item in enumerate(space.items)}


def _in_stored_order(space: Tuple | Dict, parts: dict[str, Any]) -> list[tuple[str, Any]]:
    """Two versions may take a Dict's entries in different orders."""
    return [(name, parts[name]) for name in (sorted(parts) if isinstance(space, Dict) else parts)]


def _stored_dtype(leaf: Leaf) -> np.dtype[Any]:
    """Versions may differ in the dtype of a MultiDiscrete, and few readers know float16."""
    if isinstance(leaf, MultiDiscrete):
        return np.dtype(np.int64)
    return np.dtype(np.float32) if leaf.dtype == np.float16 else leaf.dtype


def _is_image(leaf: Leaf) -> bool:
    return _stored_dtype(leaf) == np.uint8 and math.prod(leaf.shape) > _MOST_LISTED_BYTES


def _to_column(space: Space, leaves: Iterator[Array]) -> pa.Array:
    if isinstance(space, Tuple | Dict):
        parts = _in_stored_order(space, {name: _to_column(part, leaves) for name, part in _parts(space).items()})
        return pa.StructArray.from_arrays([column for _, column in parts], [name for name, _ in parts])
    values = np.asarray(next(leaves), _stored_dtype(space))
    if _is_image(space):
        data = pa.py_buffer(np.ascontiguousarray(values))
        return pa.Array.from_buffers(pa.binary(), len(values), [None, _offsets(values).buffers()[1], data])
    return _lists(values) if space.shape else pa.array(values)


def _lists(rows: Array) -> pa.Array:
    return pa.ListArray.from_arrays(_offsets(rows), pa.array(rows.ravel()))


def _offsets(rows: Array) -> pa.Array:
    width = math.prod(rows.shape[1:])
    return pa.array(np.arange(0, (len(rows) + 1) * width, width), pa.int32())
