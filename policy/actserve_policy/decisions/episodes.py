"""How rows of the log make episodes. Every reader applies a policy's reward rules through `assemble`."""

from enum import IntEnum, IntFlag
from typing import NamedTuple

import numpy as np

from actserve_policy.decisions.records import IMPORTED_VERSION
from actserve_policy.decisions.rows import NO_STEP, by_step, indices_in, run_starts, step_names
from actserve_policy.decisions.step_rewards import step_rewards
from actserve_policy.reward_rules import RewardRules
from actserve_policy.spaces import Array

_LONGEST_RETRY = 2 * 3600 * 10**6
"""In microseconds. Two rows of one step that are further apart are not a retry, even if a clock is an hour off."""


class EpisodeState(IntEnum):
    WHOLE = 0
    """It has a decision and a reward for every step from 0 to its last."""
    GAP = 1
    """It has ended, but a decision or a reward is missing or in doubt."""
    UNFINISHED = 2
    """No reward has ended it, and no window will."""
    PENDING = 3
    """Its window is still open."""


class Mark(IntFlag):
    """Facts about an episode, from which `fit.py` tells whether the log fits the rules."""

    REWARDED = 1
    """It has a reward that came in time."""
    LATE = 2
    """It has a reward that came after the window."""
    REVISED = 4
    """One of its steps has several rewards that are no retries."""
    UNREWARDED = 8
    """It has all its decisions, but not all its rewards."""
    SILENT = 16
    """It was truncated because nothing came for a whole window."""
    OVERRUN = 32
    """It has rewards after the step that ended it."""
    REUSED = 64
    """Another episode had the same id."""
    SEVERAL_STEPS = 128

    def held(self, marks: Array) -> Array:
        """For each episode's marks, whether this is among them."""
        return (marks & np.uint8(self)) > 0


class LoggedEpisodes(NamedTuple):
    """An entry in each array for every episode that has a decision, in the order of `ids`."""

    ids: Array
    states: Array
    marks: Array
    returns: Array
    """NaN for an episode that was imported without rewards."""
    ignored: Array
    """The sum of the absolute values of the rewards that are not in its return, and that no rule accounts for."""
    steps: Array
    """How many have a decision."""
    one_version: Array
    first: Array
    """The `DECISION` of the lowest step."""
    latest: Array
    """The time of the last decision or reward."""
    delays: Array
    """The longest time from one of its decisions to a reward for it, late ones included."""

    def where(self, chosen: Array) -> "LoggedEpisodes":
        return LoggedEpisodes(*(column[chosen] for column in self))


class LoggedSteps(NamedTuple):
    """An entry in each array for every step of the episodes, in order."""

    owners: Array
    """The index of its episode."""
    decision_rows: Array
    reward_rows: Array
    """The row that may hold the step's last observation, or -1."""
    rewards: Array
    terminated: Array
    truncated: Array


class Assembly(NamedTuple):
    episodes: LoggedEpisodes
    steps: LoggedSteps
    retries: Array
    """[2, N] pairs of rows that are attempts at one step."""
    retried: Array
    """[N] the index of each pair's episode."""


def episode_ids(rows: Array, rules: RewardRules) -> Array:
    """For each decision or reward, the id that `assemble` gives its episode."""
    return step_names(rows) if rules.one_step else rows["episode"]


def assemble(decisions: Array, rewards: Array, rules: RewardRules, horizon: int) -> Assembly:
    """Episodes from `DECISION` and `REWARD` rows, which hold all that the log has of those episodes.

    `horizon` is the time up to which rewards are known to have been read. Only the newest reward shows that: a clock
    cannot tell silence from a feed that has stopped. A retried decision counts once, by its last attempt.
    """
    if rules.one_step:
        decisions = _as_first_steps(_with_first_labels(decisions))
        rewards = _as_first_steps(rewards)
    join = _Join(decisions, rewards, rules, horizon)
    return Assembly(join.episodes(), join.steps(), join.retries, join.retried)


