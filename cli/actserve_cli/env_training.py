"""`actserve train ALGORITHM ENV`."""

import statistics
import time
from datetime import datetime
from pathlib import Path
from typing import Any

from actserve_cli.commands.release import pass_gate
from actserve_cli.extras import needs
from actserve_cli.gate_terms import GateTerms
from actserve_cli.options import DEFAULT_MODELS
from actserve_cli.publishing import announce, version_fields
from actserve_cli.results import result
from actserve_cli.terminal import err, out, printable, show_logs
from actserve_policy.store import Store

with needs("trainer"):
    import actserve_trainer
    from actserve_cli.progress import progress_display
    from actserve_trainer import Interrupted, Published
    from actserve_trainer.run.folders import work_folder
    from actserve_trainer.settings.resolving import given_settings, resolve_settings
    from actserve_trainer.training import finished_version, policy_name


def train(
    algorithm: str,
    env: str,
    *,
    name: str | None = None,
    models: str = DEFAULT_MODELS,
    config: Path | None = None,
    promote: bool = False,
    if_missing: bool = False,
    resume: bool = False,
    work_dir: Path | None = None,
    decisions: str | None = None,
    since: datetime | None = None,
    json: bool = False,
    **settings: Any,
) -> int:
    show_logs()
    store = Store(models)
    given = given_settings(algorithm, settings, config)
    name = policy_name(algorithm, env, name, given.get("start_from"))
    work = work_folder(store, name, work_dir)
    terms = GateTerms(env=env, others=_rules_to_name(algorithm, given), concurrency=given.get("concurrency"))
    with result(json) as fields:
        if if_missing and (version := finished_version(store, name, algorithm, env, config, **settings)):
            out.print(f"{name}@{version} is trained already")
            fields["trained"] = False
            return _finish_releasing(store, name, version, fields, work, promote=promote, terms=terms)
        began = time.monotonic()
        stopped = False
        where: dict[str, Any] = {"name": name, "models": store.blobs.location, "work_dir": work.parent}
        where |= {"decisions": decisions, "since": since}
        try:
            with needs("trainer"), progress_display(name) as show:
                published = actserve_trainer.train(
                    algorithm, env, config=config, resume=resume, on_progress=show, **where, **settings
                )
        except Interrupted as interruption:
            published = interruption.published
            stopped = True
        _summarise(published, time.monotonic() - began)
        fields |= {"trained": True, "ending": published.ending, "steps": published.steps}
        fields |= {"evaluation_steps": published.evaluation_steps, "warning": published.warning}
        if published.teacher_return is not None:
            fields["teacher_return"] = published.teacher_return
        fields["run_folder"] = str(published.run_folder)
        status = announce(store, name, published.version, fields, promote=promote and not stopped, terms=terms)
        if published.ending == "interrupted":
            err.print("stopped early, and kept the best policy so far. To go on, run the same command with --resume")
        return 1 if stopped else _noting_refusal(status, work, fields)


def _rules_to_name(algorithm: str, given: dict[str, Any]) -> list[str] | None:
    """The gate runs no rule that only a bundle names. After self-play the versions play each other instead."""
    seating = resolve_settings(algorithm, "", given).seating
    return None if seating.self_play or seating == seating.without_code() else list(seating.others)


def _finish_releasing(
    store: Store, name: str, version: int, fields: dict[str, Any], work: Path, *, promote: bool, terms: GateTerms
) -> int:
    """Does what is left if the run that published this version was killed before it could release it."""
    if store.current(name) is None:
        store.release_if_first(name, version)
        out.print(f"{name}@{version} is live")
    fields |= version_fields(store, name, version)
    if not promote or version <= fields["live"] or _refusal_note(work, fields).exists():
        return 0
    if any(version in release.versions for release in store.releases(name).entries()):  # on trial, or rolled back
        return 0
    return _noting_refusal(pass_gate(store, name, version, terms, fields), work, fields)


def _noting_refusal(status: int, work: Path, fields: dict[str, Any]) -> int:
    """Records a refusal by the gate, so that --if-missing does not try that version again."""
    if status == 3:
        _refusal_note(work, fields).parent.mkdir(parents=True, exist_ok=True)
        _refusal_note(work, fields).touch()
    return status


def _refusal_note(work: Path, fields: dict[str, Any]) -> Path:
    return work / "runs" / f"refused-{fields['version']}-{fields['digest'][:12]}"


def _summarise(published: Published, seconds: float) -> None:
    from actserve_cli.plots import save_training_curve

    score = published.score
    findings = published.findings
    reached = ", and reached its target return" if published.ending == "target" else ""
    out.print(f"{published.name} trained for {published.steps:,} steps in {seconds:.1f} s{reached}")
    if score is None:
        out.print("  no score, as the stop left no time to play its episodes")
    else:
        out.print(f"  mean return {score.mean_return:.5g} over {score.episodes:,} new episodes")
    if published.teacher_return is not None:
        out.print(f"  its teacher's is {published.teacher_return:.5g} in the same episodes")
    out.print(f"  evaluations and the score took {published.evaluation_steps:,} more steps")
    if findings.exact_return is not None:
        out.print(
            f"  exact return {findings.exact_return:.5g}; the best possible is {findings.best_possible_return:.5g}"
        )
    if returns := findings.learner_returns:
        spread = f"worst {min(returns):.5g}, median {statistics.median(returns):.5g}, best {max(returns):.5g}"
        out.print(f"  {len(returns):,} learners: {spread}")
    curve = published.run_folder / "curve.png"
    save_training_curve(published.history, f"{published.name}@{published.version}", curve)
    out.print(printable(f"  reward curve: {curve}"))
    if published.warning:
        err.print(f"warning: {published.warning}")
