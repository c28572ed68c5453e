"""The settings of behaviour cloning."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from actserve_trainer.settings.networks import NetworkSettings, Rate, set_defaults
from actserve_trainer.settings.run import Count

_GRADIENT_STEPS = 5000
_FEWEST_SEQUENCES = 16


class CloningSettings(NetworkSettings):
    SIMULATOR_ONLY = NetworkSettings.SIMULATOR_ONLY | {"teacher"}

    # These are fixed, so they are no settings.
    tensor_env: ClassVar[str] = "off"  # type: ignore[misc]
    envs: ClassVar[int] = 32  # type: ignore[misc]
    rollout_steps: ClassVar[int] = 128  # type: ignore[misc]
    compile: ClassVar[bool] = False  # type: ignore[misc]
    precision: ClassVar[str] = "float32"  # type: ignore[assignment, misc]

    teacher: str | None = None
    """With an environment: the rule FILE.py:NAME, or the version NAME[@V], that says what to do."""
    gradient_steps: Count | None = None
    """Default: 5,000, or more for over 50,000 steps, or fewer for under 2,500."""
    batch_size: Annotated[int, Field(ge=1, le=2**20)] = 256
    """Steps in each gradient step. With memory, it has at least 16 sequences."""
    sequence_steps: Annotated[int, Field(ge=1, le=128)] = 32
    """With memory: how many steps a gradient passes back through. It must divide 128."""
    learning_rate: Rate = 0.003
    """Adam's step size at the start. It falls in a straight line to 0."""

    @property
    def has_value(self) -> bool:
        return False

    @property
    def sequence_length(self) -> int:
        return self.sequence_steps if self.memory else 1

    @property
    def minibatch_steps(self) -> int:
        return max(self.batch_size, _FEWEST_SEQUENCES * self.sequence_steps) if self.memory else self.batch_size

    def gradient_steps_for(self, steps: int) -> int:
        return self.gradient_steps or max(min(2 * steps, _GRADIENT_STEPS), steps // 10)

    @model_validator(mode="after")
    def _check_sequences(self) -> Self:
        if self.rollout_steps % self.sequence_length:
            raise ValueError(f"sequence_steps is {self.sequence_steps}, which must divide {self.rollout_steps}")
        return self


def settings_to_clone(settings: NetworkSettings, steps: int) -> CloningSettings:
    """For teaching the network that `settings` make."""
    return CloningSettings(steps=steps, seed=settings.seed, memory=settings.memory, threads=settings.threads)


set_defaults(CloningSettings, steps=50_000, hidden=(128, 128), evaluations=5, eval_episodes=16)
