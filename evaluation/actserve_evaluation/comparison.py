"""Whether a candidate is better than a baseline, from episodes that both play."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from actserve_evaluation.baselines import baseline_actor
from actserve_evaluation.environments.checking import CheckedEnv, check
from actserve_evaluation.environments.instance import EnvFacts, EnvRecipe
from actserve_evaluation.episodes import Actor, Batch, OneAtATime, Player, actor_of
from actserve_evaluation.games.matches import Match, Tally
from actserve_evaluation.games.player import GamePlayer, player_for
from actserve_evaluation.games.roster import label_of
from actserve_evaluation.margins import Margin, check_margin, margin_in_returns
from actserve_evaluation.scoring import seed_range
from actserve_evaluation.statistics import Interval, difference_interval, unseen_rate
from actserve_evaluation.tasks import Variant, check_fit
from actserve_policy.description import Seating
from actserve_policy.errors import InvalidInput
from actserve_policy.interface import Policy
from actserve_policy.spaces import Array, Space

Verdict: TypeAlias = Literal["better", "within margin", "worse", "inconclusive"]
PASSING: tuple[Verdict, ...] = "better", "within margin"

Side: TypeAlias = Policy | str
"""A policy, `random`, or a rule as `file.py:function`."""

FIRST_ROUND = 200
MOST_EPISODES = 20_000
_CLEARANCE = 0.1
"""To be "better", the interval's low end must pass 0 by this share of its distance from the estimate. The interval is
approximate and is looked at several times, and this keeps false wins under 2.5%.
"""
_SEEDS_WITH_A_PREDECESSOR = 1000
_FEWEST_ALIKE = 6
"""Equal policies give this many differences of the same sign in a row less than 2.5% of the time."""


@dataclass(frozen=True)
class Comparison:
    candidate: str
    baseline: str
    episodes: int
    candidate_mean: float
    baseline_mean: float
    difference: float
    """The mean of candidate minus baseline."""
    interval: Interval
    margin: float
    """How much worse the candidate may be and still pass."""
    margin_given: bool
    """False for the default margin, which does not pass a candidate that is shown to be worse."""
    verdict: Verdict
    paired: bool
    """False if the environment ignores seeds, so that the two sides played different episodes."""
    unseen_failure_rate: float
    """A failure that is rarer than this share of episodes may not have shown."""
    conditions: dict[str, Any] = field(default_factory=dict)
    """Where the returns came from, in enough detail to get them again."""
    games: Tally | None = None
    """The candidate's, if the two played each other. Then an episode is one game from each side."""
    predecessors: "tuple[Comparison, ...]" = ()
    """How the two did against each version that was live before the baseline. A loss there makes the verdict worse."""

    @property
    def passed(self) -> bool:
        return self.verdict in PASSING

    @property
    def settled(self) -> bool:
        """Whether to stop playing: the interval is only one margin wide, or would decide even at twice its width.

        Stopping at the first interval that passes would give a worse candidate many tries.
        """
        low, high = self.interval
        doubled = Interval(2 * low - self.difference, 2 * high - self.difference)
        clearly_worse = verdict_by_margin(doubled, self.margin, self.margin_given) == "worse"
        return high - low <= self.margin or doubled.low > 0 or clearly_worse


@dataclass(frozen=True)
class Terms:
    """How a comparison is played and judged."""

    variant: Variant = field(default_factory=Variant)
    margin: Margin = None
    episodes: int | None = None
    """By default as many as settle it."""
    seed: int = 0
    sample: bool | None = None
    """By default as each policy asks, or in a match as the game needs."""
    concurrency: int | None = None
    """The most instances that are open at once."""

    def __post_init__(self) -> None:
        check_margin(self.margin)
        if self.episodes is not None and self.episodes < 2:
            raise InvalidInput(f"episodes is {self.episodes}, but a comparison needs at least 2")
        seed_range(self.seed, self.episodes or MOST_EPISODES)


def verdict_by_margin(interval: Interval, margin: float, given: bool) -> Verdict:
    """For a candidate that is not shown to be better. The default margin allows for noise, never for a clear loss."""
    if interval.high < (-margin if given else 0):
        return "worse"
    return "within margin" if interval.low >= -margin else "inconclusive"


