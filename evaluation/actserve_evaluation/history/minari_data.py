"""The episodes of a Minari data set as decisions."""

import contextlib
import hashlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import pyarrow as pa
from minari import MinariDataset
from minari.dataset.minari_storage import MinariStorage

from actserve_evaluation.environments.spaces import from_gymnasium
from actserve_evaluation.history.files import MOST_CELLS, MOST_ROWS
from actserve_evaluation.history.rows import Rows
from actserve_policy.decisions.columns import to_column
from actserve_policy.decisions.imports import Layout
from actserve_policy.errors import InvalidInput, brief, listed
from actserve_policy.spaces import Array, Space, element_count, flatten, leaves

logger = logging.getLogger(__name__)


class MinariData:
    unit = "episode"

    def __init__(self, folder: Path, entries: Sequence[str]) -> None:
        """`folder` has its metadata.json. `entries` are those to keep of a Dict observation, if not all."""
        with _explaining():
            # Without them, Minari would make an environment from whatever code the data set names.
            if not {"observation_space", "action_space"} <= MinariStorage.read_raw_metadata(folder).keys():
                raise InvalidInput("its metadata lacks the spaces")
            self._data = MinariDataset(folder)
        self.digest = _digest(folder)
        self.columns = {"observation": sorted(entries)} if entries else {}
        observation_space = self._data.observation_space
        self.layout = Layout(
            observation_space=from_gymnasium(observation_space, _left_out(observation_space, entries)),
            action_space=from_gymnasium(self._data.action_space),
        )

    def rows(self) -> Iterator[Rows]:
        most_rows = min(MOST_ROWS, 4 * MOST_CELLS // element_count(self.layout.observation_space))
        waiting: list[Rows] = []
        count = 0
        with _explaining():
            for episode in self._data.iterate_episodes():
                if len(episode):
                    waiting.append(self._rows_of(episode))
                    count += len(episode)
                if count > most_rows:
                    yield _joined(waiting)
                    waiting = []
                    count = 0
        if waiting:
            yield _joined(waiting)

    def _rows_of(self, episode: Any) -> Rows:
        steps = len(episode)
        space = self.layout.observation_space
        observations = _leaves(space, episode.observations, steps + 1)
        actions = _leaves(self.layout.action_space, episode.actions, steps)
        rewards = np.asarray(episode.rewards, np.float64).reshape(steps)
        if not all(np.isfinite(values).all() for values in (*observations, *actions, rewards)):
            raise InvalidInput(f"episode {episode.id} has a value that is not finite")
        is_last = np.arange(steps) == steps - 1
        # Some sets play on after a goal is reached, so only the last step's flag counts.
        terminated = is_last & bool(episode.terminations[-1])
        last = to_column(space, [values[-1:] for values in observations])
        return Rows(
            lines=np.full(steps, episode.id),
            observations=[values[:-1] for values in observations],
            actions=actions,
            rewards=rewards,
            episodes=pa.repeat(f"{self._data.id}/{episode.id}", steps),
            terminated=terminated,
            last_observations=last.take(pa.array(np.zeros(steps, int), mask=terminated | ~is_last)),
        )


def _leaves(space: Space, values: Any, rows: int) -> list[Array]:
    parts = zip(leaves(space), flatten(space, values), strict=True)
    return [np.asarray(part, leaf.dtype).reshape(rows, *leaf.shape) for (_, leaf), part in parts]


def _joined(episodes: list[Rows]) -> Rows:
    def joined(parts: Sequence[Any]) -> Any:
        if parts[0] is None:
            return None
        if isinstance(parts[0], list):
            return [np.concatenate(leaf) for leaf in zip(*parts, strict=True)]
        return pa.concat_arrays(parts) if isinstance(parts[0], pa.Array) else np.concatenate(parts)

    return Rows(*map(joined, zip(*episodes, strict=True)))


def _left_out(space: gymnasium.Space[Any], entries: Sequence[str]) -> list[str]:
    own = space.spaces if isinstance(space, gymnasium.spaces.Dict) else {}
    if unknown := [name for name in entries if name not in own]:
        raise InvalidInput(f"its observation has no entry {brief(unknown[0])}; the entries are {listed(list(own))}")
    if entries:
        return [name for name in own if name not in entries]
    texts = [name for name, entry in own.items() if isinstance(entry, gymnasium.spaces.Text)]
    if texts:
        logger.warning("a policy takes no free text, so the observation does without %s", listed(texts))
    return texts


def _digest(folder: Path) -> str:
    whole = hashlib.sha256()
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    """Minari and its storages can raise anything."""
    try:
        yield
    except (InvalidInput, ModuleNotFoundError):
        raise
    except Exception as error:
        raise InvalidInput(f"Minari cannot read it: {str(error).strip()[:300] or type(error).__name__}") from None
