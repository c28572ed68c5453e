"""Games as a `Player` plays episodes: an actor takes the policy's seats, and its return is the sum of theirs."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from actserve_evaluation.baselines import baseline_actor
from actserve_evaluation.environments.checking import CheckedEnv
from actserve_evaluation.environments.pool import Pool
from actserve_evaluation.episodes import Actor, InfoTotals, Outcome, Player, actor_of
from actserve_evaluation.games.loop import GameOutcome, Lineup, Role, play_games
from actserve_evaluation.games.pool import GamePool
from actserve_evaluation.games.roster import Seat, label_of
from actserve_evaluation.tasks import check_fit
from actserve_policy.description import WITHHELD
from actserve_policy.errors import InvalidInput
from actserve_policy.interface import Policy


class GamePlayer(Player):
    pool: GamePool

    def __init__(self, env: CheckedEnv, pool: Pool | None = None, width: int | None = None) -> None:
        super().__init__(env, pool, width)
        assert env.game
        self.roster = env.game.roster

    def play(
        self, act: Actor, seeds: Iterable[int], record: int = 0, only: Container[int] | None = None
    ) -> Iterator[Outcome]:
        plain = self.own_role(act)
        recording = replace(plain, record=record) if record else plain
        lineups = (self.lineup(seed, recording if only is None or seed in only else plain) for seed in seeds)
        for game in self.play_lineups(lineups):
            yield _of_side(game, self.side_in(game.lineup.seed))

    def play_lineups(self, lineups: Iterable[Lineup]) -> Iterator[GameOutcome]:
        limit = self.env.facts.step_limit
        for game in play_games(self.pool, lineups, self.width, limit):
            self.steps += sum(episode.length for episode in game.episodes)
            self.cut_off += game.length == limit and any(episode.truncated for episode in game.episodes)
            yield game

    def own_role(self, act: Actor) -> Role:
        """Of an actor for the spaces and masks that the check has found."""
        return Role(act, self._space, self.env.facts.masked)

    def side_in(self, seed: int) -> Sequence[int]:
        """The policy's seats in the game with this seed."""
        return self.roster.sides[seed % len(self.roster.sides)]

    def lineup(self, seed: int, own: Role, opponent: Role | None = None, side: Sequence[int] = ()) -> Lineup:
        """By default the roster says who plays the other seats."""
        side = side or self.side_in(seed)
        seats = range(len(self.roster.seats))
        return Lineup(seed, [own if seat in side else opponent or self._others[seat] for seat in seats])

    def role_of(self, player: Policy | str, seat: Seat, sample: bool | None = None) -> Role:
        """Of a version, a rule or `random`, in any seat with these spaces."""
        if player == WITHHELD:
            raise InvalidInput("a rule plays the policy's other agents, and only runs if you name it with `others=`")
        if isinstance(player, str):
            space = seat.observation_space()
            return Role(baseline_actor(player, space, seat.action_space), space)
        space = seat.observation_space(player.info.observation_space)
        try:
            check_fit(player.info, replace(self.env.facts, observation_space=space, action_space=seat.action_space))
        except InvalidInput as error:
            raise InvalidInput(f"{label_of(player)} cannot play {seat.agent}: {error}") from None
        return Role(actor_of(player, sample=sample), space)

    @cached_property
    def _others(self) -> dict[int, Role]:
        """Seats share a role where they can, so that one batch decides for them."""
        seats = self.roster.seats
        players = self.roster.others
        roles: dict[int, Role] = {}
        for seat, player in players.items():
            alike = (
                roles[other] for other in roles if players[other] == player and seats[other].has_spaces_of(seats[seat])
            )
            roles[seat] = next(alike, None) or self.role_of(player, seats[seat])
        return roles


def player_for(env: CheckedEnv, pool: Pool | None = None, width: int | None = None) -> Player:
    """For an environment of any kind."""
    return (GamePlayer if env.game else Player)(env, pool, width)


def _of_side(game: GameOutcome, side: Sequence[int]) -> Outcome:
    own = [episode for episode in game.episodes if episode.seat in side]
    outcome = Outcome(
        seed=game.lineup.seed,
        total=game.total(side),
        length=game.length,
        truncated=any(episode.truncated for episode in game.episodes),
        steps=own[0].steps if len(own) == 1 else [],
        agents=[episode for episode in own if episode.length],
    )
    for episode in own:
        for key, numbers in episode.numbers.items():
            known = outcome.numbers.get(key, InfoTotals())
            outcome.numbers[key] = InfoTotals(known.count + numbers.count, known.total + numbers.total, numbers.last)
    return outcome
