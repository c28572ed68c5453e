"""Plays a few random games, to find the agents, and whether games repeat from a seed and can be played side by side."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from actserve_evaluation.baselines import random_actor
from actserve_evaluation.environments.checking import CheckedEnv
from actserve_evaluation.environments.examination import Repeatability
from actserve_evaluation.environments.instance import EnvFacts, EnvRecipe, TimeStep
from actserve_evaluation.environments.making import DEFAULT_STEP_LIMIT
from actserve_evaluation.environments.normalizers import Normalizers
from actserve_evaluation.environments.pool import MAX_INSTANCES, PoolLayout
from actserve_evaluation.environments.recordings import FIRST_SEED, Speed
from actserve_evaluation.environments.user_code import file_of_class
from actserve_evaluation.episodes import Batch
from actserve_evaluation.games.loop import GameOutcome, Lineup, Role, play_games
from actserve_evaluation.games.pool import GamePool
from actserve_evaluation.games.roster import Roster, Seat
from actserve_policy.description import Description, output_for
from actserve_policy.errors import ActserveError, InvalidInput
from actserve_policy.inputs import Inputs
from actserve_policy.spaces import Array, Space, flatten, stack, unflatten

_MOST_GAMES = 32
_ENOUGH_STEPS = 500
_LONGEST_GAME = 500
_REPEATED_GAMES = 4
_WIDTH = 128


@dataclass(frozen=True)
class GameFacts:
    kind: str
    roster: Roster
    zero_sum: bool
    """Whether the returns of each game that was tried added up to 0, and were not all 0."""
    needs_sampling: bool
    """Whether greedy play would repeat one game, or could be exploited since the game hides something."""
    steps_per_game: float
    """The actions of all agents, in random play."""
    time_limit: int | None
    """The most actions of one agent, if every episode that was tried was cut off."""

    def notes(self, repeats: Repeatability, most_at_once: int) -> list[str]:
        """What is done differently for it, and why."""
        if not repeats.used:
            advice = ". If its instances share nothing, `concurrency=128` is quicker" if most_at_once == 1 else ""
            return [f"does not repeat a game from its seed, as when reset ignores that{advice}"]
        if repeats.beside is False:
            why = repeats.refusal or "two of them interfere, as when they draw from a global generator"
            return [f"is played with one instance at a time, which is slow: {why}"]
        return []


def examine(recipe: EnvRecipe, concurrency: int | None) -> CheckedEnv:
    maker = recipe.maker
    step_limit = maker.step_limit or DEFAULT_STEP_LIMIT
    with GamePool(recipe, PoolLayout()) as pool:
        began = time.perf_counter()
        game = pool.game(0)
        opening_seconds = time.perf_counter() - began
        pairs = zip(game.agents, game.action_spaces, strict=True)
        seats = [Seat(str(agent), game.env.observation_space(agent), actions) for agent, actions in pairs]
        trials = _Trials(pool, seats, min(step_limit, _LONGEST_GAME))
        repeats = trials.repeatability(concurrency)
        metadata = getattr(game.env, "metadata", {})
        needs_sampling = not (metadata.get("perfect_information") and trials.has_chance())
    zero_sum = _is_zero_sum(trials.games)
    roster = Roster.of(seats, maker, zero_sum)
    space = roster.own_observation_space(maker.leave_out, recipe.taken)
    actions = roster.own_seat.action_space
    example = _example(trials.games, roster, space, maker.id)
    facts = EnvFacts(
        observation_space=space,
        action_space=actions,
        step_limit=step_limit,
        masked=recipe.masks and example.mask is not None,
        builtin=None,
        class_file=file_of_class(game.env.unwrapped),
        normalizers=Normalizers(),
        action_names=tuple(map(str, metadata.get("action_names", ()))),
        observation_names=tuple(map(str, metadata.get("observation_names", ()))),
        grid=(),
        frames_per_second=metadata.get("render_fps", 10) if "rgb_array" in metadata.get("render_modes", ()) else None,
        step_timeout=None,
    )
    # Without a seed to go by, only the user can say that instances are independent.
    can_have_many = repeats.beside or (not repeats.used and concurrency)
    limit = (concurrency or MAX_INSTANCES) if can_have_many else 1
    checked = CheckedEnv(
        recipe=recipe,
        facts=facts,
        layout=PoolLayout(limit=limit),
        in_process=repeats,
        in_workers=None,
        speed=trials.speed,
        opening_seconds=opening_seconds,
        example=example,
        game=GameFacts(
            kind=game.kind,
            roster=roster,
            zero_sum=zero_sum,
            needs_sampling=needs_sampling,
            steps_per_game=trials.steps / len(trials.games),
            time_limit=_time_limit(trials.games),
        ),
    )
    return replace(checked, layout=replace(checked.layout, width=min(concurrency or _WIDTH, checked.widest)))


class _Trials:
    """Making one plays the first games, one after another."""

    def __init__(self, pool: GamePool, seats: Sequence[Seat], step_limit: int) -> None:
        self._pool = pool
        self._step_limit = step_limit
        self._roles = [
            Role(random_actor(seat.action_space), seat.observation_space(), record=step_limit) for seat in seats
        ]
        self.games: list[GameOutcome] = []
        self.steps = 0
        began = time.perf_counter()
        cpu_began = time.process_time()
        while len(self.games) < 2 or (len(self.games) < _MOST_GAMES and self.steps < _ENOUGH_STEPS):
            self.games += self._play([FIRST_SEED + len(self.games)], self._roles)
            self.steps += sum(episode.length for episode in self.games[-1].episodes)
        self.speed = Speed((time.perf_counter() - began) / self.steps, (time.process_time() - cpu_began) / self.steps)

    def repeatability(self, concurrency: int | None) -> Repeatability:
        first = self.games[:_REPEATED_GAMES]
        seeds = [game.lineup.seed for game in first]
        expected = list(map(_course, first))
        used = list(map(_course, self._play(seeds, self._roles))) == expected
        if not used or concurrency == 1:
            return Repeatability(used)
        try:
            beside = list(map(_course, self._play(seeds, self._roles, width=2))) == expected
        except ActserveError as error:
            return Repeatability(used, beside=False, refusal=str(error))
        return Repeatability(used, fresh=beside or None, beside=beside)

    def has_chance(self) -> bool:
        """Whether the same draws of the agents give different games."""

        def unvarying(role: Role) -> Role:
            def act(batch: Batch) -> Array:
                return role.act(batch._replace(seeds=np.zeros_like(batch.seeds)))

            return replace(role, act=act)

        first, *rest = map(_course, self._play(range(_REPEATED_GAMES), list(map(unvarying, self._roles))))
        return any(course != first for course in rest)

    def _play(self, seeds: Sequence[int], roles: Sequence[Role], width: int = 1) -> list[GameOutcome]:
        games = play_games(self._pool, [Lineup(seed, roles) for seed in seeds], width, self._step_limit)
        return sorted(games, key=lambda game: game.lineup.seed)


def _course(game: GameOutcome) -> list[Any]:
    """Equal for games that went alike."""
    course: list[Any] = []
    for episode in game.episodes:
        space = game.lineup.roles[episode.seat].space
        course += [episode.seat, episode.total]
        course += [leaf.tobytes() for step in episode.steps for leaf in flatten(space, step.observation)]
    return course


def _is_zero_sum(games: Sequence[GameOutcome]) -> bool:
    returns = [np.array([episode.total for episode in game.episodes]) for game in games]
    cancel = all(abs(totals.sum()) <= 1e-6 * abs(totals).sum() for totals in returns)
    return cancel and any(totals.any() for totals in returns)


def _time_limit(games: Sequence[GameOutcome]) -> int | None:
    episodes = [episode for game in games for episode in game.episodes]
    return max(episode.length for episode in episodes) if all(episode.truncated for episode in episodes) else None


def _example(games: Sequence[GameOutcome], roster: Roster, space: Space, name: str) -> TimeStep:
    """The first of the policy's observations. All of them are checked as a server would."""
    own = {seat for side in roster.sides for seat in side}
    steps = [step for game in games for episode in game.episodes if episode.seat in own for step in episode.steps]
    if not steps:
        raise InvalidInput(f"{roster.own_seat.agent} never acted in {len(games)} random games of {name}")
    actions = roster.own_seat.action_space
    description = Description.model_construct(observation_space=space, action_space=actions, output=output_for(actions))
    try:
        Inputs("its space", description).observations(stack(space, [step.observation for step in steps]))
    except InvalidInput as error:
        raise InvalidInput(f"{name} gave a wrong observation: {error}") from None
    return TimeStep(unflatten(space, iter(flatten(space, steps[0].observation))), steps[0].mask, 0.0, False, False)
