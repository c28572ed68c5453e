"""Helper processes step a share of the environments, and change nothing but the speed."""

import os
from dataclasses import replace

import gymnasium
import numpy as np
import pytest

from actserve_evaluation.environments import helpers
from actserve_evaluation.environments.checking import check
from actserve_evaluation.environments.making import EnvMaker
from actserve_evaluation.environments.recordings import Speed
from actserve_trainer.run.simulator_run import SimulatorRun
from actserve_trainer.settings.resolving import resolve_settings
from tests.trainer.deep.tasks import Tolls, advance


def process_of(instance, _):
    return os.getpid()


def test_the_policy_does_not_depend_on_the_number_of_helpers():
    states = []
    for count in 0, 2:
        given = {"helpers": count, "envs": 5, "rollout_steps": 7, "steps": 140, "hidden": (8,)}
        run = SimulatorRun("a2c", Tolls, resolve_settings("a2c", "", given))
        try:
            advance(run._learner)
            states.append(run._learner.state())
            processes = [run.task.pool.call(slot, process_of) for slot in range(5)]
        finally:
            run.close()
        assert processes[0] == os.getpid()
        assert len(set(processes)) == count + 1
    np.testing.assert_equal(*states)


def test_an_environment_that_differs_in_another_process_stays_here():
    here = os.getpid()

    def make():
        return gymnasium.wrappers.TransformReward(Tolls(), lambda reward: reward + (os.getpid() != here))

    assert helpers.with_helpers(check(EnvMaker(make)), 1).layout.helpers == 0


@pytest.mark.parametrize(
    ("microseconds", "slots", "steps", "cores", "expected"),
    [
        (160, 16, 1e6, 2, 1),
        (160, 16, 1e6, 64, 5),
        (160, 16, 1e6, 1.5, 0),
        (160, 16, 30_000, 2, 0),
        (160, 2, 1e6, 2, 0),
        (20, 256, 1e7, 2, 0),
    ],
)
def test_helpers_are_taken_where_they_pay(microseconds, slots, steps, cores, expected, monkeypatch):
    monkeypatch.setattr(helpers, "usable_cores", lambda: cores)
    env = replace(check(EnvMaker(Tolls)), speed=Speed(microseconds / 1e6, microseconds / 1e6))
    assert helpers.helpers_that_pay(env, slots, steps) == expected
