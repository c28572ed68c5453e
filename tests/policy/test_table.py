"""A bundle's `q_table.json`."""

import json
import tracemalloc

import numpy as np
import pytest

from actserve_policy import BrokenBundle, spaces
from actserve_policy.description import Description
from actserve_policy.models.table import QTable, dumps


def described(states, actions):
    return Description(
        algorithm="q-table",
        observation_space=spaces.Discrete(states),
        action_space=spaces.Discrete(actions),
        output="q_values",
        epsilon=0,
    )


def test_a_large_table_loads_exactly_in_little_more_than_its_own_size():
    table = np.random.default_rng(0).normal(size=(50_000, 4)) * [1, 1e-300, 1e300, 0]
    data = dumps(table)
    description = described(50_000, 4)
    assert data.count(b"\n") == 50_002
    tracemalloc.start()
    loaded = QTable(data, description).q_values
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(loaded, table)
    assert peak < 1.5 * table.nbytes


@pytest.mark.parametrize("layout", [{"indent": 2}, {"separators": (",", ":")}])
def test_a_stored_table_may_have_any_layout_and_other_fields(layout):
    table = np.arange(60_000).reshape(-1, 3)
    data = json.dumps({"before": [[1]], "q_values": table.tolist(), "after": [[2], [3]]}, **layout).encode()
    assert np.array_equal(QTable(data, described(20_000, 3)).q_values, table)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"q_values": [[1, 2], [3]]}', "rows of equal length"),
        (b'{"q_values": [[1, 2], [3, "4"]]}', "rows of equal length"),
        (b'{"q_values": [[1, 2], [3, 4]', "does not end"),
        (b'{"q_values": [[1, 2], [3, 4]]', "EOF"),
        (b'{"rows": [[1, 2], [3, 4]]}', "no such list"),
        (b'{"q_values": [[1, 2], [3, NaN]]}', "not finite"),
        (b'{"q_values": [[1], [3]]}', r"shape \[2, 1\], but the spaces need \[2, 2\]"),
        (b'{"q_values": [[1, 2], [3, 4], [5, 6]]}', r"shape \[3, 2\]"),
    ],
)
def test_a_damaged_stored_table_does_not_load(data, message):
    with pytest.raises(BrokenBundle, match=message):
        QTable(data, described(2, 2))
