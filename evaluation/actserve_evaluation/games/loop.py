"""The one loop over games. It plays many side by side, so that one batch decides for all agents that are to act."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from actserve_evaluation.environments.instance import EnvFailed, TimeStep
from actserve_evaluation.environments.user_code import running_user_code
from actserve_evaluation.episodes import Actor, Batch, OneAtATime, Outcome, Step, add_numbers, row_of
from actserve_evaluation.games.adapters import Game, Turns
from actserve_evaluation.games.pool import GamePool
from actserve_policy.errors import InvalidInput
from actserve_policy.noise import splitmix64
from actserve_policy.spaces import Space, stack


@dataclass(frozen=True, eq=False)
class Role:
    """An actor with the observations that it takes. It may play any number of seats."""

    act: Actor
    space: Space
    masked: bool = True
    """Whether it gets masks, if there are any."""
    record: int = 0
    """How many steps of each of its episodes are kept."""


class Lineup(NamedTuple):
    """A game to be played."""

    seed: int
    roles: Sequence[Role]
    """For each seat."""


@dataclass(slots=True)
class AgentOutcome(Outcome):
    """One agent's episode, from joining to leaving. Its seed follows from the game's."""

    seat: int = 0
    rewards: list[float] = field(default_factory=list)
    """What followed each action, up to its next turn. Only `total` has what came before its first."""


@dataclass(slots=True)
class GameOutcome:
    lineup: Lineup
    length: int = 0
    """Where agents take turns, each turn is a step."""
    episodes: list[AgentOutcome] = field(default_factory=list)

    def total(self, seats: Sequence[int]) -> float:
        return sum(episode.total for episode in self.episodes if episode.seat in seats)


class _Table:
    """A game that is being played."""

    def __init__(self, slot: int, game: Game, lineup: Lineup) -> None:
        self.slot = slot
        self.game = game
        self.outcome = GameOutcome(lineup)
        self.episodes: dict[int, AgentOutcome] = {}
        """The open ones, by seat."""
        self.acting: dict[int, TimeStep] = {}
        self.actions: dict[int, Any] = {}
        self._take(game.reset(lineup.seed))
        if not self.acting:
            raise InvalidInput(f"{game.name} has no agent that is to act after a reset")

    def step(self, limit: int) -> None:
        self.outcome.length += 1
        self._take(self.game.step(self.actions))
        self.actions = {}
        if self.acting and self.outcome.length >= limit:
            for seat, turn in self.acting.items():
                self._leave(self.episodes[seat], turn)
            self._take(self.game.waiting())
        if not self.acting:  # any that remain have left without a last turn
            self._take([(seat, TimeStep(None, None, 0.0, True, True)) for seat in self.episodes])

    def _take(self, turns: Turns) -> None:
        self.acting = {}
        for seat, turn in turns:
            episode = self.episodes.get(seat) or self._join(seat)
            episode.total += turn.reward
            if episode.rewards:
                episode.rewards[-1] += turn.reward
            if turn.numbers:
                add_numbers(episode, turn.numbers)
            if turn.ended:
                self._leave(episode, turn)
            else:
                self.acting[seat] = turn

    def _join(self, seat: int) -> AgentOutcome:
        outcome = self.outcome
        seed = splitmix64(splitmix64(outcome.lineup.seed) + len(outcome.episodes)) >> 1
        self.episodes[seat] = AgentOutcome(seed, agent=str(self.game.agents[seat]), seat=seat)
        outcome.episodes.append(self.episodes[seat])
        return self.episodes[seat]

    def _leave(self, episode: AgentOutcome, last: TimeStep) -> None:
        if not math.isfinite(episode.total):
            seed = self.outcome.lineup.seed
            raise EnvFailed(f"the environment gave a reward that is not finite in the game with seed {seed}")
        del self.episodes[episode.seat]
        episode.truncated = not last.terminated
        episode.last_observation = copy.deepcopy(last.observation) if episode.truncated else None
        if episode.steps:
            pairs = zip(episode.steps, episode.rewards, strict=False)
            episode.steps = [step._replace(reward=reward) for step, reward in pairs]


def play_games(pool: GamePool, lineups: Iterable[Lineup], width: int, step_limit: int) -> Iterator[GameOutcome]:
    """Plays each to its end, up to `width` at once, and yields them as they end."""
    upcoming = iter(lineups)
    name = pool.recipe.maker.id
    free = list(reversed(range(width)))
    tables: list[_Table] = []
    while True:
        pool.stop_if_asked()
        with running_user_code(f"the reset of {name}", EnvFailed):
            while free and not (tables and _is_alone(tables[-1])) and (lineup := next(upcoming, None)):
                slot = free.pop()
                tables.append(_Table(slot, pool.game(slot), lineup))
        if not tables:
            return
        asked = defaultdict(list)
        for table in tables:
            for seat in table.acting:
                asked[table.outcome.lineup.roles[seat]].append((table, seat))
        for role, places in asked.items():
            _decide(role, places)
        with running_user_code(f"the step of {name}", EnvFailed):
            for table in tables:
                table.step(step_limit)
        ended = [table for table in tables if not table.acting]
        tables = [table for table in tables if table.acting]
        free += [table.slot for table in ended]
        yield from (table.outcome for table in ended)


def _is_alone(table: _Table) -> bool:
    return any(isinstance(role.act, OneAtATime) for role in table.outcome.lineup.roles)


def _decide(role: Role, places: list[tuple[_Table, int]]) -> None:
    game = places[0][0].game
    turns = [table.acting[seat] for table, seat in places]
    episodes = [table.episodes[seat] for table, seat in places]
    try:
        observations = stack(role.space, [turn.observation for turn in turns])
    except (LookupError, TypeError, ValueError) as error:
        raise InvalidInput(f"{game.name} gave an observation that does not fit its space: {error}") from None
    masks = np.array([turn.mask for turn in turns]) if role.masked and turns[0].mask is not None else None
    batch = Batch(
        observations=observations,
        masks=masks,
        seeds=np.array([episode.seed for episode in episodes], np.uint64),
        steps=np.array([episode.length for episode in episodes], np.uint64),
        slots=np.array([table.slot * len(game.agents) + seat for table, seat in places]),
        rewards=[turn.reward for turn in turns],
    )
    actions = role.act(batch).tolist()
    for row, ((table, seat), episode) in enumerate(zip(places, episodes, strict=True)):
        table.actions[seat] = actions[row]
        if episode.length < role.record:
            mask = None if masks is None else masks[row]
            episode.steps.append(Step(row_of(role.space, observations, row), mask, actions[row], 0.0))
        episode.rewards.append(0.0)
        episode.length += 1
