"""The settings that every algorithm has. One class is the settings, the flags, the file's keys and the help."""

from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from actserve_evaluation.environments.making import EnvMaker, EnvSource, PolicyFinder
from actserve_policy.bundle.manifest import Manifest
from actserve_policy.description import Seating
from actserve_trainer.envs.seeds import training_seed

Count: TypeAlias = Annotated[int, Field(ge=1, lt=2**62)]
Share: TypeAlias = Annotated[float, Field(ge=0, le=1)]


def _one_or_more(value: Any) -> Any:
    return (value,) if isinstance(value, str) else value


Entries: TypeAlias = Annotated[tuple[str, ...], BeforeValidator(_one_or_more)]

OPERATING = {"checkpoint_seconds", "concurrency", "helpers"}
"""The settings that a resumed run may change."""
FOLLOW = "follow"
"""A version that was learnt from a log records this among its settings: true if by a follower."""


class RunSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)
    BUDGET: ClassVar[str]
    """The setting that says how long a run is."""
    AS_FIRST_RELEASED: ClassVar[dict[str, Any]] = {}
    """For settings that 0.1.0 did not have: the value that behaves as it did, where that is not the default."""
    SIMULATOR_ONLY: ClassVar[set[str]] = {
        *("env_kwargs", "masks", "leave_out", "critic_only", "tensor_env", "compile", "precision", "helpers"),
        *("evaluations", "eval_episodes", "score_episodes", "checkpoint_seconds"),
        *("agents", "others", "self_play", "pool_share"),
    }
    """The settings that have no use on a log."""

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
    leave_out: Entries = ()
    """Entries of a Dict observation that the policy does without, such as text. A nested one is outer.inner."""
    agents: Entries = ()
    """With several agents: those to train, by name or as adversary for adversary_0 and so on. Default: all."""
    others: Entries = ()
    """Who plays the rest: random, a rule as FILE.py:NAME, or NAME[@VERSION]. For some agents only, AGENTS=WHO."""
    concurrency: Annotated[int, Field(ge=1, le=4096)] | None = None
    """The most instances of the environment that are open at once. Default: chosen by checking it."""
    start_from: str | None = None
    """Start from the policy NAME or NAME@VERSION in the store, rather than from an untrained one."""
    max_seconds: Annotated[float, Field(gt=0, le=1e9)] | None = None
    """Train for this long, with the schedules fitted to it. Steps or episodes then end a run only if you give them."""
    evaluations: Annotated[int, Field(ge=1, le=100_000)] = 40
    """How many times greedy play is evaluated, evenly spread over the run. Unless you give it, fewer in a short run."""
    eval_episodes: Annotated[int, Field(ge=1, le=10_000_000)] = 32
    """Episodes in each evaluation during training. Unless you give it, fewer in a short run."""
    keep: Literal["best", "last"] = "best"
    """Which policy to publish: the best evaluated one, or the last."""
    target_return: float | None = None
    """Stop once an evaluation's mean return reaches this."""
    score_episodes: Annotated[int, Field(ge=1, le=10_000_000)] = 100
    """Episodes for the published score, on seeds that nothing else saw. Unless you give it, fewer in a short run."""
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 30
    """Seconds between checkpoints."""

    @classmethod
    def for_budget(cls, budget: int) -> dict[str, Any]:
        """The settings that replace defaults in a new run of so many steps or episodes."""
        return {}

    @classmethod
    def continuing(cls, manifest: Manifest) -> dict[str, Any]:
        """The settings that replace defaults and presets in a run that goes on from this version."""
        raise NotImplementedError

    @property
    def privileged(self) -> tuple[str, ...]:
        """The entries of an observation that training sees, and the served policy does not."""
        return ()

    @property
    def seating(self) -> Seating:
        return Seating(agents=self.agents, others=self.others)

    def env_maker(self, env: EnvSource, find_policy: PolicyFinder | None = None) -> EnvMaker:
        """Unless `envs` is given, a batch's factory keeps its own default."""
        envs = self.model_dump(include={"envs"}, exclude_unset=True).get("envs")
        seed = training_seed(self.seed, 0)
        return EnvMaker(
            source=env,
            kwargs=self.env_kwargs,
            max_episode_steps=self.max_episode_steps,
            leave_out=self.leave_out,
            envs=envs,
            seed=seed,
            seating=self.seating,
            find_policy=find_policy,
        )
