"""Simulated canaries of a service whose rewards are rare, late or revised, judged from their decisions and rewards."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from actserve_evaluation.comparison import PASSING
from actserve_evaluation.traffic.drawn import DrawnEpisodes
from actserve_evaluation.traffic.trial import Period
from actserve_evaluation.traffic.verdict import judge_trial
from actserve_policy.decisions.episodes import assemble
from actserve_policy.decisions.rows import DECISION, REWARD
from actserve_policy.reward_rules import RewardRules

HOUR = 3600
WEEK = 7 * 24 * HOUR
NO_RULES = RewardRules()
ONLY_SUCCESSES = RewardRules(one_step=True, missing=0, window=HOUR)
ADDED_UP = RewardRules(one_step=True, combine="sum", window=12 * HOUR)


def delays(rng, count, longest):
    return longest * rng.random(count) ** 3


def clicks(rate, report="clicks"):
    """Callers report only "clicks", or each "outcome" once, or "both" a 0 when it is shown and a 1 on a click."""

    def reports(rng, worth):
        everyone = np.arange(len(worth))
        clicked = rng.random(len(worth)) < rate * worth
        if report == "outcome":
            return [(everyone, clicked, delays(rng, len(worth), HOUR))]
        shown = [(everyone, 0, 0.01)] if report == "both" else []
        return [*shown, (everyone[clicked], 1, 1 + delays(rng, clicked.sum(), HOUR - 1))]

    return reports


def sales(rng, worth):
    """The worse version has the higher prices, so each of its sales is worth more."""
    buyers = np.flatnonzero(rng.random(len(worth)) < 0.05 * worth**2)
    return [(buyers, rng.lognormal(3, 1, len(buyers)) / worth[buyers], delays(rng, len(buyers), HOUR))]


def refunds(rng, worth):
    """The worse version sells more, and has more of it sent back."""
    sold = rng.random(len(worth)) < 0.1 / worth
    refunded = np.flatnonzero(sold & (rng.random(len(worth)) > 0.8 * worth**2))
    return [(np.arange(len(worth)), 50.0 * sold, 1), (refunded, -50, 60 + delays(rng, len(refunded), 11 * HOUR))]


def constant(rng, worth):
    return [(np.arange(len(worth)), rng.normal(10_000 * worth, 5), 1)]


@dataclass(frozen=True)
class Shop:
    """`reports(rng, worth)` gives groups of rewards as (decisions, values, delays). `worth` is 1 for the live version.

    The `decisions` come evenly over a week, and half go to the canary.
    """

    reports: Callable
    rules: RewardRules
    """The right ones."""
    decisions: int
    """Enough to show a difference of 10%."""

    def verdicts(self, rng, worth, rules, dead_from=np.inf):
        """The time and verdict of each look. The first is at the first decision, and they come ever more rarely."""
        decisions, rewards = self._log(rng, worth)
        rewards = rewards[rewards["time"] < dead_from * 1e6]
        seen = 1
        while seen < len(decisions):
            now = decisions["time"][seen]
            arrived = rewards[: np.searchsorted(rewards["time"], now)]
            horizon = int(arrived["time"].max(initial=0))
            drawn = DrawnEpisodes([assemble(decisions[:seen], arrived, rules, horizon).episodes])
            cells = np.array([-1, 0, 1], np.int8)
            trial = drawn.trial(
                "shop", (1, 2), [Period(2, 50)], cells, rules=rules, horizon=horizon / 1e6, clock=now / 1e6
            )
            yield now / 1e6, judge_trial(trial).verdict
            seen = max(seen + 1, min(seen * 3 // 2 if seen < 100_000 else seen * 2, len(decisions) - 1))

    def pass_rate(self, worth, rules, canaries=200):
        """The share of canaries that pass at some look, before any look calls them worse."""
        rng = np.random.default_rng(0)
        decided = (
            next((verdict for _, verdict in self.verdicts(rng, worth, rules) if verdict != "inconclusive"), None)
            for _ in range(canaries)
        )
        return np.mean([verdict in PASSING for verdict in decided])

    def passes_with_a_dead_feed(self, dead_from, canaries=200):
        """How many canaries, each 10% better, pass at a look that comes over a window after the last reward."""
        rng = np.random.default_rng(0)
        noticeable = dead_from + (self.rules.window or HOUR) + HOUR
        looks = (self.verdicts(rng, 1.1, self.rules, dead_from) for _ in range(canaries))
        return sum(any(now > noticeable and verdict in PASSING for now, verdict in own) for own in looks)

    def _log(self, rng, worth):
        sides = rng.random(self.decisions) < 0.5
        decisions = np.zeros(self.decisions, DECISION)
        decisions["episode"] = np.arange(self.decisions, dtype=np.uint64) * np.uint64(2**32 + 1)
        decisions["key"] = decisions["episode"]
        decisions["time"] = np.linspace(1, WEEK, self.decisions) * 1e6
        decisions["version"] = 1 + sides
        decisions["label"] = 1 + sides
        groups = []
        for indices, values, seconds in self.reports(rng, np.where(sides, worth, 1.0)):
            group = np.zeros(len(indices), REWARD)
            group["episode"] = decisions["episode"][indices]
            group["time"] = decisions["time"][indices] + np.multiply(seconds, 1e6)
            group["reward"] = values
            group["terminated"] = True
            groups.append(group)
        rewards = np.concatenate(groups)
        return decisions, rewards.take(np.argsort(rewards["time"], kind="stable"))


SHOPS = {
    "clicks at 30%": Shop(clicks(0.3), ONLY_SUCCESSES, 25_000),
    "clicks at 2%": Shop(clicks(0.02), ONLY_SUCCESSES, 400_000),
    "clicks at 0.2%": Shop(clicks(0.002), ONLY_SUCCESSES, 4_000_000),
    "clicks at 30%, with each outcome reported": Shop(clicks(0.3, "outcome"), NO_RULES, 25_000),
    "clicks at 2%, with each outcome reported": Shop(clicks(0.02, "outcome"), NO_RULES, 400_000),
    "clicks at 5%, after a 0 when shown": Shop(clicks(0.05, "both"), ADDED_UP, 200_000),
    "log-normal sales": Shop(sales, ONLY_SUCCESSES, 450_000),
    "refunds": Shop(refunds, ADDED_UP, 110_000),
    "10,000 ± 5": Shop(constant, NO_RULES, 2000),
}
