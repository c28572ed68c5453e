"""Hashes of rows, which are the same whether a row comes from a file or from the log."""

import numpy as np
import pyarrow as pa

from actserve_policy.decisions.columns import from_column
from actserve_policy.decisions.imports import Layout
from actserve_policy.noise import splitmix64
from actserve_policy.spaces import Array


def fingerprints(columns: list[Array]) -> Array:
    """A hash of each row's values."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        values = np.nan_to_num(column.reshape(len(column), -1).astype(np.float32) + 0, nan=-1e38)
        factors = splitmix64(np.arange(values.shape[1], dtype=np.uint64)) | np.uint64(1)
        hashes = splitmix64(hashes + values.view(np.uint32) @ factors)
    return hashes


def logged_values(decisions: pa.Table, layout: Layout) -> list[Array]:
    """The leaves of the observations, and then those of the actions."""
    observations = from_column(layout.observation_space, decisions["observation"])
    return [*observations, *from_column(layout.action_space, decisions["action"])]
