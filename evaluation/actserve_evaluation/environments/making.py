"""Making the environment that a user names: an id, `module:Id-v0`, `envpool:Id-v0`, `file.py:factory`, or a factory."""

import contextlib
import functools
import importlib
import inspect
import math
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import gymnasium
from gymnasium.envs.registration import find_highest_version, get_env_id, parse_env_id

from actserve_evaluation.environments.batched.kinds import adapter_for
from actserve_evaluation.environments.batched.seeds import spread_seed
from actserve_evaluation.environments.user_code import find_function, importing_from, running_user_code
from actserve_policy.cores import usable_cores
from actserve_policy.description import WITHHELD, EnvSpec, Seating
from actserve_policy.errors import ActserveError, InvalidInput, brief, listed
from actserve_policy.interface import Policy

Env: TypeAlias = gymnasium.Env[Any, Any]
EnvSource: TypeAlias = str | Callable[..., Any]
PolicyFinder: TypeAlias = Callable[[str, int | None], Policy]
"""From a name and a version, or None for the live one."""

DEFAULT_STEP_LIMIT = 10_000
"""For an environment with no limit of its own, where a bad greedy policy would never finish."""

DEFAULT_ENVS = 64
"""For a factory whose `num_envs` has no default."""
_ENV_POOL = "envpool:"

HARMLESS_WRAPPERS = (
    gymnasium.wrappers.TimeLimit,
    gymnasium.wrappers.OrderEnforcing,
    gymnasium.wrappers.PassiveEnvChecker,
)


class MadeBatch(ActserveError):
    """What was to be one environment is a batch of them. Only making it tells, and it may not be made again."""

    env: Any


class MadeGame(InvalidInput):
    """What was to be an environment for one agent has several."""


