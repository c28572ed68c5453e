"""A follower's loop: read, learn, release. It retries what may recover, and ends at a signal or its budget."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from actserve_policy.bundle.manifest import Ending, History
from actserve_policy.decisions.fit import misfit
from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.errors import BrokenBundle, Incompatible, TooNew, Unreachable
from actserve_policy.reward_rules import RewardRules
from actserve_trainer.following.arrivals import Arrivals
from actserve_trainer.following.followed_policy import FollowedPolicy
from actserve_trainer.following.learning import Learning
from actserve_trainer.following.releasing import Releaser
from actserve_trainer.following.state import FollowerState
from actserve_trainer.following.status import FollowerStatus, exploration
from actserve_trainer.run.learner import Diverged
from actserve_trainer.run.loop import Progress
from actserve_trainer.run.scalars import ScalarLog
from actserve_trainer.run.stopping import StopRequest
from actserve_trainer.traffic.learner_setup import LearnerSetup
from actserve_trainer.traffic.outcome import LeftOut, TrafficResult

UNSEEN_SECONDS = 60
"""How long an episode may run before the log shows it. With memory, its version must not be pruned meanwhile."""
_REFRESH_SECONDS = 1
_REPORT_SECONDS = 10
_SAVE_SECONDS = 600
_LONGEST_PAUSE = 60

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Service:
    """What stays the same when a follower starts over from its last version."""

    followed: FollowedPolicy
    releaser: Releaser
    log: DecisionLog
    folder: Path
    """For TensorBoard logs, and for the temporary files of rows that await their rewards."""
    stop: StopRequest
    on_progress: Callable[[Progress], None] | None
    on_status: Callable[[FollowerStatus], None] | None


class StartOver(Exception):
    """Asks for a new loop, with the last version's weights and this state."""

    def __init__(self, state: FollowerState, diverged: Diverged | None = None) -> None:
        self.state = state
        self.diverged = diverged


