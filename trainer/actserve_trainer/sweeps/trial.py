"""What a worker does, wherever it runs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeAlias

from actserve_evaluation.environments.user_code import running_user_code
from actserve_policy.bundle import Bundle
from actserve_policy.errors import ActserveError
from actserve_trainer.run.simulator_run import fit
from actserve_trainer.sweeps.plan import Trial


class Failure(NamedTuple):
    reason: str


Runner: TypeAlias = Callable[[Mapping[int, Trial]], AbstractContextManager[Iterator[tuple[int, Bundle | Failure]]]]
"""Runs numbered trials, and gives their results as they end. Leaving the context stops the rest."""


def run_trial(trial: Trial) -> Bundle | Failure:
    try:
        with running_user_code("training"):
            return fit(*trial).bundle
    except ActserveError as error:
        return Failure(str(error))
