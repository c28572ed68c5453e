"""The settings of soft actor-critic."""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from actserve_policy.bundle.manifest import Manifest
from actserve_trainer.settings.networks import BatchTraits, NetworkSettings, Rate, Widths, set_defaults

_MANY_SLOTS = 64
_STEPS_OF_EACH_OF_MANY = 5000
_WARM_UP_STEPS = 2000


class Sizes(NamedTuple):
    batch_size: int
    critic_hidden: tuple[int, ...]
    updates_per_step: float


class OffPolicySettings(NetworkSettings):
    """For an algorithm that learns from a replay buffer."""

    SIMULATOR_ONLY = NetworkSettings.SIMULATOR_ONLY | {"her"}

    buffer_megabytes: Annotated[float, Field(gt=0, le=1e7)] = 1024
    """The most memory for the replay buffer. Once it is full, each new step replaces the oldest."""
    warm_up_steps: Annotated[int, Field(ge=1, lt=2**62)] | None = None
    """Steps to collect before learning begins. Default: 2,000, but at most an eighth of --steps."""
    her: bool = False
    """Hindsight experience replay, for observations with achieved_goal and desired_goal."""

    @property
    def replays(self) -> bool:
        return True

    @property
    def warm_up(self) -> int:
        return self.warm_up_steps or min(_WARM_UP_STEPS, (self.steps or 8 * _WARM_UP_STEPS) // 8 + 1)

    @model_validator(mode="after")
    def _check_her(self) -> Self:
        if self.her and self.tensor_env not in ("auto", "off"):
            raise ValueError("her asks gymnasium's environment for rewards, so it cannot use a tensor_env")
        return self


class SACSettings(OffPolicySettings):
    SIMULATOR_ONLY = OffPolicySettings.SIMULATOR_ONLY - {"precision"}
    ARCHITECTURE = (*NetworkSettings.ARCHITECTURE, "action_limit")

    # These are fixed, so they are no settings.
    network: ClassVar[str] = "shared"  # type: ignore[assignment, misc]
    activation: ClassVar[str] = "relu"  # type: ignore[assignment, misc]
    memory: ClassVar[None] = None  # type: ignore[misc]
    memory_size: ClassVar[int] = 0  # type: ignore[misc]
    initial_std: ClassVar[float] = 1.0  # type: ignore[misc]
    scale_actions: ClassVar[bool] = True  # type: ignore[misc]
    compile: ClassVar[bool] = False  # type: ignore[misc]

    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the critics' hidden layers. auto takes bfloat16 for wide ones, on a CPU that has instructions for it."""
    critic_hidden: Widths | None = None
    """The width of each hidden layer of the critics. Default: 256 256, or 512 512 512 on a GPU."""
    batch_size: Annotated[int, Field(ge=2, le=2**20)] | None = None
    """Steps in each gradient step. Default: 256, or 512 on a GPU, or 2,048 with 64 or more environments."""
    updates_per_step: Annotated[float, Field(gt=0, le=1000)] | None = None
    """Gradient steps for each step of an environment. Default: 1, or with 64 or more, 2 for each step of them all."""
    discount: Annotated[float, Field(ge=0, lt=1)] | None = None
    """What a reward one step later is worth now. Default: 1 - 5 / the step limit, but from 0.95 to 0.99."""
    return_steps: Annotated[int, Field(ge=1, le=100)] | None = None
    """The critics learn from n-step returns, for a random n up to this. Default: 5 in a simulator, and 1 on a log."""
    learning_rate: Rate = 0.0006
    """Adam's step size at the start. It falls in a straight line to a third of that."""
    target_rate: Rate = 0.01
    """τ: how far the target critics move towards the critics after each gradient step."""
    initial_temperature: Rate = 0.01
    """α at the start: the weight of entropy beside returns whose deviation is 1. It is then learnt."""
    imitation_weight: Annotated[float, Field(ge=0, le=1000)] = 0.1
    """How near the policy stays to replayed actions: on a fixed log throughout, and with --from at the start."""
    action_limit: Annotated[float, Field(gt=0, le=1e30)] | None = None
    """Keep Box actions between minus this and this. It is needed where their bounds are infinite, or far too wide."""

    @classmethod
    def continuing(cls, manifest: Manifest) -> dict[str, Any]:
        """Another algorithm's network is cloned, so the width of its layers does not matter."""
        inherited = super().continuing(manifest)
        if manifest.algorithm != "sac":
            inherited.pop("hidden", None)
        return inherited

    @property
    def has_value(self) -> bool:
        return False

    @property
    def fewest_steps(self) -> int:
        return _STEPS_OF_EACH_OF_MANY * self.envs if self.envs >= _MANY_SLOTS else 0

    def for_batch(self, batch: BatchTraits) -> dict[str, Any]:
        """Bounds that only stand in for none would spread the first actions far too wide."""
        are_real = super().for_batch(batch).get("scale_actions", True)
        return {} if are_real else {"action_limit": 1}

    def sizes(self, slots: int, on_gpu: bool) -> Sizes:
        """Cheap steps in many slots are best spent on few, large batches, as in FlashSAC (Kim et al., 2026)."""
        many = slots >= _MANY_SLOTS
        usual_hidden = (512, 512, 512) if on_gpu else (256, 256)
        return Sizes(
            batch_size=self.batch_size or (2048 if many else 512 if on_gpu else 256),
            critic_hidden=usual_hidden if self.critic_hidden is None else self.critic_hidden,
            updates_per_step=self.updates_per_step or (2 / slots if many else 1),
        )

    def discount_for(self, step_limit: int | None) -> float:
        if self.discount is not None:
            return self.discount
        return min(0.99, max(0.95, 1 - 5 / step_limit)) if step_limit else 0.99


set_defaults(
    SACSettings,
    steps=50_000,
    envs=1,
    rollout_steps=8,
    hidden=(128, 128),
    evaluations=10,
    eval_episodes=8,
    checkpoint_seconds=120,
)
