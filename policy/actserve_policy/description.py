"""What callers see of a policy."""

import math
import re
from typing import Annotated, Any, Literal, Self, TypeAlias, cast

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator, ValidationError, model_validator

from actserve_policy.actions import boxes, continuous_size
from actserve_policy.errors import InvalidInput, brief, first_problem, listed
from actserve_policy.spaces import Box, Discrete, Leaf, Space, element_count, mask_size
from actserve_policy.wire_spaces import DTYPES, space_from_json, space_to_json

Output: TypeAlias = Literal[
    "q_values",
    "logits",
    "inverse_gap",
    "gaussian",
    "squashed_gaussian",
    "action",
    "logits+gaussian",
    "logits+squashed_gaussian",
    "logits+action",
]
"""What a model's outputs mean. An action with both discrete and continuous leaves has a meaning for each kind."""

OUTPUT_NAMES: dict[Output, tuple[str, ...]] = {
    "q_values": ("q_values",),
    "logits": ("logits",),
    "inverse_gap": ("scores",),
    "gaussian": ("mean", "log_std"),
    "squashed_gaussian": ("mean", "log_std"),
    "action": ("action",),
    "logits+gaussian": ("logits", "mean", "log_std"),
    "logits+squashed_gaussian": ("logits", "mean", "log_std"),
    "logits+action": ("logits", "action"),
}
"""The [N, width] arrays that a model gives, each with the leaves of its kind end to end.

A network may add `value`, of shape [N] and in reward units.
"""
_DISCRETE_OUTPUTS = "q_values", "logits", "scores"

MAX_STATE_BYTES = 2**24

WITHHELD = "<withheld>"
"""What a server's callers get in place of each argument of a user's own environment, which may be a secret."""

_GYMNASIUMS_OWN = re.compile(
    r"(Acrobot|Ant|BipedalWalker(Hardcore)?|Blackjack|CarRacing|CartPole|CliffWalking(Slippery)?|FrozenLake(8x8)?"
    r"|HalfCheetah|Hopper|Humanoid(Standup)?|Inverted(Double)?Pendulum|LunarLander(Continuous)?"
    r"|MountainCar(Continuous)?|Pendulum|Pusher|Reacher|Swimmer|Taxi|Walker2d)(-v[0-9]+)?"
)


def output_for(space: Space, continuous: Literal["gaussian", "squashed_gaussian", "action"] = "gaussian") -> Output:
    """The output of a network for these actions: logits for the discrete leaves, and `continuous` for the Boxes."""
    if not boxes(space):
        return "logits"
    return cast(Output, f"logits+{continuous}") if mask_size(space) else continuous


def _space(value: Any) -> Space:
    return value if isinstance(value, Space) else space_from_json(value)


AS_SPACE = PlainValidator(_space), PlainSerializer(space_to_json)
Uint32: TypeAlias = Annotated[int, Field(ge=1, lt=2**32)]


class Record(BaseModel):
    """Stored data. It ignores unknown fields, so a later release can add some without a new format."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True, ser_json_inf_nan="constants")

    @classmethod
    def checked(cls, **fields: Any) -> Self:
        """For fields that come from a user: a misfit raises `InvalidInput`."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise InvalidInput(first_problem(error)) from None


class Seating(Record):
    """Who plays whom, in an environment with several agents."""

    agents: tuple[str, ...] = ()
    """Those that the policy plays. With none it plays all, or in a game with opposed sides each side in turn."""
    others: tuple[str, ...] = ()
    """Who plays the rest: `random`, `FILE.py:NAME` or `NAME@VERSION`, for some agents as `AGENTS=WHO`."""
    self_play: bool = False

    def without_code(self) -> "Seating":
        """With `WITHHELD` in place of each rule."""
        others = tuple(re.sub(r"[^=]*\.py:.*", WITHHELD, entry) for entry in self.others)
        return self.model_copy(update={"others": others})


class EnvSpec(Record):
    """How to make an environment again."""

    id: str
    kwargs: dict[str, Any] = Field(default_factory=dict)
    max_episode_steps: Uint32
    seating: Seating | None = Field(default=None, exclude_if=lambda value: value is None)

    @property
    def public_kwargs(self) -> dict[str, Any]:
        return self.kwargs if _GYMNASIUMS_OWN.fullmatch(self.id) else dict.fromkeys(self.kwargs, WITHHELD)