class FollowerLoop:
    def __init__(self, service: Service, setup: LearnerSetup, start: FollowerState, saved: int | None) -> None:
        """`saved` is the version that holds the weights at `start`, if any does."""
        self._service = service
        self._store = service.followed.store
        self._name = service.followed.name
        self._releaser = service.releaser
        self._learner = setup.learner
        self._settings = setup.settings
        self._arrivals = Arrivals(service.log, setup, self._rules(), start, service.folder)
        self._learning = Learning(setup, self._arrivals, start)
        self._saved = saved
        self._saved_state = start
        self._saved_at = self._store.manifest(self._name, saved).created.timestamp() if saved else time.time()
        self._released_steps = start.steps
        self._has_recalled = False
        self._newest_played = 0
        self._last_released: dict[int, float] = dict.fromkeys(start.scores, time.monotonic())
        self._next_refresh = 0.0
        self._next_version = 0.0
        self._next_report = time.monotonic() + _REPORT_SECONDS
        self._reported = ""
        self._paused: str | None = None
        self._failing: str | None = None

    def run(self) -> TrafficResult:
        """Raises `StartOver` and `Overruled`."""
        if self._releaser.current is None:
            self._release_new()
        logger.info("%s; waiting for episodes", self._what_is_released())
        self._send_status()
        with contextlib.closing(ScalarLog(self._service.folder, self._learning.steps)) as scalars:
            while (ending := self._ending()) is None:
                self._try_to_advance(scalars)
                self._report()
                if self._arrivals.follower.caught_up or self._failing:
                    time.sleep(self._arrivals.pause)
        return self._close(ending)

    def _try_to_advance(self, scalars: ScalarLog) -> None:
        try:
            self._advance(scalars)
        except TooNew:
            raise
        except (Unreachable, BrokenBundle) as error:
            if not self._failing:
                logger.warning("%s; trying again", error)
            self._failing = str(error)
            self._next_refresh = 0
        except Diverged as error:
            raise StartOver(self._without_the_unsaved(), error) from None
        else:
            if self._failing:
                logger.info("the log and the store can be used again")
            self._failing = None

    def _advance(self, scalars: ScalarLog) -> None:
        if time.monotonic() >= self._next_refresh:
            self._refresh()
        if not self._has_recalled:
            if earlier := self._arrivals.earlier(self._learner.steps_remembered):
                self._learner.recall(earlier)
            self._has_recalled = True
        if arrived := self._arrivals.poll(self._releaser.oldest_fresh):
            self._newest_played = max(self._newest_played, int(arrived.steps.versions.max()))
            self._learning.learn(arrived)
        self._check_fit()
        if self._paused or time.monotonic() < self._next_version:
            return
        if self._is_time_to_release():
            self._release_new()
        elif time.time() > self._saved_at + _SAVE_SECONDS and self._has_unsaved:
            self._publish()
        else:
            return
        self._prune()
        reports = self._learner.take_reports()
        latest = reports[-1].scalars if reports else {}
        scalars.add(self._learning.steps, {"return/training": self._learning.mean_return} | latest)

    def _rules(self) -> RewardRules:
        return self._store.reward_rules(self._name).with_sparse_rewards(self._settings.sparse_rewards)

    def _refresh(self) -> None:
        """Takes note of what others have changed in the store."""
        self._releaser.refresh()
        self._note_released()
        if (rules := self._rules()) != self._arrivals.rules:
            # Episodes from during a pause were read by the wrong rules. `_save` skips them, so they are read again.
            self._save()
            logger.info("the reward rules are now: %s", str(rules) or "none")
            raise StartOver(self._saved_state)
        self._next_refresh = time.monotonic() + _REFRESH_SECONDS

    def _note_released(self) -> None:
        for version in self._releaser.current.versions if self._releaser.current else ():
            self._last_released[version] = time.monotonic()
            self._learning.scores.include(version)

    def _check_fit(self) -> None:
        problem = misfit(self._name, self._arrivals.follower.tally, self._arrivals.rules, str(self._store.root))
        if problem and not self._paused:
            logger.warning("releases are paused: %s", problem)
        if self._paused and not problem:
            logger.info("the log fits its reward rules again, so releases go on")
        self._paused = problem

    @property
    def _has_unsaved(self) -> bool:
        return self._learning.place.steps > self._saved_state.steps

    @property
    def _has_unreleased(self) -> bool:
        return self._learning.place.steps > self._released_steps

    def _is_time_to_release(self) -> bool:
        needs_scores = self._settings.keep == "best" or self._settings.target_return is not None
        if needs_scores and self._learning.scores.is_held(self._live):
            return False
        newest_played = None if self._arrivals.rules.window else self._newest_played
        wanted = self._releaser.wants_version(self._learning.steps, newest_played, self._settings.max_lag)
        return wanted and self._has_unreleased and self._arrivals.follower.caught_up

    def _release_new(self, ending: Ending | None = None) -> None:
        self._releaser.refresh()
        version = self._publish(ending)
        steps = self._learning.steps
        share = self._learning.share
        try:
            self._releaser.release(version, f"learnt from {steps:,} steps of traffic")
        except Incompatible as error:
            logger.warning("%s", error)
            self._next_version = time.monotonic() + _SAVE_SECONDS
            return
        self._learning.scores.begin(version, steps * (1 / share - 1) if share and steps else math.inf)
        self._released_steps = self._learning.place.steps
        self._note_released()

    def _publish(self, ending: Ending | None = None) -> int:
        began = time.process_time()
        try:
            self._saved = self._service.followed.publish(self._learning.bundle(ending))
        finally:
            # Releases are never deleted, so a long run spaces them out. With a reward window, episodes come too late to
            # show whether servers keep up, so wait for the window, up to a minute.
            pause = min(max(self._learning.seconds / 500, self._arrivals.rules.window or 0), _LONGEST_PAUSE)
            self._next_version = time.monotonic() + max(2 * (time.process_time() - began), pause)
        self._saved_state = self._learning.place
        self._saved_at = time.time()
        return self._saved

    def _save(self, ending: Ending | None = None) -> None:
        if self._has_unsaved and not self._paused:
            self._publish(ending)

    def _prune(self) -> None:
        since = time.monotonic() - (UNSEEN_SECONDS if self._learner.state_tensors else 0)
        self._last_released = {version: then for version, then in self._last_released.items() if then > since}
        kept = self._last_released.keys() | self._arrivals.follower.versions_in_use()
        scores = self._learning.scores
        if self._settings.keep == "best" and scores.best:
            kept.add(scores.best)
        scores.forget(scores.versions.keys() - self._service.followed.prune(kept, self._releaser.released))

    def _without_the_unsaved(self) -> FollowerState:
        """The last saved state, moved past the episodes since then, which are counted as diverged."""
        now = self._learning.state()
        saved = self._saved_state
        left_out = now.left_out.plus(LeftOut(diverged=now.episodes - saved.episodes))
        return saved.model_copy(update={"cursor": now.cursor, "seconds": now.seconds, "left_out": left_out})

    @property
    def _live(self) -> int:
        return self._releaser.current.live if self._releaser.current else 0

    def _progress(self) -> Progress:
        learning = self._learning
        best = learning.scores.best
        best_return = learning.scores.versions[best].mean if best else None
        return Progress(learning.share or 0, learning.steps, learning.mean_return, best_return)

    def _ending(self) -> Ending | None:
        settings = self._settings
        best = self._progress().best_return
        if self._service.stop.is_set():
            return "interrupted"
        if settings.max_seconds and self._learning.seconds >= settings.max_seconds:
            return "budget"
        if self._paused:
            return None
        if settings.target_return is not None and best is not None and best >= settings.target_return:
            return "target"
        return "budget" if self._learning.share == 1 else None

    def _send_status(self) -> None:
        if self._service.on_status:
            status = FollowerStatus(
                name=self._name,
                steps=self._learning.steps,
                episodes=self._learning.episodes,
                left_out=self._arrivals.left_out,
                saved=self._saved,
                last_episode=self._learning.last_episode,
                last_version=self._saved_at,
                mean_return=self._learning.mean_return,
                paused=self._paused,
                failing=self._failing,
            )
            self._service.on_status(status)

    def _report(self) -> None:
        self._send_status()
        if self._service.on_progress:
            self._service.on_progress(self._progress())
        if time.monotonic() < self._next_report:
            return
        self._next_report = time.monotonic() + _REPORT_SECONDS
        steps = self._learning.steps
        recent = self._learning.mean_return
        left_out = self._arrivals.left_out
        parts = [
            f"{self._what_is_released()}, after {steps:,} steps",
            self._exploration(),
            None if recent is None else f"latest return {recent:.4g}",
            f"episodes left out: {left_out}" if any(left_out) else None,
            f"releases are paused: {self._paused}" if self._paused else None,
            None if steps or self._paused else self._arrivals.why_none(),
        ]
        line = "; ".join(filter(None, parts))
        if line != self._reported:
            logger.info("%s", line)
        self._reported = line

    def _what_is_released(self) -> str:
        canary = self._releaser.current and self._releaser.current.canary
        return f"{self._name}@{self._live} is live" + (f", with version {canary.version} on trial" if canary else "")

    def _exploration(self) -> str | None:
        with contextlib.suppress(Unreachable, BrokenBundle, LookupError):
            return exploration(self._store.manifest(self._name, self._live), self._learning.latest)
        return None

    def _close(self, ending: Ending) -> TrafficResult:
        """Saves, and releases unless a signal ended the run: a deployment may send one at any moment."""
        learning = self._learning
        may_release = ending != "interrupted" and not self._paused
        keeps_best = may_release and self._settings.keep == "best"
        wanted = self._has_unreleased and self._releaser.wants_version(learning.steps, None, self._settings.max_lag)
        has_best = keeps_best and learning.scores.best is not None
        if may_release and ending == "budget" and wanted and not has_best:
            self._release_new(ending)
        self._save(ending)
        if keeps_best:
            self._release_best()
        self._prune()
        score = learning.scores.versions[self._live] if learning.scores.is_scored(self._live) else None
        return TrafficResult(
            name=self._name,
            version=self._live,
            steps=learning.steps,
            episodes=learning.episodes,
            left_out=self._arrivals.left_out,
            ending=ending,
            history=History(training=learning.curve.curve()),
            logged_return=score.mean if score else None,
            logged_episodes=score.episodes if score else 0,
            saved=self._saved,
            exploration=self._exploration(),
            paused=self._paused,
        )

    def _release_best(self) -> None:
        scores = self._learning.scores
        scores.forget(scores.versions.keys() - set(self._store.versions(self._name)))
        if scores.best and scores.best != self._live:
            reason = f"following ended; mean logged return {scores.versions[scores.best].mean:.5g}"
            self._releaser.release(scores.best, reason)
