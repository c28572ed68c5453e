"""The GPU path: as much of it as a CPU can check, and then the rest, for `make test-gpu`."""

import contextlib
import gc
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from actserve_policy import InvalidInput
from actserve_trainer import train
from actserve_trainer.algorithms.algorithm import Setup
from actserve_trainer.algorithms.cloning import Cloning
from actserve_trainer.envs.task import Task
from actserve_trainer.run import cuda_graph, network_learner, simulator_learner, sizing
from actserve_trainer.run.devices import Device
from actserve_trainer.settings.cloning import CloningSettings
from actserve_trainer.settings.resolving import resolve_settings
from tests.trainer.data.test_replay import Walk
from tests.trainer.deep.tasks import SHOP, TENSOR_SHOP, Lock, Tank, Tolls, advance, learning
from tests.trainer.workshops import TENSOR_WORKSHOP, WORKSHOP

JOBS = [
    ("CartPole-v1", {}),
    ("Acrobot-v1", {"network": "shared", "max_episode_steps": 3}),
    ("MountainCar-v0", {"returns": "n-step", "max_episode_steps": 20}),
    ("MountainCarContinuous-v0", {"noise_steps": 2, "optimizer": "muon", "max_episode_steps": 20}),
    ("Pendulum-v1", {"max_episode_steps": 20}),
    (SHOP, {"tensor_env": TENSOR_SHOP}),
    (SHOP, {"tensor_env": TENSOR_SHOP, "algorithm": "ppo", "epochs": 2, "minibatches": 2, "target_kl": 1e-6}),
    ("Pendulum-v1", {"algorithm": "ppo", "epochs": 2, "minibatches": 2, "memory": "lstm", "max_episode_steps": 7}),
    ("CartPole-v1", {"memory": "gru", "frames": 2, "precision": "bfloat16"}),
    (WORKSHOP, {"tensor_env": TENSOR_WORKSHOP}),
]
STEPPED_JOBS = [
    (Tolls, {}),
    (Lock, {"frames": 2}),
    (Tank, {"algorithm": "ppo", "epochs": 2, "minibatches": 2, "memory": "gru", "max_episode_steps": 3}),
]
"""Their simulators cannot be in a graph."""
SAC = {"algorithm": "sac", "critic_hidden": (8,), "batch_size": 8, "updates_per_step": 0.05}
REPLAYING_JOBS = [
    ("Pendulum-v1", SAC | {"max_episode_steps": 7}),
    (Tolls, SAC | {"frames": 2}),
    (Lock, SAC),
    (Walk, SAC | {"her": True}),
]
"""A graph holds only their learning from the buffer."""
SMALL = {"envs": 8, "rollout_steps": 5, "steps": 240, "hidden": (8, 8)}
aten = torch.ops.aten


