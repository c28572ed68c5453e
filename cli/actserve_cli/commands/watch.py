"""`actserve watch`: the gate as a service."""

import contextlib
import dataclasses
import json as jsonlib
import signal
import time
from datetime import UTC, datetime
from typing import Annotated

from cyclopts import Parameter

from actserve_cli.extras import needs
from actserve_cli.log_options import DURATION
from actserve_cli.options import DEFAULT_MODELS, FLAG_ONLY, Json, Models
from actserve_cli.terminal import err, error_line, one_line, out, show_logs
from actserve_policy.durations import duration_text
from actserve_policy.errors import ActserveError, InvalidInput
from actserve_policy.store import Store

with needs("client"):
    from prometheus_client import CollectorRegistry

    from actserve_cli.headlines import headline
    from actserve_cli.service_metrics import exposed
    from actserve_cli.watch_metrics import WatchMetrics
    from actserve_evaluation.traffic.watching import DEFAULT_MAX_TRIAL, Look, WatchTerms, look
    from actserve_policy.decisions.reading import DecisionLog

_LONGEST_PAUSE = 60


def watch(
    name: Annotated[str, FLAG_ONLY, Parameter(help="The policy's name.")],
    /,
    *,
    decisions: Annotated[str, FLAG_ONLY, Parameter(help="The folder or bucket that serve --decisions writes.")],
    models: Models = DEFAULT_MODELS,
    promote: Annotated[bool, FLAG_ONLY, Parameter(help="Make a canary live once it is better.")] = False,
    margin: Annotated[
        str | None,
        FLAG_ONLY,
        Parameter(help="Accept a canary that is no more than this much worse: a number, or a share such as 2%."),
    ] = None,
    max_trial: Annotated[
        float | None, DURATION, Parameter(help="Withdraw a canary that is undecided after so long. Default: 7d.")
    ] = None,
    metrics_address: Annotated[str | None, FLAG_ONLY, Parameter(help="HOST:PORT for Prometheus metrics.")] = None,
    json: Json = False,
) -> int:
    """Judge each canary as its traffic arrives, and withdraw one that is worse. Runs until it is stopped."""
    show_logs()
    if not decisions:
        raise InvalidInput("--decisions is empty, but a folder or a bucket is needed")
    terms = WatchTerms(promote=promote, margin=margin, max_trial=DEFAULT_MAX_TRIAL if max_trial is None else max_trial)
    watcher = _Watcher(Store(models), name, decisions, terms, json)
    registry = CollectorRegistry()
    registry.register(watcher.metrics)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), exposed(metrics_address, registry):
        while True:
            time.sleep(watcher.look_once())
    return 0


class _Watcher:
    """Looks at the trial repeatedly and prints each change. A store or log that fails is tried again."""

    def __init__(self, store: Store, name: str, decisions: str, terms: WatchTerms, json: bool) -> None:
        self._store = store
        self._name = name
        self._decisions = decisions
        self._terms = terms
        self._json = json
        self._last_printed: object = None
        in_bucket = store.blobs.remote or DecisionLog(decisions, name).blobs.remote
        self._shortest_pause = 5 if in_bucket else 0.5
        self.metrics = WatchMetrics(name)

    def look_once(self) -> float:
        """Returns the seconds to wait. A look reads the whole trial, so a long trial is looked at less often."""
        began = time.monotonic()
        try:
            latest = look(self._store, self._name, self._decisions, self._terms)
            if self._is_news(_summary(latest)):
                self._print(latest)
        except BrokenPipeError:
            raise
        except (ActserveError, OSError) as error:
            latest = None
            self.metrics.failing = True
            if self._is_news(str(error)):
                err.print(f"{error_line(str(error))}; trying again")
        else:
            self.metrics.note(latest)
        age = latest.trial_seconds if latest and not latest.change else 0
        took = time.monotonic() - began
        pause = max(min(age / 100, _LONGEST_PAUSE), 4 * took)
        if age < self._terms.max_trial:  # wake in time to withdraw an undecided canary
            pause = min(pause, self._terms.max_trial - age - took)
        return max(self._shortest_pause, pause)

    def _is_news(self, summary: object) -> bool:
        is_news = summary != self._last_printed
        self._last_printed = summary
        return is_news

    def _print(self, latest: Look | None) -> None:
        name = self._name
        if latest is None:
            known = "has no canary" if self._store.versions(name) else f"is not in {self._store.root} yet"
            err.print(one_line(f"{name} {known}; waiting for one"))
            return
        window = self._store.reward_rules(name).window
        if window and window >= self._terms.max_trial:
            err.print(f"warning: no trial can outlast the window of {duration_text(window)}: raise --max-trial")
        if self._json:
            print(jsonlib.dumps({"policy": name} | dataclasses.asdict(latest)), flush=True)
            return
        now = f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S}"
        unlogged = f"{name}@{latest.canary} is on trial, and {self._decisions} has no decision of {name} yet."
        out.print(one_line(f"{now}  {headline(latest.comparison) if latest.comparison else unlogged}"))
        if latest.change:
            outcome = "is live" if latest.change == "promote" else "is withdrawn"
            out.print(f"{now}  {name}@{latest.canary} {outcome}: {latest.reason}")


def _summary(latest: Look | None) -> object:
    if latest is None:
        return "no canary"
    comparison = latest.comparison
    return latest.live, latest.canary, latest.change, comparison and (comparison.verdict, comparison.blocked)
