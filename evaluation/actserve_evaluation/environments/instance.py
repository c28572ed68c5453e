"""One open environment, wrapped to enforce gymnasium's API, the step limit and masks, and to explain its errors."""

import itertools
import numbers
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from actserve_evaluation.environments import generators
from actserve_evaluation.environments.bounds import true_action_space
from actserve_evaluation.environments.making import (
    DEFAULT_STEP_LIMIT,
    HARMLESS_WRAPPERS,
    Env,
    EnvMaker,
    is_plain_builtin,
    step_limit,
)
from actserve_evaluation.environments.masks import MaskReader
from actserve_evaluation.environments.names import grid_of, names_of
from actserve_evaluation.environments.normalizers import Normalizers, without_normalizers
from actserve_evaluation.environments.spaces import (
    action_space_from_gymnasium,
    conformer,
    entries_beyond,
    from_gymnasium,
)
from actserve_evaluation.environments.user_code import cause_of, file_of_class, running_user_code
from actserve_policy.actions import unpacked_one
from actserve_policy.errors import ActserveError, InvalidInput, brief
from actserve_policy.spaces import BRANCHES, Array, Discrete, Space

_API = {
    "reset": "reset(self, *, seed=None, options=None) must return (observation, info), where info is a dict",
    "step": "step(self, action) must return (observation, reward, terminated, truncated, info), where info is a dict",
}
# The errors that Python gives when an environment has the API of gym before 0.26.
_OLD_API = re.compile(r"unexpected keyword argument '(seed|options)'|values to unpack \(expected [25]\b")
_MOST_NUMBERS = 64


class EnvFailed(ActserveError):
    """An environment raised an exception, or its worker process died or hung."""


class TimeStep(NamedTuple):
    """What a reset or a step gave. The environment may overwrite the observation in its next call."""

    observation: Any
    mask: Array | None
    reward: float
    terminated: bool
    ended: bool
    """Terminated, or cut off."""
    numbers: dict[str, float] | None = None
    """The entries of `info` that were asked for."""

    @classmethod
    def first(cls, observation: Any, mask: Array | None) -> "TimeStep":
        """What a reset gave."""
        return cls(observation, mask, reward=0.0, terminated=False, ended=False)


@dataclass(frozen=True)
class EnvRecipe:
    """How to open an instance."""

    maker: EnvMaker
    masks: bool = True
    """Whether to read masks, if the environment has any."""
    taken: Space | None = None
    """The observations of the policy that will play. Entries that it does not take are left out."""
    info_keys: tuple[str, ...] = ()
    """Numbers to read from each step's `info`. A nested one is written `outer.inner`."""
    final_info: bool = False
    """Whether to read all the numbers in the `info` of an episode's last step."""
    spaces: tuple[Space, Space] | None = None
    """Of observations and actions, once the check has found them."""
    idle_generators: tuple[str, ...] = ()
    """Generators that neither a seed nor the check's episodes touched. They are seeded for each episode in case one is
    used later: otherwise every instance would draw the same numbers.
    """


@dataclass(frozen=True)
class EnvFacts:
    """What an instance says about itself."""

    observation_space: Space
    action_space: Space
    step_limit: int
    masked: bool
    builtin: str | None
    """The class's name, such as "CartPoleEnv", if this is gymnasium's own with no subclass or wrapper around it."""
    class_file: Path | None
    """Where the class of the environment inside the wrappers is written."""
    normalizers: Normalizers
    action_names: tuple[str, ...]
    observation_names: tuple[str, ...]
    grid: tuple[str, ...]
    frames_per_second: float | None
    """None if it cannot draw itself as an array."""
    step_timeout: float | None
    declared_actions: Space | None = None
    """What its wrappers take, which may lack the true bounds that `action_space` has."""


def _spaces_of(env: Env, recipe: EnvRecipe) -> tuple[Space, Space]:
    beyond = entries_beyond(env.observation_space, recipe.taken) if recipe.taken else ()
    observations = from_gymnasium(env.observation_space, [*recipe.maker.leave_out, *beyond])
    return observations, true_action_space(env)


