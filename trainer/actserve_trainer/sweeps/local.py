"""Trials on this machine's cores."""

import contextlib
import multiprocessing
import os
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, as_completed
from typing import Any

import pebble

from actserve_policy.bundle import Bundle
from actserve_trainer.sweeps.plan import Trial
from actserve_trainer.sweeps.trial import Failure, run_trial


@contextlib.contextmanager
def run_locally(trials: Mapping[int, Trial], workers: int) -> Iterator[Iterator[tuple[int, Bundle | Failure]]]:
    # Unlike the standard library's pool, pebble's outlives a worker that a simulator crashes.
    spawn: Any = multiprocessing.get_context("spawn")
    pool = pebble.ProcessPool(min(workers, len(trials)), initializer=_prepare_worker, context=spawn)
    try:
        numbers: dict[Future[Any], int] = {pool.schedule(run_trial, [trial]): n for n, trial in trials.items()}
        yield ((numbers.pop(future), _result(future)) for future in as_completed(numbers))
    finally:
        pool.stop()  # type: ignore[no-untyped-call]
        pool.join()


def _result(future: Future[Bundle | Failure]) -> Bundle | Failure:
    try:
        return future.result()
    except pebble.ProcessExpired as error:
        return Failure(f"its process died with status {error.exitcode}")


def _prepare_worker() -> None:
    """A worker takes one core, and does not outlive a sweep that is killed."""
    os.environ.update(OMP_NUM_THREADS="1", NUMBA_NUM_THREADS="1")

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
