"""Logged decisions as JSON objects, rows of a spreadsheet, and lines of a table."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actserve_cli.csv_output import cell
from actserve_cli.tables import number
from actserve_policy.decisions.columns import from_column
from actserve_policy.spaces import BRANCHES, Discrete, Space, element_count, flatten, leaves, unflatten

Record = dict[str, Any]

_MOST_COLUMNS = 256
_MOST_SHOWN = 8
_LIKELIEST = 4


@dataclass(frozen=True)
class DecisionRows:
    observation_space: Space
    action_space: Space
    observation_names: tuple[str, ...] = ()
    action_names: tuple[str, ...] = ()

    def records(self, table: pa.Table) -> list[Record]:
        """Observations and actions are in the form that a call takes."""
        columns = {name: self._values(name, column) for name, column in _shown_columns(table).items()}
        return [dict(zip(columns, row, strict=False)) for row in zip(*columns.values(), strict=True)]

    def spreadsheet(self, table: pa.Table) -> pa.Table:
        """A column for each element, unless there are too many. Text is safe for a spreadsheet."""
        columns: list[tuple[str, Any]] = []
        for name, column in _shown_columns(table).items():
            titles = self._titles.get(name)
            space = self._space_of(name)
            if titles and space:
                parts = (part for leaf in from_column(space, column) for part in leaf.reshape(len(leaf), -1).T)
                parts = (part.astype(np.float32) if part.dtype == np.float16 else part for part in parts)
                columns += zip(titles, parts, strict=True)
            elif titles:
                columns += [(title, pc.list_element(column, i)) for i, title in enumerate(titles)]
            elif name == "time" or pa.types.is_primitive(column.type):
                columns.append((name, column))
            elif pa.types.is_string(column.type):
                coded = column.combine_chunks().dictionary_encode()
                texts = pa.array(map(cell, coded.dictionary.to_pylist()), pa.string())
                columns.append((name, texts.take(coded.indices)))
            else:
                columns.append((name, pa.array(map(cell, self._values(name, column)), pa.string())))
        return pa.table([column for _, column in columns], [cell(title) for title, _ in columns])

    def _space_of(self, column: str) -> Space | None:
        actions = self.action_space
        return {"observation": self.observation_space, "action": actions, "replayed_action": actions}.get(column)

    def _values(self, name: str, column: pa.ChunkedArray) -> list[Any]:
        if space := self._space_of(name):
            rows = zip(*(leaf.tolist() for leaf in from_column(space, column)), strict=True)
            return [unflatten(space, iter(row)) for row in rows]
        values: list[Any] = column.to_pylist()
        return values

    def table_row(self, record: Record) -> dict[str, str]:
        row = {
            "time (UTC)": record["time"][:19].replace("T", " "),
            "episode": record["episode_id"] or "-",
            "step": str(record["step"]) if record["episode_id"] else "-",
            "version": f"{record['version']}{' (eval)' * record['evaluation']}",
            "observation": self.observation(record["observation"]),
            "action": record["action_name"] or self.action(record["action"]),
        }
        if "replayed_action" in record:
            return row | {"replayed": self.action(record["replayed_action"])}
        row["how"] = "drawn" if record["sampled"] else "greedy"
        if isinstance(self.action_space, Discrete):
            row["probabilities"] = self._likeliest(record)
        else:
            row["log prob"] = number(record["log_prob"])
        ending = ", terminated" if record["terminated"] else ", truncated" * record["truncated"]
        return row | {"value": number(record["value"]), "reward": number(record["reward"]) + ending}

    def observation(self, value: Any) -> str:
        nested = len(leaves(self.observation_space)) > 1
        paths = [title.removeprefix("observation.") for title in self._titles.get("observation", ())] if nested else ()
        return _shown(_elements(self.observation_space, value), self.observation_names or tuple(paths))

    def action(self, value: Any) -> str:
        if isinstance(self.action_space, Discrete):
            return self.action_names[value - self.action_space.start] if self.action_names else str(value)
        titles = self._titles.get("action", ()) if isinstance(self.action_space, BRANCHES) else ()
        paths = [title.removeprefix("action").removeprefix(".") for title in titles]
        return _shown(_elements(self.action_space, value), self.action_names or tuple(paths))

    def _likeliest(self, record: Record) -> str:
        """The most probable actions and the one taken, each with its probability and any Q-value."""
        assert isinstance(self.action_space, Discrete)
        probabilities = record["probabilities"]
        q_values = record["q_values"]
        start = self.action_space.start
        if probabilities is None:
            if record["log_prob"] is None:
                return "-"
            return f"{self.action(record['action'])} {np.exp(record['log_prob']):.1%}"
        possible = sorted(
            np.flatnonzero(probabilities).tolist(), key=lambda i: (-probabilities[i], -q_values[i] if q_values else 0)
        )
        shown = [i for rank, i in enumerate(possible) if rank < _LIKELIEST or i + start == record["action"]]
        texts = [
            f"{self.action(i + start)} {100 * probabilities[i]:.3g}%"
            + (f" (Q {number(q_values[i])})" if q_values else "")
            for i in shown
        ]
        return ", ".join(texts) + ", …" * (len(shown) < len(possible))

    @cached_property
    def _titles(self) -> dict[str, list[str]]:
        space = self.action_space
        titles = {}
        if element_count(self.observation_space) <= _MOST_COLUMNS:
            titles["observation"] = _element_titles(self.observation_space, "observation", self.observation_names)
        if isinstance(space, Discrete) and space.n <= _MOST_COLUMNS:
            actions = [self.action(space.start + i) for i in range(space.n)]
            for name in "probabilities", "q_values", "mask":
                titles[name] = _element_titles(space, name, tuple(actions))
        elif not isinstance(space, Discrete) and element_count(space) <= _MOST_COLUMNS:
            titles |= {name: _element_titles(space, name, self.action_names) for name in ("action", "replayed_action")}
        return titles


def _shown_columns(table: pa.Table) -> dict[str, pa.ChunkedArray]:
    columns = {name: table[name] for name in table.column_names if name not in ("state", "digest", "differs")}
    return columns | {"time": pa.array(np.datetime_as_string(table["time"].to_numpy(), timezone="UTC"))}


def _element_titles(space: Space, prefix: str, names: tuple[str, ...]) -> list[str]:
    if names:
        return [f"{prefix}.{name}" + (f"[{i}]" if names.count(name) > 1 else "") for i, name in enumerate(names)]
    return [
        path + (json.dumps(index) if index else "")
        for path, leaf in leaves(space, prefix)
        for index in np.ndindex(leaf.shape)
    ]


def _elements(space: Space, value: Any) -> list[Any]:
    return [element for part in flatten(space, value) for element in _flat(part)]


def _flat(value: Any) -> list[Any]:
    if not isinstance(value, list):
        return [value]
    return [element for part in value for element in _flat(part)] if isinstance(value[0], list) else value


def _shown(elements: list[Any], names: tuple[str, ...]) -> str:
    texts = [number(value) if isinstance(value, float) else str(value) for value in elements[:_MOST_SHOWN]]
    named = [f"{name}={text}" for name, text in zip(names, texts, strict=False)]
    return " ".join(named or texts) + " …" * (len(elements) > _MOST_SHOWN)
