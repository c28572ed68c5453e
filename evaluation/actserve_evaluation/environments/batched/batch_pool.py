"""A batched simulator as a `Pool`, for all that plays whole episodes: scores, comparisons and tables."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from actserve_evaluation.environments.batched import kept
from actserve_evaluation.environments.batched.kinds import adapter_for
from actserve_evaluation.environments.batched.simulator import Shown, Simulator
from actserve_evaluation.environments.hosts import Call
from actserve_evaluation.environments.instance import EnvRecipe, Instance, TimeStep
from actserve_evaluation.environments.pool import Pool, PoolLayout
from actserve_policy.actions import unpacked
from actserve_policy.errors import ActserveError, InvalidInput
from actserve_policy.spaces import Array, flatten, unflatten


class BatchPool(Pool):
    """Plays in waves. A wave resets the whole batch, and takes one episode from each of its slots, however long.

    So short episodes are not favoured, as they would be among the first to end in slots that reset themselves.
    """

    in_waves = True

    def __init__(self, recipe: EnvRecipe, layout: PoolLayout) -> None:
        super().__init__(recipe, layout)
        self.longest_episode = 1
        """The most steps that any episode has run so far, in scoring or in training."""
        self._made: kept.Made | None = None
        self._simulator: Simulator | None = None
        self._wave_length = 0
        self._simulator_slots: Array = np.empty(0, np.int64)
        """The simulator's slot for each of the pool's."""

    @property
    def simulator(self) -> Simulator:
        """Opened when first used."""
        if self._simulator is None:
            self._made = self._made or kept.take(self.recipe.maker)
            adapter: Any = adapter_for(self._made.env)
            if adapter is None:
                raise InvalidInput(f"{self.recipe.maker.id} gave a batch of environments at first, but then no batch")
            self._simulator = adapter(self._made.env, self.recipe)
        return self._simulator

    def free_slots(self, width: int) -> range:
        return range(min(width, self.layout.limit))

    def run(self, calls: Sequence[Call]) -> list[Any]:
        """Either resets, which begin a wave from the first one's seed, or steps of slots whose episodes go on."""
        self.stop_if_asked()
        slots, functions, arguments = zip(*calls, strict=True)
        if set(functions) == {Instance.reset}:
            return self._begin_wave(list(slots), arguments[0])
        assert set(functions) == {Instance.step}
        return self._step(self._simulator_slots[list(slots)], np.array(arguments))

    def close(self) -> None:
        """The batch is kept for the next job, unless it has failed."""
        made = self._made
        failed = self._simulator is not None and self._simulator.failed
        self._made = None
        self._simulator = None
        super().close()
        if made and failed:
            with contextlib.suppress(ActserveError):  # the first failure is the cause
                made.close()
        elif made:
            kept.keep(made)

    def _begin_wave(self, slots: list[int], seed: int) -> list[TimeStep]:
        self.disturbed = True
        self._wave_length = 0
        # Pick slots at random: they may differ by number, as Isaac Lab's terrains do.
        self._simulator_slots = np.random.default_rng(seed).permutation(self.simulator.size)
        shown = self.simulator.reset_for_whole_episodes(seed).rows(self._simulator_slots[slots])
        return [TimeStep.first(observation, mask) for observation, mask in self._by_slot(shown)]

    def _step(self, simulator_slots: Array, actions: Array) -> list[TimeStep]:
        simulator = self.simulator
        space = simulator.action_space
        step = simulator.step_slots(simulator_slots, flatten(space, unpacked(space, actions)))
        self._wave_length += 1
        self.longest_episode = max(self.longest_episode, self._wave_length)
        ended = step.terminated | step.truncated
        seen = self._by_slot(step.shown)
        if step.restarted and ended.any():
            reached = self._by_slot(step.reached) if step.reached else None
            for row in np.flatnonzero(ended).tolist():
                seen[row] = reached[row] if reached and not step.terminated[row] else (None, None)
        ended |= self._wave_length >= simulator.step_limit
        for row in np.flatnonzero(ended).tolist() if simulator.masked else ():
            observation, mask = seen[row]
            # a last step need not allow any action
            seen[row] = observation, mask if mask is not None and mask.any() else None
        columns = zip(seen, step.rewards.tolist(), step.terminated.tolist(), ended.tolist(), strict=True)
        return [
            TimeStep(observation, mask, reward, terminated, over, _numbers(step.info, row) if step.info else None)
            for row, ((observation, mask), reward, terminated, over) in enumerate(columns)
        ]

    def _by_slot(self, shown: Shown) -> list[tuple[Any, Array | None]]:
        """Each row's observation and mask."""
        space = self.simulator.observation_space
        observations = [unflatten(space, iter(row)) for row in zip(*shown.observations, strict=True)]
        if shown.masks is None:
            return [(observation, None) for observation in observations]
        return list(zip(observations, shown.masks, strict=True))


def _numbers(columns: dict[str, Array], row: int) -> dict[str, float]:
    return {key: column.item(row) for key, column in columns.items() if not math.isnan(column[row])}