def judge(
    labels: tuple[str, str], candidate: Array, baseline: Array, margin: Margin = None, paired: bool = True
) -> Comparison:
    """The verdict on as many returns of each side, which are `paired` if they come from the same episodes.

    Each may be a row of returns, as from each side of a game. Their mean counts as one.
    """
    episodes = len(candidate)
    single_returns = baseline.ravel()
    if candidate.ndim > 1:
        candidate = candidate.mean(axis=1)
        baseline = baseline.mean(axis=1)
    interval = difference_interval(candidate, baseline, paired)
    if interval is None:
        raise InvalidInput(f"a comparison needs at least 2 seeds, but has {episodes}")
    difference = float((candidate - baseline).mean())
    allowed = margin_in_returns(margin, single_returns)
    clearly_above_0 = interval.low > _CLEARANCE * (difference - interval.low)
    better = clearly_above_0 and (interval.low < interval.high or episodes >= _FEWEST_ALIKE)
    return Comparison(
        candidate=labels[0],
        baseline=labels[1],
        episodes=episodes,
        candidate_mean=float(candidate.mean()),
        baseline_mean=float(baseline.mean()),
        difference=difference,
        interval=interval,
        margin=allowed,
        margin_given=margin is not None,
        verdict="better" if better else verdict_by_margin(interval, allowed, margin is not None),
        paired=paired,
        unseen_failure_rate=unseen_rate(episodes),
    )


