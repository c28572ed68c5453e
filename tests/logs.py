"""Decision logs written without a server, row by row."""

from datetime import UTC, datetime, timedelta

import numpy as np

from actserve_policy.decisions.columns import to_column
from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.decisions.records import FileNamer, decision_schema, encode, reward_schema, table_of
from actserve_policy.spaces import Discrete

START = datetime(2026, 3, 1, 11, 58, tzinfo=UTC)


def at(seconds):
    return START + timedelta(seconds=seconds)


class LogWriter:
    """Rows wait until `flush`, which writes a file of each kind. Their time is `now`, in seconds after `START`."""

    def __init__(self, location, name="shop", spaces=(Discrete(48), Discrete(4))):  # noqa: B008
        self.log = DecisionLog(location, name)
        self.now = 0
        self._schemas = {"decisions": decision_schema(*spaces), "rewards": reward_schema(*spaces)}
        self._spaces = spaces
        self._namer = FileNamer()
        self._rows = {"decisions": [], "rewards": []}

    def decide(self, episode_id, step, version=1, **columns):
        fixed = {"observation": 0, "action": 0, "evaluation": False, "digest": f"digest-{version}", "chosen_by": "live"}
        self._add("decisions", fixed | {"episode_id": episode_id, "step": step, "version": version} | columns)

    def reward(self, episode_id, step, reward, terminated=False, truncated=False, **columns):
        ending = {"terminated": terminated, "truncated": truncated}
        self._add("rewards", {"episode_id": episode_id, "step": step, "reward": reward} | ending | columns)

    def episode(self, episode_id, rewards, version=1, ends=True, **columns):
        for step, reward in enumerate(rewards):
            self.decide(episode_id, step, version, **{"observation": step} | columns)
            self.reward(episode_id, step, reward, ends and step == len(rewards) - 1)

    def flush(self, *kinds):
        """The keys of the files."""
        keys = []
        for kind in kinds or self._rows:
            rows = self._rows[kind]
            self._rows[kind] = []
            if rows:
                columns = {name: [row.get(name) for row in rows] for name in set().union(*rows)}
                keys.append(self.write(kind, len(rows), **columns))
        return keys

    def write(self, kind, rows, **columns):
        """One file, from whole columns."""
        for name, space in zip(("observation", "action"), self._spaces, strict=True):
            if isinstance(columns.get(name), np.ndarray):
                columns[name] = to_column(space, [columns[name]])
        key = self._namer.next(self.log.name, kind, at(self.now)).key
        self.log.blobs.create(key, encode(table_of(self._schemas[kind], rows, policy=self.log.name, **columns)))
        return key

    def _add(self, kind, row):
        self._rows[kind].append({"time": at(self.now)} | row)
