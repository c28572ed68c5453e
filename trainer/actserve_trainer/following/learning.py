"""What a follower has learnt, and the place in the log that goes with it."""

import time
from collections import deque

import numpy as np

from actserve_policy.bundle import Bundle
from actserve_policy.bundle.manifest import Ending
from actserve_policy.decisions.held_back import joined
from actserve_trainer.following.arrivals import Arrivals, Arrived
from actserve_trainer.following.followed_policy import PLACE
from actserve_trainer.following.scores import Scores
from actserve_trainer.following.state import FollowerState
from actserve_trainer.following.usual_ranges import UsualRanges
from actserve_trainer.run.curve import CurveRecorder
from actserve_trainer.traffic.learner_setup import LearnerSetup
from actserve_trainer.traffic.steps import Steps

_LATEST_EPISODES = 100
_MILESTONE_STEPS = 20_000
_MILESTONES = 20


class Learning:
    def __init__(self, setup: LearnerSetup, arrivals: Arrivals, start: FollowerState) -> None:
        self._setup = setup
        self._arrivals = arrivals
        self._began = time.monotonic() - start.seconds
        self._returns: deque[float] = deque(maxlen=_LATEST_EPISODES)
        self._milestones = deque(start.milestones, _MILESTONES)
        earlier = setup.spec.earlier
        self._ranges = UsualRanges(setup.spec.observation_space, earlier.observation_ranges if earlier else {})
        self.steps = start.steps
        self.episodes = start.episodes
        self.last_episode = start.last_episode
        self.latest: Steps | None = None
        self.curve = CurveRecorder.of(setup.curve)
        self.scores = Scores(start.scores, start.steps)
        self.place = start
        """The state when the weights last included every episode that had arrived. A network waits for a full batch."""

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def share(self) -> float | None:
        """The share of the budget that is spent, or None if there is no budget."""
        settings = self._setup.settings
        budgets = (self.steps, settings.steps), (self.seconds, settings.max_seconds)
        return max((min(spent / most, 1) for spent, most in budgets if most), default=None)

    @property
    def mean_return(self) -> float | None:
        return float(np.mean(self._returns)) if self._returns else None

    def learn(self, arrived: Arrived) -> None:
        steps = arrived.steps
        ended = steps.summary(self.steps)
        self.curve.add(ended)
        self._returns.extend(ended.returns[-_LATEST_EPISODES:])
        self._ranges.add(steps)
        self.scores.add(steps, arrived.comparable)
        self.steps += len(steps)
        self.episodes += len(steps.ends)
        self.last_episode = time.time()
        self.latest = steps
        if self._setup.learner.learn(steps, self.steps, self.share):
            self.place = self.state()

    def state(self) -> FollowerState:
        cursor = self._arrivals.follower.cursor
        if not self._milestones or self.steps >= self._milestones[-1][0] + _MILESTONE_STEPS:
            self._milestones.append((self.steps, cursor.open_since))
        return FollowerState(
            cursor=cursor,
            steps=self.steps,
            episodes=self.episodes,
            seconds=self.seconds,
            last_episode=self.last_episode,
            left_out=self._arrivals.left_out,
            scores=self.scores.versions,
            milestones=list(self._milestones),
            sizes=self._arrivals.screen.sizes,
            masks=self._arrivals.masks,
        )

    def bundle(self, ending: Ending | None) -> Bundle:
        """The policy as it is now, with its place."""
        self.place = self.state() if self.place.steps == self.steps else self.place
        return self._setup.bundle(
            self.place.steps,
            self.curve.curve(),
            ending,
            recorded={PLACE: self.place.model_dump(mode="json")},
            ranges=self._ranges.ranges,
            needs_mask=self._arrivals.masks.needed,
            trained_on=joined(self._setup.trained_on, self._arrivals.rows),
        )