def play_rounds(
    labels: tuple[str, str], play: Callable[[range], Array], terms: Terms, paired: bool = True
) -> Comparison:
    """Plays in rounds, each adding half as many seeds again, until the comparison is settled.

    `play` gives the returns of some seeds, with a row for each side.
    """
    seeds = seed_range(terms.seed, terms.episodes or MOST_EPISODES)
    returns = play(seeds[: terms.episodes or FIRST_ROUND])
    while True:
        comparison = judge(labels, returns[0], returns[1], terms.margin, paired)
        played = comparison.episodes
        if comparison.settled or played == len(seeds):
            return comparison
        returns = np.hstack([returns, play(seeds[played : played * 3 // 2])])


def compare(
    candidate: Side,
    baseline: Side,
    terms: Terms | None = None,
    on_progress: Callable[[int, int], object] = lambda *_: None,
    predecessors: Iterable[Policy] = (),
) -> Comparison:
    """Plays both on one environment: the baseline's, so that a candidate cannot win by having an easier one.

    `on_progress` gets the number of episodes that are finished, and of those planned so far. In a game with opposed
    sides the two play each other, and then both play the baseline's `predecessors`.
    """
    terms = terms or Terms()
    infos = [side.info for side in (baseline, candidate) if not isinstance(side, str)]
    masks = len(infos) < 2 or any(info.needs_mask for info in infos)
    maker = replace(terms.variant.maker(*infos), seed=terms.seed)
    if maker.seating.self_play and not terms.variant.others:  # its recorded opponents have no part in a match
        maker = replace(maker, seating=Seating(self_play=True))
    checked = check(EnvRecipe(maker, masks, infos[0].observation_space if infos else None), terms.concurrency)
    if checked.game and checked.game.roster.opposed and not terms.variant.others:
        return _head_to_head(candidate, baseline, checked, terms, on_progress, predecessors)
    paired = checked.batch.repeats if checked.batch else checked.seeded
    actors = [_actor(side, checked.facts, terms.sample) for side in (candidate, baseline)]
    with player_for(checked) as player:

        def play(seeds: range) -> Array:
            returns = np.empty((2, len(seeds)))
            finished = 2 * (seeds.start - terms.seed)
            planned = 2 * (seeds.stop - terms.seed)
            for side, seed, total in _both_sides(player, actors, seeds, paired):
                returns[side, seeds.index(seed)] = total
                on_progress(finished := finished + 1, planned)
            return returns

        comparison = play_rounds((label_of(candidate), label_of(baseline)), play, terms, paired)
        player.warn_of_default_limit(2 * comparison.episodes)
    sample = any(info.sample for info in infos) if terms.sample is None else terms.sample
    conditions = _conditions(checked, terms.seed, sample)
    if checked.game:
        conditions |= checked.game.roster.seating.model_dump(mode="json", include={"agents", "others"})
    return replace(comparison, conditions=conditions)


def _head_to_head(
    candidate: Side,
    baseline: Side,
    checked: CheckedEnv,
    terms: Terms,
    on_progress: Callable[[int, int], object],
    predecessors: Iterable[Policy],
) -> Comparison:
    """A can beat B, which beat C, and yet lose to C. So beating the baseline is not enough."""
    assert checked.game
    sample = checked.game.needs_sampling if terms.sample is None else terms.sample
    labels = label_of(candidate), label_of(baseline)
    with GamePlayer(checked) as player:

        def match(first: Side, second: Side) -> Match:
            seat = player.roster.own_seat
            return Match(player, player.role_of(first, seat, sample), player.role_of(second, seat, sample), on_progress)

        duel = match(candidate, baseline)
        comparison = play_rounds(labels, duel.play, terms)
        seeds = seed_range(terms.seed, terms.episodes or _SEEDS_WITH_A_PREDECESSOR)
        earlier = []
        for predecessor in predecessors if comparison.passed else ():
            own, theirs = (match(side, predecessor).play(seeds)[0] for side in (candidate, baseline))
            earlier.append(
                replace(judge(labels, own, theirs, terms.margin), conditions={"against": label_of(predecessor)})
            )
    return replace(
        comparison,
        verdict="worse" if any(other.verdict == "worse" for other in earlier) else comparison.verdict,
        conditions=_conditions(checked, terms.seed, sample),
        games=duel.tally,
        predecessors=tuple(earlier),
    )


def _conditions(checked: CheckedEnv, seed: int, sample: bool) -> dict[str, Any]:
    env = checked.spec
    where = {"env": env.id, "env_kwargs": env.kwargs, "max_episode_steps": env.max_episode_steps}
    return where | {"seed": seed, "sample": sample}


def _both_sides(
    player: Player, actors: Sequence[Actor], seeds: range, paired: bool
) -> Iterator[tuple[int, int, float]]:
    """The side, the seed and the return of each episode."""
    if player.env.batch and not paired and not any(isinstance(actor, OneAtATime) for actor in actors):
        # In the same waves, so that no drift in the simulator, such as a curriculum's, favours one side.
        doubled = range(2 * seeds.start % 2**63, 2 * seeds.start % 2**63 + 2 * len(seeds))
        for outcome in player.play(_by_parity(actors, player.env.facts.observation_space), doubled):
            yield outcome.seed % 2, seeds[doubled.index(outcome.seed) // 2], outcome.total
        return
    for side, share in [(0, seeds), (1, seeds)] if paired else _alternating(seeds):
        for outcome in player.play(actors[side], share):
            yield side, outcome.seed, outcome.total


def _by_parity(actors: Sequence[Actor], space: Space) -> Actor:
    """The first plays the episodes with even seeds, and the second the others."""

    def act(batch: Batch) -> Array:
        sides = [np.flatnonzero(batch.seeds % 2 == side) for side in (0, 1)]
        actions = [actor(batch.rows(space, rows)) for actor, rows in zip(actors, sides, strict=True) if len(rows)]
        in_order: Array = np.concatenate(actions)[np.concatenate(sides).argsort()]
        return in_order

    return act


def _alternating(seeds: range) -> Iterator[tuple[int, Sequence[int]]]:
    """An episode for each side, in random order, so that no drift or cycle in the environment favours one."""
    rng = random.Random(seeds.start)
    for seed in seeds:
        for side in rng.sample((0, 1), 2):
            yield side, [seed]


def _actor(side: Side, env: EnvFacts, sample: bool | None) -> Actor:
    if isinstance(side, str):
        return baseline_actor(side, env.observation_space, env.action_space, env.declared_actions)
    try:
        check_fit(side.info, env)
    except InvalidInput as error:
        raise InvalidInput(f"{label_of(side)}: {error}") from None
    return actor_of(side, sample=sample)
