"""A mask is flat: an entry for each choice of each discrete leaf, end to end. It may be given part by part."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from actserve_policy.errors import InvalidInput, brief, listed
from actserve_policy.numbers import numbers
from actserve_policy.spaces import BRANCHES, Array, Dict, Shape, Space, Tuple, mask_size

_SEQUENCES = tuple, list


def flat_mask(space: Space, mask: Any, rows: Shape, field: str) -> Array:
    """Joins a mask that has the action's own structure, as gymnasium's `sample` takes it. A flat one stays as it is.

    A part that is None or left out allows everything. `rows` is (N,) for a batch, whose parts are in dicts and tuples.
    """
    if isinstance(space, Dict) and isinstance(mask, Mapping):
        if unknown := [name for name in mask if name not in space.entries]:
            known = listed(list(space.entries))
            raise InvalidInput(f"{field} has the entry {brief(unknown[0])}, but the action's entries are {known}")
        parts = [_part(entry, mask.get(name), rows, f"{field}.{name}") for name, entry in space.entries.items()]
    elif not _is_split(mask, space, rows):
        return numbers(mask, field)
    elif isinstance(space, Tuple) and len(mask) == len(space.items):
        parts = [_part(item, mask[i], rows, f"{field}[{i}]") for i, item in enumerate(space.items)]
    else:  # an array for each discrete element, as for MultiDiscrete
        parts = [_flattened(numbers(part, field), rows, field) for part in mask]
    return np.concatenate(parts, axis=-1)


def _is_split(mask: Any, space: Space, rows: Shape) -> bool:
    if rows:
        return isinstance(mask, tuple) and isinstance(space, BRANCHES)
    return isinstance(mask, _SEQUENCES) and len(mask) > 0 and not _is_number(mask[0])


def _is_number(value: Any) -> bool:
    return np.isscalar(value) or getattr(value, "ndim", None) == 0


def _part(space: Space, mask: Any, rows: Shape, field: str) -> Array:
    size = mask_size(space)
    if mask is None:
        return np.ones((*rows, size), bool)
    flat = _flattened(flat_mask(space, mask, rows, field), rows, field)
    if flat.shape[-1] != size:
        raise InvalidInput(f"{field} has {flat.shape[-1]} values, but that part of the action takes {size} ({space})")
    return flat


def _flattened(mask: Array, rows: Shape, field: str) -> Array:
    if rows and (mask.ndim < 2 or len(mask) != rows[0]):
        raise InvalidInput(f"a part of {field} has shape {list(mask.shape)}, but [{rows[0]}, its choices] is needed")
    return mask.reshape(*rows, -1)
