"""Learning from episodes as they arrive, with each new version made live."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path

from actserve_policy.bundle.manifest import Ending, History
from actserve_policy.decisions.following import Cursor
from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.errors import Unreachable
from actserve_trainer.run.curve import CurveRecorder
from actserve_trainer.run.learner import EndedEpisodes
from actserve_trainer.run.loop import Progress
from actserve_trainer.run.scalars import ScalarLog
from actserve_trainer.run.stopping import StopRequest
from actserve_trainer.traffic.arrivals import Arrivals, Arrived
from actserve_trainer.traffic.followed_policy import FollowedPolicy, FollowerState
from actserve_trainer.traffic.learner_setup import LearnerSetup
from actserve_trainer.traffic.outcome import Learnt
from actserve_trainer.traffic.scores import LEAST_EPISODES, Scores

KEPT_VERSIONS = 10
UNSEEN_SECONDS = 60
"""An episode with memory needs its version, and may have begun this long before the log tells of it."""
_REPORT_SECONDS = 10

logger = logging.getLogger(__name__)


class Following:
    def __init__(self, setup: LearnerSetup, followed: FollowedPolicy, log: DecisionLog) -> None:
        self._setup, self._learner, self._settings = setup, setup.learner, setup.settings
        self._followed = followed
        now = Cursor.now()
        start = self._start = followed.state or FollowerState(began=now.read_until, cursor=now)
        self._arrivals = Arrivals(log, setup.spec, setup.settings, Cursor(*start.cursor))
        self._scores, self._curve = Scores(start.scores, start.steps), CurveRecorder.of(setup.curve)
        self._steps, self._episodes, self._began = start.steps, start.episodes, time.monotonic()
        self._latest: EndedEpisodes | None = None
        self._has_learnt, self._next_release = False, self._began
        self._previous = self._newest_seen = 0
        self._reported = ""
        self._retired_at = dict.fromkeys(start.scores, self._began)

    def run(self, folder: Path, stop: StopRequest, on_progress: Callable[[Progress], None] | None) -> Learnt:
        """TensorBoard logs go to the folder."""
        if self._followed.state:
            logger.info(
                "resuming from %s@%d, after %s steps", self._followed.name, self._followed.live, f"{self._steps:,}"
            )
            if earlier := self._arrivals.earlier(self._learner.steps_remembered, self._start.began):
                self._learner.recall(earlier)
        else:
            self._release_new()
        logger.info("%s@%d is live; waiting for episodes", self._followed.name, self._followed.live)
        reported, reachable = time.monotonic(), True
        with contextlib.closing(ScalarLog(folder, self._steps)) as scalars:
            while (ending := self._ending(stop)) is None:
                try:
                    self._advance(scalars)
                    reachable = True
                except Unreachable as error:
                    if reachable:
                        logger.warning("%s; trying again", error)
                    reachable = False
                if on_progress:
                    on_progress(self._progress())
                if time.monotonic() - reported > _REPORT_SECONDS:
                    reported = time.monotonic()
                    self._report()
                if self._arrivals.follower.caught_up or not reachable:
                    time.sleep(self._arrivals.pause)
        return self._close(ending)

    @property
    def _seconds(self) -> float:
        return self._start.seconds + time.monotonic() - self._began

    @property
    def _share(self) -> float | None:
        """Of the budget, if there is one."""
        budgets = (self._steps, self._settings.steps), (self._seconds, self._settings.max_seconds)
        return max((min(spent / most, 1) for spent, most in budgets if most), default=None)

    def _progress(self) -> Progress:
        best, latest = self._scores.best, self._latest
        recent = None if latest is None else float(latest.returns[-100:].mean())
        return Progress(self._share or 0, self._steps, recent, self._scores.versions[best].mean if best else None)

    def _ending(self, stop: StopRequest) -> Ending | None:
        target, best = self._settings.target_return, self._progress().best_return
        if target is not None and best is not None and best >= target:
            return "target"
        return "budget" if self._share == 1 else "interrupted" if stop.is_set() else None

    def _advance(self, scalars: ScalarLog) -> None:
        self._followed.watch()
        if arrived := self._arrivals.poll(self._followed.live):
            self._learn(arrived)
        if self._has_learnt and self._is_time_to_release():
            self._release_new()
            self._prune()
            scalars.add(
                self._steps, {"return/training": self._progress().training_return} | self._learner.diagnostics()
            )

    def _learn(self, arrived: Arrived) -> None:
        steps = arrived.steps
        self._latest = steps.summary(self._steps)
        self._curve.add(self._latest)
        self._scores.add(steps, arrived.comparable)
        self._steps, self._episodes = self._steps + len(steps), self._episodes + len(steps.ends)
        self._newest_seen = max(self._newest_seen, int(steps.versions.max()))
        self._has_learnt |= self._learner.learn(steps, self._steps, self._share)

    def _is_time_to_release(self) -> bool:
        rested = time.monotonic() >= self._next_release
        # Releases must not outrun the callers, or their episodes would all be too old.
        followed = self._newest_seen >= (self._previous if self._settings.max_lag > 1 else self._followed.live)
        return (
            rested and followed and self._arrivals.follower.caught_up and not self._scores.is_held(self._followed.live)
        )

    def _release_new(self) -> None:
        began = time.process_time()
        bundle = self._setup.bundle(self._steps, self._curve.curve())
        version, previous = self._followed.publish(bundle), self._followed.live
        self._scores.begin(
            version, self._steps * (1 / share - 1) if (share := self._share) and self._steps else math.inf
        )
        self._followed.release(version, self._state(), f"learnt from {self._steps:,} steps of traffic")
        self._has_learnt, self._previous = False, previous
        self._retired_at[previous] = time.monotonic()
        # Every release costs time and stays in the store, so a long run makes them less and less often.
        self._next_release = time.monotonic() + max(2 * (time.process_time() - began), min(self._seconds / 500, 60))

    def _prune(self) -> None:
        since = time.monotonic() - (UNSEEN_SECONDS if self._learner.state_tensors else 0)
        self._retired_at = {version: then for version, then in self._retired_at.items() if then > since}
        kept = {self._scores.best or 0, *sorted(self._scores.versions)[-KEPT_VERSIONS:], *self._retired_at}
        self._scores.forget(self._followed.prune(kept | self._arrivals.follower.versions_in_use.keys()))

    def _state(self, ending: Ending | None = None) -> FollowerState:
        return FollowerState(
            began=self._start.began,
            cursor=self._arrivals.follower.cursor,
            steps=self._steps,
            episodes=self._episodes,
            seconds=self._seconds,
            left_out=self._start.left_out.plus(self._arrivals.left_out),
            scores=self._scores.versions,
            ending=ending,
        )

    def _report(self) -> None:
        _, steps, recent, best = self._progress()
        line = f"{self._followed.name}@{self._followed.live} is live, after {steps:,} steps"
        line += "" if recent is None else f"; latest return {recent:.4g}"
        line += "" if best is None else f", best {best:.4g} by version {self._scores.best}"
        left_out = self._state().left_out
        line += f"; episodes left out: {left_out}" if any(left_out) else ""
        line += "" if steps else f"; {self._arrivals.why_none()}"
        if line != self._reported:
            logger.info("%s", line)
        self._reported = line

    def _close(self, ending: Ending) -> Learnt:
        if arrived := self._arrivals.poll(self._followed.live):  # too late to learn from, but not to count for a score
            self._scores.add(*arrived)
        self._scores.forget(self._scores.versions.keys() - set(self._followed.versions()))
        state, best, newest = self._state(ending), self._scores.best, self._followed.live
        version = best if best and self._settings.keep == "best" else newest
        score = self._scores.versions[version] if self._scores.is_scored(version) else None
        reason = f"mean logged return {score.mean:.5g}" if score else f"fewer than {LEAST_EPISODES} logged episodes"
        self._followed.release(version, state, f"following ended; {reason}")
        return Learnt(
            self._followed.name,
            version,
            state.steps,
            state.episodes,
            state.left_out,
            ending,
            History(training=self._curve.curve()),
            score.mean if score else None,
            score.episodes if score else 0,
            None if self._scores.is_scored(newest) else newest,
        )
