"""gymnasium's spaces as actserve's, and observations in the form that their space promises."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np

from actserve_policy import spaces
from actserve_policy.errors import InvalidInput, brief, listed

_SUPPORTED = "Discrete, Box, MultiDiscrete, MultiBinary, Tuple and Dict"


def from_gymnasium(space: gymnasium.Space[Any], leave_out: Collection[str] = ()) -> spaces.Space:
    """`leave_out` names entries of a Dict, with a nested one as `outer.inner`."""
    converted = _converted(space, leave_out, "", 0)
    if unknown := set(leave_out) - set(entry_paths(space)):
        raise InvalidInput(
            f"`leave_out=` names {brief(min(unknown))}, but the observation's entries are"
            f" {listed(list(entry_paths(space)))}"
        )
    return converted


def _converted(space: gymnasium.Space[Any], leave_out: Collection[str], path: str, depth: int) -> spaces.Space:
    spaces.check_depth(depth)
    match space:
        case gymnasium.spaces.Discrete():
            return spaces.Discrete(int(space.n), int(space.start))
        case gymnasium.spaces.Box():
            return spaces.Box.of(space.low, space.high, space.shape, space.dtype)
        case gymnasium.spaces.MultiDiscrete():
            return spaces.MultiDiscrete.of(space.nvec, space.start)
        case gymnasium.spaces.MultiBinary():
            return spaces.MultiBinary(tuple(map(int, space.shape)))
        case gymnasium.spaces.Tuple():
            return spaces.Tuple(tuple(_converted(item, (), path, depth + 1) for item in space.spaces))
        case gymnasium.spaces.Dict():
            kept = ((name, entry, _joined(path, name)) for name, entry in space.spaces.items())
            return spaces.Dict(
                {name: _converted(entry, leave_out, at, depth + 1) for name, entry, at in kept if at not in leave_out}
            )
    if path:
        raise InvalidInput(
            f"the entry {brief(path)} holds a {type(space).__name__}, but only {_SUPPORTED} are supported:"
            f' do without it by `leave_out="{path}"`'
        )
    raise InvalidInput(f"the space {brief(space)} is not supported: {_SUPPORTED} are")


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def entry_paths(space: gymnasium.Space[Any], path: str = "") -> Iterator[str]:
    if isinstance(space, gymnasium.spaces.Dict):
        for name, entry in space.spaces.items():
            yield _joined(path, name)
            yield from entry_paths(entry, _joined(path, name))


def unsupported_entries(space: gymnasium.Space[Any], path: str = "") -> Iterator[str]:
    """Those that no policy can take, such as text."""
    for name, entry in space.spaces.items() if isinstance(space, gymnasium.spaces.Dict) else ():
        if isinstance(entry, gymnasium.spaces.Dict):
            yield from unsupported_entries(entry, _joined(path, name))
            continue
        try:
            from_gymnasium(entry)
        except InvalidInput:
            yield _joined(path, name)


def entries_beyond(space: gymnasium.Space[Any], taken: spaces.Space, path: str = "") -> Iterator[str]:
    """The entries that an environment has, and a policy does not take."""
    if isinstance(space, gymnasium.spaces.Dict) and isinstance(taken, spaces.Dict) and taken.entries.keys() <= {*space}:
        for name, entry in space.spaces.items():
            if name in taken.entries:
                yield from entries_beyond(entry, taken.entries[name], _joined(path, name))
            else:
                yield _joined(path, name)


def action_space_from_gymnasium(space: gymnasium.Space[Any], depth: int = 0) -> spaces.Space:
    """Unlike an observation, a MultiDiscrete action keeps its dtype, and no entry can be left out."""
    spaces.check_depth(depth)
    if isinstance(space, gymnasium.spaces.Tuple):
        return spaces.Tuple(tuple(action_space_from_gymnasium(item, depth + 1) for item in space.spaces))
    if isinstance(space, gymnasium.spaces.Dict):
        return spaces.Dict(
            {name: action_space_from_gymnasium(entry, depth + 1) for name, entry in space.spaces.items()}
        )
    converted = from_gymnasium(space)
    return replace(converted, dtype=np.dtype(space.dtype)) if isinstance(converted, spaces.MultiDiscrete) else converted


def conformer(space: spaces.Space) -> Callable[[Any], Any] | None:
    """What drops the entries that a space lacks, and gives a lone number its shape. None if there is nothing to do."""
    if isinstance(space, spaces.Dict):
        entries = [(name, conformer(entry)) for name, entry in space.entries.items()]
        return lambda value: {name: fit(value[name]) if fit else value[name] for name, fit in entries}
    if isinstance(space, spaces.Tuple):
        items = [conformer(item) for item in space.items]
        if not any(items):
            return None
        return lambda value: tuple(fit(part) if fit else part for fit, part in zip(items, value, strict=True))
    if space.shape and math.prod(space.shape) == 1:
        return lambda value: value if np.ndim(value) else np.reshape(value, space.shape)
    return None
