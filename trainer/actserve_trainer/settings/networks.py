"""The settings of the algorithms that train networks."""

import math
import re
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

from pydantic import Field, model_validator

from actserve_policy.actions import boxes, continuous_size
from actserve_policy.bundle.manifest import Manifest
from actserve_policy.description import Seating
from actserve_policy.errors import brief
from actserve_policy.spaces import Space
from actserve_trainer.settings.run import Count, Entries, RunSettings, Share

Rate: TypeAlias = Annotated[float, Field(gt=0, le=1)]
Widths: TypeAlias = Annotated[tuple[Annotated[int, Field(ge=1, le=16_384)], ...], Field(max_length=16)]

_SHORT_RUN = 50_000
_LONG_RUN = 2_000_000
_FRAMES_FOR_MEMORY = 8
_MANY_ENVS = 256
_FEWEST_UPDATES = 300
_NO_REAL_BOUND = 100
"""Isaac Lab declares it for actions that are meant to be about 1."""


class BatchTraits(NamedTuple):
    """What defaults depend on, of a batched simulator."""

    slots: int
    on_gpu: bool
    observation_space: Space
    action_space: Space

    @property
    def has_pixels(self) -> bool:
        return any(box.dtype == "uint8" and len(box.shape) > 1 for box in boxes(self.observation_space))


def is_trained_network(manifest: Manifest) -> bool:
    """As opposed to a table or an import."""
    return {"hidden", "steps_used"} <= manifest.settings.keys()


class NetworkSettings(RunSettings):
    """The network, and how it is played in a simulator."""

    BUDGET = "steps"
    ARCHITECTURE: ClassVar[tuple[str, ...]] = (
        "network",
        "hidden",
        "activation",
        "convolve",
        "convolve_stacks",
        "cell_bits",
        "memory",
        "memory_size",
        "frames",
        "normalize_observations",
        "scale_actions",
    )
    """The settings that decide what the weights mean."""
    AS_FIRST_RELEASED: ClassVar[dict[str, Any]] = {
        "convolve": False,
        "convolve_stacks": False,
        "cell_bits": False,
        "scale_actions": True,
    }

    steps: Count = 500_000
    """Environment steps to train for. The last rollout is finished, so a run may take a few more."""
    envs: Annotated[int, Field(ge=1, le=2**20)] = 16
    """Environments that step side by side. A factory with num_envs keeps its own default, unless you give this."""
    rollout_steps: Annotated[int, Field(ge=1, le=4096)] = 16
    """Steps of each environment between two updates."""
    tensor_env: str = "auto"
    """auto uses a built-in tensor version of the task if there is one, off never does, and FILE.py:NAME is yours."""

    network: Literal["separate", "shared"] = "separate"
    """An actor and a critic with an optimiser each, or one trunk with a policy head and a value head."""
    hidden: Widths = (64, 64)
    """The width of each hidden layer."""
    activation: Literal["tanh", "relu", "elu"] = "relu"
    """What follows each hidden layer."""
    encoder: str | None = None
    """FILE.py:NAME of your own torch module, which turns a batch of observations into features."""
    convolve: bool = True
    """Give each image a convolutional encoder. An image is a uint8 Box of at least 16 x 16 pixels."""
    convolve_stacks: bool = True
    """Take a stack of colour images, which has four axes, as one image with all of their channels."""
    cell_bits: bool = True
    """Give the network the lowest bits of each cell of a grid too. A grid is an integer Box of two or more axes."""
    memory: Literal["gru", "lstm"] | None = None
    """A recurrent layer, for tasks where the observation does not tell all that matters."""
    memory_size: Annotated[int, Field(ge=1, le=4096)] = 64
    """The width of that layer."""
    frames: Annotated[int, Field(ge=1, le=256)] = 1
    """Decide on this many of the latest observations. Callers still send one a step."""
    normalize_observations: bool = True
    """Scale Box observations by their running mean and deviation. The exported policy does the same."""
    scale_actions: bool = True
    """Learn Box actions in units where finite bounds are -1 and 1. Off for a batch whose bounds are all ±100."""
    initial_std: Annotated[float, Field(ge=0.001, le=7)] = 0.6
    """For Box actions: the noise's deviation at the start, where the bounds are -1 and 1.

    With --from, the version keeps the deviation that it has learnt, unless you give this.
    """

    threads: Annotated[int, Field(ge=1, le=1024)] = 1
    """CPU threads for torch. More than one only helps large networks, and changes the rounding."""
    helpers: Annotated[int, Field(ge=0, le=256)] | None = None
    """More processes that step a share of the environments. They change nothing but speed. Default: as many as pay."""
    compile: bool = False
    """Pass the network and any tensor environment through torch.compile. It takes a C++ compiler, and half a minute."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the hidden layers in training. auto takes bfloat16 for wide ones on a GPU. What is served is float32."""

    @classmethod
    def continuing(cls, manifest: Manifest) -> dict[str, Any]:
        """A network from here keeps its shape. Any other version is cloned, and one with memory needs some too."""
        recorded = cls.AS_FIRST_RELEASED | manifest.settings if is_trained_network(manifest) else {}
        if manifest.state and not recorded:
            recorded = {"memory": "gru"}
        if recorded.get("memory") and "memory" not in cls.model_fields:
            recorded["frames"] = max(recorded.get("frames", 1), _FRAMES_FOR_MEMORY)
        return {name: recorded[name] for name in cls.ARCHITECTURE if name in recorded and name in cls.model_fields}

    def for_size(self) -> dict[str, Any]:
        """The settings that replace defaults and presets, for so many `envs`."""
        return {}

    def for_long_run(self) -> dict[str, Any]:
        """The settings that replace defaults in an ordinary environment, if `steps` are many."""
        return {}

    def for_batch(self, batch: BatchTraits) -> dict[str, Any]:
        """The settings that replace defaults on a batched simulator."""
        bounds = [box.bounds() for box in boxes(batch.action_space)]
        unreal = [(low == -_NO_REAL_BOUND).all() and (high == _NO_REAL_BOUND).all() for low, high in bounds]
        return {"scale_actions": False} if unreal and all(unreal) else {}

    @property
    def fewest_steps(self) -> int:
        """Unless `steps` is given, a run takes at least so many."""
        return 0

    @property
    def whole_episodes(self) -> bool:
        """Whether a rollout is `envs` whole episodes."""
        return False

    @property
    def has_value(self) -> bool:
        """Whether the critic's output can be turned into reward units."""
        return True

    @property
    def replays(self) -> bool:
        """Whether each step is learnt from many times, so that learning takes far longer than playing."""
        return False

    @property
    def held_noise_steps(self) -> int:
        return 1

    @property
    def sequence_length(self) -> int:
        """A rollout's length is a multiple of this."""
        return 1

    @model_validator(mode="after")
    def _check_files(self) -> Self:
        if self.encoder is not None and not re.fullmatch(r".+\.py:\w+", self.encoder):
            raise ValueError(f"encoder is {brief(self.encoder)}, but FILE.py:NAME is needed")
        if not re.fullmatch(r"auto|off|.+\.py:\w+", self.tensor_env):
            raise ValueError(f"tensor_env is {brief(self.tensor_env)}, but auto, off or FILE.py:NAME is needed")
        return self


