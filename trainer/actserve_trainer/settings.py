"""The settings that every algorithm has. One class is the settings, the flags, the file's keys and the help."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

Count: TypeAlias = Annotated[int, Field(ge=1, lt=2**62)]
Share: TypeAlias = Annotated[float, Field(ge=0, le=1)]


class RunSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The same seed gives the same policy on the same machine."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to train. auto takes a GPU if there is one and the job is large enough to gain from it."""
    env_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments for the environment, as a JSON object."""
    max_episode_steps: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    """Cut episodes off after this many steps. Default: the environment's own limit, or 10,000 if it has none."""
    masks: bool = True
    """Use the environment's action masks, if it has any. The policy then needs a mask with every call."""
    evaluations: Annotated[int, Field(ge=1, le=100_000)] = 40
    """How many times greedy play is evaluated, evenly spread over the run."""
    eval_episodes: Annotated[int, Field(ge=1, le=10_000_000)] = 32
    """Episodes in each of those evaluations."""
    keep: Literal["best", "last"] = "best"
    """Which policy to publish: the best evaluated one, or the last."""
    target_return: float | None = None
    """Stop once an evaluation's mean return reaches this."""
    score_episodes: Annotated[int, Field(ge=1, le=10_000_000)] = 100
    """Episodes for the published score, on seeds that neither training nor evaluation saw."""
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 30
    """Seconds between checkpoints."""
