"""Finds out whether an episode depends on its seed alone: on a used instance, on a fresh one, and beside another."""

import copy
import logging
import time
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from actserve_evaluation.environments import recordings
from actserve_evaluation.environments.ageing import ageing_variables
from actserve_evaluation.environments.generators import GLOBAL
from actserve_evaluation.environments.instance import EnvFacts, EnvRecipe, Instance, TimeStep
from actserve_evaluation.environments.pool import DEFAULT_TIMEOUT, Pool, PoolLayout
from actserve_evaluation.environments.recordings import Recording, Speed
from actserve_policy.description import Description, output_for
from actserve_policy.errors import ActserveError, InvalidInput
from actserve_policy.inputs import Inputs

logger = logging.getLogger(__name__)
_opened_before: set[str] = set()


@dataclass(frozen=True)
class Repeatability:
    """Whether the recorded episodes came out the same. None where that was not tried."""

    used: bool
    """On the instance that had played them before."""
    fresh: bool | None = None
    """On a new instance, once the first was closed."""
    beside: bool | None = None
    """On two instances that stepped alternately."""
    unseeded_generators: tuple[str, ...] = ()
    """The random generators that episodes draw from, and that the seed does not set."""
    stateful_wrapper: str | None = None
    changes_folder: bool = False
    refusal: str | None = None
    """What a second instance failed with."""
    ageing: tuple[str, ...] = ()
    """Variables that outlive `reset`, if episodes change once an instance has been used for long enough."""

    @property
    def seeded(self) -> bool:
        return self.used and not self.unseeded_generators

    @property
    def clean(self) -> bool:
        return bool(self.seeded and self.fresh and self.beside is not False and not self.changes_folder)


