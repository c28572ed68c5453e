"""A task with a known best mixed action, from its environment to a server's callers, and from their log again."""

import csv
import io
import json
import re
import signal
import subprocess

import numpy as np
import pytest

from actserve_cli.main import main
from actserve_client import Client
from actserve_evaluation.environments.user_code import find_function
from actserve_policy import Store
from actserve_policy.signature import Signature
from actserve_trainer import Interrupted, train, train_on_traffic
from tests.commands import ROOT
from tests.programs import program, require
from tests.servers import Server
from tests.trainer.workshops import FILE, TENSOR_WORKSHOP, WORKSHOP

NAME = "workshop-ppo"
NODE = ROOT / "examples" / "clients" / "node"
BEST = 15
QUICK = {"envs": 8, "rollout_steps": 64, "epochs": 4, "minibatches": 2, "hidden": (16,), "discount": 0.0}
QUICK |= {"learning_rate": 0.02, "critic_learning_rate": 0.02}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Version 1 is trained and live, and version 2 plays at random."""
    models = tmp_path_factory.mktemp("workshop") / "models"
    train("ppo", WORKSHOP, steps=12_000, evaluations=1, models=models, **QUICK)
    train("ppo", WORKSHOP, steps=1, models=models, **QUICK | {"learning_rate": 1e-9})
    return Store(models)


@pytest.fixture(scope="module")
def server(store):
    with Server(store.root) as server:
        yield server


@pytest.fixture(scope="module")
def log(store, tmp_path_factory):
    """Of 200 episodes that version 2 drew."""
    folder = tmp_path_factory.mktemp("log")
    env = find_function(WORKSHOP)()
    with Server(store.root, "--decisions", folder) as server, Client(server.address, timeout=60) as client:
        policy = client.policy(f"{NAME}@2")
        for seed in range(200):
            observation, info = env.reset(seed=seed)
            ended = False
            with policy.episode(seed=seed) as episode:
                while not ended:
                    observation, reward, ended, _, info = env.step(
                        episode.sample(observation, info["action_mask"]).action
                    )
                    episode.reward(reward, ended)
    return folder


@pytest.fixture
def run(store, capsys):
    def run(*arguments):
        assert main([*map(str, arguments), "--models", str(store.root)]) == 0
        return capsys.readouterr().out

    return run


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def test_it_is_solved_through_the_server(server, capsys, tmp_path):
    baselines = "--baseline", f"{FILE}:best", "--baseline", "random"
    options = "--server", server.address, "--env", WORKSHOP, "--trace", str(tmp_path / "trace"), "--json"
    assert main(["eval", NAME, *options, *baselines]) == 0
    served, best, chance = (record["mean_return"] for record in records(capsys.readouterr().out))
    assert best == pytest.approx(BEST)
    assert served > BEST - 0.6
    # A step at random is right about the tool and the coolant half of the time, and 7/12 off in the feed.
    assert chance == pytest.approx(5 * (2 - 7 / 12), abs=0.6)
    step = records((tmp_path / "trace").read_text())[0]
    hardness, thickness = step["observation"]
    feed = pytest.approx([1.5 - thickness], abs=0.2)
    assert step["action"] == {"cut": [feed, hardness > 0.5], "tool": np.flatnonzero(step["mask"][2:])[-1]}


def test_it_is_solved_from_node(server):
    require((NODE / "node_modules").is_dir(), "@grpc/grpc-js (make tools)")
    played = json.loads(subprocess.check_output([program("node"), NODE / "workshop.js", server.address]))
    assert played["rightTools"] == played["pieces"] == 100
    assert played["rightCoolants"] >= 95
    assert played["feedError"] < 0.1


def test_it_is_solved_in_a_tensor_environment(tmp_path):
    trained = train("ppo", WORKSHOP, steps=12_000, evaluations=1, models=tmp_path, tensor_env=TENSOR_WORKSHOP, **QUICK)
    assert trained.bundle.manifest.score.mean_return > BEST - 0.6


def test_masks_by_name_are_read_from_a_vector_environment(run, tmp_path):
    (tmp_path / "batch.py").write_text(
        f"import gymnasium, runpy\nWorkshop = runpy.run_path({str(FILE)!r})['Workshop']\n"
        "make = lambda: gymnasium.vector.SyncVectorEnv([Workshop] * 4)\n"
    )
    options = "--env", f"{tmp_path}/batch.py:make", "--episodes", 20, "--baseline", f"{FILE}:best", "--json"
    served, best = (record["mean_return"] for record in records(run("eval", NAME, *options)))
    assert BEST - 0.6 < served < best == pytest.approx(BEST)


@pytest.mark.slow
def test_it_is_learnt_from_a_log_of_random_play(store, log, run):
    version = train_on_traffic("ppo", log, name=NAME, models=store.root, passes=12, **QUICK).version
    assert Signature.of(store.manifest(NAME, version)) == Signature.of(store.manifest(NAME, 1))
    (compared,) = records(run("compare", f"{NAME}@{version}", f"{NAME}@2", "--env", WORKSHOP, "--json"))
    assert compared["verdict"] == "better"
    (scored,) = records(run("eval", f"{NAME}@{version}", "--env", WORKSHOP, "--json"))
    assert scored["mean_return"] > BEST - 1.5


def test_logged_decisions_are_listed_and_replayed(store, log, run):
    listing = "decisions", NAME, "--decisions", log
    (record,) = records(run(*listing, "--limit", 1, "--json"))
    again = store.load(NAME, 2).sample(record["observation"], record["mask"], seed=record["seed"], step=record["step"])
    feed, coolant = again.action["cut"]
    assert record["action"] == {"cut": [pytest.approx(feed), coolant], "tool": again.action["tool"]}
    assert f"cut[1]={coolant} tool={again.action['tool']}" in run(*listing, "--limit", 1)
    (row,) = csv.DictReader(io.StringIO(run(*listing, "--limit", 1, "--csv")))
    assert [float(row[f"action.{part}"]) for part in ("cut[0][0]", "cut[1]")] == pytest.approx([*feed, coolant])
    (same,) = records(run(*listing, "--replay", 2, "--json"))
    assert (same["decisions"], same["different"]) == (1000, 0)
    (other,) = records(run(*listing, "--replay", 1, "--json"))
    assert other["different"] > 900
    assert 0.2 < other["mean_distance"] < other["largest_distance"] <= 2


def test_an_interrupted_run_goes_on_as_if_it_had_not_been(tmp_path):
    settings = QUICK | {"steps": 1500, "evaluations": 2, "eval_episodes": 2, "score_episodes": 2, "models": tmp_path}
    with pytest.raises(Interrupted):
        train("ppo", WORKSHOP, on_progress=lambda _: signal.raise_signal(signal.SIGINT), **settings)
    assert (
        train("ppo", WORKSHOP, resume=True, **settings).bundle.files == train("ppo", WORKSHOP, **settings).bundle.files
    )


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ("2", r"the rule gave 2, but the action space is \(Dict of cut"),
        ("{'cut': ([3], 0), 'tool': 1}", r"the rule gave \[3\] as action.cut\[0\], which is outside"),
    ],
)
def test_a_rule_with_a_wrong_action_is_told_which_part(store, tmp_path, capsys, answer, message):
    (tmp_path / "rule.py").write_text(f"def rule(observation):\n    return {answer}\n")
    assert main(["compare", f"{tmp_path}/rule.py:rule", "random", "--env", WORKSHOP, "--models", str(store.root)]) == 2
    assert re.search(message, capsys.readouterr().err)
