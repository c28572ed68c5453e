"""Which columns of a file hold what."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from actserve_evaluation.spreadsheets import folded
from actserve_policy.errors import InvalidInput

ENDINGS = "terminated", "truncated"


@dataclass(frozen=True, kw_only=True)
class Columns:
    observation: tuple[str, ...] = ()
    action: tuple[str, ...] = ()
    reward: str | None = None
    probability: str | None = None
    episode: str | None = None
    key: str | None = None
    time: str | None = None
    terminated: str | None = None
    truncated: str | None = None
    category: tuple[str, ...] = ()
    """Columns of the observation or action whose numbers are only labels."""

    @property
    def needed(self) -> list[str]:
        others = self.reward, self.probability, self.episode, self.key, self.time, self.terminated, self.truncated
        return list(dict.fromkeys([*self.observation, *self.action, *filter(None, others)]))

    @property
    def optional(self) -> list[str]:
        """Columns named terminated or truncated are used without being asked for."""
        return [name for name in ENDINGS if self.episode and getattr(self, name) is None]

    def given(self) -> dict[str, Any]:
        """The options that were set. Column lists are sorted, since a later import keeps the first one's order."""
        fields = asdict(self).items()
        return {option: sorted(value) if isinstance(value, tuple) else value for option, value in fields if value}

    def check(self) -> None:
        if not (self.observation and self.action):
            raise InvalidInput("`observation=` and `action=` are needed, each with the names of its columns")
        values = [*self.observation, *self.action, *filter(None, (self.reward, self.probability))]
        if twice := [name for name, count in Counter(map(folded, values)).items() if count > 1]:
            raise InvalidInput(
                f"the column {twice[0]} is given twice among the observation, action, reward and probability"
            )
        if strays := [name for name in self.category if name not in self.observation + self.action]:
            raise InvalidInput(f"`category=` names {strays[0]}, which is no column of `observation=` or `action=`")
        if (self.terminated or self.truncated) and not self.episode:
            raise InvalidInput("without `episode=` each row is a whole episode, so no column can say where one ends")
