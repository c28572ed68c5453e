"""`actserve estimate NAME`: what a version would have earned, by a log of another policy's decisions."""

import dataclasses
import json as jsonlib
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from actserve_cli.extras import needs
from actserve_cli.log_options import By, Since, SparseRewards
from actserve_cli.options import DEFAULT_MODELS, FLAG_ONLY, Json, Models
from actserve_cli.terminal import err, show_logs
from actserve_policy.store import Store, parse_reference

with needs("client"):
    from actserve_cli.estimates import print_estimate
    from actserve_evaluation import estimates
    from actserve_evaluation.returns_file import read_episode_returns
    from actserve_policy.decisions.reading import DecisionLog


def estimate(
    policy: Annotated[str, Parameter(help="NAME@VERSION, or NAME for the live version, or the newest if none is.")],
    /,
    *,
    decisions: Annotated[str, FLAG_ONLY, Parameter(help="The decision log: a folder or a bucket.")],
    sample: Annotated[bool, FLAG_ONLY, Parameter(help="Estimate its drawn actions, not its greedy ones.")] = False,
    by: By = None,
    since: Since = None,
    log: Annotated[
        str | None, FLAG_ONLY, Parameter(metavar="NAME", help="Use the decisions and reward rules of this other name.")
    ] = None,
    returns: Annotated[
        Path | None, FLAG_ONLY, Parameter(help="A CSV file of episode and return, in place of the log's rewards.")
    ] = None,
    sparse_rewards: SparseRewards = False,
    models: Models = DEFAULT_MODELS,
    json: Json = False,
) -> int:
    """Estimate a version's mean return from logged decisions and their probabilities, without serving it.

    Exits with 2, and says why, where the log cannot tell.
    """
    show_logs()
    name, version = parse_reference(policy)
    store = Store(models)
    if version is None and store.current(name) is None:
        version = store.check_exists(name)[-1]
    logged = DecisionLog(decisions, log or name)
    rules = store.reward_rules(logged.name).with_sparse_rewards(sparse_rewards and returns is None)
    listed = None if returns is None else read_episode_returns(returns).by_episode
    with needs("client"), err.status("reading the log"):
        loaded = store.load(name, version)
        try:
            found = estimates.estimate(
                loaded, logged, rules, sample=sample, by=by, since=since, returns=listed, models=models
            )
        except estimates.CannotTell as refusal:
            raise estimates.CannotTell(f"no estimate for {name}@{loaded.info.version}: {refusal}") from None
    if json:
        print(jsonlib.dumps(dataclasses.asdict(found)))
    else:
        print_estimate(found)
    return 0
