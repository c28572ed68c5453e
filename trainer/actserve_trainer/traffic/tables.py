"""Q-tables on logged episodes. A step costs a caller far more than a replay, so each is replayed many times."""

import math
from collections.abc import Callable

import numpy as np

from actserve_policy.bundle import TABLE, Bundle
from actserve_policy.bundle.manifest import Range
from actserve_policy.errors import InvalidInput
from actserve_policy.models.table import QTable
from actserve_policy.spaces import Array, Box, choices, leaves
from actserve_trainer.algorithms.needs import Needs
from actserve_trainer.envs.task import Spaces
from actserve_trainer.run.learner import (
    FOR_LOGS,
    NO_EPISODES,
    Arrays,
    Candidate,
    Diverged,
    EndedEpisodes,
    Findings,
    Report,
)
from actserve_trainer.tables.q_tables import QTableLearner
from actserve_trainer.tables.replay import NO_ACTION, LoggedTransitions, sweep
from actserve_trainer.tables.rules import RULES
from actserve_trainer.tables.settings import TableSettings
from actserve_trainer.traffic.steps import Steps

_MOST_SWEEPS = 20_000
_UPDATES_A_VERSION = 2_000_000
_UPDATES_A_LOG = 400_000_000
_LEAST_TRIES = 5


