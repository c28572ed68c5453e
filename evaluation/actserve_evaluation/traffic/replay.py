"""What another version would have answered to logged calls: the same observations, masks, seeds and steps."""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actserve_evaluation.traffic.listing import COLUMNS, ROWS_AT_ONCE, logged_query, sliced
from actserve_policy.actions import same_actions
from actserve_policy.decisions.columns import from_column, masks_to_column, to_column
from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.decisions.records import is_imported
from actserve_policy.decisions.selecting import Selection, select_decisions
from actserve_policy.errors import BrokenBundle, InvalidInput, NotFound
from actserve_policy.query import Decisions
from actserve_policy.signature import same_spaces
from actserve_policy.spaces import Array, flatten
from actserve_policy.store import Store

NO_MASK = "it needs a mask, and these calls had none"
NO_HISTORY = "it has memory, and the earlier steps of these are not among the chosen decisions"
_MOST_STATE_BYTES = 2**28


class Replay:
    def __init__(self, log: DecisionLog, store: Store, version: int) -> None:
        self.policy = store.load(log.name, version)
        if not same_spaces((self.policy.info.observation_space, self.policy.info.action_space), log.spaces):
            raise InvalidInput(f"{log.name}@{version} has other spaces than the policy whose decisions were logged")
        self._log = log
        self._store = store
        self._own_epsilon = cache(self._stored_epsilon)
        self._states: OrderedDict[tuple[str, int], bytes] = OrderedDict()
        """What the version would carry into each open episode's next step."""
        self.skipped: Counter[str] = Counter()
        """The decisions that could not be replayed, by the reason."""

    def tables(self, selection: Selection) -> Iterator[pa.Table]:
        """The decisions that could be replayed, with the `replayed_action` and whether it `differs`."""
        waiting = None
        for table in select_decisions(self._log, COLUMNS, selection, self._store.reward_rules(self._log.name)):
            table = self._answerable(table)
            if not self.policy.info.state:
                yield from (self._replayed(part)[0] for part in sliced(iter([table])))
                continue
            # A step can be logged in an earlier file than its predecessor, so it is tried again with the next table.
            parts: list[pa.Table] = []
            held_over = len(waiting) if waiting else 0
            table = pa.concat_tables([waiting, table]).combine_chunks() if waiting else table
            left = self._in_order_of_steps(table, parts)
            self.skipped[NO_HISTORY] += int(np.count_nonzero(left < held_over))
            waiting = table.take(left[left >= held_over])
            if parts:
                yield pa.concat_tables(parts).sort_by("time").combine_chunks()
        self.skipped[NO_HISTORY] += len(waiting) if waiting else 0
        self.skipped = +self.skipped

    def _answerable(self, table: pa.Table) -> pa.Table:
        if self.policy.info.needs_mask and table["mask"].null_count:
            bare = table.filter(table["mask"].is_null())
            try:
                implied = self.policy.inputs.masks(None, logged_query(self.policy, bare).observations)
            except InvalidInput:
                self.skipped[NO_MASK] += len(bare)
                return table.filter(table["mask"].is_valid())
            assert implied is not None
            bare = bare.set_column(bare.column_names.index("mask"), "mask", masks_to_column(implied))
            return pa.concat_tables([table.filter(table["mask"].is_valid()), bare.cast(table.schema)]).sort_by("time")
        return table

    def _in_order_of_steps(self, table: pa.Table, replayed: list[pa.Table]) -> Array:
        """Adds to `replayed` the rows whose state is known, many episodes at a time. Returns the others' numbers."""
        names = list(zip(table["episode_id"].to_pylist(), table["step"].to_pylist(), strict=True))
        fresh = pc.equal(pc.binary_length(table["state"]), 0).fill_null(False).to_pylist()
        rows = {name: row for row, name in enumerate(names)}
        starts = [step == 0 if episode else fresh[row] for row, (episode, step) in enumerate(names)]
        ready = [row for row, name in enumerate(names) if starts[row] or name in self._states]
        ended = pc.or_(table["terminated"], table["truncated"]).to_numpy()
        left = np.ones(len(table), bool)
        while ready:
            batch = ready[:ROWS_AT_ONCE]
            ready = ready[ROWS_AT_ONCE:]
            part, states = self._replayed(table.take(batch), [self._states.pop(names[row], b"") for row in batch])
            replayed.append(part)
            left[batch] = False
            for row, state in zip(batch, states, strict=True):
                episode, step = names[row]
                if episode and (following := rows.get((episode, step + 1))) is not None:
                    ready.append(following)
                elif not episode or ended[row]:
                    continue
                self._states[episode, step + 1] = state
        while len(self._states) * (self.policy.states.size + 200) > _MOST_STATE_BYTES:
            self._states.popitem(last=False)
        return np.flatnonzero(left)

    def _replayed(self, table: pa.Table, states: list[bytes] | None = None) -> tuple[pa.Table, list[bytes]]:
        space = self.policy.info.action_space
        sampled = table["sampled"].to_numpy() & ~is_imported(table)  # an imported draw has no seed to repeat
        logged = from_column(space, table["action"])
        actions = [np.empty_like(leaf) for leaf in logged]
        next_states = np.empty(len(table), object)
        for rows in filter(len, (np.flatnonzero(sampled), np.flatnonzero(~sampled))):
            part = table if len(rows) == len(table) else table.take(rows)
            decisions = self._act(part, states and [states[row] for row in rows], sampled[rows[0]])
            for leaf, replayed in zip(actions, flatten(space, decisions.actions), strict=True):
                leaf[rows] = replayed
            next_states[rows] = decisions.states
        table = table.append_column("replayed_action", to_column(space, actions))
        return table.append_column("differs", pa.array(~same_actions(actions, logged))), next_states.tolist()

    def _act(self, rows: pa.Table, states: list[bytes] | None, sampled: bool) -> Decisions:
        query = logged_query(self.policy, rows)
        query.states = states
        if sampled:
            query.seeds = rows["seed"].to_numpy()
            query.steps = rows["step"].to_numpy()
            # Keep an epsilon that the caller sent. Replace one that was only the logged version's default.
            if self.policy.info.epsilon is not None:
                versions, version_index = np.unique(rows["version"].to_numpy(), return_inverse=True)
                logged = rows["epsilon"].to_numpy()
                own = np.array([*map(self._own_epsilon, versions.tolist())], float)
                query.epsilon = np.where(
                    np.isnan(logged) | (logged == own[version_index]), self.policy.info.epsilon, logged
                )
        return self.policy.act(query)

    def _stored_epsilon(self, version: int) -> float | None:
        try:
            return self._store.manifest(self._log.name, version).epsilon
        except (NotFound, BrokenBundle):
            return None
