"""The settings of Sarsa, Expected Sarsa and Q-learning."""

from typing import Annotated, Any, Literal

from pydantic import Field

from actserve_policy.bundle import TABLE
from actserve_policy.bundle.manifest import Manifest
from actserve_policy.errors import InvalidInput
from actserve_trainer.settings.run import Count, RunSettings, Share

StepSize = Annotated[float, Field(gt=0, le=1)]


class TableSettings(RunSettings):
    BUDGET = "episodes"
    SIMULATOR_ONLY = RunSettings.SIMULATOR_ONLY | {
        "engine",
        "episodes",
        "learners",
        "envs",
        "average_first",
        "epsilon_end",
    }

    episodes: Count | None = None
    """Episodes for each learner. Default: 500,000 on a transition table, and 20,000 through gymnasium."""
    learners: Annotated[int, Field(ge=1, le=2**22)] = 1
    """Independent learners to train at once. The best is published."""
    envs: Annotated[int, Field(ge=1, le=4096)] = 1
    """Episodes that are played side by side, and learnt from in turn. More than 1 speeds up a slow environment."""
    discount: Share = 0.997
    """What a reward one step later is worth."""
    learning_rate: StepSize = 0.1
    """The step size in the first episode."""
    final_learning_rate: StepSize = 0.002
    """The step size falls geometrically to this, if it is lower. Make the two equal for a constant one."""
    average_first: bool = True
    """Use the step size 1/n for an entry's n-th update while that is larger, so that the initial 0 leaves no bias."""
    epsilon_start: Share = 1.0
    """The chance of a random action at first. With --from, the default is 0.2."""
    epsilon_end: Share = 0.0
    """The value that epsilon falls towards, exponentially."""
    epsilon_decay: Annotated[float, Field(gt=0)] = 0.125
    """The share of the episodes over which epsilon's distance from its end shrinks by a factor of e."""
    epsilon_decay_steps: Annotated[float, Field(gt=0)] | None = None
    """The same as a number of steps, in place of epsilon_decay."""
    sample_epsilon: Share = 0.05
    """The published policy's default epsilon for SampleAction."""
    engine: Literal["auto", "table", "gymnasium"] = "auto"
    """Train on the environment's transition table P, or by calling its step. auto takes P where that is safe."""
    eval_episodes: Annotated[int, Field(ge=1, le=10_000_000)] = 100
    """Episodes in each evaluation. A transition table gives the exact return instead."""

    @classmethod
    def continuing(cls, manifest: Manifest) -> dict[str, Any]:
        if TABLE not in manifest.checksums:
            raise InvalidInput("it is a network, and a table can go on only from a table")
        return {"epsilon_start": 0.2}  # at 1, Sarsa would first learn the values of random play
