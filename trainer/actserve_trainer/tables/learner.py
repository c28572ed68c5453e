"""Q-tables as a `Learner`: picks the engine, and the best of the independent learners."""

import importlib.util
import logging
import math
from collections.abc import Callable

import numpy as np

from actserve_policy.bundle import TABLE, Bundle
from actserve_policy.bundle.manifest import Range
from actserve_policy.errors import InvalidInput
from actserve_policy.models import table
from actserve_policy.spaces import Array
from actserve_trainer.envs.task import Task
from actserve_trainer.run.devices import choose_device
from actserve_trainer.run.learner import Arrays, Candidate, Diverged, EndedEpisodes, Findings, Report
from actserve_trainer.tables import exact
from actserve_trainer.tables.cpu import CpuEngine
from actserve_trainer.tables.games import GameEngine
from actserve_trainer.tables.loop import FlatTransitions
from actserve_trainer.tables.population import Engine, Population
from actserve_trainer.tables.q_tables import QTableLearner
from actserve_trainer.tables.rules import RULES, LoopSettings
from actserve_trainer.tables.settings import TableSettings
from actserve_trainer.tables.stepped import SteppedEngine
from actserve_trainer.tables.transitions import transitions_of

GPU_LEARNERS = 1024
"""One CUDA thread is far slower than a core, so `auto` takes the GPU only from this many learners."""

MAX_ENTRIES = 2**29  # 5 GiB with their counts, over all learners

logger = logging.getLogger(__name__)


