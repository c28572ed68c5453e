"""The same rules beside a gymnasium environment, for any task that no transition table describes."""

import random
import time
from collections.abc import Callable, Generator
from typing import Any, TypeAlias

import numpy as np

from actserve_evaluation.environments.hosts import Call
from actserve_evaluation.environments.instance import EnvFailed, Instance, TimeStep
from actserve_evaluation.environments.pool import Stopped
from actserve_policy.inputs import Inputs
from actserve_policy.models.table import StateIndex
from actserve_policy.spaces import Array, choices
from actserve_trainer.envs.seeds import training_seed
from actserve_trainer.envs.task import Task
from actserve_trainer.tables.population import RECORDED_LEARNERS, Engine, Population
from actserve_trainer.tables.rules import LoopSettings, epsilon_greedy, learn, next_episode, step_size

_SECONDS = 0.25
_MOST_REMEMBERED = 2**18
_EPISODES_PER_SLOT = 16  # in a round, at whose end the slots wait for the longest episode

Episode: TypeAlias = Generator[Call, TimeStep, tuple[float, int]]
"""Asks for each step, learns from what that gives, and ends with its return and length."""
EpisodeMaker: TypeAlias = Callable[[int, int, int, TimeStep], Episode]
"""From a slot, a learner, the number of a stream of random numbers, and the first observation."""
_Worker: TypeAlias = Generator[Call, TimeStep, None]


class SteppedEngine(Engine):
    """Plays in rounds of whole episodes. Each episode has its own seeds, so a run can resume after any round.

    With several slots, their steps update the table in turn.
    """

    def __init__(self, loop: LoopSettings, task: Task, population: Population, seed: int, envs: int = 1) -> None:
        self._loop = loop
        self._population = population
        self._seed = seed
        self._pool = task.pool
        self._slots = min(envs, task.env.layout.limit)
        self._everything = [True] * loop.actions
        (self._first_action,) = choices(task.action_space)[1]
        self._inputs = Inputs(task.spec.id, task.describe("", "q_values", 0))
        self._index = StateIndex(task.observation_space)
        self._states: dict[Any, int] = {}
        self._failure: Exception | None = None

    def play(self, first: int, episodes: int) -> tuple[Array, Array]:
        """One round, or more if they are quick. A round that is stopped or fails is undone."""
        if self._failure:
            raise self._failure
        began = time.monotonic()
        size = 1 if self._slots == 1 else _EPISODES_PER_SLOT * self._slots
        played: list[list[tuple[float, int]]] = []
        while len(played) < episodes and not (played and (time.monotonic() - began > _SECONDS)):
            try:
                played += self._round(first + len(played), min(size, episodes - len(played)))
            except (Stopped, EnvFailed) as error:
                if not played:
                    raise
                self._failure = error  # the rounds so far are counted first
                break
        returns, lengths = np.array(played).T
        return returns, lengths.astype(np.int64)

    def _round(self, first: int, episodes: int) -> list[list[tuple[float, int]]]:
        """The return and length of each episode, for each recorded learner."""
        population = self._population
        learners = len(self._population.q)
        rates = population.learning_rate.tolist()
        excesses = population.excess.tolist()
        results = [(0.0, 0)] * (episodes * learners)
        undo: list[tuple[int, int, float, int]] = []

        def episode(slot: int, i: int, stream: int, now: TimeStep) -> Episode:
            loop = self._loop
            n = self._loop.actions
            step = Instance.step
            # Indexing a memoryview gives Python numbers, which are faster than numpy's.
            q = population.q[i].data
            updates = population.updates[i].data
            uniform = random.Random(self._seed << 64 | stream).random
            state = self._state(now.observation)
            allowed = self._allowed(now.mask)
            action = epsilon_greedy(q, state * n, allowed, 0, n, loop.epsilon_end + excesses[i], uniform())
            total = 0.0
            length = 0
            ended = False
            while not ended:
                entry = state * n + action
                observation, mask, reward, terminated, ended, _ = yield slot, step, action + self._first_action
                total += reward
                length += 1
                if observation is None and not terminated:  # lost at a time limit, so there is nothing to learn
                    break
                if not terminated:
                    state = self._state(observation)
                    allowed = self._allowed(mask)
                excesses[i] *= loop.epsilon_step_factor
                undo.append((i, entry, q[entry], updates[entry]))
                alpha = step_size(updates, entry, rates[i], loop.average_first)
                epsilon = loop.epsilon_end + excesses[i]
                action = learn(loop, q, entry, reward, terminated, state * n, allowed, 0, alpha, epsilon, uniform())
            return total, length

        def finish(number: int, total: float, length: int) -> None:
            i = number % learners
            rates[i], excesses[i] = next_episode(self._loop, rates[i], excesses[i])
            results[number - first * learners] = total, length

        try:
            self._play(range(first * learners, (first + episodes) * learners), episode, finish)
        except BaseException:
            for i, entry, value, count in reversed(undo):
                population.q[i, entry] = value
                population.updates[i, entry] = count
            raise
        population.learning_rate[:] = rates
        population.excess[:] = excesses
        for job, (_, length) in enumerate(results):
            population.steps[job % learners] += length
        return [results[at : at + min(learners, RECORDED_LEARNERS)] for at in range(0, len(results), learners)]

    def _play(self, numbers: range, episode: EpisodeMaker, finish: Callable[[int, float, int], None]) -> None:
        """The run's episodes with these numbers, which go to the learners in turn."""
        learners = len(self._population.q)
        waiting = iter(numbers)

        def work(slot: int) -> _Worker:
            for number in waiting:
                now = yield slot, Instance.reset, training_seed(self._seed, number)
                total, length = yield from episode(slot, number % learners, number, now)
                finish(number, total, length)

        self._drive([work(slot) for slot in range(min(self._slots, len(numbers)))])

    def _drive(self, workers: list[_Worker]) -> None:
        """Makes every slot's next call at once, and hands each its result, until all have run out of episodes."""
        calls = [next(worker) for worker in workers]
        run = self._pool.run
        while calls:
            asked = calls
            calls = []
            if self._pool.in_waves and any(call[1] is Instance.step for call in asked):
                calls = [call for call in asked if call[1] is Instance.reset]  # they wait for the wave's end
                asked = [call for call in asked if call[1] is Instance.step]
            for call, result in zip(asked, run(asked), strict=True):
                try:
                    calls.append(workers[call[0]].send(result))
                except StopIteration:
                    continue

    def _state(self, observation: Any) -> int:
        """Checking an observation costs as much as a step, so each is checked once and its row remembered."""
        key = _key(observation)
        state = self._states.get(key)
        if state is None:
            state = int(self._index(self._inputs.observation(observation))[0])
            if len(self._states) < _MOST_REMEMBERED:
                self._states[key] = state
        return state

    def _allowed(self, mask: Array | None) -> list[bool]:
        """No mask allows everything. A truncated step may lack one, since no action follows it."""
        return self._everything if mask is None else mask.tolist()

    def close(self) -> None:
        self._pool.close()


def _key(value: Any) -> Any:
    """Equal only for equal observations."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, tuple | list):
        return tuple(map(_key, value))
    return tuple((name, _key(part)) for name, part in value.items()) if isinstance(value, dict) else value
