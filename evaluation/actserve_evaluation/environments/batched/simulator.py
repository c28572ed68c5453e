"""What training and scoring need from a batched simulator. A kind of simulator is one subclass."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import gymnasium
import numpy as np

from actserve_evaluation.environments.batched import arrays
from actserve_evaluation.environments.batched.seeds import spread_seed
from actserve_evaluation.environments.instance import EnvFailed, EnvRecipe
from actserve_evaluation.environments.making import DEFAULT_STEP_LIMIT
from actserve_evaluation.environments.pool import Stopped
from actserve_evaluation.environments.spaces import action_space_from_gymnasium, entries_beyond, from_gymnasium
from actserve_evaluation.environments.user_code import cause_of
from actserve_policy.actions import action_parts
from actserve_policy.errors import ActserveError, InvalidInput, brief
from actserve_policy.masks import flat_mask
from actserve_policy.spaces import MASK_ENTRY, Array, Box, choices, flatten, leaves, mask_size, unflatten


class Shown(NamedTuple):
    """The observations and masks of N slots, in the simulator's own arrays, which its next call may overwrite."""

    observations: list[Any]
    """[N, ...] for each leaf of the space."""
    masks: Any | None
    """[N, actions], not 0 where an action is allowed."""

    def rows(self, slots: Array) -> "Shown":
        """A copy of some slots' rows, in numpy."""
        masks = None if self.masks is None else arrays.rows_of(self.masks, slots).astype(bool)
        return Shown([arrays.rows_of(leaf, slots) for leaf in self.observations], masks)


class Transition(NamedTuple):
    """What a step did in N slots, in the simulator's own arrays."""

    shown: Shown
    rewards: Any
    terminated: Any
    truncated: Any
    restarted: bool
    """Whether a slot whose episode ended shows its next one already. If not, its next step only resets it."""
    reached: Shown | None
    """If `restarted`: what the step led to, in the slots that were truncated. None if that is lost."""
    info: Any


