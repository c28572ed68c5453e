"""The episodes that a follower is done with. More rows may come for them: retries, refunds, or an id used again."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from actserve_policy.decisions.episodes import LoggedEpisodes, Mark
from actserve_policy.decisions.fit import Tally
from actserve_policy.decisions.rows import indices_in
from actserve_policy.decisions.shelf import Rows, Shelf
from actserve_policy.spaces import Array

_REMEMBERED_BYTES = 2**26


class SettledEpisodes:
    def __init__(self, assemble: Callable[[Rows, Rows | None], LoggedEpisodes], folder: Path | None) -> None:
        self._assemble = assemble
        self._decisions = Shelf(folder)
        self._rewards = Shelf(folder)
        self._bytes = 0
        """Of all that was ever added. Rows are stamped with it, so the oldest are forgotten."""

    def holds(self, ids: Array) -> Array:
        return self._decisions.holds(ids)

    def add(self, decisions: Rows | None, rewards: Rows | None) -> None:
        self._bytes += sum(rows.table.nbytes for rows in (decisions, rewards) if rows)
        for shelf, rows in (self._decisions, decisions), (self._rewards, rewards):
            shelf.put(rows and rows._replace(stamps=np.full(len(rows.ids), self._bytes)))
            shelf.drop(self._bytes - _REMEMBERED_BYTES)

    def amend(self, decisions: Rows | None, rewards: Rows | None, windowed: bool) -> Tally:
        """Takes rows of episodes that it holds, and gives what they show of the log's fit."""
        ids = np.unique(np.concatenate([rows.ids for rows in (decisions, rewards) if rows]))
        old_decisions = self._decisions.take(ids)
        old_rewards = self._rewards.take(ids)
        all_decisions = Rows.joined([old_decisions, decisions])
        assert old_decisions is not None
        assert all_decisions is not None
        before = self._assemble(old_decisions, old_rewards)
        after = self._assemble(all_decisions, Rows.joined([old_rewards, rewards]))
        self._decisions.put(old_decisions)
        self._rewards.put(old_rewards)
        self.add(decisions, rewards)

        def gained(mark: Mark) -> Array:
            return mark.held(after.marks & ~before.marks)

        reused = Mark.REUSED.held(after.marks)
        begun_again = np.zeros(len(ids), int)
        if decisions:
            firsts = decisions.ids[decisions.table["step"].to_numpy() == 0]
            begun_again = np.bincount(indices_in(ids, firsts), minlength=len(ids))
        others = np.maximum(begun_again * reused, gained(Mark.REUSED))
        # With no window the episode was given at once, so even a reward that the rules would count came too late.
        missed = np.maximum(after.ignored - before.ignored, 0 if windowed else np.abs(after.returns - before.returns))
        served = after.first["label"] == 0
        own = served & ~reused
        unrewarded = ~Mark.REWARDED.held(after.marks)
        return Tally(
            settled=int(others[served].sum()),
            reused=int(others[served].sum()),
            only_late=int((own & gained(Mark.LATE) & unrewarded).sum()),
            revised=int((own & (missed > 0) & (before.ignored == 0) & ~gained(Mark.OVERRUN)).sum()),
            overrun=int((own & gained(Mark.OVERRUN)).sum()),
            ignored=float(missed[own].sum()),
            slowest=float(after.delays.max(where=own, initial=0) / 1e6),
        )
