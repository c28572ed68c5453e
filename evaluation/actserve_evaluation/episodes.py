"""The one episode loop. Training scores with it, and so does evaluation, in process or against a server."""

import logging
import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from actserve_evaluation.environments.ageing import ageing_variables
from actserve_evaluation.environments.checking import CheckedEnv, refuse_ageing
from actserve_evaluation.environments.hosts import Call
from actserve_evaluation.environments.instance import EnvFailed, Instance, TimeStep
from actserve_evaluation.environments.making import DEFAULT_STEP_LIMIT
from actserve_evaluation.environments.pool import Pool
from actserve_evaluation.environments.recordings import Recording
from actserve_policy.actions import packed
from actserve_policy.errors import InvalidInput
from actserve_policy.interface import Policy
from actserve_policy.spaces import Array, Space, flatten, stack, unflatten

State = TypeVar("State")

_KEPT_EPISODES = 16

logger = logging.getLogger(__name__)


class Batch(NamedTuple):
    """The episodes that wait for an action, a row each. Rows move as episodes end, so keep any state by slot."""

    observations: Any
    masks: Array | None
    seeds: Array
    steps: Array
    """0 where the slot starts an episode."""
    slots: Array
    rewards: Sequence[float] | None = None
    """In a game: what has followed each agent's last action."""

    def rows(self, space: Space, rows: Array) -> "Batch":
        """Some of the episodes. `space` is that of the observations."""
        return Batch(
            observations=unflatten(space, (leaf[rows] for leaf in flatten(space, self.observations))),
            masks=None if self.masks is None else self.masks[rows],
            seeds=self.seeds[rows],
            steps=self.steps[rows],
            slots=self.slots[rows],
        )


Actor: TypeAlias = Callable[[Batch], Array]
"""Gives an action for each row. Dict and Tuple actions are `packed`."""


@dataclass(frozen=True)
class OneAtATime:
    """An actor that cannot keep episodes apart, so that each must end before the next one starts."""

    act: Actor

    def __call__(self, batch: Batch) -> Array:
        return self.act(batch)


class SlotStates(Generic[State]):
    """The state of each episode that an actor with memory is playing."""

    def __init__(self, first: State) -> None:
        self._first = first
        self._by_slot: dict[int, State] = {}

    def of(self, batch: Batch) -> list[State]:
        rows = zip(batch.slots.tolist(), batch.steps.tolist(), strict=True)
        return [self._by_slot[slot] if step else self._first for slot, step in rows]

    def keep(self, batch: Batch, states: Iterable[State]) -> None:
        self._by_slot.update(zip(batch.slots.tolist(), states, strict=True))


def actor_of(policy: Policy, *, sample: bool | None = None) -> Actor:
    """Greedy play, or draws whose noise comes from each episode's seed and step. By default, as the policy asks.

    A policy gets masks only if it was trained with them, as that is how it was scored and how it will be called.
    """
    masked = policy.info.needs_mask
    memory = SlotStates(b"") if policy.info.state else None

    sample = policy.info.sample if sample is None else sample

    def act(batch: Batch) -> Array:
        seen = batch.observations
        masks = batch.masks if masked else None
        states = memory.of(batch) if memory else None
        if sample:
            decisions = policy.sample_batch(seen, masks, seeds=batch.seeds, steps=batch.steps, states=states)
        else:
            decisions = policy.predict_batch(seen, masks, states=states)
        if memory:
            memory.keep(batch, decisions.states or ())
        return packed(flatten(policy.info.action_space, decisions.actions))

    return act


class Step(NamedTuple):
    observation: Any
    mask: Array | None
    action: Any
    reward: float


@dataclass(slots=True)
class InfoTotals:
    """One number of `info`, over the steps of an episode that gave it."""

    count: int = 0
    total: float = 0.0
    last: float = math.nan


