"""Q-tables on logged episodes. A step costs a caller far more than a replay, so each is replayed many times."""

import math
from collections.abc import Generator

import numpy as np

from actserve_policy.bundle import TABLE, Bundle
from actserve_policy.bundle.manifest import Range
from actserve_policy.models.table import QTable
from actserve_policy.spaces import Box, choices, leaves
from actserve_trainer.envs.task import Spaces
from actserve_trainer.run.learner import Arrays, Diverged
from actserve_trainer.tables.q_tables import QTableLearner
from actserve_trainer.tables.replay import NO_ACTION, LoggedTransitions, sweep
from actserve_trainer.tables.rules import RULES
from actserve_trainer.traffic.settings import TableTrafficSettings
from actserve_trainer.traffic.steps import Steps

_MOST_SWEEPS = 20_000
_UPDATES_A_VERSION, _UPDATES_A_LOG = 2_000_000, 400_000_000
_LEAST_TRIES = 5


class TableTrafficLearner(QTableLearner):
    steps_remembered = 200_000

    def __init__(self, rule: str, spaces: Spaces, settings: TableTrafficSettings) -> None:
        super().__init__(rule, spaces, "these spaces")
        self._rule, self._settings, self._rng = RULES[rule], settings, np.random.default_rng(settings.seed)
        self.epsilon = settings.epsilon_start
        self._q = np.zeros((self._index.states, self._actions))
        self._offered = np.ones(self._q.shape, bool)
        """The latest mask in each state, since a last observation comes without one."""
        self._visited = np.zeros(len(self._q), bool)
        self._memory: list[LoggedTransitions] = []
        self._replay_due = False
        self._unrewarded_steps = 0

    def start_from(self, bundle: Bundle) -> None:
        self._q[:] = QTable(bundle.files[TABLE], bundle.manifest).q_values

    def fit(self, steps: Steps) -> Generator[float, None, None]:
        """No later episode will correct a wrong guess, so only actions that the log has tried may be chosen."""
        self.epsilon, logged = self._settings.sample_epsilon, self._transitions(steps)
        tries = np.bincount(logged.entry, minlength=self._q.size).reshape(self._q.shape)
        tried = tries >= np.minimum(tries.max(axis=1, keepdims=True), _LEAST_TRIES)
        allowed = logged.next_allowed & tried[logged.next_row // self._actions]
        allowed = np.where(allowed.any(axis=1, keepdims=True), allowed, logged.next_allowed)
        try:
            yield from self._replay(logged._replace(next_allowed=allowed), _UPDATES_A_LOG)
        finally:
            worst = self._q.min(axis=1, keepdims=True, where=tried, initial=math.inf)
            np.minimum(self._q, worst - 0.001 * (1 + np.abs(worst)), out=self._q, where=~tried)

    def recall(self, steps: Steps) -> None:
        self._memory.append(self._transitions(steps))
        if sum(len(part.entry) for part in self._memory) > 2 * self.steps_remembered:
            self._forget()

    def learn(self, steps: Steps, total_steps: int, progress: float | None) -> bool:
        self.recall(steps)
        self._replay_due, settings = True, self._settings
        if not (self._q.any() or steps.rewards.any()):  # until the first reward, there is nothing to be greedy about
            self._unrewarded_steps = total_steps
        if progress is None or settings.epsilon_decay_steps:
            decay_steps = settings.epsilon_decay_steps or max(2000, 30 * self._entries)
            age = (total_steps - self._unrewarded_steps) / decay_steps
        else:
            age = progress / settings.epsilon_decay
        self.epsilon = settings.sample_epsilon + (settings.epsilon_start - settings.sample_epsilon) * math.exp(-age)
        return True

    def parameters(self) -> Arrays:
        q = self._q
        if self._replay_due:
            self._replay_due = False
            for _ in self._replay(self._forget(), _UPDATES_A_VERSION):
                pass
            # A server breaks ties towards the first action, which would leave the others to chance alone.
            q = self._q.copy()
            q[self._visited] += 1e-12 * self._rng.random((self._visited.sum(), self._actions))
        return {"q": q.copy()}

    def observation_ranges(self) -> dict[str, Range]:
        return self._ranges_of(np.flatnonzero(self._visited))

    def _forget(self) -> LoggedTransitions:
        """Keeps the newest transitions."""
        kept = LoggedTransitions(
            *(np.concatenate(parts)[-self.steps_remembered :] for parts in zip(*self._memory, strict=True))
        )
        self._memory = [kept]
        return kept

    def _transitions(self, steps: Steps) -> LoggedTransitions:
        states, allowed = self._index(steps.observations), steps.allowed(self._actions)
        actions = steps.actions - choices(self._spaces.action_space)[1][0]
        self._visited[states], self._offered[states] = True, allowed
        next_states, next_allowed, next_actions = (np.roll(array, -1, axis=0) for array in (states, allowed, actions))
        # A server refuses to decide on what lies outside a table's Box, but takes it as a last observation.
        parts = zip(leaves(self._spaces.observation_space), steps.last_observations, strict=True)
        last = [leaf.fitted(values) if isinstance(leaf, Box) else values for (_, leaf), values in parts]
        next_states[steps.ends] = self._index(last)
        next_allowed[steps.ends], next_actions[steps.ends] = self._offered[next_states[steps.ends]], NO_ACTION
        entries, chances = states * self._actions + actions, np.exp(np.roll(steps.log_probs, -1))
        return LoggedTransitions(
            entries, steps.rewards, steps.terminated, next_states * self._actions, next_allowed, next_actions, chances
        )

    def _replay(self, logged: LoggedTransitions, updates: int) -> Generator[float, None, None]:
        """Sweeps with a step size that falls, so that each value ends as a mean of many targets."""
        settings = self._settings
        q = self._q.ravel()
        order = np.argsort(logged.entry, kind="stable")
        ordered = LoggedTransitions(*(array[order] for array in logged))
        groups = np.flatnonzero(np.diff(ordered.entry, prepend=-1, append=-1))
        # An entry's mean reward gives the same values with less noise, in which clicks at 5% and 6% would be lost.
        counts = np.diff(groups)
        means = np.add.reduceat(ordered.reward, groups[:-1]) / counts
        arrays = tuple(ordered._replace(reward=np.repeat(means, counts)))
        sweeps = min(max(updates // len(groups), 20), _MOST_SWEEPS)
        sizes = np.geomspace(settings.learning_rate, min(settings.final_learning_rate, settings.learning_rate), sweeps)
        at_once = max(1, 10 * _UPDATES_A_VERSION // len(groups))
        for first in range(0, sweeps, at_once):
            some, counter = sizes[first : first + at_once], self._rng.integers(2**64, dtype=np.uint64)
            sweep(self._rule, q, arrays, groups, some, settings.discount, settings.sample_epsilon, counter)
            if not np.isfinite(q).all():
                raise Diverged("a Q-value is no longer finite: check the size of the rewards")
            yield (first + len(some)) / sweeps
