"""A follower's progress. Each of its versions stores this beside the weights, so it needs no checkpoint."""

from typing import Any

from pydantic import Field, ValidationError

from actserve_policy.decisions.following import Cursor
from actserve_policy.description import Record
from actserve_policy.errors import BrokenBundle, TooNew, first_problem
from actserve_trainer.following.scores import VersionScore
from actserve_trainer.traffic.masks import MaskUse
from actserve_trainer.traffic.outcome import LeftOut
from actserve_trainer.traffic.screening import Sizes

FORMAT = 2
_HOUR = 3600 * 10**6


class FollowerState(Record):
    format: int = FORMAT
    cursor: Cursor
    steps: int = 0
    episodes: int = 0
    seconds: float = 0
    last_episode: float = 0
    """When it last learnt from one, in seconds since 1970."""
    left_out: LeftOut = Field(default_factory=LeftOut)
    scores: dict[int, VersionScore] = Field(default_factory=dict)
    milestones: list[tuple[int, int]] = Field(default_factory=list)
    """Pairs of a step count and a time: all later steps come after that time in the log."""
    sizes: Sizes = Sizes()
    masks: MaskUse = MaskUse()

    @classmethod
    def stored(cls, fields: Any, where: str) -> "FollowerState":
        try:
            match fields:
                case {"format": int(number)} if number > FORMAT:
                    raise TooNew(f"a newer actserve wrote {where}: upgrade to go on following")
                case {"format": 1}:
                    return _Format1.model_validate(fields).migrated()
            return cls.model_validate(fields)
        except ValidationError as error:
            raise BrokenBundle(f"the follower's place in {where} is damaged: {first_problem(error)}") from None


class _Format1(Record):
    """Format 1 was stored in the evidence of each release, whose live version held the weights."""

    format: int
    writer: str
    began: int
    cursor: tuple[int, int]
    steps: int
    episodes: int
    seconds: float
    left_out: tuple[int, int, int, int]
    scores: dict[int, VersionScore]
    ending: str | None

    def migrated(self) -> FollowerState:
        open_since, read_until = self.cursor
        return FollowerState(
            cursor=Cursor(
                began=self.began, open_since=open_since, decisions_until=read_until, rewards_until=read_until
            ),
            steps=self.steps,
            episodes=self.episodes,
            seconds=self.seconds,
            left_out=LeftOut(*self.left_out),
            scores=self.scores,
            milestones=[(0, max(self.began, read_until - _HOUR))],
        )