class Examination:
    """Replays recorded episodes in several ways. `run` also sets the attributes below."""

    facts: EnvFacts
    example: TimeStep
    idle_generators: tuple[str, ...]

    def __init__(self, recipe: EnvRecipe, concurrency: int | None) -> None:
        self._recipe = recipe
        self._max_instances = concurrency
        self._name = recipe.maker.id
        self.timeout = DEFAULT_TIMEOUT
        self._speeds: list[Speed] = []
        self._openings: list[float] = []
        self._recordings: list[Recording] = []

    @property
    def speed(self) -> Speed:
        return min(self._speeds)

    @property
    def opening_seconds(self) -> float:
        return min(self._openings)

    def run(self) -> tuple[Repeatability, Repeatability | None]:
        """Examines it in this process and, if that shows a problem, with a process for each instance."""
        in_process = None
        in_workers = None
        failure = None
        try:
            in_process = self._examine(workers=0)
        except InvalidInput as error:
            if self._openings or self._name not in _opened_before:
                raise
            failure = error  # an earlier job in this process may have used up its only instance
        if in_process is None or not in_process.clean:
            try:
                in_workers = self._examine(workers=2)
            except ActserveError as error:
                if in_process is None or in_process.changes_folder or in_process.fresh is None:
                    raise (failure or error) from None
                logger.debug("%s cannot run in a worker process: %s", self._name, error)
        return in_process or Repeatability(used=True, refusal=str(failure)), in_workers

    def repeats_in_a_worker(self) -> bool:
        """A factory may be impossible to send, or may depend on what this process has set up."""
        try:
            with Pool(self._recipe, PoolLayout(1, timeout=self.timeout)) as pool:
                return recordings.repeats(pool, self.facts.observation_space, self._recordings[:2])[0]
        except ActserveError as error:
            logger.info("%s is slow, but stays in this process: %s", self._name, error)
            return False

    def _examine(self, workers: int) -> Repeatability:
        folder = Path.cwd()
        with Pool(self._recipe, PoolLayout(workers, timeout=self.timeout)) as pool:
            found = self._on_a_used_instance(pool)
            if Path.cwd() != folder:
                return replace(found, changes_folder=True)
            pool.close()
            if self._max_instances != 1:
                found = self._beside_another(pool, found)
            if found.beside:
                return replace(found, fresh=True)
            try:  # twice, as one random map may happen to play like the first
                fresh = self._on_a_fresh_instance(pool) and self._on_a_fresh_instance(pool)
            except ActserveError as error:
                return replace(found, beside=None, refusal=str(error))
            return replace(found, fresh=fresh, beside=found.beside if fresh else None)

    def _on_a_used_instance(self, pool: Pool) -> Repeatability:
        """Opens the first instance, records episodes on it, and plays them again."""
        self._open(pool)
        initial = pool.call(0, Instance.generator_states)
        seed = recordings.FIRST_SEED - 1
        start: TimeStep = pool.call(0, Instance.reset, seed)
        self.facts = pool.call(0, Instance.facts)
        space = self.facts.observation_space
        self._check_observation(start)
        self.example = copy.deepcopy(start)
        played = [Recording(seed, [], [recordings.digest(space, start)])]
        self._recordings = played
        played += recordings.record(pool, space, self.facts.action_space, self._check_observation)
        before = pool.call(0, Instance.generator_states)
        used = self._repeats(pool, [*played[-2::-1], played[-1]])  # in another order, which ends with the same one
        if not used:  # The replay stopped early, so compare the generators after two identical resets instead.
            pool.call(0, Instance.reset, seed)
            before = pool.call(0, Instance.generator_states)
            self._repeats(pool, played[1:2])
            pool.call(0, Instance.reset, seed)
        after = pool.call(0, Instance.generator_states)
        unseeded = tuple(name for name, state in after.items() if before.get(name, state) != state)
        self.idle_generators = tuple(
            name for name in initial if after.get(name) == initial[name] and name not in GLOBAL
        )
        if self.speed.slow:
            from actserve_evaluation.environments import workers

            workers.prepare()
        slowest = max(DEFAULT_TIMEOUT, 100 * self.speed.seconds, 20 * self.opening_seconds)
        self.timeout = self.facts.step_timeout or slowest
        wrapper = None if used or unseeded else pool.call(0, recordings.stateful_wrapper, played[1])
        found = Repeatability(used, unseeded_generators=unseeded, stateful_wrapper=wrapper)
        if found.seeded and not self.facts.builtin:
            return replace(found, ageing=ageing_variables(pool, 0, space, played[1:]))
        return found

    def _beside_another(self, pool: Pool, found: Repeatability) -> Repeatability:
        # Without seeds, only a new instance that plays the episodes in their order can repeat them.
        other = self._recordings[::-1] if found.seeded else self._recordings
        try:
            with pool:
                self._open(pool)
                same, speed = recordings.repeats(pool, self.facts.observation_space, self._recordings, other)
        except ActserveError as error:
            return replace(found, beside=False, refusal=str(error))
        if same and not pool.layout.workers:
            self._speeds.append(speed)
        return replace(found, beside=same)

    def _on_a_fresh_instance(self, pool: Pool) -> bool:
        with pool:
            self._open(pool)
            return self._repeats(pool, self._recordings)

    def _open(self, pool: Pool) -> None:
        began = time.perf_counter()
        pool.call(0, Instance.open)
        self._openings.append(time.perf_counter() - began)
        _opened_before.add(self._name)

    def _repeats(self, pool: Pool, played: list[Recording]) -> bool:
        same, speed = recordings.repeats(pool, self.facts.observation_space, played)
        if not pool.layout.workers or not self._speeds:  # a worker's time includes the messages
            self._speeds.append(speed)
        return same

    def _check_observation(self, step: TimeStep) -> None:
        """Refuses one that a server would refuse."""
        try:
            self._inputs.observation(step.observation)
        except InvalidInput as error:
            raise InvalidInput(f"{self._name} gave a wrong observation: {error}") from None

    @cached_property
    def _inputs(self) -> Inputs:
        description = Description.model_construct(
            observation_space=self.facts.observation_space,
            action_space=self.facts.action_space,
            output=output_for(self.facts.action_space),
        )
        return Inputs("its space", description)
