"""Simulated canaries, each looked at again and again while its episodes arrive and finish."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from actserve_evaluation.margins import default_margin
from actserve_evaluation.traffic.trial import CanaryTrial, EpisodeStatus, Period
from actserve_evaluation.traffic.verdict import judge_trial


def normal(rng, loss):
    return rng.normal(0, 1, len(loss)) - loss, np.zeros(len(loss))


def skewed(rng, loss):
    """Rare large wins, which a worse version makes smaller."""
    return rng.lognormal(0, 1.5, len(loss)) * (1 - loss / np.exp(1.5**2 / 2)), np.zeros(len(loss))


def failing(rate, usual, failure):
    """A worse version fails more often. A better one gains in every episode."""

    def draw(rng, loss):
        fails = rng.random(len(loss)) < rate + loss.clip(0) / (usual - failure)
        return np.where(fails, failure, usual) - loss.clip(max=0), np.zeros(len(loss))

    return draw


def long_and_short(rng, loss):
    """A fifth of the episodes take a tenth to a third of the trial, and only in those do the versions differ."""
    long = rng.random(len(loss)) < 0.2
    durations = np.where(long, rng.uniform(0.1, 0.33, len(loss)), rng.uniform(0, 0.002, len(loss)))
    return rng.normal(0, 1, len(loss)) - long * (2 + 5 * loss), durations


@dataclass(frozen=True)
class Traffic:
    """Episodes begin evenly over a time of 1. `draw(rng, loss)` gives returns, lower by `loss`, and durations."""

    draw: Callable
    keys: int = 0
    """Customers, each with a level of return of its own. With 0, every episode has its own key."""
    zipf: float = 0
    percents: tuple = (30,)
    drift: float = 0
    """How much all returns rise from one period to the next."""

    def episodes(self, rng, count, loss):
        starts = np.sort(rng.random(count))
        periods = (starts * len(self.percents)).astype(int)
        keys = np.arange(count)
        if self.keys:
            activity = np.arange(1.0, self.keys + 1) ** -self.zipf
            keys = rng.choice(self.keys, count, p=activity / activity.sum())
        sides = 100 * rng.random(self.keys or count)[keys] < np.array(self.percents)[periods]
        returns, durations = self.draw(rng, loss * sides)
        levels = rng.normal(0, 1, self.keys)[keys] if self.keys else 0
        return 2 * periods + sides, keys.astype(np.uint64), starts, durations, returns + levels + self.drift * periods

    @cached_property
    def _usual_returns(self):
        return self.episodes(np.random.default_rng(1), 400_000, 0)[-1]

    @property
    def margin(self):
        return default_margin(self._usual_returns)

    @property
    def tenth(self):
        """A tenth of a deviation, or 2% of the mean if that is more."""
        return max(0.1 * self._usual_returns.std(), 0.02 * abs(self._usual_returns.mean()))

    def verdicts(self, loss, canaries=300, looks=50, count=4000, seed=0):
        """For each canary, the verdict at each look. The margin is the default one, as estimated at that look."""
        rng = np.random.default_rng(seed)
        periods = [Period(*period) for period in enumerate(self.percents)]
        verdicts = []
        for _ in range(canaries):
            episodes = self.episodes(rng, count, loss)
            for now in np.arange(1, looks + 1) / looks:
                cells, keys, starts, durations, returns = (x[: np.searchsorted(episodes[2], now)] for x in episodes)
                ended = starts + durations <= now
                states = np.where(ended, EpisodeStatus.SCORED, EpisodeStatus.UNFINISHED).astype(np.uint8)
                spans = np.minimum(durations, now - starts)
                patience = durations[ended].max(initial=0)
                trial = CanaryTrial(
                    name="shop",
                    candidate="new",
                    baseline="old",
                    periods=periods,
                    cells=cells,
                    keys=keys,
                    starts=starts,
                    spans=spans,
                    states=states,
                    marks=np.zeros(len(cells), np.uint8),
                    returns=returns,
                    ignored=np.zeros(len(cells)),
                    now=now,
                    patience=patience,
                )
                verdicts.append(judge_trial(trial).verdict)
        return np.reshape(verdicts, (canaries, looks))


TRAFFIC = {
    "normal returns": Traffic(normal),
    "long and short episodes": Traffic(long_and_short),
    "4 episodes to a key": Traffic(normal, keys=1000),
    "20 episodes to a key": Traffic(normal, keys=200),
    "a few keys with most episodes": Traffic(normal, keys=5000, zipf=1),
    "rising share, drifting returns": Traffic(normal, keys=3000, percents=(10, 30, 60), drift=1),
    "rare large wins": Traffic(skewed),
    "500, and 10 in none": Traffic(failing(0, 500, 10)),
    "1, and 0 in one of 200": Traffic(failing(0.005, 1, 0)),
    "10, and -1,000 in one of 200": Traffic(failing(0.005, 10, -1000)),
}


def ever(verdicts, *wanted):
    """The share of canaries that got one of these verdicts at any look."""
    return np.isin(verdicts, wanted).any(axis=1).mean()