class TableTrafficLearner(QTableLearner):
    device = FOR_LOGS
    needs = Needs()
    steps_remembered = 200_000
    _replay: "_Replay"

    def __init__(self, rule: str, spaces: Spaces, settings: TableSettings) -> None:
        super().__init__(rule, spaces, "these spaces")
        self._rule = RULES[rule]
        self._settings = settings
        self._rng = np.random.default_rng(settings.seed)
        self.epsilon = settings.epsilon_start
        self._q = np.zeros((self._index.states, self._actions))
        self._offered = np.ones(self._q.shape, bool)
        """The latest mask in each state, since a last observation comes without one."""
        self._visited = np.zeros(len(self._q), bool)
        self._memory: list[LoggedTransitions] = []
        self._replay_due = False
        self._unrewarded_steps = 0
        self._log_steps = 0
        self._tried: Array | None = None
        """For a fixed log, the entries that may be chosen."""

    def start_from(self, bundle: Bundle) -> None:
        self._q[:] = QTable(bundle.files[TABLE], bundle.manifest).q_values

    def take_log(self, steps: Steps, passes: float | None) -> None:
        """Restricts the policy to actions that the log has tried, since no later episode will correct a wrong guess."""
        if passes:
            raise InvalidInput("`passes=` has no use for a table, which replays the log until its values settle")
        self.epsilon = self._settings.sample_epsilon
        logged = self._transitions(steps)
        tries = np.bincount(logged.entry, minlength=self._q.size).reshape(self._q.shape)
        tried = tries >= np.minimum(tries.max(axis=1, keepdims=True), _LEAST_TRIES)
        allowed = logged.next_allowed & tried[logged.next_row // self._actions]
        allowed = np.where(allowed.any(axis=1, keepdims=True), allowed, logged.next_allowed)
        self._replay = self._replay_of(logged._replace(next_allowed=allowed), _UPDATES_A_LOG)
        self._tried = tried
        self._log_steps = len(steps)

    @property
    def progress(self) -> float:
        return self._replay.progress

    @property
    def steps(self) -> int:
        return round(self.progress * self._log_steps)

    def catch_up(self, progress: float) -> None:
        self._replay.skip_to(progress)

    def advance(self, until: float) -> EndedEpisodes:
        self._replay.advance(self._q, until)
        return NO_EPISODES

    def take_reports(self) -> list[Report]:
        return []

    def evaluate(self, play: Callable[[Arrays], float]) -> Candidate:
        parameters = self.parameters()
        return Candidate(parameters, play(parameters))

    def findings(self, parameters: Arrays) -> Findings:
        return Findings()

    def recall(self, steps: Steps) -> None:
        self._memory.append(self._transitions(steps))
        if sum(len(part.entry) for part in self._memory) > 2 * self.steps_remembered:
            self._forget()

    def learn(self, steps: Steps, total_steps: int, progress: float | None) -> bool:
        self.recall(steps)
        self._replay_due = True
        settings = self._settings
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
        replays = self._replay_due
        if replays:
            self._replay_due = False
            replay = self._replay_of(self._forget(), _UPDATES_A_VERSION)
            while replay.progress < 1:
                replay.advance(self._q, until=1)
        q = self._q.copy()
        if replays:  # Break ties at random: the server takes the first, so only epsilon would ever try the others.
            q[self._visited] += 1e-12 * self._rng.random((self._visited.sum(), self._actions))
        if self._tried is not None:
            worst = q.min(axis=1, keepdims=True, where=self._tried, initial=math.inf)
            np.minimum(q, worst - 0.001 * (1 + np.abs(worst)), out=q, where=~self._tried)
        return {"q": q}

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
        states = self._index(steps.observations)
        allowed = steps.allowed(self._actions)
        actions = steps.actions - choices(self._spaces.action_space)[1][0]
        self._visited[states] = True
        self._offered[states] = allowed
        next_states, next_allowed, next_actions = (np.roll(array, -1, axis=0) for array in (states, allowed, actions))
        # A server refuses to decide on what lies outside a table's Box, but takes it as a last observation.
        parts = zip(leaves(self._spaces.observation_space), steps.last_observations, strict=True)
        last = [leaf.fitted(values) if isinstance(leaf, Box) else values for (_, leaf), values in parts]
        next_states[steps.ends] = self._index(last)
        next_allowed[steps.ends] = self._offered[next_states[steps.ends]]
        next_actions[steps.ends] = NO_ACTION
        return LoggedTransitions(
            entry=states * self._actions + actions,
            reward=steps.rewards,
            terminated=steps.terminated,
            next_row=next_states * self._actions,
            next_allowed=next_allowed,
            next_action=next_actions,
            next_probability=np.exp(np.roll(steps.log_probs, -1)),
        )

    def _replay_of(self, logged: LoggedTransitions, updates: int) -> "_Replay":
        return _Replay(self._rule, logged, updates, self._settings, self._rng)


class _Replay:
    """Sweeps with a step size that falls, so that each value ends as a mean of many targets."""

    def __init__(
        self, rule: int, logged: LoggedTransitions, updates: int, settings: TableSettings, rng: np.random.Generator
    ) -> None:
        self._rule = rule
        self._settings = settings
        self._rng = rng
        order = np.argsort(logged.entry, kind="stable")
        ordered = LoggedTransitions(*(array[order] for array in logged))
        self._groups = np.flatnonzero(np.diff(ordered.entry, prepend=-1, append=-1))
        # Use each entry's mean reward. The values are the same, with less noise: enough to tell 5% clicks from 6%.
        counts = np.diff(self._groups)
        means = np.add.reduceat(ordered.reward, self._groups[:-1]) / counts
        self._arrays = tuple(ordered._replace(reward=np.repeat(means, counts)))
        sweeps = min(max(updates // len(self._groups), 20), _MOST_SWEEPS)
        last_size = min(settings.final_learning_rate, settings.learning_rate)
        self._sizes = np.geomspace(settings.learning_rate, last_size, sweeps)
        self._done = 0

    @property
    def progress(self) -> float:
        return self._done / len(self._sizes)

    def skip_to(self, progress: float) -> None:
        self._done = max(self._done, int(progress * len(self._sizes)))

    def advance(self, q: Array, until: float) -> None:
        """At least one sweep, and for about a second at most."""
        settings = self._settings
        wanted = math.ceil(until * len(self._sizes)) - self._done
        sizes = self._sizes[self._done :][: max(1, min(wanted, 10 * _UPDATES_A_VERSION // len(self._groups)))]
        counter = self._rng.integers(2**64, dtype=np.uint64)
        sweep(
            self._rule,
            q.ravel(),
            self._arrays,
            self._groups,
            sizes,
            settings.discount,
            settings.sample_epsilon,
            counter,
        )
        self._done += len(sizes)
        if not np.isfinite(q).all():
            raise Diverged("a Q-value is no longer finite: check the size of the rewards")