class Simulator(ABC):
    """N slots that step together. Only all of them can be reset on request, and they reset as their episodes end."""

    kind: str
    """For a person to read."""
    has_reset_steps = False
    """Whether it may spend a step on resetting a slot, so that a `Transition` is not `restarted`."""
    may_lose_observations = False
    """Whether a `restarted` transition may lack `reached`."""
    steps_chosen_slots: ClassVar[bool] = False
    """Whether `step_slots` leaves the others alone, so that they cost nothing."""
    ignores_seeds: ClassVar[bool] = False
    """Whether it is known to be seeded only as it is made."""

    def __init__(
        self,
        env: Any,
        recipe: EnvRecipe,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        own_limit: int | None,
    ) -> None:
        """The spaces are those of one slot. The simulator itself truncates an episode at `own_limit`."""
        self.env = env
        self.name = recipe.maker.id
        self.size = int(env.num_envs)
        beyond = entries_beyond(observation_space, recipe.taken) if recipe.taken else ()
        self.observation_space = from_gymnasium(observation_space, [*recipe.maker.leave_out, *beyond])
        self.declared_actions = action_space_from_gymnasium(action_space)
        self.action_space = self.declared_actions
        """With the true bounds, where a kind of simulator can tell that its wrappers hide them."""
        self.own_limit = own_limit
        self.step_limit = min(filter(None, [recipe.maker.step_limit, own_limit]), default=DEFAULT_STEP_LIMIT)
        self.masked: bool | None = None if recipe.masks and mask_size(self.action_space) else False
        """The first reset decides."""
        self.failed = False
        self._info_keys = recipe.info_keys
        self._action_dtypes = [leaf.dtype for _, leaf in leaves(self.action_space)]
        self._latest = Shown([], None)

    @property
    def device(self) -> str:
        """Where its observations are, as torch names it. Ask after a reset."""
        return arrays.device_of(self._latest.observations[0])

    def reset(self, seed: int) -> Shown:
        """Begins an episode in every slot."""
        try:
            self._latest = self._reset(spread_seed(seed))
        except BaseException as error:
            raise self._explained("reset", error) from error
        return self._latest

    def reset_for_whole_episodes(self, seed: int) -> Shown:
        """Like `reset`, but with full-length episodes even in a simulator that staggers its first ones."""
        return self.reset(seed)

    def step(self, actions: Sequence[Any]) -> Transition:
        """Takes [N, ...] for each leaf of the action, in numpy or torch. The simulator gets copies of its own kind."""
        try:
            transition = self._step(self._own_actions(actions))
        except BaseException as error:
            raise self._explained("step", error) from error
        self._latest = transition.shown
        return transition

    def step_slots(self, slots: Array, actions: Sequence[Array]) -> Transition:
        """A step with rows for these slots only, in numpy. Its `info` holds the numbers that the recipe asks for."""
        all_actions = self.idle_actions()
        for leaf, chosen in zip(all_actions, actions, strict=True):
            leaf[slots] = chosen
        return self._rows_of(self.step(all_actions), slots)

    def idle_actions(self) -> list[Array]:
        """For slots that nobody plays: the first allowed choice, or the value nearest to 0."""
        masks = None if self._latest.masks is None else arrays.to_numpy(self._latest.masks)
        actions = []
        for _, leaf, columns in action_parts(self.action_space):
            shape = self.size, *leaf.shape
            if isinstance(leaf, Box):
                actions.append(leaf.fitted(np.zeros(shape)))
                continue
            counts, starts = choices(leaf)
            picks = np.zeros((self.size, len(counts)), np.int64)
            if masks is not None:
                for element, allowed in enumerate(np.split(masks[:, columns], np.cumsum(counts)[:-1], axis=1)):
                    picks[:, element] = allowed.argmax(axis=1)
            actions.append((picks + starts).reshape(shape))
        return actions

    @abstractmethod
    def _reset(self, seed: int) -> Shown: ...

    @abstractmethod
    def _step(self, actions: Any) -> Transition: ...

    @abstractmethod
    def _numbers(self, transition: Transition, key: str) -> Array:
        """An entry of the step's `info` for each slot, or NaN. A nested one is written `outer.inner`."""

    def _masks_by_method(self) -> Any:
        """What `action_masks()` gives, if there is such a method."""
        return None

    def _own_actions(self, actions: Sequence[Any]) -> Any:
        example = self._latest.observations[0]
        pairs = zip(actions, self._action_dtypes, strict=True)
        return unflatten(self.action_space, (arrays.like(example, leaf, dtype) for leaf, dtype in pairs))

    def _rows_of(self, transition: Transition, rows: Array) -> Transition:
        return Transition(
            shown=transition.shown.rows(rows),
            rewards=arrays.to_numpy(transition.rewards).ravel()[rows].astype(np.float64),
            terminated=arrays.to_numpy(transition.terminated).ravel()[rows].astype(bool),
            truncated=arrays.to_numpy(transition.truncated).ravel()[rows].astype(bool),
            restarted=transition.restarted,
            reached=transition.reached and transition.reached.rows(rows),
            info={key: self._numbers(transition, key)[rows] for key in self._info_keys},
        )

    def _shown(self, observations: Any, masks: Any) -> Shown:
        """`masks` are those in `info`, if any."""
        parts = self._leaves(observations)
        if self.masked is False:
            return Shown(parts, None)
        if masks is None:
            masks = self._masks_by_method()
        if masks is None and isinstance(observations, Mapping):
            masks = observations.get(MASK_ENTRY)
        if self.masked is None:
            self.masked = masks is not None
        return Shown(parts, self._flat_masks(masks) if self.masked else None)

    def _leaves(self, observations: Any) -> list[Any]:
        try:
            return flatten(self.observation_space, observations)
        except (LookupError, TypeError, ValueError):
            raise InvalidInput(
                f"{self.name} gave the observations {brief(observations)}, but the space of each is"
                f" ({self.observation_space})"
            ) from None

    def _flat_masks(self, masks: Any) -> Any:
        """The masks as [N, actions]. They may come as one array, or as an object for each slot, which may be None."""
        if isinstance(masks, Mapping) and any(f"_{name}" in masks for name in masks):
            masks = [_given_by(slot, masks) for slot in range(self.size)]
        if isinstance(masks, Mapping | tuple):
            return flat_mask(self.action_space, masks, (self.size,), "the masks")
        if hasattr(masks, "reshape") and masks.dtype != object:
            return masks.reshape(len(masks), -1)
        flat = np.zeros((self.size, mask_size(self.action_space)), bool)
        for slot, mask in enumerate(() if masks is None else masks):
            if mask is not None:
                flat[slot] = flat_mask(self.action_space, mask, (), "the mask").ravel()
        return flat

    def _gathered(self, observations: Sequence[Any] | Array, slots: Array, masks: Any) -> Shown:
        """Stacks the observations of these slots. The other rows are 0."""
        parts = [np.zeros((self.size, *leaf.shape), leaf.dtype) for _, leaf in leaves(self.observation_space)]
        for slot in slots.tolist():
            for part, value in zip(parts, self._leaves(observations[slot]), strict=True):
                part[slot] = value
        return Shown(parts, self._flat_masks(masks) if self.masked else None)

    def _refuse_normalizer(self, wrapper: str) -> InvalidInput:
        return InvalidInput(
            f"{self.name} normalises by {wrapper}, whose running statistics a server's callers would not have, and"
            " which would make a score depend on what was played before: take it off. Networks normalise observations"
            " and rewards themselves"
        )

    def _explained(self, method: str, error: BaseException) -> BaseException:
        if isinstance(error, KeyboardInterrupt) and not _came_from_a_worker(error):
            return KeyboardInterrupt()
        self.failed = True
        if isinstance(error, ActserveError | Stopped):
            return type(error)(str(error))
        return EnvFailed(f"the {method} of {self.name} failed with {cause_of(error)}")


def _given_by(slot: int, info: Any) -> Any:
    """One slot's share of a dict that gymnasium has batched. It says in `_key` which slots have given a `key`."""
    if not isinstance(info, Mapping):
        return info[slot]
    return {key: _given_by(slot, value) for key, value in info.items() if f"_{key}" in info and info[f"_{key}"][slot]}


def _came_from_a_worker(error: BaseException) -> bool:
    """Ctrl-C reaches the workers of an AsyncVectorEnv too, which raises theirs again. That is no second Ctrl-C."""
    return traceback.extract_tb(error.__traceback__)[-1].name == "_raise_if_errors"
