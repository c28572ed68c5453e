"""A game's agents: which of them a policy plays, and who plays the others."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium

from actserve_evaluation.baselines import RANDOM, is_baseline
from actserve_evaluation.environments.making import EnvMaker
from actserve_evaluation.environments.spaces import entries_beyond, from_gymnasium, unsupported_entries
from actserve_policy.description import WITHHELD, Seating
from actserve_policy.errors import InvalidInput, brief, listed
from actserve_policy.interface import Policy
from actserve_policy.spaces import Space
from actserve_policy.store import parse_reference


@dataclass(frozen=True)
class Seat:
    agent: str
    declared_observations: gymnasium.Space[Any]
    action_space: Space

    @property
    def role(self) -> str:
        """`adversary` for `adversary_2`."""
        return re.sub(r"[_ -]?\d+$", "", self.agent) or self.agent

    def observation_space(self, taken: Space | None = None) -> Space:
        """The entries that a policy has `taken`, or else all that one could."""
        declared = self.declared_observations
        beyond = entries_beyond(declared, taken) if taken else ()
        return from_gymnasium(declared, [*unsupported_entries(declared), *beyond])

    def has_spaces_of(self, other: "Seat") -> bool:
        return self.declared_observations == other.declared_observations and self.action_space == other.action_space


@dataclass(frozen=True)
class Roster:
    seats: tuple[Seat, ...]
    sides: tuple[tuple[int, ...], ...]
    """The seats that the policy plays in a game. If there are several sides, it takes them in turn."""
    others: dict[int, Policy | str]
    """Who plays a seat when the policy does not."""
    seating: Seating
    """As it was asked for, with each version's number."""
    opposed: bool
    """Whether versions are compared by playing each other."""

    @classmethod
    def of(cls, seats: Sequence[Seat], maker: EnvMaker, zero_sum: bool) -> "Roster":
        asked = maker.seating
        everyone = tuple(range(len(seats)))
        if asked.self_play and asked.agents:
            raise InvalidInput("self-play trains every agent, so it does not go with `agents=`")
        chosen = _named(seats, asked.agents, maker.id) if asked.agents else everyone
        _check_alike([seats[seat] for seat in chosen], maker.id)
        opposed = asked.self_play or (zero_sum and not asked.agents and not asked.others)
        takes_sides = opposed or (bool(asked.others) and not asked.agents)
        sides = _sides(seats) if takes_sides else (chosen,)
        left = everyone if takes_sides else tuple(seat for seat in everyone if seat not in chosen)
        if (takes_sides and len(sides) < 2) or (asked.others and not left):
            raise InvalidInput(f"{maker.id} has no agent left for an opponent to play")

        others: dict[int, Policy | str] = dict.fromkeys(left, RANDOM)
        pinned = []
        for entry in sorted(asked.others, key=lambda entry: "=" in entry):  # one for named agents wins
            agents, equals, name = entry.rpartition("=")
            player = name if name == WITHHELD or is_baseline(name) else _version(name, maker)
            places = _named(seats, [agents], maker.id) if equals else left
            if not set(places) <= set(left):
                raise InvalidInput(f"{brief(agents)} is in both `agents=` and `others=`")
            others |= dict.fromkeys(places, player)
            pinned.append(f"{agents}{equals}{label_of(player)}")
        return cls(tuple(seats), sides, others, asked.model_copy(update={"others": tuple(pinned)}), opposed)

    @property
    def own_seat(self) -> Seat:
        """One that the policy plays. They all have the same spaces."""
        return self.seats[self.sides[0][0]]

    def own_observation_space(self, leave_out: Collection[str], taken: Space | None) -> Space:
        declared = self.own_seat.declared_observations
        return from_gymnasium(declared, [*leave_out, *(entries_beyond(declared, taken) if taken else ())])

    def describe(self) -> str:
        names = [listed([self.seats[seat].agent for seat in side]) for side in self.sides]
        rest = listed(list(dict.fromkeys(map(label_of, self.others.values()))))
        own = f"the policy plays {' or '.join(names)}"
        if self.seating.self_play:
            return f"{own} against itself, and is evaluated against {rest}"
        if not self.others:
            return f"{own}, and its score is the sum of their returns"
        return f"{own}, and {rest} the rest"


def label_of(player: Policy | str) -> str:
    return player if isinstance(player, str) else f"{player.info.name}@{player.info.version}"


def _version(reference: str, maker: EnvMaker) -> Policy:
    if reference.endswith(".py"):
        raise InvalidInput(f"{reference} is a file: name the function that chooses an action, as {reference}:NAME")
    if maker.find_policy is None:
        raise InvalidInput(f"there is no store to find {brief(reference)} in: give random, or a rule as FILE.py:NAME")
    return maker.find_policy(*parse_reference(reference))


def _named(seats: Sequence[Seat], names: Iterable[str], game: str) -> tuple[int, ...]:
    """A name is an agent's, or what several have before their numbers."""
    found: set[int] = set()
    for name in names:
        matching = {number for number, seat in enumerate(seats) if name in (seat.agent, seat.role)}
        if not matching:
            raise InvalidInput(f"{game} has no agent {brief(name)}: it has {listed([seat.agent for seat in seats])}")
        found |= matching
    return tuple(sorted(found))


def _sides(seats: Sequence[Seat]) -> tuple[tuple[int, ...], ...]:
    """`red_0` and `red_1` are one side and `blue_0` another. If all have one such name, each is on its own."""
    roles = dict.fromkeys(seat.role for seat in seats)
    if len(roles) == 1:
        return tuple((number,) for number in range(len(seats)))
    return tuple(tuple(number for number, seat in enumerate(seats) if seat.role == role) for role in roles)


def _check_alike(seats: Sequence[Seat], game: str) -> None:
    groups: list[list[Seat]] = []
    for seat in seats:
        if group := next((group for group in groups if group[0].has_spaces_of(seat)), None):
            group.append(seat)
        else:
            groups.append([seat])
    if len(groups) == 1:
        return
    described = [
        f"{listed([seat.agent for seat in group])} (observations: {group[0].observation_space()};"
        f" actions: {group[0].action_space})"
        for group in groups
    ]
    raise InvalidInput(
        f"one policy cannot play agents whose spaces differ, and {game} has these groups: {'; '.join(described)}."
        " Name one group's agents in `agents=`, and who plays the rest in `others=`"
    )
