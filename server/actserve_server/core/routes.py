"""Where a call goes, and what the decision log records of that."""

from dataclasses import dataclass
from typing import NamedTuple

from actserve_policy.decisions.chosen_by import ChosenBy
from actserve_policy.store.releases import Canary
from actserve_server.core.served import Served


class InForce(NamedTuple):
    """The release that a worker follows, as columns of the decision log. What does not apply is 0."""

    release: int = 0
    live_version: int = 0
    canary_version: int = 0
    canary_percent: float = 0


@dataclass(slots=True)
class Route:
    """The version that answers a call, and why."""

    served: Served
    chosen_by: ChosenBy
    in_force: InForce


class Origin(NamedTuple):
    """What the decision log records of a call, besides its query and its decisions."""

    episode_key: str = ""
    evaluation: bool = False
    chosen_by: ChosenBy = ChosenBy.LIVE
    in_force: InForce = InForce()


class Trial(NamedTuple):
    """A canary that has loaded, and the two routes that its draw chooses between."""

    canary: Canary
    to_canary: Route
    to_live: Route

    def draw(self, name: str, key: str) -> Route:
        return self.to_canary if self.canary.takes(name, key) else self.to_live


@dataclass(frozen=True, slots=True)
class Released:
    """The routes of one policy's calls that pin no version."""

    live: Route
    trial: Trial | None = None

    @classmethod
    def alone(cls, number: int, live: Served) -> "Released":
        return cls(Route(live, ChosenBy.LIVE, InForce(release=number, live_version=live.version)))

    @classmethod
    def with_canary(cls, number: int, live: Served, candidate: Served, canary: Canary) -> "Released":
        in_force = InForce(
            release=number, live_version=live.version, canary_version=canary.version, canary_percent=canary.percent
        )
        trial = Trial(
            canary, to_canary=Route(candidate, ChosenBy.DRAW, in_force), to_live=Route(live, ChosenBy.DRAW, in_force)
        )
        return cls(Route(live, ChosenBy.LIVE, in_force), trial)

    @property
    def versions(self) -> dict[str, int]:
        """By role: `live`, and `canary` if there is one."""
        return {"live": self.live.served.version} | ({"canary": self.trial.canary.version} if self.trial else {})
