"""One run of `actserve eval`. Policies are scored in turn, and one that fails does not stop the others."""

import contextlib
import itertools
import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from actserve_cli import scores
from actserve_cli.csv_output import print_csv
from actserve_cli.options import DEFAULT_MODELS
from actserve_cli.playing import playing
from actserve_cli.sources import PolicySource
from actserve_cli.tables import print_table
from actserve_cli.terminal import err, error_line, one_line, out
from actserve_evaluation.baselines import check_baseline
from actserve_evaluation.environments.checking import check_concurrency
from actserve_evaluation.episodes import Outcome
from actserve_evaluation.scoring import Evaluation, evaluate
from actserve_evaluation.summary import Summary, summarise
from actserve_evaluation.tasks import Variant
from actserve_evaluation.traces import Trace
from actserve_policy.bundle.manifest import History
from actserve_policy.description import PolicyInfo
from actserve_policy.errors import ActserveError, InvalidInput, NotFound, listed
from actserve_policy.interface import Policy
from actserve_policy.store import Store, parse_reference
from actserve_policy.wire import encode_info


@dataclass(frozen=True)
class EvalConfig:
    seeds: range
    sample: bool | None
    concurrency: int | None
    baselines: Sequence[str]
    measures: Sequence[str]
    render: bool
    min_return: float | None
    json: bool
    csv: bool
    report: Path | None
    trace: Path | None
    curves_from: str | None
    """The store to look for training curves in, which no server sends."""

    def __post_init__(self) -> None:
        if self.json and self.csv:
            raise InvalidInput("give --json or --csv, not both")
        check_concurrency(self.concurrency)
        for baseline in self.baselines:
            check_baseline(baseline)
        if self.min_return is not None and math.isnan(self.min_return):
            raise InvalidInput("min-return is not a number")
        if self.report and self.report.is_file():
            raise InvalidInput(f"--report takes a folder, but {self.report} is a file")
        if self.trace and (self.trace.is_dir() or not self.trace.parent.is_dir()):
            raise InvalidInput(f"--trace takes a file in a folder that exists, but got {self.trace}")
        screens = "DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"
        if self.render and sys.platform == "linux" and not any(map(os.environ.get, screens)):
            raise InvalidInput("--render needs a display, and there is none; --report DIR writes animations instead")


