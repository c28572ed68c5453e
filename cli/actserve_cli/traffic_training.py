"""`actserve train ALGORITHM --decisions DIR`."""

import contextlib
import dataclasses
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from actserve_cli.extras import needs
from actserve_cli.options import DEFAULT_MODELS
from actserve_cli.publishing import version_fields
from actserve_cli.results import result
from actserve_cli.terminal import err, out, printable, show_logs
from actserve_policy.errors import InvalidInput
from actserve_policy.signature import Signature
from actserve_policy.store import Store

with needs("trainer"):
    import actserve_trainer
    from actserve_cli.progress import progress_display
    from actserve_evaluation.returns_file import read_episode_returns
    from actserve_trainer import Interrupted, Learnt


def train_on_traffic(
    algorithm: str,
    decisions: str,
    *,
    models: str,
    follow: bool,
    returns: Path | None,
    metrics_address: str | None,
    json: bool,
    **options: Any,
) -> int:
    if metrics_address and not follow:
        raise InvalidInput("`metrics_address=` has no use without `follow=True`")
    show_logs()
    store = Store(models)
    options["returns"] = read_episode_returns(returns).by_episode if returns else None
    with result(json) as fields:
        try:
            with needs("trainer"), _listeners(algorithm, follow, metrics_address) as listeners:
                learnt = actserve_trainer.train_on_traffic(
                    algorithm, decisions, models=models, follow=follow, **listeners, **options
                )
        except Interrupted as interruption:
            published = interruption.published
            err.print(f"stopped early, and published what it had learnt as {published.name}@{published.version}")
            fields |= {"trained": True, "ending": published.ending}
            fields |= version_fields(store, published.name, published.version)
            return 1
        out.print(f"{learnt.name} learnt from {learnt.steps:,} steps in {learnt.episodes:,} episodes")
        out.print(f"  episodes left out: {learnt.left_out}")
        (_say_what_is_live if follow else _say_how_to_judge)(store, learnt)
        fields |= {"trained": True, "ending": learnt.ending, "steps": learnt.steps, "episodes": learnt.episodes}
        fields |= {"left_out": learnt.left_out._asdict(), "logged_return": learnt.logged_return}
        fields |= {"saved": learnt.saved, "paused": learnt.paused} if follow else _estimate_fields(learnt)
        fields |= version_fields(store, learnt.name, learnt.version)
    return 0


@contextlib.contextmanager
def _listeners(algorithm: str, follow: bool, metrics_address: str | None) -> Iterator[dict[str, Any]]:
    """The arguments by which a run tells how it is doing. A follower also logs that itself."""
    if not follow:
        with progress_display(algorithm) as show:
            yield {"on_progress": show}
    elif metrics_address:
        from actserve_cli.follower_metrics import FollowerMetrics
        from actserve_cli.service_metrics import exposed

        metrics = FollowerMetrics()
        with exposed(metrics_address, metrics.registry):
            yield {"on_status": metrics.update}
    else:
        yield {}


def _say_what_is_live(store: Store, learnt: Learnt) -> None:
    if learnt.paused:
        out.print(printable(f"  releases were paused: {learnt.paused}"))
    line = f"{learnt.name}@{learnt.version} is live"
    if learnt.logged_return is not None:
        line += f", with a mean logged return of {learnt.logged_return:.5g} over {learnt.logged_episodes:,} episodes"
    out.print(line + (f"; {learnt.exploration}" if learnt.exploration else ""))
    current = store.current(learnt.name)
    if current and current.canary:
        out.print(f"{learnt.name}@{current.canary.version} is on trial, for `actserve watch` to judge")
    if learnt.ending == "interrupted" and learnt.saved:
        out.print(f"the same command goes on from {learnt.name}@{learnt.saved}")


def _estimate_fields(learnt: Learnt) -> dict[str, Any]:
    estimate = learnt.estimate and dataclasses.asdict(learnt.estimate)
    return {"held_back": learnt.held_back, "estimate": estimate, "why_no_estimate": learnt.why_no_estimate}


def _say_how_to_judge(store: Store, learnt: Learnt) -> None:
    """Only a version that the log shows to be better has any claim to real traffic."""
    from actserve_cli.estimates import print_estimate

    reference = f"{learnt.name}@{learnt.version}"
    models = [] if store.root == Path(DEFAULT_MODELS) else ["--models", str(store.root)]
    out.print(printable(f"published {reference} to {store.folder(learnt.name, learnt.version)}"))
    current = store.current(learnt.name)
    new = store.manifest(learnt.name, learnt.version)
    if learnt.estimate is None:
        out.print(printable(f"it has no score, and may be worse than the logged policy: {learnt.why_no_estimate}"))
        command = ["actserve", "eval", reference, "--models", str(store.root), *([] if new.env else ["--env", "ENV"])]
        out.print(printable(f"to score it in a simulator: {shlex.join(command)}"))
        return
    print_estimate(learnt.estimate)
    if learnt.estimate.verdict != "better":
        out.print(
            "the log gives no reason to serve it" + (": log more" if learnt.estimate.verdict == "unclear" else "")
        )
        return
    if current is None:
        out.print(printable(f"to make it live: {shlex.join(['actserve', 'promote', reference, *models])}"))
        return
    command = ["actserve", "canary", reference, "--percent", "10", *models]
    if reasons := Signature.of(store.manifest(learnt.name, current.live)).broken_by(Signature.of(new)):
        out.print(f"unlike the live version, {' and '.join(reasons)}: check that all callers are ready for that")
        command.append("--force")
    out.print(printable(f"to try it on a tenth of the traffic: {shlex.join(command)}"))
