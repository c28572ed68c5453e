"""Reads a log that an off-policy algorithm learns from while it also plays a simulator."""

import os
from datetime import datetime

from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.description import output_for
from actserve_policy.errors import InvalidInput
from actserve_policy.signature import Signature
from actserve_policy.store import Store
from actserve_trainer.algorithms.needs import Needs
from actserve_trainer.envs.task import Task
from actserve_trainer.traffic.fixed import LoggedSteps, read_steps
from actserve_trainer.traffic.settings import LogSettings


def steps_for(
    task: Task, decisions: str | os.PathLike[str], name: str, store: Store, needs: Needs, since: datetime | None
) -> LoggedSteps:
    """The newest episodes, read by the policy's reward rules."""
    log = DecisionLog(decisions, name)
    own = Signature.of(task.describe("network", output_for(task.action_space), None))
    if other := own.other_spaces(*log.spaces):
        raise InvalidInput(f"the log of {log.name} does not fit: {task.spec.id} has {other[0]}")
    return read_steps(log, store, task, needs, LogSettings(), since, None)
