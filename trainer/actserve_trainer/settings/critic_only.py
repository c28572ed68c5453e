"""`--critic-only`: the entries of a Dict observation that the served policy never takes."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from actserve_policy.description import Description
from actserve_policy.errors import InvalidInput, brief, listed
from actserve_policy.spaces import Dict, Space, Tuple, element_count, leaves


class Division(NamedTuple):
    """An observation space in two parts. The indices are of its leaves."""

    policy_space: Space
    policy_leaves: list[int]
    critic_space: Space
    critic_leaves: list[int]


def policy_space(space: Space, critic_only: Collection[str]) -> Space:
    """Without those entries. A nested one is written `outer.inner`."""
    if not critic_only:
        return space
    entries = list(_entry_paths(space))
    if unknown := set(critic_only) - set(entries):
        known = f"the observation's entries are {listed(entries)}" if entries else "the observation is no Dict"
        raise InvalidInput(f"`critic_only=` names {brief(min(unknown))}, but {known}")
    kept = _without(space, critic_only)
    if kept is None:
        raise InvalidInput("`critic_only=` names all of the observation, so the policy would see nothing")
    return kept


def divide(space: Space, critic_only: Collection[str]) -> Division:
    kept = policy_space(space, critic_only)
    kept_paths = {path for path, _ in leaves(kept)}
    all_leaves = leaves(space)
    critic_leaves = [index for index, (path, _) in enumerate(all_leaves) if path not in kept_paths]
    return Division(
        policy_space=kept,
        policy_leaves=[index for index, (path, _) in enumerate(all_leaves) if path in kept_paths],
        critic_space=Tuple(tuple(all_leaves[index][1] for index in critic_leaves)),
        critic_leaves=critic_leaves,
    )


def as_served(description: Description, critic_only: Collection[str]) -> Description:
    """From a description with the environment's whole observation."""
    if not critic_only:
        return description
    space = description.observation_space
    division = divide(space, critic_only)
    leaf_of_element = [index for index, (_, leaf) in enumerate(leaves(space)) for _ in range(element_count(leaf))]
    named = zip(description.observation_names, leaf_of_element, strict=False)
    names = tuple(name for name, index in named if index in division.policy_leaves)
    return description.model_copy(update={"observation_space": division.policy_space, "observation_names": names})


def _entry_paths(space: Space, prefix: str = "") -> Iterator[str]:
    if isinstance(space, Dict):
        for name, entry in space.entries.items():
            yield prefix + name
            yield from _entry_paths(entry, f"{prefix}{name}.")


def _without(space: Space, paths: Collection[str], prefix: str = "") -> Space | None:
    """None if nothing is left."""
    if not isinstance(space, Dict):
        return space
    entries = {
        name: kept
        for name, entry in space.entries.items()
        if prefix + name not in paths and (kept := _without(entry, paths, f"{prefix}{name}.")) is not None
    }
    return Dict(entries) if entries else None
