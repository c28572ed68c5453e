"""What a training run needs from an algorithm. Evaluating, stopping, checkpoints and publishing are the run's job."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

import numpy as np

from actserve_policy.bundle import Bundle
from actserve_policy.bundle.manifest import Range
from actserve_policy.bundle.probes import Outputs
from actserve_policy.description import Output, StateTensor
from actserve_policy.errors import ActserveError
from actserve_policy.spaces import Array
from actserve_trainer.algorithms.needs import Needs
from actserve_trainer.run.devices import Device

if TYPE_CHECKING:
    from actserve_trainer.traffic.steps import Steps

Arrays: TypeAlias = dict[str, Array]
"""Numeric arrays by name, which a checkpoint holds without a pickle."""


class Diverged(ActserveError):
    """A loss or a value is no longer finite."""


class EndedEpisodes(NamedTuple):
    """Training episodes that ended, oldest first. A point may be the mean of those that ended together."""

    steps: Array
    """The run's step count at each point."""
    returns: Array
    lengths: Array


FOR_LOGS = Device("cpu", "a log is learnt on the CPU")
NO_EPISODES = EndedEpisodes(steps=np.zeros(0, np.int64), returns=np.zeros(0), lengths=np.zeros(0))


class Report(NamedTuple):
    """How learning went at some step of the run."""

    steps: int
    scalars: dict[str, float]
    """By their TensorBoard tags."""


@dataclass(frozen=True)
class Candidate:
    """A copy of the policy as it was at an evaluation."""

    parameters: Arrays
    mean_return: float
    exact: bool = False
    """Whether the return was computed, and so holds no luck."""


@dataclass(frozen=True)
class Findings:
    """What a learner has to add about the policy that is published."""

    exact_return: float | None = None
    best_possible_return: float | None = None
    learner_returns: list[float] = field(default_factory=list)
    """The best evaluation of each independent learner, if there were several."""


class Exporter(Protocol):
    """What making a bundle needs from an algorithm."""

    @property
    def output(self) -> Output: ...

    @property
    def epsilon(self) -> float | None:
        """The exported policy's default, if `output` is "q_values"."""

    @property
    def state_tensors(self) -> tuple[StateTensor, ...]:
        """What the exported policy carries from step to step."""

    def outputs(self, parameters: Arrays) -> Outputs:
        """The trained model on the CPU: from the leaves of raw observations to what the export must output."""

    def export(self, parameters: Arrays) -> tuple[str, bytes]:
        """The `model` argument of `Bundle.build`."""

    def value_unit(self, parameters: Arrays) -> float:
        """The scale of the model's value output, which also scales its rounding error."""

    def observation_ranges(self) -> dict[str, Range]:
        """The extremes seen in training, by the paths of `spaces.leaves`."""


class Learner(Exporter, Protocol):
    @property
    def device(self) -> Device: ...

    @property
    def steps(self) -> int:
        """The steps that it has learnt from so far."""

    @property
    def progress(self) -> float:
        """The share of the run that is done. It is exactly 1 at the end."""

    def advance(self, until: float) -> EndedEpisodes:
        """Trains towards `progress >= until`, but returns within about a second so that the run can be stopped.

        Where it pauses must not change what is learnt. Raises `Diverged`. If the pool raises `Stopped` or `EnvFailed`,
        `state` must still be one that a run can go on from.
        """

    def catch_up(self, progress: float) -> None:
        """Moves the run and its schedules on to this share, if they are behind it. A time budget calls this."""

    def start_from(self, bundle: Bundle) -> None:
        """Before any training, takes the policy of a bundle with the task's spaces. Raises `InvalidInput`."""

    def take_reports(self) -> list[Report]:
        """One for each update, or stretch of episodes, since the last call."""

    def evaluate(self, play: Callable[[Arrays], float]) -> Candidate:
        """The policy now, and its greedy return. This must not change what is learnt either.

        `play` is the run's way to evaluate parameters; a learner may know a quicker way.
        """

    def findings(self, parameters: Arrays) -> Findings: ...


class EnvLearner(Learner, Protocol):
    """A learner that plays a simulator."""

    @property
    def engine(self) -> str:
        """What it steps, for a person to read: "the tensor environment", "gymnasium"."""

    @property
    def steps_between_evaluations(self) -> int:
        """The fewest that pay for an evaluation which it makes in its own way, outside the simulator."""

    def untrained(self) -> Arrays:
        """The parameters of a policy that has learnt nothing."""

    def state(self) -> Arrays:
        """Everything needed to continue exactly from here. It is called between two calls of `advance`."""

    def restore(self, state: Arrays) -> None: ...

    def migrated(self, arrays: Arrays) -> Arrays:
        """Converts a state, or a candidate's parameters, from a checkpoint of format 1 or 2."""

    def close(self) -> None: ...


class TrafficLearner(Learner, Protocol):
    """A learner that is given logged episodes: a fixed log for `advance` to go through, or a follower's as
    they come."""

    @property
    def needs(self) -> Needs: ...

    @property
    def steps_remembered(self) -> int: ...

    def take_log(self, steps: "Steps", passes: float | None) -> None:
        """Takes a whole fixed log. `passes` is how often to go through it, if the user has said."""

    def recall(self, steps: "Steps") -> None:
        """Takes a follower's episodes from before a restart, which `steps_remembered` asks for."""

    def learn(self, steps: "Steps", total_steps: int, progress: float | None) -> bool:
        """Learns from a follower's new episodes, in time proportional to them. Returns whether the policy changed.

        `total_steps` includes these. `progress` is the share of the run's budget that is spent, if it has one.
        """

    def parameters(self) -> Arrays:
        """A copy of the policy, to publish."""
