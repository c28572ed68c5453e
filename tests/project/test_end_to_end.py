"""From default settings to scores through a real server."""

import json
import subprocess
import sys

import numpy as np
import pytest
from scipy.special import softmax

from actserve_client import Client
from actserve_evaluation.environments.making import EnvMaker
from actserve_policy import Store
from actserve_policy.bundle import Bundle
from actserve_trainer import train
from actserve_trainer.catalogue import ALGORITHMS
from actserve_trainer.envs.task import Task
from actserve_trainer.run.scoring import score_and_sample
from actserve_trainer.settings.resolving import resolve_settings
from tests.commands import ROOT, actserve
from tests.servers import Server


def served_scores(models, episodes):
    with Server(models) as server:
        printed = actserve("eval", "--server", server.address, "--episodes", episodes, "--json").stdout
    return [json.loads(line)["mean_return"] for line in printed.splitlines()]


@pytest.mark.parametrize("seeds", [5, pytest.param(50, marks=pytest.mark.slow)])
def test_sarsa_walks_the_cliff_with_each_seed(tmp_path, seeds):
    for seed in range(seeds):
        train("sarsa", "CliffWalking-v1", name=f"seed-{seed}", models=tmp_path, seed=seed)
    scores = served_scores(tmp_path, 1)
    assert len(scores) == seeds
    assert min(scores) >= -15


@pytest.mark.slow
def test_a2c_balances_the_pole_with_9_of_10_seeds(tmp_path):
    for seed in range(10):
        train("a2c", "CartPole-v1", name=f"seed-{seed}", models=tmp_path, seed=seed)
    assert sum(score >= 495 for score in served_scores(tmp_path, 100)) >= 9


def test_the_textbook_sarsa_experiment_stays_one_row_clear_of_the_cliff(tmp_path):
    example = ROOT / "examples" / "sarsa-textbook.toml"
    for line in example.read_text().splitlines():
        if line.startswith("#   actserve "):
            printed = actserve(*line.replace("examples/", f"{example.parent}/").split()[2:], cwd=tmp_path).stdout
    assert printed.count("return -15 in 15 steps: Up ") == printed.count(" Right Down Down") == 10
    assert (tmp_path / "reports" / "textbook" / "report.html").exists()


@pytest.mark.slow
def test_the_cliff_comparison_gives_sutton_and_barto_s_figures(tmp_path):
    printed = subprocess.check_output(
        [sys.executable, ROOT / "examples" / "cliff_comparison.py"], cwd=tmp_path, text=True
    )
    sarsa, q_learning = (float(line.split()[1]) for line in printed.splitlines())
    assert (sarsa, q_learning) == (pytest.approx(-25, abs=4), pytest.approx(-50, abs=4))
    assert (tmp_path / "cliff_comparison.png").exists()


@pytest.mark.parametrize(("algorithm", "env"), [("sarsa", "Taxi-v4"), ("a2c", "CartPole-v1")])
def test_the_server_answers_and_draws_as_the_trained_model_does(tmp_path, algorithm, env):
    task = Task.inspect(EnvMaker(env))
    budget = {"steps": 20_000} if algorithm == "a2c" else {"episodes": 2_000}
    learner = ALGORITHMS[algorithm].learner(task, resolve_settings(algorithm, env, budget))
    while learner.progress < 1:
        learner.advance(1)
    parameters = learner.evaluate(lambda _: 0).parameters
    description = task.describe(algorithm, learner.output, learner.epsilon)
    model = learner.outputs(parameters)
    with task.player() as player:
        _, probes = score_and_sample(player, description, model, 2)
    Store(tmp_path).publish("trained", Bundle.build(description, learner.export(parameters), probes))

    rng = np.random.default_rng(0)
    observations = np.float32(rng.normal(0, 0.1, (10_000, 4))) if algorithm == "a2c" else rng.integers(500, size=10_000)
    scores = model([observations])[learner.output]
    masks = rng.random(scores.shape) < 0.7
    masks[:, 1] = True
    with Server(tmp_path) as server, Client(server.address) as client:
        policy = client.policy("trained")
        served = policy.predict_batch(observations, masks).actions
        assert np.array_equal(served, np.where(masks, scores, -np.inf).argmax(axis=1))
        drawn = policy.sample_batch(observations, masks, seeds=np.arange(10_000), details=True)
    chances = drawn.details.probabilities
    assert np.exp(drawn.log_probs) == pytest.approx(chances[np.arange(10_000), drawn.actions])
    surplus = np.bincount(drawn.actions) - chances.sum(axis=0)
    assert (np.abs(surplus) < 4 * np.sqrt((chances * (1 - chances)).sum(axis=0))).all()
    if algorithm == "a2c":
        assert chances == pytest.approx(softmax(np.where(masks, scores, -np.inf), axis=1), abs=1e-5)
