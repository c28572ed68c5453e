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
    from actserve_trainer import Interrupted, TrafficResult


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
                trained = actserve_trainer.train_on_traffic(
                    algorithm, decisions, models=models, follow=follow, **listeners, **options
                )
        except Interrupted as interruption:
            published = interruption.published
            err.print(f"stopped early, and published what it had learnt as {published.name}@{published.version}")
            fields |= {"trained": True, "ending": published.ending}
            fields |= version_fields(store, published.name, published.version)
            return 1
        out.print(f"{trained.name} learnt from {trained.steps:,} steps in {trained.episodes:,} episodes")
        out.print(f"  episodes left out: {trained.left_out}")
        if follow:
            _say_what_is_live(store, trained)
        else:
            _say_how_to_judge(store, trained)
        fields |= {"trained": True, "ending": trained.ending, "steps": trained.steps, "episodes": trained.episodes}
        fields |= {"left_out": trained.left_out._asdict(), "logged_return": trained.logged_return}
        fields |= {"saved": trained.saved, "paused": trained.paused} if follow else _estimate_fields(trained)
        fields |= version_fields(store, trained.name, trained.version)
    return 0


@contextlib.contextmanager
def _listeners(algorithm: str, follow: bool, metrics_address: str | None) -> Iterator[dict[str, Any]]:
    """The progress callbacks to pass to `train_on_traffic`. A follower logs its progress itself."""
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


def _say_what_is_live(store: Store, trained: TrafficResult) -> None:
    if trained.paused:
        out.print(printable(f"  releases were paused: {trained.paused}"))
    line = f"{trained.name}@{trained.version} is live"
    if trained.logged_return is not None:
        line += f", with a mean logged return of {trained.logged_return:.5g} over {trained.logged_episodes:,} episodes"
    out.print(line + (f"; {trained.exploration}" if trained.exploration else ""))
    current = store.current(trained.name)
    if current and current.canary:
        out.print(f"{trained.name}@{current.canary.version} is on trial, for `actserve watch` to judge")
    if trained.ending == "interrupted" and trained.saved:
        out.print(f"the same command goes on from {trained.name}@{trained.saved}")


def _estimate_fields(trained: TrafficResult) -> dict[str, Any]:
    estimate = trained.estimate and dataclasses.asdict(trained.estimate)
    return {"held_back": trained.held_back, "estimate": estimate, "why_no_estimate": trained.why_no_estimate}


def _say_how_to_judge(store: Store, trained: TrafficResult) -> None:
    """Prints the estimate. It suggests real traffic only if the log shows that the version is better."""
    from actserve_cli.estimates import print_estimate

    reference = f"{trained.name}@{trained.version}"
    models = [] if store.root == Path(DEFAULT_MODELS) else ["--models", str(store.root)]
    out.print(printable(f"published {reference} to {store.folder(trained.name, trained.version)}"))
    current = store.current(trained.name)
    new = store.manifest(trained.name, trained.version)
    if trained.estimate is None:
        out.print(printable(f"it has no score, and may be worse than the logged policy: {trained.why_no_estimate}"))
        command = ["actserve", "eval", reference, "--models", str(store.root), *([] if new.env else ["--env", "ENV"])]
        out.print(printable(f"to score it in a simulator: {shlex.join(command)}"))
        return
    print_estimate(trained.estimate)
    if trained.estimate.verdict != "better":
        out.print(
            "the log gives no reason to serve it" + (": log more" if trained.estimate.verdict == "unclear" else "")
        )
        return
    if current is None:
        out.print(printable(f"to make it live: {shlex.join(['actserve', 'promote', reference, *models])}"))
        return
    command = ["actserve", "canary", reference, "--percent", "10", *models]
    if reasons := Signature.of(store.manifest(trained.name, current.live)).broken_by(Signature.of(new)):
        out.print(f"unlike the live version, {' and '.join(reasons)}: check that all callers are ready for that")
        command.append("--force")
    out.print(printable(f"to try it on a tenth of the traffic: {shlex.join(command)}"))
