"""The CUDA kernel. numba picks its simulator at import, so each check that has no GPU runs in a process of its own."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from actserve_evaluation.environments.making import EnvMaker
from actserve_trainer import train
from actserve_trainer.envs.task import Task
from actserve_trainer.tables.learner import TableLearner
from actserve_trainer.tables.settings import TableSettings
from tests.commands import ROOT
from tests.marks import slow

pytest.importorskip("numba_cuda")


def learner(rule, device, env="FrozenLake-v1", **settings):
    return TableLearner(
        rule,
        Task.inspect(EnvMaker(env, {}, settings.get("max_episode_steps"))),
        TableSettings(device=device, **settings),
    )


def finished(learner):
    curve = []
    while learner.progress < 1:
        curve += learner.advance(1).returns.tolist()
    return learner.state() | {"curve": np.array(curve)}


def check_simulated():
    """numba's simulator says that it is an old card."""
    assert "needs compute capability 7.5" in learner("sarsa", "auto", learners=1024).device.reason
    with mock.patch("numba.cuda.current_context") as context:
        context().device.compute_capability = (9, 0)
        check_equal_bits()


def check_equal_bits():
    for rule, env in [("sarsa", "FrozenLake-v1"), ("expected-sarsa", "CliffWalking-v1"), ("q-learning", "Taxi-v4")]:
        settings = {"env": env, "learners": 3, "episodes": 100 if rule == "sarsa" else 2, "max_episode_steps": 50}
        on_gpu = learner(rule, "cuda", **settings)
        assert on_gpu.device.kind == "cuda"
        cpu = finished(learner(rule, "cpu", **settings))
        gpu = finished(on_gpu)
        assert cpu["q"].any()
        np.testing.assert_equal(gpu, cpu)


def check_ptx():
    import numba
    from numba import cuda

    from actserve_trainer.tables.cuda import kernel

    engine = learner("sarsa", "cpu")._engine
    records = np.empty((1, 1)), np.empty((1, 1), np.int64)
    types = tuple(map(numba.typeof, (engine._loop, tuple(engine._transitions), tuple(engine._population), *records)))
    device = SimpleNamespace(compute_capability=(9, 0))
    with mock.patch("numba.cuda.dispatcher.get_current_device", return_value=device):  # asked for despite `cc`
        ptx, _ = cuda.compile_ptx(kernel, types, cc=(9, 0))
    assert ".entry" in ptx
    assert str(0x9E3779B97F4A7C15 - 2**64) in ptx  # the loop's random source is in it


@pytest.mark.parametrize(("check", "simulated"), [("check_simulated", "1"), slow("check_ptx", "0")])
def test_without_a_gpu(check, simulated):
    code = f"from tests.trainer.tables.test_cuda import *; {check}()"
    env = os.environ | {"NUMBA_ENABLE_CUDASIM": simulated}
    done = subprocess.run([sys.executable, "-Wignore", "-c", code], cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_many_learners_solve_the_lake(device, tmp_path):
    settings = {"models": tmp_path, "learners": 1024, "episodes": 40_000, "device": device}
    runs = [train("sarsa", "FrozenLake-v1", **settings) for _ in range(2)]
    assert runs[0].device.kind == device
    assert runs[0].findings.exact_return >= 0.73
    assert runs[0].bundle.files == runs[1].bundle.files