@dataclass(frozen=True)
class EnvMaker:
    """Makes any number of like environments, each with a step limit."""

    source: EnvSource
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    max_episode_steps: int | None = None
    """Replaces the environment's own limit."""
    leave_out: Sequence[str] = ()
    """Entries of a Dict observation that policies do not get. A nested one is written `outer.inner`."""
    folder: Path | None = field(default=None, compare=False, repr=False)
    """Where a relative path in `source` starts. By default the working directory, which an environment may change."""
    envs: int | None = field(default=None, compare=False)
    """For a factory that takes `num_envs`, unless `kwargs` has that."""
    seed: int = field(default=0, compare=False)
    """For `envpool:`, which is seeded only as it is made."""
    seating: Seating = field(default_factory=Seating)
    """For an environment with several agents."""
    find_policy: PolicyFinder | None = field(default=None, compare=False, repr=False)
    """For the versions that `seating` names."""

    @classmethod
    def from_spec(
        cls, spec: EnvSpec, named: EnvSource | None = None, kwargs: Mapping[str, Any] | None = None
    ) -> "EnvMaker":
        """The environment that a bundle or a server describes, or the one that the user `named` in its place.

        A description alone never causes an import: that would let a bundle run code.
        """
        if named is not None and source_id(named) != spec.id:
            return cls(named, kwargs or {})
        if named is None and ":" in spec.id:
            raise InvalidInput(
                f"the policy's environment is code, {brief(spec.id)}, which only runs if you name it with `env=`"
            )
        kwargs = {**spec.kwargs, **(kwargs or {})}
        if withheld := [key for key, value in kwargs.items() if isinstance(value, str) and value == WITHHELD]:
            raise InvalidInput(
                f"a server does not pass on the arguments of {brief(spec.id)}: give {listed(withheld)} in `env_kwargs=`"
            )
        seating = spec.seating.without_code() if spec.seating else Seating()
        return cls(named or spec.id, kwargs, spec.max_episode_steps, seating=seating)

    @property
    def id(self) -> str:
        return source_id(self.source)

    @property
    def arguments(self) -> dict[str, Any]:
        """Those of `kwargs` that the environment gets."""
        return {key: value for key, value in self.kwargs.items() if key != "max_episode_steps"}

    @property
    def step_limit(self) -> int | None:
        """The one that is asked for."""
        limit = self.kwargs.get("max_episode_steps", self.max_episode_steps)
        if limit is not None and (type(limit) is not int or not 1 <= limit < 2**32):
            raise InvalidInput(f"max_episode_steps is {brief(limit)}, but a whole number from 1 is needed")
        return limit

    def origin(self) -> EnvSource:
        """The factory, once its file is imported, or else the id."""
        if isinstance(self.source, str) and self.source.rpartition(":")[0].endswith(".py"):
            return find_function(self.source, self.folder)
        return self.source

    def takes_envs(self) -> bool:
        return self._default_envs() is not None

    def spec(self, max_episode_steps: int) -> EnvSpec:
        """What a bundle records."""
        kwargs = self.arguments
        for key, value in kwargs.items():
            if not _is_json(value):
                raise InvalidInput(
                    f"the environment's argument {key} is {brief(value)}, which JSON cannot record as it is:"
                    " give it inside a factory instead"
                )
        return EnvSpec(id=self.id, kwargs=kwargs, max_episode_steps=max_episode_steps)

    def __call__(self) -> Env:
        """One environment. Raises `MadeBatch` if it is a batch, or `MadeGame`."""
        env = self.make()
        if _is_game(env):
            env.close()
            raise MadeGame(f"{self.id} has several agents, but this needs an environment for one")
        if adapter_for(env):
            made = MadeBatch(f"{self.id} is a batch of environments, but this needs a single one")
            made.env = env
            raise made
        if not isinstance(env, gymnasium.Env):
            raise InvalidInput(
                f"{self.id} gave {brief(env)}, but a gymnasium.Env is needed, one of PettingZoo's, or a batch of"
                " environments: a gymnasium.vector.VectorEnv, Stable-Baselines3's VecEnv, or one like Isaac Lab's,"
                " with no wrapper for another trainer"
            )
        limit = self.step_limit
        own = step_limit(env)
        if own is None or (limit is not None and limit < own):
            return gymnasium.wrappers.TimeLimit(env, limit or DEFAULT_STEP_LIMIT)
        return env

    def make(self) -> Any:
        """Whatever the source gives."""
        limit = self.step_limit
        kwargs = self.arguments
        if self.envs is not None and self.envs < 1:
            raise InvalidInput(f"envs is {self.envs}, but at least 1 is needed")
        if (default := self._default_envs()) is not None:
            kwargs.setdefault("num_envs", self.envs or default)
        with running_user_code(f"making the environment {self.id}", InvalidInput):
            return self.source(**kwargs) if callable(self.source) else self._named(self.source, limit, kwargs)

    def _default_envs(self) -> int | None:
        """None unless it takes `num_envs`."""
        origin = self.origin()
        if isinstance(origin, str):
            return DEFAULT_ENVS if origin.startswith(_ENV_POOL) else None
        try:
            default = inspect.signature(origin).parameters["num_envs"].default
        except (KeyError, ValueError):  # a built-in function has no signature
            return None
        return default if type(default) is int else DEFAULT_ENVS

    def _named(self, source: str, limit: int | None, kwargs: dict[str, Any]) -> Any:
        """The making is watched for imports too: a factory may import, and so does an id's entry point."""
        if source.startswith(_ENV_POOL):
            return _env_pool(source.removeprefix(_ENV_POOL), limit, self.seed, kwargs)
        place = source.rpartition(":")[0]
        folder = self.folder or Path.cwd()
        if place.endswith(".py"):
            factory = find_function(source, folder)
            file = (folder / place).resolve()
            with importing_from(file.parent, file.name):
                return factory(**kwargs)
        with (
            importing_from(folder, place) if place else contextlib.nullcontext(),
            warnings.catch_warnings(action="ignore", category=DeprecationWarning),
        ):
            if form := _form_of_game(source):
                return sys.modules["pettingzoo"].make(form, source.rpartition(":")[2], **kwargs)
            return gymnasium.make(_registered(source), limit, disable_env_checker=True, **kwargs)