def _action_maker(space: Space, env: Env) -> Callable[[Any], Any] | None:
    if isinstance(space, BRANCHES):
        return partial(unpacked_one, space)
    dtype = env.action_space.dtype
    return None if isinstance(space, Discrete) else lambda action: np.array(action, dtype)


def _all_numbers(info: Mapping[Any, Any], levels: int = 3) -> Iterator[tuple[str, float]]:
    """The finite numbers in `info`, with nested names written `outer.inner`."""
    for key, value in info.items():
        if isinstance(value, Mapping) and levels > 1:
            yield from ((f"{key}.{name}", number) for name, number in _all_numbers(value, levels - 1))
        elif isinstance(value, int) and value.bit_length() > 64:
            continue
        elif isinstance(value, numbers.Real | np.bool_) and np.isfinite(float(value)):
            yield str(key), float(value)


def entry_of(info: Any, key: str) -> Any:
    """None if there is none. A nested one is written `outer.inner`."""
    for part in [key] if isinstance(info, Mapping) and key in info else key.split("."):
        info = info.get(part) if isinstance(info, Mapping) else None
    return info


class Instance:
    """A pool calls a method with exactly one argument, so those that need none take `_`."""

    def __init__(self, recipe: EnvRecipe) -> None:
        self.name = recipe.maker.id
        self._info_keys = recipe.info_keys
        self._final_info = recipe.final_info
        self._made = recipe.maker()
        try:
            with running_user_code(self.name):
                self._prepare(recipe)
        except BaseException:
            self.close()
            raise

    def _prepare(self, recipe: EnvRecipe) -> None:
        for kind in "observation_space", "action_space":
            if not isinstance(space := getattr(self._made, kind, None), gymnasium.Space):
                raise InvalidInput(f"{self.name} has the {kind} {brief(space)}, but one of gymnasium.spaces is needed")
        self._step_limit = step_limit(self._made) or DEFAULT_STEP_LIMIT
        env, self._normalizers = without_normalizers(self._made)
        # These would unpack what the environment returns before it is checked, and counting steps here is quicker.
        while type(env) in HARMLESS_WRAPPERS:
            assert isinstance(env, gymnasium.Wrapper)
            env = env.env
        self.env = env
        self.observation_space, self.action_space = recipe.spaces or _spaces_of(env, recipe)
        self._conform = conformer(self.observation_space)
        self._as_action = _action_maker(self.action_space, env)
        self._read_mask = MaskReader(self.name, env, self.action_space) if recipe.masks else None
        self._steps_left = 0
        held = generators.find_generators(env) if recipe.idle_generators else {}
        self._idle_generators = [held[path] for path in recipe.idle_generators if path in held]

    def open(self, _: None = None) -> None:
        """Does nothing. A pool opens an instance at its first call."""

    def facts(self, _: None = None) -> EnvFacts:
        """Call it after a reset, which tells whether there are masks."""
        env = self.env
        metadata = self.env.metadata
        timeout = metadata.get("step_timeout")
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise InvalidInput(f"{self.name} has the step_timeout {brief(timeout)}, but seconds above 0 are needed")
        action_names, observation_names = names_of(env)
        can_draw = "rgb_array" in (metadata.get("render_modes") or ())
        return EnvFacts(
            observation_space=self.observation_space,
            action_space=self.action_space,
            step_limit=self._step_limit,
            masked=bool(self._read_mask and self._read_mask.present),
            builtin=type(env.unwrapped).__name__ if is_plain_builtin(env) else None,
            class_file=file_of_class(env.unwrapped),
            normalizers=self._normalizers,
            action_names=action_names,
            observation_names=observation_names,
            grid=grid_of(env),
            frames_per_second=(metadata.get("render_fps") or 10) if can_draw else None,
            step_timeout=timeout,
            declared_actions=action_space_from_gymnasium(env.action_space),
        )

    def reset(self, seed: int) -> TimeStep:
        self._steps_left = self._step_limit
        if self._idle_generators:
            generators.reseed(self._idle_generators, seed)
        try:
            result: Any = self.env.reset(seed=seed)
            if not isinstance(result, tuple | list) or len(result) != 2 or not isinstance(result[1], Mapping):
                raise self._misshapen("reset", result)
            observation, info = result
            mask = self._read_mask(observation, info, "reset") if self._read_mask else None
        except (Exception, SystemExit) as error:
            raise self._explained("reset", error) from error
        return TimeStep.first(self._conformed(observation, "reset") if self._conform else observation, mask)

    def step(self, action: Any) -> TimeStep:
        """Takes the action as a number or nested lists, `packed` if it has parts. The environment gets its own form."""
        self._steps_left -= 1
        try:
            result: Any = self.env.step(action if self._as_action is None else self._as_action(action))
            try:
                observation, reward, terminated, truncated, info = result
                terminated = bool(terminated)
                ended = terminated or bool(truncated) or not self._steps_left
            except (TypeError, ValueError):
                raise self._misshapen("step", result) from None
            if type(info) is not dict and not isinstance(info, Mapping):
                raise self._misshapen("step", result)
            reward = float(reward) if isinstance(reward, float) else self._number(reward, "the reward")
            mask = self._read_mask(observation, info, "step", ended) if self._read_mask and not terminated else None
        except (Exception, SystemExit) as error:
            raise self._explained("step", error) from error
        if self._conform:
            observation = self._conformed(observation, "step", terminated)
        found = self._numbers(info) if self._info_keys else None
        if ended and self._final_info:
            found = dict(itertools.islice(_all_numbers(info), _MOST_NUMBERS))
        return tuple.__new__(TimeStep, (observation, mask, reward, terminated, ended, found))  # skips a Python call

    def generator_states(self, _: None = None) -> dict[str, bytes]:
        return generators.generator_states(self.env)

    def render(self, _: None = None) -> Array:
        with running_user_code(f"the render of {self.name}"):
            return np.array(self.env.render(), np.uint8)

    def close(self, _: None = None) -> None:
        with running_user_code(f"the close of {self.name}"):
            self._made.close()

    def _conformed(self, observation: Any, method: str, terminal: bool = False) -> Any:
        assert self._conform
        try:
            return self._conform(observation)
        except (LookupError, TypeError, ValueError):
            if terminal:  # no policy acts on it, so many environments give just anything
                return None
            raise InvalidInput(
                f"the {method} of {self.name} gave the observation {brief(observation)}, but its space is"
                f" ({self.observation_space})"
            ) from None

    def _number(self, value: Any, what: str) -> float:
        if isinstance(value, int | np.floating | np.integer | numbers.Number) or getattr(value, "shape", None) == ():
            return float(value)
        shape = f", of shape {list(value.shape)}" if hasattr(value, "shape") else ""
        raise InvalidInput(f"the step of {self.name} gave {brief(value)}{shape} as {what}, but one number is needed")

    def _numbers(self, info: Mapping[str, Any]) -> dict[str, float]:
        found = {}
        for key in self._info_keys:
            if (value := entry_of(info, key)) is not None:
                lone = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
                found[key] = self._number(lone, f"{brief(key)} in info")
        return found

    def _misshapen(self, method: str, result: Any) -> InvalidInput:
        count = f"{len(result)} values, " if isinstance(result, tuple) else ""
        return InvalidInput(f"the {method} of {self.name} gave {count}{brief(result)}, but {_API[method]}")

    def _explained(self, method: str, error: BaseException) -> ActserveError:
        if isinstance(error, ActserveError):
            return type(error)(str(error))
        if isinstance(error, TypeError | ValueError) and _OLD_API.search(str(error)):
            return InvalidInput(f"the {method} of {self.name} raised {cause_of(error)}; {_API[method]}")
        return EnvFailed(f"the {method} of {self.name} failed with {cause_of(error)}")
