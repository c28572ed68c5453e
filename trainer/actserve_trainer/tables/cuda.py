"""The compiled table loop as a CUDA kernel, with a thread for each learner."""

import warnings
from typing import Any

import numpy as np
from numba import cuda

from actserve_policy.spaces import Array
from actserve_trainer.tables.loop import FlatTransitions, episodes_at_once, run_learner
from actserve_trainer.tables.population import RECORDED_LEARNERS, Engine, Population
from actserve_trainer.tables.rules import LoopSettings

_BLOCK = 128
_THREADS_AT_ONCE = 2**16  # roughly what a large GPU keeps in flight


def kernel(loop: LoopSettings, transitions: Any, population: Any, returns: Array, lengths: Array) -> None:
    i = cuda.grid(1)
    if i < len(population[0]):
        run_learner(i, loop, transitions, population, returns, lengths)


_compiled = cuda.jit(kernel)


class CudaEngine(Engine):
    """The tables stay on the device between evaluations. Only the curve and the step counts come back."""

    def __init__(self, loop: LoopSettings, transitions: FlatTransitions, population: Population) -> None:
        self._loop = loop
        self._transitions = tuple(map(cuda.to_device, transitions))
        self.set(population)
        learners = len(population.q)
        self._recorded = min(learners, RECORDED_LEARNERS)
        self._at_once = episodes_at_once(loop, -(-learners // _THREADS_AT_ONCE), self._recorded, 500_000)
        # numba warns that a few learners underuse the GPU
        with warnings.catch_warnings(action="ignore", category=Warning):
            self._launch = _compiled[-(-learners // _BLOCK), min(learners, _BLOCK)]

    def play(self, first: int, episodes: int) -> tuple[Array, Array]:
        shape = self._recorded, min(episodes, self._at_once)
        returns = cuda.device_array(shape, np.float64)
        lengths = cuda.device_array(shape, np.int64)
        self._launch(self._loop, self._transitions, tuple(self._population), returns, lengths)
        return returns.copy_to_host(), lengths.copy_to_host()

    def steps(self) -> Array:
        on_device: Any = self._population.steps
        steps: Array = on_device.copy_to_host()
        return steps

    def get(self) -> Population:
        on_device: tuple[Any, ...] = self._population
        return Population(*(array.copy_to_host() for array in on_device))

    def set(self, population: Population) -> None:
        self._population = Population(*map(cuda.to_device, population))

    def close(self) -> None:
        """Device memory goes with the arrays."""
