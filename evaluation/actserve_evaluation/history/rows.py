"""What every kind of file is turned into before it is written to a log."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from actserve_policy.decisions.imports import Layout
from actserve_policy.spaces import Array


class Rows(NamedTuple):
    """Checked decisions, in the file's order. None stands for what the file does not say."""

    lines: Array
    observations: list[Array]
    """One array for each leaf of the space."""
    actions: list[Array]
    rewards: Array | None = None
    log_probs: Array | None = None
    episodes: pa.Array | None = None
    keys: pa.Array | None = None
    times: Array | None = None
    terminated: Array | None = None
    truncated: Array | None = None
    last_observations: pa.Array | None = None
    """In the log's format. Null except at the last step of a truncated episode."""


class Source(Protocol):
    digest: str
    unit: str
    """What `Rows.lines` counts."""
    layout: Layout
    columns: dict[str, Any]

    def rows(self) -> Iterator[Rows]:
        """Every call yields the same rows."""
