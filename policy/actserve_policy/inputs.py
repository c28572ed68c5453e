"""Checks what a caller passes to a policy, and turns it into the arrays that a model takes.

Local and remote policies share these checks, so a mistake gets the same message from both.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from actserve_policy.actions import action_parts
from actserve_policy.description import Description
from actserve_policy.episode_ids import identified
from actserve_policy.errors import InvalidInput, brief, listed
from actserve_policy.leaf_reader import LeafReader
from actserve_policy.masks import flat_mask
from actserve_policy.noise import episode_seed
from actserve_policy.numbers import counter, counters, first_misfit
from actserve_policy.query import Query
from actserve_policy.spaces import BRANCHES, MASK_ENTRY, Array, Dict, Space, Tuple, choices, leaves, unflatten

_MASK_PATH = f"observation.{MASK_ENTRY}"


class Inputs:
    """The checks of one policy. Every method raises `InvalidInput`, naming the field, what came and what fits.

    With `any_version`, only what all versions of a name share is checked: not whether a mask or an epsilon is taken.
    """

    def __init__(self, name: str, description: Description, *, any_version: bool = False) -> None:
        self._name = name
        self._space = description.observation_space
        self.action_space = description.action_space
        self._needs_mask = description.needs_mask and not any_version
        self._takes_epsilon = description.output == "q_values" or any_version
        paths = leaves(self._space)
        self._readers = [LeafReader(name, path, leaf) for path, leaf in paths]
        self._only = None if isinstance(self._space, Tuple | Dict) else self._readers[0]
        self._parts = choices(description.action_space)[0]
        self._mask_size = sum(self._parts)
        self._part_starts = np.cumsum((0, *self._parts[:-1]))
        self._mask_leaves = mask_leaves(self._space, self.action_space)

    def single(self, observation: Any, mask: Any, details: bool, state: Any = None) -> Query:
        """Asks for the greedy action of one observation."""
        parts = self.observation(observation)
        query = Query(parts, self.mask(mask, parts), bool(details), single=True)
        if state is not None:
            query.states = [_state(state, "state")]
        return query

    def batch(self, observations: Any, masks: Any, details: bool, states: Any = None) -> Query:
        """Asks for the greedy actions of a batch."""
        parts = self.observations(observations)
        query = Query(parts, self.masks(masks, parts), bool(details))
        if states is not None:
            query.states = _states(states, len(query))
        return query

    def draw(self, query: Query, seeds: Any, steps: Any, epsilon: Any, episode_ids: Any = None) -> Query:
        """Makes a query ask for a draw. A `single` one takes a bare seed, step and id."""
        if episode_ids is not None:
            query.steps = identified(query, episode_ids, steps).episode_steps
        elif query.single:
            query.steps = [0 if steps is None else counter(steps, "step")]
        else:
            query.steps = np.zeros(len(query), np.uint64) if steps is None else counters(steps, len(query), "steps")
        if seeds is not None:
            query.seeds = [counter(seeds, "seed")] if query.single else counters(seeds, len(query), "seeds")
        elif query.episode_ids:
            own = [episode_seed(self._name, episode_id) for episode_id in query.episode_ids]
            query.seeds = own if query.single else np.array(own, np.uint64)
        if epsilon is not None:
            query.epsilon = self._epsilon(epsilon)
        return query

    def observation(self, value: Any) -> list[Array]:
        """One observation, as a batch of one."""
        if self._only is not None:
            return [self._only.one(value)]
        parts = self._split(self._space, value, "observation")
        return [reader.one(part) for reader, part in zip(self._readers, parts, strict=True)]

    def observations(self, values: Any) -> list[Array]:
        """A batch in gymnasium's vector layout."""
        parts = self._split(self._space, values, "observations")
        arrays = [reader.many(part) for reader, part in zip(self._readers, parts, strict=True)]
        if len({len(array) for array in arrays}) > 1:
            raise InvalidInput(f"the parts of observations have different lengths: {listed([len(a) for a in arrays])}")
        return arrays

    def mask(self, mask: Any, observation: list[Array]) -> Array | None:
        """The mask of one observation as [1, actions] booleans, or None if all are allowed."""
        if mask is None:
            return self._implied_masks(observation, "mask") if self._needs_mask else None
        return self._checked_masks(mask, (), "mask")[None]

    def masks(self, masks: Any, observations: list[Array]) -> Array | None:
        """The masks of a batch as [N, actions] booleans, or None if all are allowed."""
        if masks is None:
            return self._implied_masks(observations, "masks") if self._needs_mask else None
        return self._checked_masks(masks, (len(observations[0]),), "masks")

    def _epsilon(self, epsilon: Any) -> float:
        if not self._takes_epsilon:
            raise InvalidInput(f"epsilon is for Q-value policies, but {self._name} draws from its own distribution")
        if not isinstance(epsilon, int | float | np.integer | np.floating) or not 0 <= epsilon <= 1:
            raise InvalidInput(f"epsilon is {brief(epsilon)}, but a number from 0 to 1 is needed")
        return float(epsilon)

    def _split(self, space: Space, value: Any, field: str) -> list[Any]:
        if not isinstance(space, BRANCHES):
            return [value]
        if value is None:
            raise InvalidInput(f"{field} is missing")
        if isinstance(space, Tuple):
            if not isinstance(value, tuple | list) or len(value) != len(space.items):
                came = f"has {len(value)} parts" if isinstance(value, tuple | list) else f"is {brief(value)}"
                raise InvalidInput(f"{field} {came}, but {self._name} takes a tuple of {len(space.items)}")
            return [leaf for i, item in enumerate(space.items) for leaf in self._split(item, value[i], f"{field}[{i}]")]
        if not isinstance(value, Mapping) or not value.keys() >= space.entries.keys():  # others are left out
            came = f"has the entries {brief(list(value))}" if isinstance(value, Mapping) else f"is {brief(value)}"
            raise InvalidInput(f"{field} {came}, but {self._name} takes a dict of {listed(list(space.entries))}")
        return [
            leaf for key, entry in space.entries.items() for leaf in self._split(entry, value[key], f"{field}.{key}")
        ]

    def _implied_masks(self, observations: list[Array], field: str) -> Array:
        if not self._mask_leaves:
            raise InvalidInput(
                f"{field} is missing, but {self._name} was trained with masks and needs {self._mask_size} values"
                " per observation, true where an action is allowed"
            )
        rows = len(observations[0])
        if isinstance(self.action_space, BRANCHES):
            masks = unflatten(self._space, iter(observations))[MASK_ENTRY]
        else:
            masks = np.hstack([observations[i].reshape(rows, -1) for i in self._mask_leaves])
        return self._checked_masks(masks, (rows,), _MASK_PATH)

    def _checked_masks(self, given: Any, rows: tuple[int, ...], field: str) -> Array:
        if not self._parts:
            raise InvalidInput(f"{field} is for discrete actions, but those of {self._name} are continuous")
        masks = flat_mask(self.action_space, given, rows, field)
        if masks.shape != (*rows, self._mask_size):
            raise InvalidInput(
                f"{field} has shape {list(masks.shape)}, but {self._name} takes {[*rows, self._mask_size]},"
                " one value per action"
            )
        allowed = masks.astype(bool, copy=False)
        if allowed is not masks and np.count_nonzero(allowed != masks):
            raise InvalidInput(
                f"{first_misfit(masks, allowed == masks, field)}, but true or 1, and false or 0, are needed"
            )
        some = np.logical_or.reduceat(allowed, self._part_starts, axis=-1)
        if np.count_nonzero(some) < some.size:
            *row, part = np.argwhere(~some)[0].tolist()
            raise InvalidInput(f"{field}{row or ''} allows no action{self._where(part)}")
        return allowed

    def _where(self, element: int) -> str:
        if isinstance(self.action_space, BRANCHES):
            paths = [part.path for part in action_parts(self.action_space) for _ in choices(part.leaf)[0]]
            return f" for {paths[element]}"
        return f" for part {element} of the action" if len(self._parts) > 1 else ""


def _state(value: Any, field: str) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise InvalidInput(f'{field} is {brief(value)}, but the bytes of the last reply are needed, or b"" to start')
    return bytes(value)


def _states(values: Any, rows: int) -> list[bytes]:
    if not isinstance(values, list | tuple) or len(values) != rows:
        came = f"has {len(values)} items" if isinstance(values, list | tuple) else f"is {brief(values)}"
        raise InvalidInput(f"states {came}, but a list of {rows} is needed, one per observation")
    return [value if type(value) is bytes else _state(value, f"states[{i}]") for i, value in enumerate(values)]


def is_mask_path(path: str) -> bool:
    """Whether a leaf of an observation is its action mask, or an item of it."""
    return path == _MASK_PATH or path.startswith(f"{_MASK_PATH}[")


def mask_leaves(observation_space: Space, action_space: Space) -> list[int]:
    """The leaves of an observation that hold the mask. For Dict actions, it may be a Dict too."""
    by_name = isinstance(action_space, Dict)
    paths = enumerate(path for path, _ in leaves(observation_space))
    return [i for i, path in paths if is_mask_path(path) or (by_name and path.startswith(f"{_MASK_PATH}."))]
