"""`actserve eval`: scores policies by playing episodes, against a server or in this process."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from actserve_cli.connection import NO_CONNECTION, Connection
from actserve_cli.extras import needs
from actserve_cli.options import FLAG_ONLY, Agents, Concurrency, EnvKwargs, Others
from actserve_cli.playing import Env, Sample, Seed
from actserve_cli.sources import Local, open_source
from actserve_cli.terminal import show_logs
from actserve_policy.store import Store


def evaluate(
    *policies: Annotated[str, Parameter(help="NAME or NAME@VERSION. Default: the live version of every policy.")],
    trained: Annotated[list[tuple[str, str]] | None, FLAG_ONLY, Parameter(metavar="ALGORITHM ENV")] = None,
    models: Local = None,
    connection: Connection = NO_CONNECTION,
    wait_for: Annotated[str | None, FLAG_ONLY, Parameter(metavar="STORE")] = None,
    max_wait: float = 300,
    episodes: int | None = None,
    seed: Seed = 0,
    sample: Sample = None,
    env: Env = None,
    env_kwargs: EnvKwargs = None,
    agents: Agents = None,
    others: Others = None,
    baseline: Annotated[list[str] | None, FLAG_ONLY] = None,
    info: Annotated[list[str] | None, FLAG_ONLY] = None,
    min_return: float | None = None,
    json: bool = False,
    csv: bool = False,
    report: Path | None = None,
    trace: Path | None = None,
    render: bool = False,
    concurrency: Concurrency = None,
    curves_from: Annotated[str | None, Parameter(parse=False)] = None,
) -> int:
    """Score policies by playing episodes.

    Parameters
    ----------
    trained
        Score the policy that `actserve train ALGORITHM ENV` names, on that environment. May be repeated.
    wait_for
        First wait until the server's live versions are those of this store, as after a training or a release.
    max_wait
        Seconds after which --wait-for gives up.
    episodes
        Episodes for each policy. Default: 100, or 3 with --render.
    baseline
        Also play random, or a rule as file.py:function, on the same environments and seeds. May be repeated.
    info
        Also average a number in each step's info dict: its mean over an episode, or with KEY:sum or KEY:last its sum or
        last value. A nested one is outer.inner. May be repeated.
    min_return
        Exit with 3 if a policy's mean return is lower.
    json
        Print one JSON object a line, for each policy.
    csv
        Print a CSV row for each policy.
    report
        Write a page with curves, animations and maps to this folder.
    trace
        Write each observation, mask and action to this file, as JSON Lines.
    render
        Show the episodes in a window, one at a time.
    """
    show_logs()
    with needs("client"):
        from actserve_cli.catching_up import wait_for_server
        from actserve_cli.scoreboard import EvalConfig, Scoreboard
        from actserve_evaluation.scoring import seed_range
        from actserve_evaluation.tasks import Variant, default_name

        seeds = seed_range(seed, (3 if render else 100) if episodes is None else episodes)
        plan = EvalConfig(
            seeds=seeds,
            sample=sample,
            concurrency=concurrency,
            baselines=baseline or (),
            measures=info or (),
            render=render,
            min_return=min_return,
            json=json,
            csv=csv,
            report=report and report.absolute(),
            trace=trace and trace.absolute(),
            curves_from=curves_from or models,
        )
        envs = {default_name(algorithm, own): own for algorithm, own in trained or ()}
        references = [*policies, *envs]
        if wait_for is not None:
            references = wait_for_server(connection, Store(wait_for), references, max_wait)
            models = None  # the server plays
        with open_source(models, connection, server_by_default=True) as source:
            variant = Variant(env, env_kwargs, agents or (), others or (), source.policy)
            return Scoreboard(plan).run(source, references, variant, envs)