class Tape(TorchDispatchMode):
    """A CUDA graph's rules on the CPU: a replay runs the recorded kernels on the recorded memory, and no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.register_generator_state = MagicMock()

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


def without_graphs(learner):
    learner._iterate = learner._play_and_learn
    learner._update = learner._learn
    learner._graphed = False
    return learner


def torch_with(**changes):
    return SimpleNamespace(**vars(torch) | changes)


@pytest.fixture
def pretend_gpu(monkeypatch):
    """The learner takes its CUDA path, with tensors on the device that is given, and a tape for a graph."""
    gc.collect()
    gc.freeze()  # each capture collects garbage, and would look through all that earlier tests imported

    def pretend(device):
        cuda = MagicMock(CUDAGraph=Tape, graph=lambda tape, **_: tape, stream=contextlib.nullcontext)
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
    with learning(env, device="cuda", **settings) as running, learning(env, device="cuda", **settings) as replaying:
        without_graphs(running)
        replaying.collector.next = None
        assert advance(replaying) == advance(running)
        np.testing.assert_equal(replaying.state(), running.state())


@pytest.mark.parametrize(("env", "settings"), STEPPED_JOBS + REPLAYING_JOBS)
def test_the_update_alone_is_replayed_where_the_simulator_or_a_buffer_cannot_be(env, settings, pretend_gpu):
    method, captured_by = ("replay", 0.5) if settings.get("algorithm") == "sac" else ("update", 0.1)
    settings = SMALL | settings
    pretend_gpu("cpu")
    with learning(env, device="cuda", **settings) as running, learning(env, device="cuda", **settings) as replaying:
        without_graphs(running)
        first_returns = advance(replaying, captured_by)
        setattr(replaying.algorithm, method, None)
        assert first_returns + advance(replaying) == advance(running)
        np.testing.assert_equal(replaying.state(), running.state())


@pytest.mark.parametrize(("env", "settings"), [JOBS[1], JOBS[7], STEPPED_JOBS[2]])
def test_trajectories_of_fixed_shapes_teach_what_the_usual_ones_do(env, settings, pretend_gpu):
    settings = SMALL | settings | {"steps": 120}
    pretend_gpu("cpu")
    with learning(env, **settings) as usual, learning(env, device="cuda", **settings) as fixed:
        assert advance(without_graphs(fixed)) == pytest.approx(advance(usual), rel=1e-4)
        torch.testing.assert_close(fixed.policy.state_dict(), usual.policy.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("env", "settings"), [JOBS[0], JOBS[7], JOBS[8]])
def test_a_replayed_evaluation_follows_the_policy_as_it_learns(env, settings, pretend_gpu):
    settings = SMALL | settings | {"steps": 80, "learning_rate": 0.1}
    pretend_gpu("cpu")
    with learning(env, device="cuda", **settings) as running, learning(env, device="cuda", **settings) as replaying:
        without_graphs(running)
        untrained = replaying.evaluate(None).mean_return
        assert untrained == running.evaluate(None).mean_return
        replaying.policy.act = None
        advance(replaying)
        advance(running)
        assert replaying.evaluate(None).mean_return == running.evaluate(None).mean_return != untrained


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
        learner.collector._fixed_shapes = True
        assert learner._play_and_learn().is_meta


@pytest.mark.parametrize(("env", "settings"), [("Pendulum-v1", {}), (SHOP, {"tensor_env": TENSOR_SHOP, "frames": 2})])
def test_a_replay_buffer_stays_on_its_device(env, settings, pretend_gpu):
    pretend_gpu("meta")
    with learning(env, **SMALL | SAC | settings) as learner, learner._torch(), OneDevice():
        learner.collector._fixed_shapes = True
        learner.algorithm.remember(learner.collector.next(learner.policy))
        assert all(scalar.is_meta for scalar in learner.algorithm.replay(40, learner._progress).values())


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_cloning_stays_on_its_device_and_never_waits_for_it(env, pretend_gpu):
    for device, rules in ("meta", OneDevice), ("cpu", Tape):
        pretend_gpu(device)
        with learning(env, memory="gru", **SMALL) as player, player._torch():
            player.collector._fixed_shapes = True
            data = player.collector.next(player.policy)
            setup = Setup(player._task, torch.device(device), player._generator, slots=0)
            cloning = Cloning(setup, CloningSettings(memory="gru", sequence_steps=1, hidden=(8,)))
            with rules():
                assert cloning.update(data, player._progress)["loss/policy"].device.type == device


@pytest.mark.parametrize(
    ("algorithm", "given", "kind"),
    [
        ("sac", {"tensor_env": "off"}, "cuda"),
        ("a2c", {}, "cpu"),  # the preset's run takes under a second on one core
        ("a2c", {"steps": 2_000_000}, "cuda"),
        ("a2c", {"envs": 16_384, "steps": 30_000_000}, "cuda"),
        ("ppo", {}, "cuda"),
        ("ppo", {"tensor_env": "off"}, "cpu"),
        ("ppo", {"tensor_env": "off", "hidden": (512, 512)}, "cuda"),
    ],
)
def test_auto_takes_a_gpu_where_it_gains(algorithm, given, kind, pretend_gpu):
    pretend_gpu("cpu")
    settings = resolve_settings(algorithm, "CartPole-v1", given)
    task = Task.inspect(settings.env_maker("CartPole-v1"))
    assert sizing.device_for(task, settings, on_tensors=settings.tensor_env != "off").kind == kind


@pytest.mark.parametrize(
    ("given", "kind", "expected"),
    [
        ({"hidden": (512, 512), "envs": 4096}, "cuda", True),
        ({"hidden": (512, 512), "envs": 4096}, "cpu", False),
        ({"hidden": (512, 512), "envs": 4096, "precision": "float32"}, "cuda", False),
        ({"hidden": (512, 512)}, "cuda", False),
        ({"envs": 4096}, "cuda", False),
    ],
)
def test_auto_takes_bfloat16_for_wide_layers_and_large_batches_on_a_gpu(given, kind, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    assert sizing.uses_bfloat16(resolve_settings("ppo", "", given), Device(kind, "")) == expected


def test_cuda_without_a_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InvalidInput, match='`device="cuda"` cannot be used'), learning("CartPole-v1", device="cuda"):
        pass


def test_a_card_that_torch_cannot_use_is_passed_over(monkeypatch):
    """torch says that such a card is available, and fails at the first kernel."""

    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(sizing, "torch", torch_with(backends=MagicMock(), cuda=MagicMock(), ones=fail))
    with learning("CartPole-v1", device="auto") as learner:
        assert learner.device.kind == "cpu"
        assert "no kernel image" in learner.device.reason


@pytest.mark.gpu
@pytest.mark.parametrize(("env", "settings"), JOBS + STEPPED_JOBS + REPLAYING_JOBS)
def test_a_real_graph_learns_what_eager_kernels_do(env, settings):
    settings = SMALL | settings | {"device": "cuda"}
    with learning(env, **settings) as replaying, learning(env, **settings) as running:
        without_graphs(running)
        assert advance(replaying) == pytest.approx(advance(running), rel=1e-4)
        torch.testing.assert_close(replaying.policy.state_dict(), running.policy.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("env", "settings"), JOBS[:5])
def test_a_real_graph_evaluates_as_eager_kernels_do(env, settings):
    settings = SMALL | settings | {"device": "cuda"}
    with learning(env, **settings) as replaying, learning(env, **settings) as running:
        expected = without_graphs(running).evaluate(None).mean_return
        assert [replaying.evaluate(None).mean_return for _ in range(2)] == pytest.approx([expected] * 2, rel=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("env", "settings"), [*JOBS, *STEPPED_JOBS, *REPLAYING_JOBS, (Tank, {"returns": "monte-carlo"})]
)
def test_a_run_resumes_exactly(env, settings):
    settings = SMALL | settings | {"device": "cuda"}
    with learning(env, **settings) as whole, learning(env, **settings) as resumed:
        advance(whole, 0.4)
        resumed.restore(whole.state())
        assert advance(resumed) == advance(whole)
        np.testing.assert_equal(resumed.state(), whole.state())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("a2c", {}),
        ("a2c", {"compile": True}),
        ("ppo", {"steps": 80_000}),
        ("ppo", {"steps": 80_000, "tensor_env": "off"}),
        ("ppo", {"steps": 80_000, "compile": True, "precision": "bfloat16", "hidden": (256, 256)}),
    ],
)
def test_cartpole_is_solved(algorithm, settings, tmp_path):
    trained = train(algorithm, "CartPole-v1", models=tmp_path, device="cuda", **settings)
    assert trained.device.kind == "cuda"
    assert trained.score.mean_return >= 495
