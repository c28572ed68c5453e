"""`sweep`: run what is not yet done, rank, and publish the winner."""

import contextlib
import json
import logging
import os
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from actserve_evaluation.episodes import actor_of
from actserve_evaluation.statistics import Interval, interquartile_mean, interquartile_mean_interval
from actserve_evaluation.tasks import default_name
from actserve_policy.bundle import Bundle
from actserve_policy.cores import usable_cores
from actserve_policy.description import Score
from actserve_policy.errors import ActserveError, InvalidInput
from actserve_policy.store import Store, check_name
from actserve_trainer.envs.seeds import rescoring_seeds
from actserve_trainer.envs.task import Task
from actserve_trainer.run.folders import locked, work_folder
from actserve_trainer.settings.critic_only import policy_space
from actserve_trainer.sweeps.dependencies import fingerprint, needed_files
from actserve_trainer.sweeps.plan import SweepPlan, Trial
from actserve_trainer.sweeps.trial import Failure, Runner

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ranked:
    """One combination of settings."""

    settings: dict[str, Any]
    scores: dict[int, float]
    """By seed."""
    failures: dict[int, str]
    interquartile_mean: float | None
    interval: Interval | None


@dataclass(frozen=True)
class Swept:
    name: str
    version: int
    env: str
    ranking: list[Ranked]
    """Best first. A combination with failed trials comes after those with fewer."""
    seed: int
    """The seed of the published trial, which is the best of the first combination."""
    score: Score
    """Of the published policy, on episodes that had no part in the ranking."""
    folder: Path
    """Holds `results.json`."""


