"""A policy's spaces, and what their numbers mean, as lines for a person."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from actserve_policy.errors import listed
from actserve_policy.spaces import Space

_MOST_LISTED = 50


class Spaces(Protocol):
    @property
    def observation_space(self) -> Space: ...
    @property
    def action_space(self) -> Space: ...
    @property
    def observation_names(self) -> tuple[str, ...]: ...
    @property
    def action_names(self) -> tuple[str, ...]: ...
    @property
    def categories(self) -> Mapping[str, tuple[str, ...]]: ...


def space_fields(spaces: Spaces) -> dict[str, str]:
    fields = {
        "observation": _named(spaces.observation_space, spaces.observation_names),
        "action": _named(spaces.action_space, spaces.action_names),
    }
    for column, texts in spaces.categories.items():
        numbered = [f"{number} = {text or '(empty)'}" for number, text in enumerate(texts)]
        fields[f"  {column}"] = listed(numbered, _MOST_LISTED)
    return fields


def _named(space: Space, names: Sequence[str]) -> str:
    return f"{space}: {listed(names)}" if names else str(space)
