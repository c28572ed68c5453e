"""The settings of the contextual bandit."""

from typing import Annotated, ClassVar

from pydantic import Field, field_validator

from actserve_trainer.settings.networks import NetworkSettings, Rate, set_defaults
from actserve_trainer.settings.run import Count


class BanditSettings(NetworkSettings):
    network: ClassVar[str] = "shared"  # type: ignore[misc,assignment]
    memory: ClassVar[None] = None  # type: ignore[misc]
    memory_size: ClassVar[int] = 1  # type: ignore[misc]
    frames: ClassVar[int] = 1  # type: ignore[misc]
    initial_std: ClassVar[float] = 1  # type: ignore[misc]
    scale_actions: ClassVar[bool] = True  # type: ignore[misc]
    compile: ClassVar[bool] = False  # type: ignore[misc]
    precision: ClassVar[str] = "float32"  # type: ignore[misc,assignment]

    exploration: Annotated[float, Field(ge=0.001, le=1000)] = 1
    """2 tries actions that seem worse about twice as often. That costs reward, and makes later estimates narrower."""
    history: Count = 1_000_000
    """The most decisions that it remembers, or as many as have 256 MiB of observations."""
    forget: bool = True
    """When the rewards are seen to have changed, drop the decisions from before that. Never on a fixed log."""
    learning_rate: Rate = 0.005
    """Adam's step size while it knows little. It falls as decisions add up."""
    regularization: Annotated[float, Field(ge=0, le=1e6)] = 1
    """How strongly weights are pulled to 0. The pull also grows with the rewards' noise, and fades as data add up."""

    @property
    def has_value(self) -> bool:
        return False

    @field_validator("device")
    @classmethod
    def _on_the_cpu(cls, device: str) -> str:
        if device == "cuda":
            raise ValueError("a bandit learns on the CPU")
        return "cpu"


set_defaults(
    BanditSettings,
    steps=20_000,
    envs=10,
    rollout_steps=10,
    device="cpu",
    hidden=(128,),
    evaluations=10,
    eval_episodes=500,
    score_episodes=2000,
)
