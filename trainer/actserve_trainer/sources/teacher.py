"""A teacher, which is a rule or a version, says what it would have done in each step of an episode."""

import dataclasses
import re

import numpy as np

from actserve_evaluation.episodes import Actor, Batch, OneAtATime, Outcome, actor_of
from actserve_evaluation.rules import rule_actor
from actserve_policy.errors import InvalidInput
from actserve_policy.signature import Signature
from actserve_policy.spaces import Array, Space, flatten, stack, unflatten
from actserve_policy.store import Store, parse_reference
from actserve_trainer.envs.task import Task
from actserve_trainer.traffic.steps import Steps

_EPISODES_AT_ONCE = 1024


def teacher_named(reference: str | None, task: Task, store: Store | None) -> Actor:
    """`FILE.py:NAME` or `NAME[@VERSION]`."""
    if reference is None:
        raise InvalidInput("cloning in an environment needs `teacher=`: a rule as FILE.py:NAME, or a version")
    if re.fullmatch(r".+\.py(:.*)?", reference):
        return rule_actor(reference, task.observation_space, task.action_space)
    if store is None:
        raise InvalidInput("a sweep's teacher must be a rule, as FILE.py:NAME")
    policy = store.load(*parse_reference(reference))
    if other := Signature.of(policy.manifest).other_spaces(task.observation_space, task.action_space):
        raise InvalidInput(f"{reference} cannot teach in {task.spec.id}: it has {other[0]}")
    if policy.info.needs_mask and not task.masked:
        raise InvalidInput(f"{reference} cannot teach in {task.spec.id}: it needs action masks, and there are none")
    return actor_of(policy)


def labelled(steps: Steps, teacher: Actor, space: Space, seeds: Array) -> Steps:
    """With the teacher's actions. It is shown each episode in order, so one with memory remembers what happened."""
    asked = []
    answers = []
    width = 1 if isinstance(teacher, OneAtATime) else _EPISODES_AT_ONCE
    for first in range(0, len(steps.ends), width):
        lengths = steps.lengths[first : first + width]
        for time in range(lengths.max()):
            slots = np.flatnonzero(lengths > time)
            rows = steps.starts[first + slots] + time
            batch = Batch(
                observations=unflatten(space, (leaf[rows] for leaf in steps.observations)),
                masks=None if steps.masks is None else steps.masks[rows],
                seeds=seeds[first + slots].astype(np.uint64),
                steps=np.full(len(rows), time, np.uint64),
                slots=slots,
            )
            asked.append(rows)
            answers.append(teacher(batch))
    return dataclasses.replace(steps, actions=np.concatenate(answers)[np.concatenate(asked).argsort()])


def steps_of(outcomes: list[Outcome], space: Space) -> Steps:
    """From episodes whose every step was recorded. Their last observations are left out, as no teacher acts on them."""
    played = [step for outcome in outcomes for step in outcome.steps]
    observations = flatten(space, stack(space, [step.observation for step in played]))
    ends = np.cumsum([outcome.length for outcome in outcomes]) - 1
    ended = np.isin(np.arange(len(played)), ends)
    return Steps(
        observations=observations,
        last_observations=[leaf[ends] for leaf in observations],
        masks=None if played[0].mask is None else np.array([step.mask for step in played]),
        actions=np.array([step.action for step in played]),
        log_probs=np.full(len(played), np.nan),
        versions=np.zeros(len(played), np.int64),
        rewards=np.array([step.reward for step in played]),
        terminated=ended,
        ended=ended,
    )