class ActorCriticSettings(NetworkSettings):
    critic_only: Entries = ()
    """Entries of a Dict observation that only the critic sees. The served policy does not take them."""
    discount: Share = 0.99
    """What a reward one step later is worth now."""
    gae_lambda: Share = 0.9
    """0 trusts the critic after one step, and 1 only at the end of the rollout."""
    normalize_advantages: bool = True
    """Give each update's advantages a mean of 0 and a deviation of 1."""
    advantage_floor: Annotated[float, Field(ge=0, le=1000)] = 0
    """The least deviation that advantages are divided by. It keeps noise from being amplified in a solved task."""
    normalize_rewards: bool = True
    """Divide rewards by the running root mean square of their discounted sum."""

    optimizer: Literal["adam", "muon"] = "adam"
    """muon orthogonalises the steps of the hidden layers, which learns more from each for a little more time."""
    learning_rate: Rate = 0.002
    """The step size at the start."""
    critic_learning_rate: Rate = 0.002
    """The same for a separate critic. One that lags behind its actor misleads it."""
    anneal: bool = True
    """Lower the learning rates in a straight line to 0 at the end of the run."""
    value_weight: Annotated[float, Field(gt=0, le=1000)] = 0.5
    """The weight of the critic's mean squared error in the loss."""
    entropy_bonus: Annotated[float, Field(ge=0, le=1000)] = 0.03
    """The weight of the policy's entropy, which keeps it exploring."""
    max_gradient_norm: Annotated[float, Field(ge=0, le=1e9)] = 0.5
    """Clip each network's gradient to this norm. 0 turns clipping off."""

    @property
    def fewest_steps(self) -> int:
        """The usual steps would last thousands of environments only a few updates."""
        is_large = self.envs >= _MANY_ENVS and not self.whole_episodes
        return _FEWEST_UPDATES * self.envs * self.rollout_steps if is_large else 0

    @property
    def return_lambda(self) -> float:
        return self.gae_lambda

    @property
    def privileged(self) -> tuple[str, ...]:
        return self.critic_only

    @model_validator(mode="after")
    def _check_critic(self) -> Self:
        if self.critic_only and self.network == "shared":
            raise ValueError("critic_only needs a separate critic, but network is shared")
        return self


