"""Whether a log fits its policy's reward rules, and the command that mends it if it does not.

Using only the episodes that fit would be selection bias: if only sales are reported, every one of them is a sale.
"""

import math
import shlex
from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import numpy as np

from actserve_policy.decisions.episodes import EpisodeState, LoggedEpisodes, Mark
from actserve_policy.decisions.records import IMPORTED_VERSION
from actserve_policy.durations import duration_text
from actserve_policy.reward_rules import LONGEST_WINDOW, RewardRules
from actserve_policy.spaces import Array

MOST_LEFT_OUT = 0.02
_SLOWEST = 0.999
_WINDOWS = (1, 2, 5, 10, 30, 60, 300, 900, 3600, 6 * 3600, 86_400, 3 * 86_400, 7 * 86_400, 30 * 86_400, LONGEST_WINDOW)


@dataclass(frozen=True)
class Tally:
    """Counts of the settled episodes, which are those that no further row is expected for."""

    settled: int = 0
    unfinished: int = 0
    """No reward ended them."""
    never_rewarded: int = 0
    """Those of the unfinished that have no reward at all."""
    unrewarded: int = 0
    """They ended, but have a step with no reward."""
    reused: int = 0
    gaps: int = 0
    """They lack a decision, or it is in doubt."""
    passed_over: int = 0
    """They are whole, but the reader did not want them."""
    several_steps: int = 0
    rewarded: int = 0
    only_late: int = 0
    """All their rewards came after the window."""
    revised: int = 0
    """They have a different reward for a step, which was ignored."""
    overrun: int = 0
    """They have rewards after the step that ended them."""
    earned: float = 0
    """The sum of the absolute returns."""
    ignored: float = 0
    """The sum of the absolute values of the rewards that were ignored."""
    slowest: float = 0
    """The most seconds that a reward took."""

    @classmethod
    def of(cls, episodes: LoggedEpisodes) -> "Tally":
        """Of episodes that are all settled."""
        slowest = episodes.delays.max(initial=0) / 1e6
        return cls.of_columns(episodes.states, episodes.marks, episodes.returns, episodes.ignored, slowest)

    @classmethod
    def of_columns(cls, states: Array, marks: Array, returns: Array, ignored: Array, slowest: float) -> "Tally":
        def count(held: Array) -> int:
            return int(np.count_nonzero(held))

        unfinished = states == EpisodeState.UNFINISHED
        gaps = (states == EpisodeState.GAP) & ~Mark.REUSED.held(marks)
        return cls(
            settled=len(states),
            unfinished=count(unfinished),
            never_rewarded=count(unfinished & ~Mark.REWARDED.held(marks)),
            unrewarded=count(gaps & Mark.UNREWARDED.held(marks)),
            reused=count(~unfinished & Mark.REUSED.held(marks)),
            gaps=count(gaps & ~Mark.UNREWARDED.held(marks)),
            several_steps=count(Mark.SEVERAL_STEPS.held(marks)),
            rewarded=count(Mark.REWARDED.held(marks)),
            only_late=count(Mark.LATE.held(marks) & ~Mark.REWARDED.held(marks)),
            revised=count((ignored > 0) & ~Mark.OVERRUN.held(marks)),
            overrun=count(Mark.OVERRUN.held(marks)),
            earned=float(np.nansum(np.abs(returns))),
            ignored=float(np.nansum(ignored)),
            slowest=float(slowest),
        )

    def __add__(self, other: "Tally") -> "Tally":
        sums = {field.name: getattr(self, field.name) + getattr(other, field.name) for field in fields(self)}
        return replace(Tally(**sums), slowest=max(self.slowest, other.slowest))

    @property
    def left_out(self) -> int:
        return self.unfinished + self.unrewarded + self.reused + self.gaps


class WholeLogTally:
    """Tallies a log that is read to its end. An unfinished episode is settled once it has been silent for longer than
    the others took to finish."""

    def __init__(self) -> None:
        self._tally = Tally()
        self._pending = 0
        self._end = 0
        self._spans: list[Array] = []
        self._unfinished: list[tuple[Array, Array]] = []

    def add(self, episodes: LoggedEpisodes) -> None:
        pending = episodes.states == EpisodeState.PENDING
        unfinished = episodes.states == EpisodeState.UNFINISHED
        self._pending += int(np.count_nonzero(pending))
        served = episodes.first["version"] != IMPORTED_VERSION
        self._end = int(episodes.latest.max(where=served, initial=self._end))
        self._tally += Tally.of(episodes.where(~pending & ~unfinished))
        self._tally += Tally(slowest=episodes.delays.max(initial=0) / 1e6)
        spans = episodes.latest - episodes.first["time"]
        self._spans.append(spans[served & (episodes.states == EpisodeState.WHOLE)].astype(np.float32))
        self._unfinished.append((episodes.latest[unfinished], episodes.marks[unfinished]))

    def result(self) -> tuple[Tally, int]:
        """The tally of the settled episodes, and the number of the others."""
        spans = np.concatenate(self._spans)
        latest, marks = map(np.concatenate, zip(*self._unfinished, strict=True))
        marks = marks[self._end - latest >= (patience(spans) if len(spans) else 0)]
        nothing = np.zeros(len(marks))
        states = np.full(len(marks), EpisodeState.UNFINISHED)
        abandoned = Tally.of_columns(states, marks, returns=nothing, ignored=nothing, slowest=0)
        return self._tally + abandoned, self._pending + len(latest) - len(marks)


