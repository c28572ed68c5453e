"""All the episodes of a log, in memory that does not grow with it: rows wait in temporary files, split by episode."""

import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from datetime import datetime
from types import MappingProxyType

import numpy as np
import pyarrow as pa

from actserve_policy.decisions.episodes import Assembly, LoggedEpisodes, assemble, assemble_returns
from actserve_policy.decisions.reading import DecisionLog, mapped_ahead, microseconds
from actserve_policy.decisions.records import is_imported, without_imported
from actserve_policy.decisions.rows import (
    DECISION,
    DECISION_COLUMNS,
    REWARD,
    REWARD_COLUMNS,
    decision_rows,
    hashes,
    indices_in,
    return_rows,
    reward_rows,
)
from actserve_policy.decisions.sparseness import Sparseness
from actserve_policy.reward_rules import RewardRules
from actserve_policy.spaces import Array

WITHOUT_REWARDS: Mapping[str, float] = MappingProxyType({})
"""As `returns`: each episode ends at its last decision, and earned what the rules give for a missing reward."""
_PARTS = 64
_PART_BYTES_IN_MEMORY = 2**19


class EpisodeScan:
    """Iterating gives each episode once, in one of several parts. The attributes are final from the first part on."""

    def __init__(
        self,
        log: DecisionLog,
        columns: Sequence[str],
        annotate: Callable[[pa.Table, Array], None],
        rules: RewardRules,
        *,
        since: datetime | None = None,
        returns: Mapping[str, float] | None = None,
        imported: bool = False,
    ) -> None:
        """`annotate` gets a table of decisions with these `columns`, and sets the `label` and `key` of its rows.

        `returns` holds whole returns by episode id, which take the place of the log's rewards. Imported episodes are no
        traffic, so they come only with `imported`.
        """
        self._log = log
        self._columns = list(dict.fromkeys([*DECISION_COLUMNS, *columns]))
        self._annotate = annotate
        self._since = since
        self._returns = returns
        self._imported = imported
        self.rules = rules
        """With 0 for missing rewards, if callers turn out to reward only an episode's last step."""
        self.horizon = 0
        """The time of the newest reported reward, or of the newest decision that `returns` has a return for."""

    def __iter__(self) -> Iterator[LoggedEpisodes]:
        self._log.check_exists()
        began = time.time_ns() // 1000
        with closing(Partitions(DECISION)) as decisions, closing(Partitions(REWARD)) as rewards:
            self._read_decisions(decisions)
            if self._returns is None:
                self._read_rewards(rewards)
            else:
                rewards.add(return_rows(self._returns))
            self.horizon = min(self.horizon, began)  # a server whose clock is fast must not close windows early
            parts = zip(decisions.drain(), rewards.drain(), strict=True)
            yield from mapped_ahead(lambda part: self.assemble(*part).episodes, parts, 2)

    def assemble(self, decisions: Array, rewards: Array) -> Assembly:
        return (assemble if self._returns is None else assemble_returns)(decisions, rewards, self.rules, self.horizon)

    def _read_decisions(self, partitions: "Partitions") -> None:
        listed = np.sort(hashes(self._returns or ()))
        for table in self._log.batches("decisions", self._columns, self._since, coded=True):
            if table["episode_id"].null_count:
                table = table.filter(table["episode_id"].is_valid())
            if not self._imported:
                table = without_imported(table)
            rows = decision_rows(table)
            self._annotate(table, rows)
            partitions.add(rows)
            if self._returns is WITHOUT_REWARDS:
                self.horizon = int(rows["time"].max(initial=self.horizon))
            elif len(listed):
                has_return = (indices_in(listed, rows["episode"]) >= 0) & ~is_imported(table)
                self.horizon = int(rows["time"].max(where=has_return, initial=self.horizon))

    def _read_rewards(self, partitions: "Partitions") -> None:
        sparseness = Sparseness()
        for table in self._log.batches("rewards", [*REWARD_COLUMNS, "imported"], self._since, coded=True):
            reported = without_imported(table)
            sparseness.note(reported)
            partitions.add(reward_rows(table if self._imported else reported))
            self.horizon = int(microseconds(reported).max(initial=self.horizon))
        self.rules = sparseness.applied(self.rules)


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