@dataclass(slots=True)
class Outcome:
    seed: int
    total: float = 0.0
    """The undiscounted return."""
    length: int = 0
    truncated: bool = False
    """Cut off by the step limit, rather than ended by the task."""
    steps: list[Step] = field(default_factory=list)
    """The first `record` steps."""
    last_observation: Any = None
    """What the last step led to, if every step is recorded."""
    numbers: dict[str, InfoTotals] = field(default_factory=dict)
    """By the recipe's `info_keys`."""
    agent: str | None = None
    """Whose it is, in a game."""
    agents: "Sequence[Outcome] | None" = None
    """For a whole game: the episodes of the agents that the actor played."""

    @property
    def episodes(self) -> "Sequence[Outcome]":
        """As the actor saw them."""
        return [self] if self.agents is None else self.agents


@dataclass(slots=True)
class _OpenEpisode:
    slot: int
    outcome: Outcome
    record: int
    now: TimeStep
    actions: list[Any] | None = None
    """Kept if the episode may be played again."""


class Player:
    """Plays episodes side by side in a pool, so that one batch decides a step of each.

    Every seed is played to its end, so short episodes are not over-counted.
    """

    def __init__(self, env: CheckedEnv, pool: Pool | None = None, width: int | None = None) -> None:
        """Without `width`, the number of episodes at once follows the environment's speed.

        Training brings its own `pool`. Otherwise the scores stand alone, so an environment that ages is refused.
        """
        if pool is None:
            refuse_ageing(env.maker.id, env.ageing)
        self.env = env
        self.pool = pool or env.pool()
        self._watches_ageing = pool is None and env.seeded and not env.facts.builtin and not env.speed.slow
        self._watched: set[Actor] = set()
        self._space = env.facts.observation_space
        self.width = min(width, env.widest) if width else env.layout.width
        self.slots_stepped = env.batch.slots if env.batch and not env.batch.steps_chosen_slots else None
        """Set if so many slots step, however few are played."""
        self.steps = 0
        """How many the simulator has taken, with those of idle slots."""
        self.cut_off = 0
        """How many episodes have reached the step limit."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.pool.__exit__(*details)

    def start_workers(self, episodes: int) -> None:
        """A worker imports the environment's file as it starts, and that may be edited in the course of a long job."""
        if self.pool.layout.workers:
            self.pool.run([(slot, Instance.open, None) for slot in self.pool.free_slots(self.width)[:episodes]])

    def play(
        self, act: Actor, seeds: Iterable[int], record: int = 0, only: Container[int] | None = None
    ) -> Iterator[Outcome]:
        """Plays an episode for each seed, and yields them as they end.

        Each keeps its first `record` steps, or `only` those with some seeds do.
        """
        waiting = iter(seeds)
        space = self._space
        step = Instance.step
        slots = self.pool.free_slots(1 if isinstance(act, OneAtATime) else self.width)
        free: Iterable[int] = slots
        to_keep = _KEPT_EPISODES if self._watches_ageing and act not in self._watched else 0
        kept: list[_OpenEpisode] = []
        playing: list[_OpenEpisode] = []
        earlier: Batch | None = None
        while (starts := [(slot, Instance.reset, seed) for slot, seed in zip(free, waiting, strict=False)]) or playing:
            calls: list[Call] = []
            if playing:
                batch = self._batch(playing, earlier)
                actions = act(batch).tolist()
                calls = [(episode.slot, step, action) for episode, action in zip(playing, actions, strict=True)]
                self.steps += self.slots_stepped or len(calls)
            # Resets go with the other slots' steps, so that a slow one keeps no worker idle.
            results: list[TimeStep] = self.pool.run([*calls, *starts])
            going_on = []
            free = []
            for row, (episode, result) in enumerate(zip(playing, results, strict=False)):
                outcome = episode.outcome
                if outcome.length < episode.record:
                    seen = row_of(space, batch.observations, row)
                    outcome.steps.append(Step(seen, episode.now.mask, actions[row], result.reward))
                if episode.actions is not None:
                    episode.actions.append(actions[row])
                outcome.total += result.reward
                outcome.length += 1
                episode.now = result
                if result.numbers:
                    add_numbers(outcome, result.numbers)
                if result.ended:
                    free.append(episode.slot)
                    yield self._ended(episode)
                else:
                    going_on.append(episode)
            for (slot, _, seed), result in zip(starts, results[len(playing) :], strict=True):
                going_on.append(
                    _OpenEpisode(slot, Outcome(seed), record if only is None or seed in only else 0, result)
                )
                if len(kept) < to_keep:
                    going_on[-1].actions = []
                    kept.append(going_on[-1])
            playing = going_on
            earlier = None if free or starts else batch
            if self.pool.in_waves:
                free = () if playing else slots
        if kept:
            self._watched.add(act)
            self._look_for_ageing(max(kept, key=lambda episode: episode.outcome.total))

    def _look_for_ageing(self, best: _OpenEpisode) -> None:
        """A curriculum may count successes, which the check's random actions never had."""
        episode = Recording(best.outcome.seed, best.actions or [])
        refuse_ageing(self.env.maker.id, ageing_variables(self.pool, best.slot, self._space, [episode]))

    def returns(self, act: Actor, seeds: range) -> Array:
        """The episodes' returns, in the order of their seeds."""
        totals = np.empty(len(seeds))
        for outcome in self.play(act, seeds):
            totals[seeds.index(outcome.seed)] = outcome.total
        return totals

    def warn_of_default_limit(self, episodes: int) -> None:
        """If the limit that nobody chose has shortened any of the last so many episodes."""
        if self.cut_off and self.env.facts.step_limit == DEFAULT_STEP_LIMIT:
            share = "every episode" if self.cut_off == episodes else f"{self.cut_off:,} of {episodes:,} episodes"
            logger.warning(
                "the default limit of %s steps cut off %s, so the return leaves out what would have followed."
                " If episodes of %s end by themselves later, give a higher `max_episode_steps=`, which for a"
                " comparison or an evaluation is an entry of `env_kwargs=`",
                *(f"{DEFAULT_STEP_LIMIT:,}", share, self.env.maker.id),
            )

    def _batch(self, playing: list[_OpenEpisode], earlier: Batch | None) -> Batch:
        """`earlier` is the last batch, if it had the same episodes."""
        observations = stacked(self.env, [episode.now.observation for episode in playing])
        masks = np.array([episode.now.mask for episode in playing]) if self.env.facts.masked else None
        if earlier:
            return Batch(observations, masks, earlier.seeds, earlier.steps + np.uint64(1), earlier.slots)
        return Batch(
            observations,
            masks,
            np.array([episode.outcome.seed for episode in playing], np.uint64),
            np.array([episode.outcome.length for episode in playing], np.uint64),
            np.array([episode.slot for episode in playing]),
        )

    def _ended(self, episode: _OpenEpisode) -> Outcome:
        outcome = episode.outcome
        last = episode.now
        if not math.isfinite(outcome.total):
            raise EnvFailed(f"the environment gave a reward that is not finite in the episode with seed {outcome.seed}")
        outcome.truncated = not last.terminated
        self.cut_off += outcome.truncated and outcome.length == self.env.facts.step_limit
        if outcome.length <= episode.record and last.observation is not None:
            outcome.last_observation = row_of(self._space, stacked(self.env, [last.observation]), 0)
        return outcome


def add_numbers(outcome: Outcome, numbers: dict[str, float]) -> None:
    for key, value in numbers.items():
        if math.isfinite(value):  # a rate of nothing is often NaN
            totals = outcome.numbers.setdefault(key, InfoTotals())
            totals.count += 1
            totals.total += value
            totals.last = value


def stacked(env: CheckedEnv, observations: list[Any]) -> Any:
    """A copy of some instances' observations, as one batch."""
    try:
        return stack(env.facts.observation_space, observations)
    except (LookupError, TypeError, ValueError) as error:
        raise InvalidInput(f"{env.maker.id} gave an observation that does not fit its space: {error}") from None


def row_of(space: Space, observations: Any, row: int) -> Any:
    """A copy of one observation in a batch. The environment may have overwritten its own array by now."""
    return unflatten(space, (leaf[row].copy() for leaf in flatten(space, observations)))