class A2CSettings(ActorCriticSettings):
    returns: Literal["gae", "n-step", "monte-carlo"] = "gae"
    """How returns are estimated. With monte-carlo, an update takes `envs` whole episodes."""
    standardize_returns: bool = False
    """For monte-carlo returns: give each episode's a mean of 0 and a deviation of 1. No value is exported then."""
    center_values: bool = True
    """Move the critic's output bias straight to the mean return, so that its weights learn only how states differ."""
    noise_steps: Annotated[int, Field(ge=1, le=4096)] = 1
    """Keep the exploration noise for this many steps of a rollout, for tasks that only a sustained push explores."""

    @property
    def whole_episodes(self) -> bool:
        return self.returns == "monte-carlo"

    @property
    def has_value(self) -> bool:
        return not self.standardize_returns

    @property
    def return_lambda(self) -> float:
        return self.gae_lambda if self.returns == "gae" else 1

    @property
    def held_noise_steps(self) -> int:
        return self.noise_steps

    @model_validator(mode="after")
    def _check_returns(self) -> Self:
        if self.standardize_returns and not self.whole_episodes:
            raise ValueError("standardize_returns needs monte-carlo returns")
        if self.whole_episodes and self.tensor_env not in ("auto", "off"):
            raise ValueError("monte-carlo returns step gymnasium, so they cannot use a tensor_env")
        return self


class PPOSettings(ActorCriticSettings):
    epochs: Annotated[int, Field(ge=1, le=100)] = 10
    """Passes over each rollout."""
    minibatches: Annotated[int, Field(ge=1, le=1024)] = 8
    """Gradient steps in each pass."""
    clip: Annotated[float, Field(gt=0, le=10)] = 0.2
    """An update gains nothing by changing an action's probability by more than this share."""
    target_kl: Annotated[float, Field(ge=0, le=10)] = 0
    """Lower the actor's learning rate while an update's KL divergence is above this. 0 never does."""
    sequence_steps: Annotated[int, Field(ge=1, le=4096)] = 32
    """With memory: how many steps a gradient passes back through. It must divide rollout_steps."""
    final_entropy_bonus: Annotated[float, Field(ge=0, le=1000)] | None = None
    """Move entropy_bonus to this in a straight line over the run."""
    anchor_weight: Annotated[float, Field(ge=0, le=1000)] = 0
    """The weight of the KL divergence from a slowly moving copy of the policy, which keeps self-play from cycling."""
    anchor_rate: Rate = 0.01
    """How far that copy moves towards the policy in each update."""
    self_play: bool = False
    """For a game with opposed sides: play all of them. Then --others is only what progress is measured against."""
    pool_share: Share = 0.1
    """With self_play: the share of games against an earlier policy of the run, rather than the current one."""

    @classmethod
    def for_budget(cls, budget: int) -> dict[str, Any]:
        """The defaults would make under 25 updates in a short run, and its critic could not learn to see as far."""
        if budget > _SHORT_RUN:
            return {}
        rates = {"learning_rate": 0.002, "critic_learning_rate": 0.005}
        return {"rollout_steps": 32, "minibatches": 4, "discount": 0.97} | rates

    def for_size(self) -> dict[str, Any]:
        """So many environments fill an update with a short rollout, and its many steps need fewer passes."""
        return {"rollout_steps": 32, "epochs": 5, "minibatches": 8} if self.envs >= _MANY_ENVS else {}

    def for_long_run(self) -> dict[str, Any]:
        """The noise shrinks with each update. More of it, and fewer updates, keep a long run from settling early."""
        if self.steps < _LONG_RUN:
            return {}
        return {"initial_std": 1, "rollout_steps": 128 * min(4, self.steps // 1_000_000)}

    def for_batch(self, batch: BatchTraits) -> dict[str, Any]:
        """Steps are cheap there, so it takes more of them, and learns less from each."""
        defaults = super().for_batch(batch)
        defaults |= {"rollout_steps": 32 * math.ceil(64 / batch.slots), "epochs": 5, "minibatches": 4, "evaluations": 3}
        defaults["target_kl"] = 0.02
        elements = continuous_size(batch.action_space)
        if elements > 3 and defaults.get("scale_actions", True):  # the noise of many joints adds up
            defaults["initial_std"] = max(0.1, round(0.9 / math.sqrt(elements), 2))
        if not batch.has_pixels:  # convolutions do not bear such rates
            defaults |= {
                "optimizer": "muon",
                "learning_rate": 0.002,
                "critic_learning_rate": 0.002,
                "activation": "elu",
            }
        if batch.on_gpu and batch.slots >= _MANY_ENVS:
            defaults["hidden"] = (256, 128)
        return defaults

    @property
    def seating(self) -> Seating:
        return super().seating.model_copy(update={"self_play": self.self_play})

    @property
    def sequence_length(self) -> int:
        return min(self.sequence_steps, self.rollout_steps) if self.memory else 1

    @model_validator(mode="after")
    def _check_sequences(self) -> Self:
        if self.rollout_steps % self.sequence_length:
            raise ValueError(f"sequence_steps is {self.sequence_steps}, which must divide rollout_steps")
        return self


def set_defaults(settings: type[NetworkSettings], **defaults: Any) -> None:
    """Declaring a shared setting again would repeat its limits and its help."""
    for name, default in defaults.items():
        settings.model_fields[name].default = default
    settings.model_rebuild(force=True)


set_defaults(
    PPOSettings,
    steps=1_000_000,
    rollout_steps=128,
    activation="tanh",
    learning_rate=0.0007,
    critic_learning_rate=0.001,
    gae_lambda=0.95,
    entropy_bonus=0.001,
    initial_std=0.5,
    evaluations=10,
    eval_episodes=16,
)
