"""The options that every importer takes, and the result that it gives."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from actserve_policy.description import Description, Output, StateTensor
from actserve_policy.errors import ActserveError, InvalidInput
from actserve_policy.spaces import Array, Space
from actserve_trainer.envs.task import Task

OutputKind: TypeAlias = Literal[
    "logits",
    "probabilities",
    "q_values",
    "gaussian",
    "raw_gaussian",
    "normalized_gaussian",
    "squashed_gaussian",
    "action",
    "normalized_action",
]
"""What a network's output can mean. `gaussian` leaves open whether it is raw or normalized."""

GAUSSIANS: tuple[OutputKind, ...] = "gaussian", "raw_gaussian", "normalized_gaussian", "squashed_gaussian"

Spread: TypeAlias = Literal["log_std", "std"]

CERTAIN = 2.0**30
"""Scores times this are logits that always draw the best allowed action. A power of two rounds nothing."""


@dataclass(frozen=True)
class ImportOptions:
    """What the user said about a source. The arguments of `import_policy` explain the fields."""

    task: Task | None
    observation_space: Space | None
    action_space: Space | None
    output: OutputKind | None
    spread: Spread | None
    graph_inputs: Sequence[str]
    graph_outputs: Sequence[str]
    graph_state: Sequence[str]
    entry_sizes: Sequence[int]
    memory: bool | None
    vec_normalize: Any
    frames: int | None
    trust_pickle: bool


@dataclass(frozen=True)
class Converted:
    algorithm: str
    observation_space: Space
    action_space: Space
    output: Output
    model: tuple[str, bytes]
    """The `model` argument of `Bundle.build`."""
    forward: Callable[[list[Array]], Mapping[str, Array]]
    """Runs the original model, not its conversion, on the observation's leaves and the state. `model` must match it."""
    epsilon: float = 0.0
    masked: bool | None = None
    """Whether it was trained with masks, if the source tells."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    state: tuple[StateTensor, ...] = ()
    action_names: tuple[str, ...] = ()
    observation_names: tuple[str, ...] = ()
    categories: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def describe(self, **more: Any) -> Description:
        fields = {
            "algorithm": self.algorithm,
            "observation_space": self.observation_space,
            "action_space": self.action_space,
            "output": self.output,
            "state": self.state,
            "action_names": self.action_names,
            "observation_names": self.observation_names,
            "categories": self.categories,
            "epsilon": self.epsilon if self.output == "q_values" else None,
        }
        return Description.checked(**fields | more)


class Ambiguous(InvalidInput):
    """Something that the source does not tell. Each answer is a condition, with the options to pass if it holds.

    An option whose value is None must be left out.
    """

    def __init__(self, doubt: str, answers: Mapping[str, Mapping[str, Any]]) -> None:
        self.doubt = doubt
        self.answers = answers
        ways = (f" If {case}, {' and '.join(map(_advice, options.items()))}." for case, options in answers.items())
        super().__init__(f"{doubt}.{''.join(ways)}"[:-1])


def _advice(option: tuple[str, Any]) -> str:
    name, value = option
    if value is None:
        return f"leave out `{name}=`"
    return f'pass `{name}="{value}"`' if isinstance(value, str) else f"pass `{name}={value}`"


@contextlib.contextmanager
def explaining(what: str) -> Iterator[None]:
    """Other libraries' loaders and users' models can raise anything."""
    try:
        yield
    except ActserveError:
        raise
    except Exception as error:
        raise InvalidInput(f"{what}: {summary(error)}") from error


def summary(error: BaseException, last_line: bool = False) -> str:
    """TorchScript puts a listing of its code before the cause, which is on the last line."""
    text = str(error).strip()
    return " ".join((text.rpartition("\n")[2] if last_line else text).split())[:400] or type(error).__name__