class TableLearner(QTableLearner):
    steps_between_evaluations = 0

    def __init__(self, rule: str, task: Task, settings: TableSettings) -> None:
        super().__init__(rule, task, task.spec.id)
        if (most := MAX_ENTRIES // self._entries) < settings.learners:
            raise InvalidInput(f"at most {most:,} learners of {self._entries:,} values fit the limit of 5 GiB")
        self._task = task
        self._settings = settings
        self.epsilon = settings.sample_epsilon
        self._least_progress = 0.0
        actions = self._actions
        self._shape = settings.learners, self._index.states, actions
        self._table = transitions_of(task, settings.engine)
        self._episodes = settings.episodes or (500_000 if self._table else 20_000)
        self._played = 0
        self.steps = 0
        self._recorded_steps = 0
        self._learner_returns = np.full(settings.learners, -np.inf)
        self._reports: list[Report] = []
        self._keep_best = settings.keep == "best"
        loop = _loop_settings(rule, actions, task.spec.max_episode_steps, self._episodes, settings)
        population = Population.new(self._index.states, actions, settings)

        stepped = "only a transition table runs on a GPU, and this environment is stepped through gymnasium"
        few = f"a GPU gains only from {GPU_LEARNERS:,} learners" if settings.learners < GPU_LEARNERS else None
        self.device = choose_device(settings.device, few, _cuda_problem if self._table else lambda: stepped)
        self.engine = "the compiled transition table" if self._table else "gymnasium"
        self._engine: Engine
        if task.env.game:
            self.engine = "PettingZoo"
            self._engine = GameEngine(loop, task, population, settings.seed, settings.envs)
        elif self._table is None:
            self._engine = SteppedEngine(loop, task, population, settings.seed, settings.envs)
            if settings.envs == 1 and task.env.layout.workers > 1 and task.env.speed.slow:
                logger.info("%s is slow: `envs=16` would play 16 training episodes at once", task.spec.id)
        elif self.device.kind == "cpu":
            self._engine = CpuEngine(loop, FlatTransitions.of(self._table), population)
        else:
            from actserve_trainer.tables.cuda import CudaEngine

            self._engine = CudaEngine(loop, FlatTransitions.of(self._table), population)

    @property
    def progress(self) -> float:
        return max(self._played / self._episodes, self._least_progress)

    def catch_up(self, progress: float) -> None:
        if progress > self.progress:
            self._least_progress = progress
            settings = self._settings
            population = self._engine.get()
            rate = settings.learning_rate * min(settings.final_learning_rate / settings.learning_rate, 1) ** progress
            population.learning_rate.clip(max=rate, out=population.learning_rate)
            if not settings.epsilon_decay_steps:
                excess = settings.epsilon_start - settings.epsilon_end
                population.excess.fill(excess * math.exp(-progress / settings.epsilon_decay))
            self._engine.set(population)

    def start_from(self, bundle: Bundle) -> None:
        population = self._engine.get()
        known = table.QTable(bundle.files[TABLE], bundle.manifest).q_values.ravel()
        population.q[:] = known
        population.updates[:, known != 0] = np.iinfo(population.updates.dtype).max  # or a first update would replace it
        self._engine.set(population)

    def advance(self, until: float) -> EndedEpisodes:
        wanted = max(1, math.ceil(until * self._episodes - 1e-6) - self._played)
        returns, lengths = self._engine.play(self._played, wanted)
        self._played += returns.shape[1]
        self.steps = int(self._engine.steps().sum())
        recorded = self._recorded_steps + lengths.sum(axis=0).cumsum()
        self._recorded_steps = int(recorded[-1])
        steps = (recorded * (self._shape[0] / len(returns))).astype(np.int64)
        scalars = {
            "return/training": float(returns[:, -100:].mean()),
            "episode/length": float(lengths[:, -100:].mean()),
        }
        self._reports.append(Report(self.steps, scalars))
        return EndedEpisodes(steps, returns.mean(axis=0), lengths.mean(axis=0))

    def evaluate(self, play: Callable[[Arrays], float]) -> Candidate:
        tables = self._engine.get().q.reshape(self._shape)
        if not np.isfinite(tables).all():
            raise Diverged(
                f"a Q-value is not finite after {self.steps:,} steps: check the rewards. Nothing was published"
            )
        if self._table:
            returns = exact.greedy_returns(self._table, tables, self._task.spec.max_episode_steps)
        else:
            returns = np.array([play({"q": table}) for table in tables])
        self._learner_returns = np.maximum(self._learner_returns, returns) if self._keep_best else returns
        best = int(returns.argmax())
        return Candidate({"q": tables[best].copy()}, float(returns[best]), exact=self._table is not None)

    def observation_ranges(self) -> dict[str, Range]:
        return self._ranges_of(np.flatnonzero(self._engine.get().updates.reshape(self._shape).any(axis=(0, 2))))

    def untrained(self) -> Arrays:
        return {"q": np.zeros(self._shape[1:])}

    def findings(self, parameters: Arrays) -> Findings:
        spread = self._learner_returns.tolist() if self._shape[0] > 1 and self._learner_returns.min() > -np.inf else []
        if self._table is None:
            return Findings(learner_returns=spread)
        limit = self._task.spec.max_episode_steps
        kept = float(exact.greedy_returns(self._table, parameters["q"][None], limit)[0])
        return Findings(kept, exact.best_possible_return(self._table, limit), spread)

    def state(self) -> Arrays:
        counts: Array = np.array([self._played, self._recorded_steps])
        return self._engine.get()._asdict() | {"counts": counts, "learner_returns": self._learner_returns}

    def restore(self, state: Arrays) -> None:
        population = Population(*(state[field] for field in Population._fields))
        if population.q.shape != (self._shape[0], self._shape[1] * self._shape[2]):
            raise InvalidInput("cannot resume: the environment's spaces have changed since the checkpoint")
        self._engine.set(population)
        self._played, self._recorded_steps = state["counts"].tolist()
        self._learner_returns = state["learner_returns"]
        self.steps = int(population.steps.sum())

    def migrated(self, arrays: Arrays) -> Arrays:
        return arrays

    def take_reports(self) -> list[Report]:
        reports = self._reports
        self._reports = []
        return reports

    def close(self) -> None:
        self._engine.close()


def _loop_settings(rule: str, actions: int, step_limit: int, episodes: int, settings: TableSettings) -> LoopSettings:
    by_step = settings.epsilon_decay_steps
    final = min(settings.final_learning_rate, settings.learning_rate)
    return LoopSettings(
        RULES[rule],
        actions,
        step_limit,
        settings.discount,
        learning_rate_factor=(final / settings.learning_rate) ** (1 / episodes),
        average_first=settings.average_first,
        epsilon_end=settings.epsilon_end,
        epsilon_step_factor=math.exp(-1 / by_step) if by_step else 1.0,
        epsilon_episode_factor=1.0 if by_step else math.exp(-1 / (settings.epsilon_decay * episodes)),
    )


def _cuda_problem() -> str | None:
    if importlib.util.find_spec("numba_cuda") is None:
        return 'tables need a GPU and the cuda extra, which is not installed (pip install ".[cuda]")'
    from numba import cuda

    if not cuda.is_available():
        return "no CUDA GPU was found, or its driver is older than 580"
    capability = cuda.current_context().device.compute_capability
    return None if capability >= (7, 5) else f"CUDA 13 needs compute capability 7.5, but the GPU has {capability}"
