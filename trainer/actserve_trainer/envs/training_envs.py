"""The slots that a learner trains in, each always in the middle of an episode.

Every episode is reset with a seed of its own and its actions are kept. So a checkpoint needs no pickle, and an
evaluation can borrow the instances: replaying the actions brings each back to where it was.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from actserve_evaluation.environments.instance import Instance, TimeStep
from actserve_evaluation.environments.pool import Pool
from actserve_trainer.envs.seeds import training_seed
from actserve_trainer.run.learner import Arrays


class _Mark(NamedTuple):
    episodes: int
    seeds: list[int]
    actions: list[list[Any]]
    """Only the first `lengths` of each count, since the lists go on growing."""
    lengths: list[int]


class TrainingEnvs:
    def __init__(self, pool: Pool, size: int, seed: int) -> None:
        self._pool = pool
        self._seed = seed
        self.size = size
        pool.held = size
        self.episodes = 0
        """How many have begun."""
        self._seeds = [0] * size
        self._actions: list[list[Any]] = [[] for _ in range(size)]
        self.now: list[TimeStep] = [None] * size  # type: ignore[list-item]
        """What each slot shows. Copy an observation before the slot's next step or restart."""
        self.restart(range(size))
        self.mark()

    def step(self, actions: Sequence[Any]) -> list[TimeStep]:
        """Takes each slot's action as a number or nested lists. Slots whose episodes end need a `restart` next."""
        for taken, action in zip(self._actions, actions, strict=True):
            taken.append(action)
        step = Instance.step
        self.now = self._pool.run([(slot, step, action) for slot, action in enumerate(actions)])
        return self.now.copy()

    def restart(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self._seeds[slot] = training_seed(self._seed, self.episodes)
            self._actions[slot] = []
            self.episodes += 1
        self._reset(slots)

    def _reset(self, slots: Sequence[int]) -> None:
        results = self._pool.run([(slot, Instance.reset, self._seeds[slot]) for slot in slots])
        for slot, result in zip(slots, results, strict=True):
            self.now[slot] = result

    def mark(self) -> None:
        """Makes this the point that `state` saves and `replay` returns to."""
        self._mark = _Mark(self.episodes, self._seeds.copy(), self._actions.copy(), list(map(len, self._actions)))
        self._pool.disturbed = False

    @property
    def disturbed(self) -> bool:
        """Whether the instances have been elsewhere since the mark, as after an evaluation that borrowed them."""
        return self._pool.disturbed

    def replay(self) -> bool:
        """Plays the marked episodes again up to the mark. False if one ends before."""
        self._rewind()
        self._reset(range(self.size))
        for step in range(max(self._mark.lengths)):
            calls = [
                (slot, Instance.step, taken[step]) for slot, taken in enumerate(self._actions) if step < len(taken)
            ]
            for (slot, _, _), result in zip(calls, self._pool.run(calls), strict=True):
                self.now[slot] = result
                if result.ended:
                    return False
        return True

    def _rewind(self) -> None:
        mark = self._mark
        self.episodes = mark.episodes
        self._seeds = mark.seeds.copy()
        self._actions = [taken[:length] for taken, length in zip(mark.actions, mark.lengths, strict=True)]

    def state(self) -> Arrays:
        episodes, seeds, actions, lengths = self._mark
        return {
            "envs.episodes": np.array(episodes),
            "envs.seeds": np.array(seeds),
            "envs.lengths": np.array(lengths),
            "envs.actions": np.array([one for taken, n in zip(actions, lengths, strict=True) for one in taken[:n]]),
        }

    def restore(self, state: Arrays) -> None:
        """The instances catch up in the next `replay`."""
        lengths = state["envs.lengths"]
        actions = [taken.tolist() for taken in np.split(state["envs.actions"], lengths.cumsum()[:-1])]
        self._mark = _Mark(int(state["envs.episodes"]), state["envs.seeds"].tolist(), actions, lengths.tolist())
        self._rewind()
        self._pool.disturbed = True
