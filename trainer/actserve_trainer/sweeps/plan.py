"""A sweep's file, and the trials that it stands for."""

import itertools
import math
import random
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self, get_args

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, model_validator

from actserve_policy.description import Record
from actserve_policy.errors import InvalidInput
from actserve_trainer.catalogue import algorithm_named
from actserve_trainer.settings.resolving import resolve_settings, setting_names
from actserve_trainer.settings.run import RunSettings
from actserve_trainer.settings.toml_files import read_toml

MAX_TRIALS = 10_000


class Span(BaseModel):
    """A range to draw from."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.low > self.high or (self.log and self.low <= 0):
            raise ValueError("low must be at most high, and above 0 on a log scale")
        return self

    def draw(self, rng: random.Random, whole: bool) -> float:
        if self.log:
            value = math.exp(rng.uniform(math.log(self.low), math.log(self.high)))
        else:
            value = rng.uniform(self.low, self.high)
        return round(value) if whole else min(max(float(f"{value:.4g}"), self.low), self.high)


Choices = Annotated[
    Annotated[list[Any], Field(min_length=1), Tag("list")] | Annotated[Span, Tag("range")],
    Discriminator(lambda value: "range" if isinstance(value, dict | Span) else "list"),
]


class Trial(NamedTuple):
    algorithm: str
    env: str
    settings: RunSettings


class SweepPlan(Record):
    model_config = ConfigDict(extra="forbid")

    algorithm: str
    env: str
    name: str | None = None
    seeds: int = Field(default=5, ge=1)
    """Each combination is trained with the seeds from 0 up to this."""
    samples: int | None = Field(default=None, ge=1)
    """How many combinations to draw. Default: all of the grid."""
    search_seed: int = 0
    files: list[Annotated[str, Field(min_length=2)]] = Field(default_factory=list)
    """Patterns of the data files that the environment reads, for a cluster."""
    settings: dict[str, Any] = Field(default_factory=dict)
    search: dict[str, Choices] = Field(min_length=1)

    @classmethod
    def read(cls, path: Path) -> Self:
        fields = read_toml(path)
        try:
            return cls.checked(**fields)
        except InvalidInput as error:
            raise InvalidInput(f"{path}: {error}") from None

    def combinations(self) -> list[dict[str, Any]]:
        search: dict[str, list[Any] | Span] = setting_names(self.algorithm, self.search)
        fixed = setting_names(self.algorithm, self.settings)
        if "seed" in search or "seed" in fixed:
            raise InvalidInput("a sweep sets the seed itself: say how many to use with `seeds`")
        if both := search.keys() & fixed.keys():
            raise InvalidInput(f"{min(both)} is under both [settings] and [search]")
        if task := search.keys() & {"env_kwargs", "max_episode_steps", "leave_out", "critic_only"}:
            raise InvalidInput(
                f"{min(task)} changes the task, so its returns cannot be ranked: put it under [settings]"
            )
        lists = [choices for choices in search.values() if isinstance(choices, list)]
        if self.samples is None and len(lists) < len(search):
            raise InvalidInput("a range needs `samples`: how many combinations to draw")
        if (count := (self.samples or math.prod(map(len, lists))) * self.seeds) > MAX_TRIALS:
            raise InvalidInput(f"the sweep has {count:,} trials, but the limit is {MAX_TRIALS:,}")
        if self.samples is None:
            rows: list[Any] = list(itertools.product(*lists))
        else:
            rng = random.Random(self.search_seed)
            rows = [[self._draw(name, choices, rng) for name, choices in search.items()] for _ in range(self.samples)]
        return [dict(zip(search, row, strict=True)) for row in {repr(row): row for row in rows}.values()]

    def trials(self) -> list[Trial]:
        """Each combination's seeds in turn. `auto` is the CPU, so that a trial gives the same on every node."""
        trials = []
        for combination, seed in itertools.product(self.combinations(), range(self.seeds)):
            given = setting_names(self.algorithm, self.settings) | combination | {"seed": seed}
            given["device"] = "cpu" if given.get("device", "auto") == "auto" else given["device"]
            trials.append(Trial(self.algorithm, self.env, resolve_settings(self.algorithm, self.env, given)))
        return trials

    def _draw(self, name: str, choices: list[Any] | Span, rng: random.Random) -> Any:
        if isinstance(choices, list):
            return rng.choice(choices)
        kind = algorithm_named(self.algorithm).settings.model_fields[name].annotation
        return choices.draw(rng, whole=_is_whole(kind))


def _is_whole(kind: Any) -> bool:
    """Whether a setting's type, which may be optional or constrained, is `int`."""
    return kind is int or any(map(_is_whole, get_args(kind)))
