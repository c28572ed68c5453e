"""The result of learning from a log."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from actserve_policy.bundle.manifest import Ending, History
from actserve_policy.errors import ActserveError

if TYPE_CHECKING:
    from actserve_evaluation.estimates import Estimate


class Overruled(ActserveError):
    """Somebody else has released a version of a name that is being followed with no gate."""


class LeftOut(NamedTuple):
    """Episodes that were not learnt from, by the reason. Evaluation traffic is not counted.

    A follower stores these in their order, so a new reason goes last.
    """

    greedy: int = 0
    gaps: int = 0
    unfinished: int = 0
    too_old: int = 0
    wild: int = 0
    reused: int = 0
    misfit: int = 0
    diverged: int = 0
    stray_rewards: int = 0
    """Rewards, not episodes."""

    def plus(self, other: "LeftOut") -> "LeftOut":
        return LeftOut(*map(sum, zip(self, other, strict=True)))

    def __str__(self) -> str:
        reasons = (
            "with an action that was not drawn",
            "that lack a step or a reward",
            "that no reward ended",
            "from a version that is too old",
            "with a wild value",
            "with an id that was used before",
            "from while the log did not fit its rules",
            "whose learning diverged",
            "rewards that came too late or named no decision",
        )
        return ", ".join(f"{count:,} {reason}" for count, reason in zip(self, reasons, strict=True) if count) or "none"


@dataclass(frozen=True)
class TrafficResult:
    name: str
    version: int
    """The new version or, after following, the one that is left live."""
    steps: int
    episodes: int
    left_out: LeftOut
    ending: Ending
    history: History
    logged_return: float | None = None
    """After following: that version's mean return as it was served, if it played enough episodes."""
    logged_episodes: int = 0
    held_back: int = 0
    """From a fixed log: the episodes that were kept for the estimate."""
    estimate: "Estimate | None" = None
    """From a fixed log: what the new version's draws would have earned in those, beside the logged policy."""
    why_no_estimate: str | None = None
    saved: int | None = None
    """After following: the version that holds the follower's weights and its place in the log."""
    exploration: str | None = None
    """After following: how much the live version explores, in words."""
    paused: str | None = None
    """After following: why the log did not fit its reward rules at the end."""
