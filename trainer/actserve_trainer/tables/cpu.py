"""The compiled table loop on the CPU's cores."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np

from actserve_policy.spaces import Array
from actserve_trainer.tables.jit import for_the_cpu
from actserve_trainer.tables.loop import FlatTransitions, episodes_at_once, run_learner
from actserve_trainer.tables.population import RECORDED_LEARNERS, Engine, Population
from actserve_trainer.tables.rules import LoopSettings


def _run_learners(
    first: int, end: int, loop: LoopSettings, transitions: Any, population: Any, returns: Array, lengths: Array
) -> None:
    for i in range(first, end):
        run_learner(i, loop, transitions, population, returns, lengths)


class CpuEngine(Engine):
    """Plain threads around a loop that frees the GIL compile sooner than prange, and leave the process safe to fork."""

    def __init__(self, loop: LoopSettings, transitions: FlatTransitions, population: Population) -> None:
        self._loop = loop
        self._transitions = transitions
        self._population = population
        learners = len(population.q)
        threads = min(learners, numba.config.NUMBA_NUM_THREADS)
        self._shares = list(itertools.pairwise(learners * i // threads for i in range(threads + 1)))
        self._pool = ThreadPoolExecutor(threads)
        self._recorded = min(learners, RECORDED_LEARNERS)
        self._at_once = episodes_at_once(loop, -(-learners // threads), self._recorded, 50_000_000)

    def play(self, first: int, episodes: int) -> tuple[Array, Array]:
        shape = self._recorded, min(episodes, self._at_once)
        returns = np.empty(shape)
        lengths = np.empty(shape, np.int64)
        arguments = self._loop, tuple(self._transitions), tuple(self._population), returns, lengths
        compiled = for_the_cpu(_run_learners, *self._shares[0], *arguments)
        others = [self._pool.submit(compiled, *share, *arguments) for share in self._shares[1:]]
        compiled(*self._shares[0], *arguments)
        for other in others:
            other.result()
        return returns, lengths

    def close(self) -> None:
        self._pool.shutdown()
