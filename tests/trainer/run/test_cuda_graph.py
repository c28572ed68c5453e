"""The GPU path: as much of it as a CPU can check, and then the rest, for `make test-gpu`."""

import contextlib
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from actserve_policy import InvalidInput
from actserve_trainer import train
from actserve_trainer.run import cuda_graph, network_learner, simulator_learner, sizing
from tests.trainer.deep.tasks import SHOP, TENSOR_SHOP, Lock, Tank, Tolls, advance, learning

JOBS = [
    ("CartPole-v1", {}),
    ("Acrobot-v1", {"network": "shared", "max_episode_steps": 3}),
    ("MountainCar-v0", {"returns": "n-step", "max_episode_steps": 20}),
    ("MountainCarContinuous-v0", {"noise_steps": 2, "max_episode_steps": 20}),
    ("Pendulum-v1", {"max_episode_steps": 20}),
    (SHOP, {"tensor_env": TENSOR_SHOP}),
    (SHOP, {"tensor_env": TENSOR_SHOP, "algorithm": "ppo", "epochs": 2, "minibatches": 2}),
    ("Pendulum-v1", {"algorithm": "ppo", "epochs": 2, "minibatches": 2, "memory": "lstm", "max_episode_steps": 7}),
    ("CartPole-v1", {"memory": "gru", "frames": 2}),
]
SMALL = {"envs": 8, "rollout_steps": 5, "steps": 400, "hidden": (8, 8)}
aten = torch.ops.aten


class Tape(TorchDispatchMode):
    """A CUDA graph's rules on the CPU: a replay runs the recorded kernels on the recorded memory, and no Python."""

    def __init__(self):
        super().__init__()
        self.calls, self.register_generator_state = [], MagicMock()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        with self:  # in inference mode, calls such as `to` arrive before they are broken into kernels
            result = function.decompose(*args, **(kwargs or {}))
        if result is not NotImplemented:
            return result
        tags = set(function.tags)
        # Indexing is tagged for its boolean form alone.
        if function is aten.index.Tensor and all(index.dtype != torch.bool for index in args[1]):
            tags = set()
        assert not tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}, f"{function} waits"
        assert function is not aten.lift_fresh.default, "a tensor is copied from the host"
        if torch.Tag.nondeterministic_seeded in tags:
            assert any(isinstance(given, torch.Generator) for given in tree_leaves((args, kwargs)))
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.calls.append((function, args, kwargs or {}, result))
        return result

    @torch.inference_mode()  # kernels know nothing of autograd
    def replay(self):
        for function, args, kwargs, result in self.calls:
            for recorded, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if recorded is not None:  # a kernel that changes a list of tensors gives nothing
                    recorded.copy_(new)


def torch_with(**changes):
    return SimpleNamespace(**vars(torch) | changes)


@pytest.fixture
def pretend_gpu(monkeypatch):
    """The learner takes its CUDA path, with tensors on the device that is given, and a tape for a graph."""

    def pretend(device):
        cuda = MagicMock(CUDAGraph=Tape, graph=lambda tape, stream: tape, stream=contextlib.nullcontext)
        monkeypatch.setattr(sizing, "_lacking", lambda: None)
        monkeypatch.setattr(cuda_graph, "torch", torch_with(cuda=cuda))
        patched = torch_with(device=lambda _: torch.device(device), Generator=lambda _=None: torch.Generator())
        monkeypatch.setattr(simulator_learner, "torch", patched)
        monkeypatch.setattr(network_learner, "torch", patched)

    return pretend


@pytest.mark.parametrize(("env", "settings"), JOBS)
def test_replaying_the_recorded_update_learns_what_running_it_does(env, settings, pretend_gpu):
    settings = SMALL | settings
    pretend_gpu("cpu")
    with learning(env, **settings) as running, learning(env, device="cuda", **settings) as replaying:
        replaying.collector.next = None
        assert advance(replaying) == advance(running)
        np.testing.assert_equal(replaying.state(), running.state())


class OneDevice(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = [given for given in tree_leaves((args, kwargs, result)) if isinstance(given, torch.Tensor)]
        assert all(tensor.is_meta for tensor in tensors), f"{function} uses the host's memory"
        return result


@pytest.mark.parametrize(("env", "settings"), JOBS)
def test_an_update_stays_on_its_device(env, settings, pretend_gpu):
    """The meta device holds no values, so reading one fails as well."""
    pretend_gpu("meta")
    with learning(env, **SMALL | settings) as learner, learner._torch(), OneDevice():
        assert learner._play_and_learn().is_meta


def test_auto_takes_a_gpu_by_the_size_of_the_job(pretend_gpu):
    pretend_gpu("cpu")
    with learning("CartPole-v1", device="auto", envs=64) as small:
        assert small.device == ("cpu", "environments × multiplications is 585,920, and a GPU is taken from 5,000,000")
    with learning("CartPole-v1", device="auto", envs=1024, rollout_steps=1) as large:
        assert large.device.kind == "cuda"


def test_cuda_without_a_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InvalidInput, match='`device="cuda"` cannot be used'), learning("CartPole-v1", device="cuda"):
        pass


def test_a_card_that_torch_cannot_use_is_passed_over(monkeypatch):
    """torch says that such a card is available, and fails at the first kernel."""

    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(sizing, "torch", torch_with(backends=MagicMock(), cuda=MagicMock(), ones=fail))
    with learning("CartPole-v1", device="auto", envs=1024, rollout_steps=1) as learner:
        assert learner.device.kind == "cpu"
        assert "no kernel image" in learner.device.reason


@pytest.mark.gpu
@pytest.mark.parametrize(("env", "settings"), JOBS)
def test_a_real_graph_learns_what_eager_kernels_do(env, settings):
    settings = SMALL | settings | {"device": "cuda"}
    with learning(env, **settings) as replaying, learning(env, **settings) as running:
        running._iterate = running._play_and_learn
        assert advance(replaying) == pytest.approx(advance(running), rel=1e-4)
        torch.testing.assert_close(replaying.policy.state_dict(), running.policy.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("env", "settings"), [*JOBS, (Tolls, {}), (Lock, {"frames": 2}), (Tank, {"returns": "monte-carlo"})]
)
def test_a_run_resumes_exactly(env, settings):
    settings = SMALL | settings | {"device": "cuda"}
    with learning(env, **settings) as whole, learning(env, **settings) as resumed:
        advance(whole, 0.4)
        resumed.restore(whole.state())
        assert advance(resumed) == advance(whole)
        np.testing.assert_equal(resumed.state(), whole.state())


@pytest.mark.gpu
@pytest.mark.parametrize(("algorithm", "settings"), [("a2c", {}), ("ppo", {"steps": 80_000})])
def test_cartpole_is_solved(algorithm, settings, tmp_path):
    trained = train(algorithm, "CartPole-v1", models=tmp_path, device="cuda", **settings)
    assert trained.device.kind == "cuda"
    assert trained.score.mean_return >= 495
