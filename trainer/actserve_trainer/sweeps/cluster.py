"""Trials on a Ray cluster. Code goes out and bundles come back through Ray, so the nodes share no disk."""

import contextlib
import logging
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ray

from actserve_policy.bundle import Bundle
from actserve_policy.errors import ActserveError, InvalidInput
from actserve_trainer.sweeps.plan import Trial
from actserve_trainer.sweeps.trial import Failure, run_trial

RETRIES = 3
"""For a trial whose worker or node dies. One that raises is not tried again."""


@contextlib.contextmanager
def run_on_ray(
    trials: Mapping[int, Trial], address: str, files: list[Path]
) -> Iterator[Iterator[tuple[int, Bundle | Failure]]]:
    with _connected(address, files):
        on_gpu = {number: trial.settings.device == "cuda" for number, trial in trials.items()}
        if any(on_gpu.values()) and not ray.cluster_resources().get("GPU"):
            raise InvalidInput(f'the sweep sets device = "cuda", but the Ray cluster at {address} has no GPU')
        task = ray.remote(run_trial)
        yield _as_they_end(
            {
                task.options(num_cpus=1, num_gpus=int(on_gpu[number]), max_retries=RETRIES).remote(trial): number
                for number, trial in trials.items()
            }
        )


def _as_they_end(numbers: dict[Any, int]) -> Iterator[tuple[int, Bundle | Failure]]:
    while numbers:
        (ended,), _ = ray.wait(list(numbers))
        try:
            result = ray.get(ended)
        except ray.exceptions.RayError as error:
            result = Failure(f"Ray could not run it: {str(error).strip().splitlines()[-1]}")
        yield numbers.pop(ended), result


@contextlib.contextmanager
def _connected(address: str, files: list[Path]) -> Iterator[None]:
    """Only the named files are sent, never the whole working directory with its models and secrets."""
    with tempfile.TemporaryDirectory() as staged:
        for file in files:
            if file.is_absolute() or ".." in file.parts:
                raise InvalidInput(
                    f"a cluster gets only files under the working directory, by relative paths, not {file}"
                )
            (staged / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, staged / file)
        runtime = {"env_vars": {"NUMBA_NUM_THREADS": "1"}, **({"working_dir": staged} if files else {})}
        try:
            ray.init(address, runtime_env=runtime, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise ActserveError(f"cannot use the Ray cluster at {address}: {error}") from None
        try:
            yield
        finally:
            ray.shutdown()