class _Join:
    """Joins each step's decision with its rewards, and finds the step at which each episode ends."""

    def __init__(self, decisions: Array, rewards: Array, rules: RewardRules, horizon: int) -> None:
        self._rules = rules
        order, repeats = by_step(decisions)
        self.retries = np.stack([order[repeats], order[repeats + 1]])
        self._attempts = decisions.take(self.retries)
        self._rows = np.delete(order, repeats)
        self._decided = decisions.take(self._rows)
        self._starts = run_starts(self._decided["episode"])
        self._lengths = np.diff(self._starts, append=len(self._rows))
        self._ids = self._decided["episode"][self._starts]
        self._owners = np.repeat(np.arange(len(self._ids)), self._lengths)
        self.retried = indices_in(self._ids, self._attempts[0]["episode"])
        self._last_decided = np.maximum.reduceat(self._decided["time"], self._starts)

        earned, self._late = step_rewards(self._decided, rewards, rules)
        episode_of_reward = indices_in(self._ids, earned.rewards["episode"])
        self._earned = earned.where(episode_of_reward >= 0)
        self._episode_of_reward = episode_of_reward[episode_of_reward >= 0]
        self._has_reward = self._by_step(np.ones(len(self._episode_of_reward), bool), False)

        self._pending = _window_is_open(self._last_decided, self._decided["version"][self._starts], rules, horizon)
        self._ends, self._ended_by_rules = self._endings()
        self._within = self._decided["step"] <= self._ends[self._owners]

    def episodes(self) -> LoggedEpisodes:
        rules = self._rules
        count = len(self._ids)
        rewards = self._earned.rewards
        counted = rewards["step"] <= self._ends[self._episode_of_reward]
        steps = np.bincount(self._owners[self._within], minlength=count)
        missing = np.bincount(self._owners[self._within & ~self._has_reward], minlength=count)
        returns = self._sums(rewards["reward"] * counted) + missing * (rules.missing or 0)
        unrewarded = (steps > self._ends) & (missing > 0) & (rules.missing is None)
        revised = rewards["time"] > self._earned.first_times
        reused = self._reused(revised)

        states = np.full(count, EpisodeState.WHOLE, np.uint8)
        states[(steps <= self._ends) | unrewarded | reused] = EpisodeState.GAP
        states[self._ends == NO_STEP] = EpisodeState.UNFINISHED
        states[self._pending] = EpisodeState.PENDING
        holders = {
            Mark.REWARDED: self._sums(counted) > 0,
            Mark.LATE: np.bincount(self._owners[self._late.steps], minlength=count) > 0,
            Mark.REVISED: self._sums(revised) > 0,
            Mark.UNREWARDED: unrewarded,
            Mark.SILENT: self._ended_by_rules & (not rules.one_step),
            Mark.OVERRUN: self._sums(~counted) > 0,
            Mark.REUSED: reused,
            Mark.SEVERAL_STEPS: self._decided["step"][self._starts + self._lengths - 1] > 0,
        }
        marks = np.zeros(count, np.uint8)
        for mark, held in holders.items():
            marks |= held * np.uint8(mark)
        latest = self._last_decided.copy()
        np.maximum.at(latest, self._episode_of_reward[counted], rewards["time"][counted])
        return LoggedEpisodes(
            ids=self._ids,
            states=states,
            marks=marks,
            returns=returns,
            ignored=self._sums(np.where(counted, self._earned.ignored, np.abs(rewards["reward"]))),
            steps=steps,
            one_version=self._one_version(),
            first=self._decided.take(self._starts),
            latest=latest,
            delays=self._delays(),
        )

    def steps(self) -> LoggedSteps:
        rewards = self._earned.rewards
        terminated = self._by_step(rewards["terminated"], False)
        truncated = self._by_step(rewards["truncated"], False)
        last_by_rules = self._ended_by_rules[self._owners] & (self._decided["step"] == self._ends[self._owners])
        if self._rules.one_step:
            terminated |= last_by_rules
        else:
            truncated |= last_by_rules
        columns = LoggedSteps(
            owners=self._owners,
            decision_rows=self._rows,
            reward_rows=self._by_step(self._earned.rows, -1),
            rewards=self._by_step(rewards["reward"], self._rules.missing or 0),
            terminated=terminated,
            truncated=truncated,
        )
        return columns if self._within.all() else LoggedSteps(*(column[self._within] for column in columns))

    def _endings(self) -> tuple[Array, Array]:
        """Each episode's last step, or `NO_STEP`, and whether the rules ended it where no reward did."""
        rules = self._rules
        rewards = self._earned.rewards
        ends = np.full(len(self._ids), NO_STEP)
        ending = rewards["terminated"] | rewards["truncated"]
        np.minimum.at(ends, self._episode_of_reward[ending], rewards["step"][ending].astype(np.int64))
        lasts = self._starts + self._lengths - 1
        over = ~self._pending if rules.window else self._has_reward[lasts] & rules.one_step
        by_rules = (ends == NO_STEP) & over
        # A caller that leaves has often asked for an action that it never took.
        untaken = ~self._has_reward[lasts] & (self._lengths > 1) & (rules.missing is None)
        ends[by_rules] = (self._decided["step"][lasts].astype(np.int64) - untaken)[by_rules]
        return ends, by_rules

    def _reused(self, revised: Array) -> Array:
        """For each episode, whether what looks like a retry was another episode with the same id."""
        earlier, later = self._attempts
        unlike = (earlier["key"] != later["key"]) | (later["time"] - earlier["time"] > _LONGEST_RETRY)
        # Decided, rewarded, decided again, and rewarded otherwise.
        twice = self._earned.where(revised & (self._earned.steps >= 0))
        twice = twice.where(self._decided["time"][twice.steps] > twice.first_times)
        reused = np.zeros(len(self._ids), bool)
        reused[self.retried[unlike | np.isin(step_names(later), step_names(twice.rewards))]] = True
        return reused

    def _one_version(self) -> Array:
        versions = self._decided["version"]
        alike: Array = np.minimum.reduceat(versions, self._starts) == np.maximum.reduceat(versions, self._starts)
        earlier, later = self._attempts
        alike[self.retried[earlier["version"] != later["version"]]] = False
        return alike

    def _delays(self) -> Array:
        arrivals = self._by_step(self._earned.rewards["time"], 0)
        np.maximum.at(arrivals, self._late.steps, self._late.times)
        return np.maximum.reduceat((arrivals - self._decided["time"]).clip(0), self._starts)

    def _sums(self, by_reward: Array) -> Array:
        """Sums a value of each reward by episode."""
        return np.bincount(self._episode_of_reward, by_reward, len(self._ids)).astype(float, copy=False)

    def _by_step(self, by_reward: Array, otherwise: float) -> Array:
        """Moves a value of each reward to its step. A step with no reward gets `otherwise`."""
        spread = np.full(len(self._rows) + 1, otherwise, by_reward.dtype)
        spread[self._earned.steps] = by_reward  # the extra entry takes those whose decision was lost
        return spread[:-1]