class Score(Record):
    """Greedy play on gymnasium's own environment, with seeds that neither training nor selection saw.

    With an interval, it is instead an estimate for drawn actions, from logged episodes that training held back.
    """

    mean_return: float
    episodes: Uint32
    interval: tuple[float, float] | None = Field(default=None, exclude_if=lambda value: value is None)
    """A 95% confidence interval for the mean."""


class StateTensor(Record):
    """One array that a network with memory carries from step to step. It is zeros at the start of an episode."""

    name: Annotated[str, Field(min_length=1, max_length=200)]
    shape: Annotated[tuple[Uint32, ...], Field(max_length=16)]
    """Of one row."""
    dtype: str
    """numpy's name for it, such as "float32"."""

    @property
    def input_name(self) -> str:
        return f"state.{self.name}"

    @property
    def output_name(self) -> str:
        return f"next_state.{self.name}"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def __str__(self) -> str:
        return f"{self.name} ({self.dtype}, shape {list(self.shape)})"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.dtype not in (fitting := [dtype.name for dtype in DTYPES.values()]):
            raise ValueError(f"a state's dtype is {brief(self.dtype)}, but one of {listed(fitting)} is needed")
        return self


class Description(Record):
    """What a policy takes and gives."""

    algorithm: str
    env: EnvSpec | None = None
    observation_space: Annotated[Space, *AS_SPACE]
    action_space: Annotated[Space, *AS_SPACE]
    needs_mask: bool = False
    action_names: tuple[str, ...] = ()
    observation_names: tuple[str, ...] = ()
    categories: dict[str, tuple[str, ...]] = Field(default_factory=dict, exclude_if=lambda value: not value)
    """For each imported column of text, what its numbers stand for, from 0."""
    output: Output
    epsilon: Annotated[float, Field(ge=0, le=1)] | None = None
    sample: bool = Field(default=False, exclude_if=lambda value: not value)
    """Whether callers should draw its actions, since an opponent could exploit greedy play. Its score is of draws."""
    score: Score | None = None
    state: Annotated[tuple[StateTensor, ...], Field(max_length=1024)] = ()
    """Its memory, if it has any. Every call must then carry the state that the last one gave."""

    @property
    def output_width(self) -> int:
        """A value for each discrete choice and each continuous element."""
        return mask_size(self.action_space) + continuous_size(self.action_space)

    @property
    def output_widths(self) -> dict[str, int]:
        discrete = mask_size(self.action_space)
        continuous = continuous_size(self.action_space)
        return {name: discrete if name in _DISCRETE_OUTPUTS else continuous for name in OUTPUT_NAMES[self.output]}

    def output_of(self, leaf: Leaf) -> Output:
        """What the outputs mean for one leaf of the action."""
        return cast(Output, self.output.split("+")[-1 if isinstance(leaf, Box) else 0])

    @model_validator(mode="after")
    def _check(self) -> Self:
        space = self.action_space
        fitting = {output_for(space, kind) for kind in ("gaussian", "squashed_gaussian", "action")}
        if self.output not in fitting and not (
            self.output in ("q_values", "inverse_gap") and isinstance(space, Discrete)
        ):
            raise ValueError(f"an output of {self.output} does not fit the action space ({space})")
        if self.needs_mask and not mask_size(space):
            raise ValueError("Box actions have no masks")
        for box in boxes(space):
            low, high = box.bounds()
            if self.output_of(box) == "squashed_gaussian" and not all(0 < s < math.inf for s in (high - low).flat):
                raise ValueError("a squashed Gaussian needs finite action bounds with room between them")
        if (self.epsilon is None) == (self.output == "q_values"):
            raise ValueError("epsilon is needed for Q-values, and only for them")
        named = self.output_width if isinstance(space, Discrete | Box) else 0
        if len(self.action_names) not in (0, named):
            raise ValueError(f"there are {len(self.action_names)} action names for the action space ({space})")
        elements = element_count(self.observation_space)
        if len(self.observation_names) not in (0, elements):
            raise ValueError(f"there are {len(self.observation_names)} observation names for {elements} elements")
        if len({tensor.name for tensor in self.state}) < len(self.state):
            raise ValueError("two tensors of the state have one name")
        if (size := sum(tensor.nbytes for tensor in self.state)) > MAX_STATE_BYTES:
            raise ValueError(f"the state has {size:,} bytes, but the limit is {MAX_STATE_BYTES // 2**20} MiB")
        return self


class Example(Record):
    """An observation from a real episode, in the plain form of `spaces.plain`."""

    observation: Any
    mask: list[bool] | None = None


class PolicyInfo(Description):
    """One version of a policy, as a caller sees it."""

    name: str
    version: int
    example: Example
