"""From default settings to scores through a real server."""

import json
import subprocess
import sys

import pytest

from actserve_trainer import train
from tests.commands import ROOT, actserve
from tests.servers import Server


def served_scores(models, episodes):
    with Server(models) as server:
        printed = actserve("eval", "--server", server.address, "--episodes", episodes, "--json").stdout
    return [json.loads(line)["mean_return"] for line in printed.splitlines()]


def test_sarsa_walks_the_cliff_with_each_of_50_seeds(tmp_path):
    for seed in range(50):
        train("sarsa", "CliffWalking-v1", name=f"seed-{seed}", models=tmp_path, seed=seed)
    scores = served_scores(tmp_path, 1)
    assert len(scores) == 50
    assert min(scores) >= -15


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


def test_the_cliff_comparison_gives_sutton_and_barto_s_figures(tmp_path):
    printed = subprocess.check_output(
        [sys.executable, ROOT / "examples" / "cliff_comparison.py"], cwd=tmp_path, text=True
    )
    sarsa, q_learning = (float(line.split()[1]) for line in printed.splitlines())
    assert (sarsa, q_learning) == (pytest.approx(-25, abs=4), pytest.approx(-50, abs=4))
    assert (tmp_path / "cliff_comparison.png").exists()
