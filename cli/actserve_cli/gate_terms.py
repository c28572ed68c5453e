"""The options of `compare` and `promote`. No variable sets them: one meant for training could disable the gate."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from actserve_cli.log_options import By, Decisions, Since, SparseRewards
from actserve_cli.options import Agents, Concurrency, EnvKwargs, Others
from actserve_cli.playing import Sample, Seed, playing
from actserve_cli.sources import PolicySource, StoreSource
from actserve_cli.terminal import err, printable
from actserve_policy.errors import InvalidInput
from actserve_policy.interface import Policy

if TYPE_CHECKING:
    from actserve_evaluation.comparison import Comparison, Side, Terms
    from actserve_evaluation.environments.making import PolicyFinder
    from actserve_evaluation.traffic.verdict import TrafficComparison
    from actserve_policy.store import Store

_FOR_PLAYING = "episodes", "seed", "sample", "env", "env_kwargs", "agents", "others"
_FOR_TRAFFIC = "since", "sparse_rewards", "by", "report"


@Parameter(name="*", group="Comparison", allow_config=False)
@dataclass(frozen=True, kw_only=True)
class GateTerms:
    margin: Annotated[
        str | None,
        Parameter(
            help="How much lower a mean return may be and still pass: a number, or a share of the baseline's mean such"
            " as 2%. By default a clear loss never passes, and the margin for noise is at most 5% of a return's size."
        ),
    ] = None
    episodes: Annotated[
        int | None, Parameter(help="Episodes for each side. Default: from 200 to 20,000, until the verdict is clear.")
    ] = None
    seed: Seed = 0
    sample: Sample = None
    env: Annotated[
        str | None,
        Parameter(
            help="Play on this environment: a gymnasium id, module:Id-v0, envpool:Id-v0 or file.py:factory."
            " Default: the one that the baseline records, unless that is a file or module, which you must name again."
        ),
    ] = None
    env_kwargs: EnvKwargs = None
    agents: Agents = None
    others: Others = None
    returns: Annotated[
        Path | None,
        Parameter(
            help="Play nothing, and read the returns from this CSV file of version, seed and return;"
            " with --decisions, of episode and return."
        ),
    ] = None
    concurrency: Concurrency = None
    decisions: Decisions = None
    since: Since = None
    sparse_rewards: SparseRewards = False
    by: By = None
    report: Annotated[
        Path | None, Parameter(help="With --decisions: a folder for a page with both versions' returns over time.")
    ] = None

    def checked(self, find_policy: "PolicyFinder | None" = None) -> "Terms":
        from actserve_evaluation.comparison import Terms
        from actserve_evaluation.tasks import Variant

        traffic = self.decisions is not None
        if self.decisions == "":
            raise InvalidInput("--decisions is empty, but a folder or a bucket is needed")
        for name in _FOR_PLAYING if traffic else _FOR_TRAFFIC:
            if getattr(self, name) != getattr(DEFAULT_TERMS, name):
                problem = "is for playing episodes, so it does not go with" if traffic else "needs"
                raise InvalidInput(f"--{name.replace('_', '-')} {problem} --decisions")
        variant = Variant(self.env, self.env_kwargs, self.agents or (), self.others or (), find_policy)
        return Terms(
            variant=variant,
            margin=self.margin,
            episodes=self.episodes,
            seed=self.seed,
            sample=self.sample,
            concurrency=self.concurrency,
        )

    def play(self, candidate: "Side", baseline: "Side", source: PolicySource) -> "Comparison":
        from actserve_evaluation.comparison import compare
        from actserve_evaluation.gate import predecessors_of

        earlier: Iterable[Policy] = ()
        if isinstance(source, StoreSource) and not isinstance(baseline, str):
            earlier = predecessors_of(source.store, baseline)
        with playing("comparing") as show:
            return compare(candidate, baseline, self.checked(source.policy), show, earlier)

    def judge_traffic(self, candidate: "Side", baseline: "Side", store: "Store") -> "TrafficComparison":
        from actserve_evaluation.traffic.logged import read_trial
        from actserve_evaluation.traffic.verdict import judge_trial

        assert self.decisions
        if self.report:
            self.report.mkdir(parents=True, exist_ok=True)
        with err.status("reading the log"):
            trial = read_trial(
                candidate,
                baseline,
                self.decisions,
                store=store,
                since=self.since,
                returns=self.returns,
                sparse_rewards=self.sparse_rewards,
                by=self.by,
            )
            comparison = judge_trial(trial, self.margin)
        if self.report:
            from actserve_cli.reporting.canary import write_report

            err.print(printable(f"report: {write_report(self.report, trial, comparison)}"))
        return comparison


DEFAULT_TERMS = GateTerms()