def _is_game(env: Any) -> bool:
    pettingzoo = sys.modules.get("pettingzoo")
    return pettingzoo is not None and isinstance(env, pettingzoo.AECEnv | pettingzoo.ParallelEnv)


def _form_of_game(source: str) -> str | None:
    """For `module:ID`, if PettingZoo's registry has that id once the module is imported."""
    module, _, game_id = source.rpartition(":")
    if not module:
        return None
    importlib.import_module(module)
    pettingzoo = sys.modules.get("pettingzoo")
    namespaces = set()
    for form in "parallel", "aec":
        registry = getattr(pettingzoo, f"{form}_registry", ())
        if game_id in registry:
            return form
        namespaces |= {known.rpartition("/")[0] for known in registry if "/" in known}
    if module == "pettingzoo" or game_id.rpartition("/")[0] in namespaces - _gymnasium_namespaces():
        return "aec"  # its error lists the ids that it has
    return None


def _gymnasium_namespaces() -> set[str | None]:
    return {spec.namespace for spec in gymnasium.registry.values()}


def _env_pool(task: str, limit: int | None, seed: int, kwargs: dict[str, Any]) -> Any:
    # Its own default is a thread for each of the host's cores, whatever a container's quota.
    defaults = {"seed": spread_seed(seed), "num_threads": min(math.ceil(usable_cores()), kwargs["num_envs"])}
    limits = {} if limit is None else {"max_episode_steps": min(limit, 2**31 - 1)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*precision lowered")
        pool = importlib.import_module("envpool").make_gymnasium(task, **(defaults | limits | kwargs))
        _ = pool.observation_space  # made when first read
    return pool


def _is_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_json, value))
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, str | int | None)


def layers(env: Env) -> list[Env]:
    """The wrappers from the outermost inwards, and last the environment itself."""
    return [env, *layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def is_plain_builtin(env: Env) -> bool:
    """Whether this is one of gymnasium's own environments, with no subclass or wrapper that could change the task."""
    *wrappers, inner = map(type, layers(env))
    return all(kind in HARMLESS_WRAPPERS for kind in wrappers) and inner.__module__.startswith("gymnasium.envs.")


def step_limit(env: Env) -> int | None:
    """The tightest `TimeLimit` around an environment."""
    timed = (layer for layer in layers(env) if isinstance(layer, gymnasium.wrappers.TimeLimit))
    return min((layer._max_episode_steps for layer in timed), default=None)


def source_id(source: EnvSource) -> str:
    """What a bundle records. For a factory it is `module:name`, which says where the code was but never imports it."""
    if isinstance(source, str):
        return source
    named = source.func if isinstance(source, functools.partial) else source
    return f"{named.__module__}:{getattr(named, '__qualname__', type(named).__name__)}"


def _registered(source: str) -> str:
    """The id to give gymnasium, once the module that registers it is imported."""
    module, _, env_id = source.rpartition(":")
    if module:
        imported = importlib.import_module(module)
        if env_id not in gymnasium.registry and callable(getattr(imported, env_id, None)):
            raise InvalidInput(f"{env_id} is a function, not a registered id: name it by its file, as file.py:{env_id}")
    elif source.endswith(".py"):
        raise InvalidInput(
            f"{source} is a file: name the function or class that makes the environment, as {source}:NAME"
        )
    if env_id in gymnasium.registry:
        return env_id
    namespace, name, version = parse_env_id(env_id)
    newest = find_highest_version(namespace, name)
    if version is not None and newest is not None and version < newest:
        raise InvalidInput(f"gymnasium has retired {env_id}; use {get_env_id(namespace, name, newest)}")
    return env_id
