"""`--precision` and `--compile` change how fast a network learns, and neither what it learns nor what is served."""

import copy
import json
import subprocess

import numpy as np
import onnx
import pytest
import torch

from actserve_policy import Store
from actserve_policy.bundle import NETWORK
from actserve_trainer import train
from tests.commands import ACTSERVE, environment
from tests.trainer.deep.tasks import SHOP, TENSOR_SHOP, advance, learning

SMALL = {"envs": 8, "rollout_steps": 4, "steps": 96, "hidden": (8, 8)}


def test_bfloat16_is_for_training_alone():
    with learning("CartPole-v1", precision="bfloat16", **SMALL) as lower, learning("CartPole-v1", **SMALL) as usual:
        advance(lower)
        advance(usual)
    weights = lower.parameters()
    assert weights["actor.0.weight"].dtype == np.float32
    assert 0 < np.abs(weights["actor.0.weight"] - usual.parameters()["actor.0.weight"]).max() < 0.02
    observations = [np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)]
    np.testing.assert_equal(lower.outputs(weights)(observations), usual.outputs(weights)(observations))


@pytest.mark.slow
def test_cartpole_is_solved_in_bfloat16(tmp_path):
    trained = train("a2c", "CartPole-v1", models=tmp_path, precision="bfloat16")
    assert trained.score.mean_return >= 475
    graph = onnx.load_from_string(Store(tmp_path).bundle(trained.name, 1).files[NETWORK]).graph
    assert onnx.TensorProto.BFLOAT16 not in {a.i for node in graph.node for a in node.attribute if a.name == "to"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Pendulum-v1", {"algorithm": "ppo", "epochs": 2, "minibatches": 2, "memory": "gru", "max_episode_steps": 7}),
        (SHOP, {"tensor_env": TENSOR_SHOP}),
    ],
)
def test_compiling_changes_only_the_rounding(env, settings):
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with learning(env, compile=True, **SMALL | settings) as compiled, learning(env, **SMALL | settings) as plain:
        assert advance(compiled) == pytest.approx(advance(plain), rel=1e-4)
        torch.testing.assert_close(compiled.policy.state_dict(), plain.policy.state_dict(), atol=1e-4, rtol=1e-3)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= graphs + 4


def test_a_compiled_network_is_exported_and_a_copy_of_it_acts_by_its_own_weights():
    with learning("CartPole-v1", compile=True, **SMALL) as compiled, learning("CartPole-v1", **SMALL) as plain:
        assert compiled.export(plain.parameters()) == plain.export(plain.parameters())
        copied = copy.deepcopy(compiled.policy).requires_grad_(False)
    for action in 0, 1:
        copied.actor_output.bias.zero_()[action] = 100
        assert copied.act([torch.zeros(1, 4)], None, {})[0][0].item() == action


@pytest.mark.slow
def test_a_compiled_run_publishes_or_says_what_it_lacks(tmp_path):
    command = [*ACTSERVE, "train", "a2c", "CartPole-v1", "--compile", "--models", tmp_path, "--json"]
    lacking = environment(CXX=str(tmp_path / "absent"), TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"))
    refused = subprocess.run(command, env=lacking, capture_output=True, text=True)
    assert refused.returncode == 2
    assert "C++ compiler" in " ".join(refused.stderr.split())
    assert json.loads(subprocess.check_output(command, env=environment()))["score"]["mean_return"] >= 475