def assemble_returns(decisions: Array, returns: Array, rules: RewardRules, horizon: int) -> Assembly:
    """`assemble` with whole episodes' returns in place of rewards. Each goes to its episode's last step.

    `horizon` is the time of the newest decision that has a return, as the list knows nothing of later ones.
    """
    order, _ = by_step(decisions)
    backwards = decisions.take(order[::-1])
    last_steps = backwards.take(run_starts(backwards["episode"])[::-1])
    returns = returns.take(np.argsort(returns["episode"]))
    listed = indices_in(returns["episode"], last_steps["episode"])
    rewards = np.zeros(len(last_steps), returns.dtype)
    for name in "episode", "time", "step":
        rewards[name] = last_steps[name]
    rewards["reward"] = np.append(returns["reward"], rules.missing or 0)[listed]
    rewards["terminated"] = True
    lacking = (rules.missing is not None) & (last_steps["time"] <= horizon)
    assembly = assemble(decisions, rewards[(listed >= 0) | lacking], RewardRules(missing=0), horizon)

    episodes = assembly.episodes
    episodes.marks[listed < 0] &= ~np.uint8(Mark.REWARDED)
    episodes.states[_window_is_open(last_steps["time"], last_steps["version"], rules, horizon)] = EpisodeState.PENDING
    assembly.steps.reward_rows[:] = -1
    return assembly


def _window_is_open(last_decided: Array, versions: Array, rules: RewardRules, horizon: int) -> Array:
    """An imported episode came with all its rewards, so it waits for none."""
    if not rules.window:
        return np.zeros(len(last_decided), bool)
    is_open: Array = (last_decided + round(rules.window * 1e6) > horizon) & (versions != IMPORTED_VERSION)
    return is_open


def _as_first_steps(rows: Array) -> Array:
    rows = rows.copy()
    rows["episode"] = step_names(rows)
    rows["step"] = 0
    return rows


def _with_first_labels(decisions: Array) -> Array:
    """On a stream only the first step says what chose the version, so the later ones of that version take its label."""
    later = np.flatnonzero((decisions["step"] > 0) & (decisions["label"] == 0))
    firsts = decisions[(decisions["step"] == 0) & (decisions["label"] != 0)] if len(later) else decisions[:0]
    if not len(firsts):
        return decisions
    firsts = firsts.take(np.argsort(firsts["episode"]))
    own = indices_in(firsts["episode"], decisions["episode"][later])
    alike = (own >= 0) & (firsts["version"][own] == decisions["version"][later])
    decisions = decisions.copy()
    decisions["label"][later[alike]] = firsts["label"][own[alike]]
    return decisions
