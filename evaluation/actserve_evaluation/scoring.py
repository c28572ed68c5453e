"""Scoring one version of a policy, or a baseline, on a range of seeds."""

import array
import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from actserve_evaluation.baselines import baseline_actor
from actserve_evaluation.environments.checking import CheckedEnv, check, refuse_ageing
from actserve_evaluation.environments.instance import EnvRecipe
from actserve_evaluation.environments.making import EnvMaker
from actserve_evaluation.episodes import Actor, Batch, OneAtATime, Outcome, actor_of
from actserve_evaluation.games.player import player_for
from actserve_evaluation.measures import Measure
from actserve_evaluation.tasks import check_fit
from actserve_policy.description import PolicyInfo
from actserve_policy.errors import ActserveError, InvalidInput
from actserve_policy.interface import Policy
from actserve_policy.spaces import Array

MAX_EPISODES = 10_000_000
SHOWN_EPISODES = 10
SHORT = 40
"""The first episodes keep their steps, if they are short enough to be read."""

EPISODE = np.dtype([("seed", np.uint64), ("return", np.float64), ("length", np.int64), ("truncated", np.bool_)])


@dataclass(frozen=True)
class Evaluation:
    info: PolicyInfo
    """The policy that played, or the one whose place the `baseline` took."""
    checked: CheckedEnv
    sample: bool
    seeds: range
    """Those that were asked for."""
    episodes: Array
    """An `EPISODE` for each that finished, by seed."""
    call_seconds: Array
    """How long the policy took for each batch."""
    short: dict[int, Outcome] = field(default_factory=dict)
    """By seed, the short ones among the first episodes."""
    measures: dict[str, Array] = field(default_factory=dict)
    """By the name that was asked for, a number from `info` for each episode. NaN where an episode gave none."""
    baseline: str | None = None
    error: ActserveError | None = None
    """What stopped it early. The episodes that had finished by then are biased towards short ones, so there is no
    score.
    """

    @property
    def label(self) -> str:
        return self.baseline or f"{self.info.name}@{self.info.version}"

    @property
    def env(self) -> EnvMaker:
        return self.checked.maker

    @property
    def task(self) -> str:
        """The same for evaluations whose returns can be laid side by side."""
        kwargs = f" with {dict(sorted(self.env.kwargs.items()))}" if self.env.kwargs else ""
        return f"{self.env.id}{kwargs}, for at most {self.checked.facts.step_limit:,} steps"

    @property
    def returns(self) -> Array:
        return self.episodes["return"]

    def ranked(self) -> Array:
        """The episodes from worst to best."""
        return self.episodes[np.argsort(self.returns, kind="stable")]


def seed_range(first: int, episodes: int) -> range:
    if not 1 <= episodes <= MAX_EPISODES:
        raise InvalidInput(f"episodes is {episodes}, but 1 to {MAX_EPISODES:,} fit")
    if not 0 <= first <= 2**64 - episodes:
        raise InvalidInput(f"seed is {first}, but the episodes' seeds must lie from 0 to 2^64 - 1")
    return range(first, first + episodes)


def evaluate(
    policy: Policy,
    env: EnvMaker,
    seeds: range,
    *,
    sample: bool | None = None,
    concurrency: int | None = None,
    measures: Sequence[str] = (),
    baseline: str | None = None,
    render: bool = False,
    record: bool = False,
    on_episode: Callable[[Outcome], object] = lambda _: None,
) -> Evaluation:
    """Checks the environment, and plays an episode for each seed. A failure is raised only if no episode has finished;
    after that it is the result's `error`.

    Args:
        concurrency: The most instances that are open at once.
        measures: Numbers to take from `info`, as `KEY` for their mean over an episode's steps, `KEY:sum` or `KEY:last`.
        baseline: `random`, or a rule as `file.py:name`, to play in the policy's place.
        record: Whether `on_episode` gets every step of each.
    """
    info = policy.info
    asked = {text: Measure.parse(text) for text in measures}
    keys = tuple({measure.key: None for measure in asked.values()})
    sample = info.sample if sample is None else sample
    env = replace(env, seed=seeds.start)
    checked = check(EnvRecipe(env, info.needs_mask or baseline is not None, info.observation_space, keys), concurrency)
    refuse_ageing(env.id, checked.ageing)
    facts = checked.facts
    check_fit(info, facts)
    decide: Actor = actor_of(policy, sample=sample)
    if baseline is not None:
        decide = baseline_actor(baseline, facts.observation_space, facts.action_space, facts.declared_actions)
    episodes = np.zeros(len(seeds), EPISODE)
    call_seconds = array.array("f")
    numbers = {text: np.full(len(seeds), math.nan) for text in asked}
    shown = seeds[:SHOWN_EPISODES]
    short = {}
    failure = None

    def timed(batch: Batch) -> Array:
        start = time.perf_counter()
        actions = decide(batch)
        call_seconds.append(time.perf_counter() - start)
        return actions

    act = OneAtATime(timed) if isinstance(decide, OneAtATime) else timed
    try:
        with player_for(checked, checked.pool(render_mode="human"), 1) if render else player_for(checked) as player:
            outcomes = player.play(act, seeds, sys.maxsize) if record else player.play(act, seeds, SHORT, shown)
            for outcome in outcomes:
                place = seeds.index(outcome.seed)
                episodes[place] = outcome.seed, outcome.total, outcome.length, outcome.truncated
                for text, measure in asked.items():
                    numbers[text][place] = measure.of(outcome)
                if outcome.seed in shown and outcome.length <= SHORT:
                    short[outcome.seed] = outcome
                on_episode(outcome)
            player.warn_of_default_limit(len(seeds))
    except ActserveError as error:
        if not episodes["length"].any():
            raise
        failure = error
    done = episodes["length"] > 0
    numbers = {text: values[done] for text, values in numbers.items()}
    return Evaluation(
        info=info,
        checked=checked,
        sample=sample,
        seeds=seeds,
        episodes=episodes[done],
        call_seconds=np.array(call_seconds),
        short=short,
        measures=numbers,
        baseline=baseline,
        error=failure,
    )
