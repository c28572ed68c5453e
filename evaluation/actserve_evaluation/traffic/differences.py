"""How often, and where, a replayed version acts differently."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from actserve_evaluation.traffic.replay import Replay
from actserve_policy.actions import boxes
from actserve_policy.decisions.columns import from_column
from actserve_policy.decisions.rows import hashed
from actserve_policy.decisions.selecting import Selection
from actserve_policy.spaces import Array, Box, Discrete, Space, element_count, leaves, unflatten

_COMMONEST = 10
_MOST_TALLIED = 100_000
_MOST_ELEMENTS = 16


@dataclass
class Share:
    decisions: int = 0
    different: int = 0


@dataclass
class Differences:
    replayed: str
    decisions: int = 0
    different: int = 0
    episodes: int = 0
    different_episodes: int = 0
    by_version: dict[int, Share] = field(default_factory=dict)
    """By the version that answered."""
    skipped: dict[str, int] = field(default_factory=dict)
    """Decisions that could not be replayed, by the reason."""
    mean_distance: float | None = None
    """For Box actions or parts: the largest change of any element, as a mean over all decisions."""
    largest_distance: float | None = None
    changes: list[dict[str, Any]] = field(default_factory=list)
    """The commonest pairs of an `action` and its `replayed_action`, with their `decisions`. For Discrete actions."""
    observations: list[dict[str, Any]] = field(default_factory=list)
    """The `observation`s with the most `different` decisions, if observations are a few whole numbers."""


def summarise_replay(replay: Replay, selection: Selection, examples: int = 0) -> tuple[Differences, list[pa.Table]]:
    """Returns the summary, and the first `examples` decisions that differ."""
    info = replay.policy.info
    summary = Differences(f"{info.name}@{info.version}")
    first_changes = []
    changes: Counter[tuple[int, ...]] = Counter()
    observations: Counter[tuple[int, ...]] = Counter()
    episodes = []
    changed_episodes = []
    distance = 0.0
    for table in replay.tables(selection):
        changed = table.filter(table["differs"])
        for version, count in _counts([table["version"].to_numpy()]).items():
            summary.by_version.setdefault(version[0], Share()).decisions += count
        episodes.append(np.unique(hashed(table["episode_id"])))
        if not len(changed):
            continue
        for version, count in _counts([changed["version"].to_numpy()]).items():
            summary.by_version[version[0]].different += count
        changed_episodes.append(np.unique(hashed(changed["episode_id"])))
        if summary.different < examples:
            first_changes.append(changed.slice(0, examples - summary.different))
        summary.different += len(changed)
        old, new = (from_column(info.action_space, changed[name]) for name in ("action", "replayed_action"))
        if isinstance(info.action_space, Discrete):
            changes.update(_counts([*old, *new]))
        elif boxes(info.action_space):
            distances = _distances(info.action_space, old, new)
            distance += distances.sum()
            summary.largest_distance = distances.max(initial=summary.largest_distance or 0).item()
        if _countable(info.observation_space):
            observations.update(_counts(from_column(info.observation_space, changed["observation"])))
            if len(observations) > 2 * _MOST_TALLIED:
                observations = Counter(dict(observations.most_common(_MOST_TALLIED)))
    summary.by_version = dict(sorted(summary.by_version.items()))
    summary.skipped = dict(replay.skipped)
    summary.decisions = sum(share.decisions for share in summary.by_version.values())
    summary.episodes = _distinct(episodes)
    summary.different_episodes = _distinct(changed_episodes)
    if summary.largest_distance is not None:
        summary.mean_distance = float(distance / summary.decisions)
    summary.changes = [
        {"action": old, "replayed_action": new, "decisions": count}
        for (old, new), count in changes.most_common(_COMMONEST)
    ]
    summary.observations = [
        {"observation": _observation(info.observation_space, elements), "different": count}
        for elements, count in observations.most_common(_COMMONEST)
    ]
    return summary, first_changes


def _distances(space: Space, old: list[Array], new: list[Array]) -> Array:
    """The largest change of any continuous element, in each row."""
    changes = [
        np.abs(one.astype(float) - other).reshape(len(one), -1)
        for (_, leaf), one, other in zip(leaves(space), old, new, strict=True)
        if isinstance(leaf, Box)
    ]
    distances: Array = np.hstack(changes).max(axis=1)
    return distances


def _countable(space: Space) -> bool:
    return element_count(space) <= _MOST_ELEMENTS and all(leaf.dtype.kind != "f" for _, leaf in leaves(space))


def _counts(arrays: Iterable[Array]) -> dict[tuple[int, ...], int]:
    """How often each row occurs, with the arrays side by side."""
    columns = [column for array in arrays for column in array.reshape(len(array), -1).T]
    names = list(map(str, range(len(columns))))
    counted = pa.table(columns, names).group_by(names, use_threads=False).aggregate([([], "count_all")]).to_pydict()
    return dict(zip(zip(*(counted[name] for name in names), strict=True), counted["count_all"], strict=True))


def _distinct(ids: list[Array]) -> int:
    return int(np.count_nonzero(np.unique(np.concatenate(ids)))) if ids else 0


def _observation(space: Space, elements: tuple[int, ...]) -> Any:
    rest = iter(elements)
    parts = (
        np.fromiter(rest, leaf.dtype, element_count(leaf)).reshape(leaf.shape).tolist() for _, leaf in leaves(space)
    )
    return unflatten(space, parts)