def sweep(
    file: str | os.PathLike[str],
    *,
    models: str | os.PathLike[str] = "models",
    workers: int | None = None,
    ray: str | None = None,
    concurrency: int | None = None,
    work_dir: str | os.PathLike[str] | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> Swept:
    """Runs a sweep's file, keeping each finished trial so that the same call goes on after an interruption.

    `workers` is the number of local processes, and `ray` the address of a cluster to use instead.
    `concurrency` is the most instances of the environment that all trials together have open.
    `on_progress` gets the number of trials that have ended, and of all.
    """
    plan = SweepPlan.read(Path(file))
    store = Store(models)
    trials = plan.trials()
    name = default_name(plan.algorithm, plan.env) if plan.name is None else check_name(plan.name)
    sweeps = work_folder(store, name, work_dir) / "sweeps"
    settings = trials[0].settings
    concurrency = settings.concurrency if concurrency is None else concurrency
    masks = any(trial.settings.masks for trial in trials)
    task = Task.inspect(settings.env_maker(plan.env), masks, concurrency)
    store.check_publishable(name, policy_space(task.observation_space, settings.privileged), task.action_space)
    files = needed_files(plan, trials)
    concurrency = 1 if task.env.only_one else concurrency
    if concurrency and ray:
        raise InvalidInput("a cluster starts as many trials as it has cores, so it cannot limit the open instances")
    runner, at_once = _runner(trials, workers, ray, files, concurrency)
    if concurrency:
        share = {"concurrency": concurrency // at_once}
        trials = [trial._replace(settings=trial.settings.model_copy(update=share)) for trial in trials]
    unfinished = sweeps / f"unfinished-{fingerprint(trials, files)}"

    with locked(unfinished):
        finished = Store(unfinished)
        outcomes = _run(trials, finished, runner, on_progress or (lambda done, total: None))
        starts = range(0, len(trials), plan.seeds)
        rows = {
            start: _ranked(combination, outcomes[start : start + plan.seeds])
            for start, combination in zip(starts, plan.combinations(), strict=True)
        }
        order = sorted(rows, key=lambda start: (len(rows[start].failures), -(rows[start].interquartile_mean or 0)))
        first = order[0]
        winner = rows[first]
        if not winner.scores:
            raise ActserveError(f"every trial failed; the first: {winner.failures[0]}")
        seed = max(winner.scores, key=winner.scores.__getitem__)
        bundle, score = _rescored(_trial_bundle(finished, first + seed), task, trials[first].settings.score_episodes)
        folder = sweeps / f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"
        swept = Swept(
            name=name,
            version=store.publish(name, bundle),
            env=plan.env,
            ranking=[rows[start] for start in order],
            seed=seed,
            score=score,
            folder=folder,
        )
        folder.mkdir()
        results = {
            "version": swept.version,
            "seed": seed,
            "score": dict(score),
            "ranking": list(map(asdict, swept.ranking)),
        }
        (folder / "results.json").write_text(json.dumps(results, indent=2) + "\n", "utf-8")
    shutil.rmtree(unfinished)
    return swept


def _runner(
    trials: list[Trial], workers: int | None, ray: str | None, files: list[Path], concurrency: int | None
) -> tuple[Runner, int]:
    """The runner, and the most trials that it runs at once."""
    if workers is not None and (ray or workers < 1):
        raise InvalidInput("`workers=` takes a number of local processes from 1, and does not go with `ray=`")
    if ray:
        from actserve_trainer.sweeps.cluster import run_on_ray

        return partial(run_on_ray, address=ray, files=files), len(trials)
    from actserve_trainer.sweeps.local import run_locally

    on_gpu = any(trial.settings.device == "cuda" for trial in trials)
    workers = min(workers or (1 if on_gpu else max(1, int(usable_cores()))), concurrency or len(trials))
    return partial(run_locally, workers=workers), workers


def _run(
    trials: list[Trial], finished: Store, runner: Runner, on_progress: Callable[[int, int], None]
) -> list[float | Failure]:
    """Each trial's score. `finished` is a store in which each trial's bundle has its number for a name."""
    outcomes: dict[int, float | Failure] = {}
    for name in finished.names():
        outcomes[int(name)] = _score(_trial_bundle(finished, int(name)))
    if outcomes:
        logger.info("%d of %d trials are done already", len(outcomes), len(trials))
    on_progress(len(outcomes), len(trials))
    waiting = {number: trial for number, trial in enumerate(trials) if number not in outcomes}
    with runner(waiting) if waiting else contextlib.nullcontext(()) as results:
        for number, result in results:
            if isinstance(result, Failure):
                logger.warning(
                    "trial %d, with seed %d, failed: %s", number, trials[number].settings.seed, result.reason
                )
                outcomes[number] = result
            else:
                finished.publish(str(number), result)
                outcomes[number] = _score(result)
            on_progress(len(outcomes), len(trials))
    return [outcomes[number] for number in range(len(trials))]


def _trial_bundle(finished: Store, number: int) -> Bundle:
    """The newest version: an earlier attempt may have been killed while it stored version 1."""
    return finished.bundle(str(number), finished.versions(str(number))[-1])


def _score(bundle: Bundle) -> float:
    assert bundle.manifest.score is not None
    return bundle.manifest.score.mean_return


def _ranked(settings: dict[str, Any], outcomes: list[float | Failure]) -> Ranked:
    scores = {seed: outcome for seed, outcome in enumerate(outcomes) if not isinstance(outcome, Failure)}
    failures = {seed: outcome.reason for seed, outcome in enumerate(outcomes) if isinstance(outcome, Failure)}
    values = list(scores.values())
    if not values:
        return Ranked(settings, scores, failures, None, None)
    return Ranked(settings, scores, failures, interquartile_mean(values), interquartile_mean_interval(values))


def _rescored(bundle: Bundle, task: Task, episodes: int) -> tuple[Bundle, Score]:
    """Scores the winner again on new seeds. Its own score is the best of many, and so biased upwards."""
    with task.player() as player:
        returns = player.returns(actor_of(bundle.open("winner", 1)), rescoring_seeds(episodes))
    score = Score(mean_return=float(returns.mean()), episodes=episodes)
    return Bundle(bundle.manifest.model_copy(update={"score": score}), bundle.files), score