def patience(spans: Array) -> float:
    """How long to wait for an unfinished episode, given the durations of the finished ones."""
    return float(np.quantile(spans, _SLOWEST, method="higher")) if len(spans) else math.inf


def misfit(name: str, tally: Tally, rules: RewardRules, models: str = "models", *, listed: bool = False) -> str | None:
    """Why nothing may be judged or learnt from these episodes, or None if they fit the rules.

    `models` is the store, for the command in the message. `listed` says that a file gave the returns.
    """
    store = "" if models == "models" else f" --models {shlex.quote(models)}"
    window = next((length for length in _WINDOWS if length >= 1.5 * tally.slowest), LONGEST_WINDOW)

    def run(**changes: object) -> str:
        if "window" in changes and rules.window and rules.window >= window:
            del changes["window"]
        note = ", or a longer window if rewards can take longer" if "window" in changes else ""
        return f"run `actserve rewards {name} {RewardRules.model_validate(changes)}{store}`{note}"

    def share(count: int) -> str:
        return f"{count:,} of {tally.settled:,} episodes ({count / tally.settled:.1%})"

    most = MOST_LEFT_OUT * tally.settled
    if tally.only_late > max(tally.rewarded, 1):
        return (
            f"most rewards come after the window of {duration_text(rules.window or 0)}: {tally.only_late:,} episodes"
            f" have only late ones, and {tally.rewarded:,} have one in time. To count them, {run(window=window)}"
        )
    if tally.left_out > most:
        cause = max(tally.unfinished, tally.unrewarded, tally.reused, tally.gaps)
        if cause == tally.reused:
            return (
                f"{share(cause)} have an id that another episode had. Give each episode a new id, also after a"
                " restart, and read only what was logged since then"
            )
        if cause == tally.gaps:
            return (
                f"{share(cause)} lack a decision. Steps must count from 0 and skip none; if a crash lost them, more"
                f" episodes will outweigh these. If each decision is an episode of its own, {run(one_step=True)}"
            )
        if listed:
            return f"{share(cause)} have no return in the file. If those earned 0, {run(missing=0)}"
        if cause == tally.unrewarded:
            return (
                f"{share(cause)} have a step with no reward. If a crash lost those, more episodes will outweigh these."
                f" If callers send none for a step that earns 0, {run(missing=0)}"
            )
        return f"{share(cause)} {_unfinished(tally, rules, window, run)}"
    if tally.revised + tally.overrun > most or tally.ignored > MOST_LEFT_OUT * tally.earned:
        if tally.overrun > tally.revised:
            return (
                f"{share(tally.overrun)} have rewards after the step that ended them, which do not count. If each"
                f" decision is an episode of its own, {run(one_step=True)}; otherwise give each episode a new id"
            )
        return (
            f"{share(tally.revised)} have a step with several different rewards, and no rule says what it earned."
            f" To add them up, {run(combine='sum', window=window)}. --combine also takes first and last"
        )
    return None


def _unfinished(tally: Tally, rules: RewardRules, window: float, run: Callable[..., str]) -> str:
    if tally.several_steps and not rules.one_step:
        changes = {"window": window} | ({"missing": 0} if tally.never_rewarded > tally.unfinished / 2 else {})
        return (
            "were never ended by a reward that says terminated or truncated. To end those that fall silent,"
            f" {run(**changes)}. Add --one-step if each decision is an episode of its own"
        )
    if tally.never_rewarded > MOST_LEFT_OUT * tally.settled:
        return (
            "have no reward. If callers report only some outcomes, such as clicks or sales, and the others earned 0,"
            f" {run(one_step=True, missing=0, window=window)}"
        )
    return (
        "were never ended by a reward that says terminated or truncated. If each decision is an episode of its own,"
        f" {run(one_step=True)}"
    )