class Scoreboard:
    def __init__(self, config: EvalConfig) -> None:
        self._config = config
        self._summaries: list[Summary] = []
        self._episodes: list[str] = []
        self._failures: list[tuple[str, ActserveError]] = []
        self._tasks: dict[str, tuple[Policy, Variant]] = {}
        """Each environment that was played, with a policy that played it."""
        self._files = contextlib.ExitStack()
        self._trace: BinaryIO | None = None
        self._report = None
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")  # pygame would look for a sound card, and complain
        if not config.render:
            os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        if config.report:
            from actserve_cli.reporting.evaluation import HtmlReport

            self._report = HtmlReport(config.report)

    def run(self, source: PolicySource, references: Sequence[str], variant: Variant, envs: Mapping[str, str]) -> int:
        """Scores the named policies, or else all. `envs` has the environments of some. Returns the exit status."""
        # Every version is fixed before the first episode, so a release meanwhile changes nothing.
        policies = []
        wanted = [parse_reference(text) for text in references or source.live_names()]
        if not wanted:
            raise NotFound(f"{source.place} has no policies")
        for name, version in wanted:
            with self._noting_failure(""):
                policies.append(source.policy(name, version))
        if references:
            variants = [replace(variant, env=envs.get(policy.info.name, variant.env)) for policy in policies]
        else:
            variants = variant.among([policy.info for policy in policies])
        skipping = not references and self._config.min_return is None and any(policy.info.env for policy in policies)
        try:
            with self._files:
                for policy, own in zip(policies, variants, strict=True):
                    label = f"{policy.info.name}@{policy.info.version}"
                    if skipping and not (policy.info.env or own.env):
                        err.print(one_line(f"{label} is left out, as it records no environment"))
                        continue
                    with self._noting_failure(f"{label}: "):
                        if self._failures:
                            source.check()
                        self._score(label, policy, own)
                for (policy, own), baseline in itertools.product(list(self._tasks.values()), self._config.baselines):
                    with self._noting_failure(f"{baseline}: "):
                        self._score(baseline, policy, own, baseline)
        finally:
            self._show()
        return self._status()

    @contextlib.contextmanager
    def _noting_failure(self, prefix: str) -> Iterator[None]:
        try:
            yield
        except ActserveError as error:
            self._failures.append((f"{prefix}{error}", error))

    def _score(self, label: str, policy: Policy, variant: Variant, baseline: str | None = None) -> None:
        evaluation = self._play(label, policy, variant, baseline)
        summary = summarise(evaluation)
        self._tasks.setdefault(evaluation.task, (policy, variant))
        self._summaries.append(summary)
        if self._config.json:
            print(scores.as_json(summary, evaluation), flush=True)
        if lines := [f"  {one_line(line)}" for line in scores.episode_lines(evaluation)]:
            self._episodes += ["", one_line(label), *lines]
        if self._report:
            with playing(f"drawing {label}"):
                self._report.add(policy, evaluation, summary, None if baseline else self._history(policy.info))
        if evaluation.error:
            raise ActserveError(
                f"stopped after {summary.episodes} of {summary.episodes_asked} episodes: {evaluation.error}"
            )
        if missing := [name for name, average in summary.info.items() if not average.episodes]:
            raise InvalidInput(f"no step gave a number for {listed(missing)} in its info")

    def _play(self, label: str, policy: Policy, variant: Variant, baseline: str | None) -> Evaluation:
        config = self._config
        maker = variant.maker(policy.info)
        finished = itertools.count(1)
        trace = Trace(self._write_trace, policy.info, config.seeds)
        tracing = config.trace is not None and baseline is None
        with playing(label) as show, contextlib.closing(trace):

            def ended(outcome: Outcome) -> None:
                show(next(finished), len(config.seeds))
                if tracing:
                    trace.add(outcome)

            show(0, len(config.seeds))
            return evaluate(
                policy,
                maker,
                config.seeds,
                sample=config.sample,
                concurrency=config.concurrency,
                measures=config.measures,
                baseline=baseline,
                render=config.render,
                record=tracing,
                on_episode=ended,
            )

    def _write_trace(self, data: bytes) -> None:
        """Opens the file at the first episode, so that a run which plays none leaves an earlier trace as it is."""
        assert self._config.trace
        try:
            self._trace = self._trace or self._files.enter_context(self._config.trace.open("wb"))
            self._trace.write(data)
        except OSError as error:
            raise ActserveError(f"cannot write to {self._config.trace}: {error.strerror}") from None

    def _history(self, info: PolicyInfo) -> History | None:
        with contextlib.suppress(ActserveError):
            bundle = Store(self._config.curves_from or DEFAULT_MODELS).bundle(info.name, info.version)
            stored = bundle.manifest.info(info.name, info.version)
            if encode_info(stored) == encode_info(info):  # the server's policy may only share its name and number
                return bundle.history()
        return None

    def _show(self) -> None:
        if self._summaries and self._config.csv:
            print_csv([scores.csv_row(summary) for summary in self._summaries])
        elif self._summaries and not self._config.json:
            print_table([scores.table_row(summary) for summary in self._summaries])
            for line in self._episodes:
                out.print(line)
        messages = list(dict.fromkeys(message for message, _ in self._failures))
        for message in messages:
            err.print(error_line(message))
        if self._report and self._summaries:
            err.print(one_line(f"report: {self._report.write(messages)}"))

    def _status(self) -> int:
        floor = -math.inf if self._config.min_return is None else self._config.min_return
        policies = [summary for summary in self._summaries if summary.version]  # baselines have none
        means = [(summary.label, summary.mean_return) for summary in policies if summary.mean_return is not None]
        below = [(label, mean) for label, mean in means if mean < floor]
        for label, mean in below:
            err.print(one_line(f"{label} has a mean return of {mean:.10g}, below {floor:.10g}"))
        if self._failures:
            return 2 if all(isinstance(error, InvalidInput | NotFound) for _, error in self._failures) else 1
        return 3 if below else 0
