"""All the episodes of a log, in memory that does not grow with it: rows wait in temporary files, split by episode."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from datetime import datetime

import numpy as np
import pyarrow as pa

from actserve_policy.decisions import episodes
from actserve_policy.decisions.episodes import DECISION, DECISION_COLUMNS, REWARD, REWARD_COLUMNS, LoggedEpisodes
from actserve_policy.decisions.reading import DecisionLog, mapped_ahead
from actserve_policy.decisions.sparseness import Sparseness
from actserve_policy.spaces import Array

_PARTS, _PART_BYTES_IN_MEMORY = 64, 2**19


def scan_episodes(
    log: DecisionLog,
    columns: Sequence[str],
    annotate: Callable[[pa.Table, Array], None],
    *,
    since: datetime | None = None,
    returns: Mapping[str, float] | None = None,
    sparse_rewards: bool = False,
) -> Iterator[LoggedEpisodes]:
    """Each episode once, in one of several parts.

    `annotate` gets a table of decisions with these `columns`, and sets the `label` and `key` of its rows.
    `returns` holds whole returns by episode id, which take the place of the log's rewards.
    """
    log.check_exists()
    sparseness = Sparseness(sparse_rewards or returns is not None)
    with closing(Partitions(DECISION)) as decisions, closing(Partitions(REWARD)) as rewards:
        for table in log.batches("decisions", [*DECISION_COLUMNS, *columns], since, coded=True):
            if table["episode_id"].null_count:
                table = table.filter(table["episode_id"].is_valid())
            rows = episodes.decision_rows(table)
            annotate(table, rows)
            decisions.add(rows)
        if returns is None:
            for table in log.batches("rewards", REWARD_COLUMNS, since, coded=True):
                sparseness.note(table)
                rewards.add(episodes.reward_rows(table))
        else:
            rewards.add(episodes.return_rows(returns))
        parts = zip(decisions.drain(), rewards.drain(), strict=True)
        yield from mapped_ahead(lambda part: episodes.assemble(*part, sparseness.sparse).episodes, parts, 2)


class Partitions:
    """Rows, split so that those of one episode are in one part."""

    def __init__(self, dtype: np.dtype[np.void]) -> None:
        self._dtype = dtype
        self._files = [tempfile.SpooledTemporaryFile(_PART_BYTES_IN_MEMORY) for _ in range(_PARTS)]  # noqa: SIM115

    def add(self, rows: Array) -> None:
        parts = (rows["episode"] % _PARTS).astype(np.uint8)
        ordered = rows.take(np.argsort(parts, kind="stable"))
        ends = np.bincount(parts, minlength=_PARTS).cumsum()
        for file, part in zip(self._files, np.split(ordered, ends[:-1]), strict=True):
            file.write(part.tobytes())

    def drain(self) -> Iterator[Array]:
        for file in self._files:
            with file:
                file.seek(0)
                yield np.frombuffer(file.read(), self._dtype)

    def close(self) -> None:
        for file in self._files:
            file.close()
