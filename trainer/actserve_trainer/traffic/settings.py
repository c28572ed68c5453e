"""The settings for learning from a log: an algorithm's own, less those that are about a simulator, and a few more."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Field

from actserve_policy.errors import InvalidInput, listed
from actserve_trainer.settings.run import Count, RunSettings

ONLY_FOLLOWING = {
    *("max_lag", "episode_timeout", "max_episode_steps", "keep", "target_return"),
    *("epsilon_start", "epsilon_decay", "epsilon_decay_steps"),
}


class LogSettings(RunSettings):
    steps: Count | None = None
    """With --follow, end after so many steps. Without, read the newest so many: by default 1,000,000."""
    sparse_rewards: bool = False
    """A step with no reward earned 0, unless `actserve rewards` has set --missing."""
    keep: Literal["best", "last"] = "last"
    """With --follow: at the end of a budget, make the version with the best logged return live, or leave the last."""
    max_lag: Annotated[int, Field(ge=0, le=10_000)] = 10
    """With --follow: leave out an episode whose version was more than this many releases behind the live one."""
    episode_timeout: Annotated[float, Field(gt=0, le=1e8)] = 3600
    """With --follow: give up on an episode after so many seconds without a step or a reward, if no window is set."""
    passes: Annotated[int, Field(ge=1, le=1000)] | None = None
    """Without --follow: how often a network goes through the log. By default, the log's size decides."""
    hold_back: Annotated[float, Field(ge=0, le=0.9)] | None = None
    """Without --follow: the share of episodes that is kept for the score. Default: 0.2, if the log can give one."""


@cache
def with_log_settings(own: type[RunSettings]) -> type[LogSettings]:
    return type(f"{own.__name__}OnALog", (LogSettings, own), {"__module__": __name__})


def check_used(settings: type[LogSettings], given: Mapping[str, Any], follow: bool, canary: bool) -> None:
    """A setting that would have no effect is probably a mistake."""
    if unused := given.keys() & settings.SIMULATOR_ONLY:
        raise InvalidInput(f"{_arguments(unused)} has no use with `decisions=`, where no environment is played")
    if unused := given.keys() & ({"passes", "hold_back"} if follow else ONLY_FOLLOWING):
        raise InvalidInput(f"{_arguments(unused)} has no use {'with' if follow else 'without'} `follow=True`")
    if canary and not follow:
        raise InvalidInput("`canary=` has no use without `follow=True`")
    if canary and ("max_lag" in given or given.get("keep") == "best"):
        unused = given.keys() & {"max_lag", "keep"}
        raise InvalidInput(f"{_arguments(unused)} has no use with `canary=`, where the gate decides what is live")
    if given.get("device") == "cuda":
        raise InvalidInput('learning from a log runs on the CPU, so leave out `device="cuda"`')


def _arguments(names: set[str]) -> str:
    return listed([f"`{name}=`" for name in sorted(names)])
