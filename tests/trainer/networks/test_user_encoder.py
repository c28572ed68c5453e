"""`encoder=`: a user's own module."""

import numpy as np
import pytest
import torch

from actserve_policy import InvalidInput, Store
from actserve_trainer import train
from tests.trainer.deep.tasks import Tank, Tolls, collected, learning

SOURCE = """
import torch
from torch import nn

class Lanes(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.unused = nn.Linear(1, 1)
        self.gain = nn.Parameter(torch.ones(()), requires_grad=False)
        inputs = space["prices"].shape[0] + space["vehicle"].shape[0]
        self.layers = nn.Sequential(nn.Linear(inputs, 16), nn.BatchNorm1d(16), nn.Dropout(0.5))

    def forward(self, gate):
        mean = gate["prices"].mean(1, keepdim=True)
        return self.gain * self.layers(torch.cat([gate["prices"] - mean, gate["vehicle"]], 1))

class Echo(nn.Module):
    def forward(self, gate):
        self.given = gate
        return gate["prices"].flatten(1)

def flat():
    return nn.Flatten(0)

def across_the_batch():
    return nn.Softmax(0)

def no_module():
    return len

def too_wide():
    return nn.Linear(7, 2)

class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > -1e9 else -x
"""


@pytest.fixture
def source(tmp_path):
    (tmp_path / "encoders.py").write_text(SOURCE)
    return tmp_path / "encoders.py"


def test_it_is_trained_served_without_its_code_and_gone_on_from(source, tmp_path):
    settings = {"models": tmp_path, "evaluations": 1, "eval_episodes": 2, "score_episodes": 2}
    settings |= {"envs": 8, "rollout_steps": 16}
    first = train("a2c", Tolls, encoder=f"{source}:Lanes", steps=12_000, learning_rate=0.01, **settings)
    with pytest.raises(InvalidInput, match=r"trained with the encoder .*Lanes: pass `encoder=` again"):
        train("a2c", Tolls, start_from=first.name, **settings)
    train("a2c", Tolls, encoder=f"{source}:Lanes", start_from=first.name, steps=1, seed=1, **settings)
    source.unlink()

    assert b"Lanes" not in first.bundle.files["policy.onnx"]
    gates = [Tolls().reset(seed=seed)[0] for seed in range(100)]
    policies = [Store(tmp_path).load(first.name, version) for version in (1, 2)]
    trained, continued = ([policy.predict(gate, details=True) for gate in gates] for policy in policies)
    paid = np.mean([Tolls.costs(gate)[answer.action - 1] for answer, gate in zip(trained, gates, strict=True)])
    open_lanes = [Tolls.costs(gate)[gate["action_mask"] == 1] for gate in gates]
    least, by_chance = np.mean([(costs.min(), costs.mean()) for costs in open_lanes], 0)
    assert paid - least < (by_chance - least) / 3
    np.testing.assert_allclose(*([answer.details.value for answer in side] for side in (trained, continued)), rtol=1e-4)


def test_it_gets_each_part_of_each_frame(source, monkeypatch):
    monkeypatch.setattr("actserve_trainer.networks.export.trace", lambda _: b"")
    with learning(Tolls, encoder=f"{source}:Echo", frames=2, normalize_observations=False, envs=1) as learner:
        data, batch = collected(learner)
    learner.policy.predict(batch)
    given = learner.policy.encoder.module.given
    _, prices, vehicles = (leaf[:2, 0] for leaf in data.observations)
    assert torch.equal(given["prices"][1], prices)
    assert torch.equal(given["vehicle"][1], torch.eye(2)[vehicles - 7])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("flat", r"gave shape \[3\] for 3 observations, but \[N, features\] is needed"),
        ("across_the_batch", "depend on the rest of the batch"),
        ("no_module", "a torch.nn.Module is needed"),
        ("too_wide", "too_wide does not work: RuntimeError: mat1 and mat2"),
        ("Branching", "cannot export the network"),
        ("absent", "no function or class named 'absent'"),
    ],
)
def test_a_mistake_is_named_before_training(source, name, message):
    with pytest.raises(InvalidInput, match=message), learning(Tank, encoder=f"{source}:{name}"):
        pass
