"""What a bundle adds to a policy's description: how it was made, and the answers that it must give."""

import math
from datetime import datetime
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import AwareDatetime, Field, model_validator

from actserve_policy.description import Description, Example, PolicyInfo, Record
from actserve_policy.spaces import leaves

FORMAT = 3
"""The format of new bundles. Raise it when an older release would misread a new bundle, or fail on it."""

MAX_PROBES = 1024
MAX_EARLIER_STEPS = 64

Ending: TypeAlias = Literal["budget", "target", "interrupted"]
Numbers: TypeAlias = Annotated[list[float], Field(fail_fast=True)]  # millions of errors would fill the memory


class Probe(Example):
    """An observation with the outputs that the trained model gave for it, on the CPU."""

    outputs: dict[str, Numbers]
    """With memory, it may be empty in a probe that is only one of the `earlier` steps of others."""
    earlier: list[int] = Field(default_factory=list, max_length=MAX_EARLIER_STEPS, fail_fast=True)
    """With memory, the probes whose observations the model was given before this one, from a state of zeros."""


class Range(Record):
    """The extremes that training saw in one leaf of the observation: flattened, or one for all elements."""

    low: Numbers
    high: Numbers


class Provenance(Record):
    """The code that made a bundle."""

    actserve: str
    """Its version."""
    source_sha256: str | None = None
    """Of the environment's Python files."""
    git_commit: str | None = None
    """What was checked out where those files are tracked."""
    git_dirty: bool | None = None
    """Whether one of them differed from that commit."""


class TrainedRows(Record):
    """The rows of a decision log that training may have seen."""

    log: str
    """The name that they were logged under."""
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None
    """`since` and `until` span the rows that servers wrote. They are None if all rows were imported."""
    imports: tuple[str, ...] = ()
    """The digests of the imported files."""
    held_back: float = Field(default=0, ge=0, le=1)
    """The share of their keys and episodes that it did not see."""


class Manifest(Description):
    """`manifest.json`. It holds neither name nor version: the folders do, so a bundle can be copied."""

    format: int = FORMAT
    created: datetime
    provenance: Provenance | None = None
    """None in the bundles of 0.1.0."""
    ending: Ending | None = None
    """Why training stopped. None for an import."""
    seed: int | None = None
    settings: dict[str, Any] = Field(default_factory=dict)
    trained_on: tuple[TrainedRows, ...] = Field(default=(), exclude_if=lambda value: not value)
    """Including what the versions that it started from were trained on."""
    observation_ranges: dict[str, Range] = Field(default_factory=dict)
    """By the leaf's path."""
    checksums: dict[Literal["q_table.json", "policy.onnx", "history.json"], str]
    """SHA-256, in hexadecimal."""
    tolerance: float = Field(ge=0, le=0.01)
    """An output may differ from a probe's by this times (1 + the largest magnitude in the probe's output)."""
    value_unit: float = Field(default=1, ge=1, allow_inf_nan=False)
    """For the output `value`, it replaces that 1: a critic's rounding error grows with the scale of its rewards."""
    probes: list[Probe] = Field(min_length=1, max_length=MAX_PROBES, fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """0.1.0 kept the ending among the settings."""
        match fields:
            case {"settings": {"ending": ending}} if "provenance" not in fields:
                return fields | {"ending": ending}
        return fields

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        sizes = {path: math.prod(leaf.shape) for path, leaf in leaves(self.observation_space)}
        for path, seen in self.observation_ranges.items():
            if path not in sizes or not {len(seen.low), len(seen.high)} <= {1, sizes[path]}:
                raise ValueError("observation_ranges does not fit the observation space")
        return self

    @model_validator(mode="after")
    def _check_sequences(self) -> Self:
        if not all(0 <= i < len(self.probes) for probe in self.probes for i in probe.earlier):
            raise ValueError("a probe's earlier steps name a probe that is not there")
        if self.state and not any(probe.earlier and probe.outputs for probe in self.probes):
            raise ValueError("a policy with memory needs a probe with earlier steps, or nothing would check its state")
        if self.state and "q_table.json" in self.checksums:
            raise ValueError("a Q-table has no state")
        return self

    def info(self, name: str, version: int) -> PolicyInfo:
        example = Example(observation=self.probes[0].observation, mask=self.probes[0].mask)
        described = {field: getattr(self, field) for field in Description.model_fields}
        return PolicyInfo(name=name, version=version, example=example, **described)


class Curve(Record):
    """Returns against environment steps. A point is one episode, or in a long run the mean of several."""

    steps: list[int] = Field(default_factory=list)
    returns: list[float] = Field(default_factory=list)


class History(Record):
    """`history.json`."""

    training: Curve = Curve()
    """Episodes played while learning, with exploration."""
    evaluation: Curve = Curve()
    """The mean return of greedy play at each evaluation."""
