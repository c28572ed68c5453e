"""The training curve, in memory that does not grow with the run."""

import numpy as np

from actserve_policy.bundle.manifest import Curve
from actserve_trainer.run.learner import Arrays, EndedEpisodes

MAX_POINTS = 2048


class CurveRecorder:
    """A point is one episode until there are too many; then neighbours merge, and a point is the mean of 2, 4, ..."""

    def __init__(self) -> None:
        self._steps = np.zeros(MAX_POINTS, np.int64)
        self._sums = np.zeros(MAX_POINTS)
        self._count = 0
        self._width = 1

    @classmethod
    def of(cls, curve: Curve) -> "CurveRecorder":
        """Goes on from a curve, whose points count as one episode each."""
        recorder = cls()
        recorder.add(EndedEpisodes(np.array(curve.steps), np.array(curve.returns), np.ones(len(curve.steps))))
        return recorder

    def add(self, episodes: EndedEpisodes) -> None:
        steps = episodes.steps
        returns = episodes.returns
        while len(returns):
            if self._count == MAX_POINTS * self._width:
                half = MAX_POINTS // 2
                self._steps[:half] = self._steps[1::2]
                self._sums[:half] = self._sums[0::2] + self._sums[1::2]
                self._sums[half:] = 0
                self._width *= 2
            taken = min(len(returns), MAX_POINTS * self._width - self._count)
            points = (self._count + np.arange(taken)) // self._width
            # One by one, so that the sums do not depend on where a run paused.
            np.add.at(self._sums, points, np.asarray(returns[:taken], np.float64))
            self._steps[points] = steps[:taken]
            self._count += taken
            steps = steps[taken:]
            returns = returns[taken:]

    def curve(self) -> Curve:
        sizes = np.diff(np.arange(0, self._count, self._width), append=self._count)
        return Curve(steps=self._steps[: len(sizes)].tolist(), returns=(self._sums[: len(sizes)] / sizes).tolist())

    def state(self) -> Arrays:
        return {"steps": self._steps, "sums": self._sums, "counts": np.array([self._count, self._width])}

    def restore(self, state: Arrays) -> None:
        self._steps = state["steps"]
        self._sums = state["sums"]
        self._count, self._width = state["counts"].tolist()
