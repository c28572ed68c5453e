"""The pages, run as they are written.

Other tests run the Python of client.md and api.md (tests/client), and containers.md's commands (tests/deploy).
"""

import json
import re
import shutil
import subprocess

import gymnasium
import numpy as np
import onnx
import pytest

from actserve_policy import Store
from actserve_policy.description import EnvSpec, Score
from actserve_policy.spaces import Box, Dict, Discrete
from actserve_trainer.sweeps.plan import SweepPlan
from tests.buckets import PASSWORD, USER, credentials
from tests.bundles import CARTPOLE, CARTPOLE_SPACE, CLIFF, cartpole_bundle, cliff_bundle, network_bundle, table_bundle
from tests.commands import ROOT
from tests.docs.pages import blocks, follow
from tests.programs import program
from tests.recurrent import balancer

SHOP = ROOT / "examples" / "own_environment" / "shop.py"
BRIEFLY = {"ACTSERVE_MAX_SECONDS": "3", "ACTSERVE_EVAL_EPISODES": "2", "ACTSERVE_SCORE_EPISODES": "2"}


@pytest.fixture
def folder(tmp_path):
    """The shop, and a store of the policies that the pages name, made without training."""
    shutil.copy(SHOP, tmp_path)
    shop = network_bundle(
        Dict({"day": Discrete(7), "stock": Box.of(0, 30, [1])}),
        Discrete(3),
        env=EnvSpec(id="shop.py:Shop", max_episode_steps=7),
        needs_mask=True,
        action_names=("Nothing", "Ten", "Twenty"),
    )
    lake = table_bundle(np.eye(16, 4), env=EnvSpec(id="FrozenLake-v1", max_episode_steps=100))
    versions = {
        "cliffwalking-sarsa": [cliff_bundle(row=1)],
        "cliffwalking-q-learning": [cliff_bundle(row=2)],
        "frozenlake-sarsa": [lake],
        "cartpole-a2c": [cartpole_bundle()] * 2,
        "shop-a2c": [shop] * 2,
        "pole": [balancer().bundle()],
    }
    for name, bundles in versions.items():
        for bundle in bundles:
            Store(tmp_path / "models").publish(name, bundle)
    return tmp_path


def changes(folder, name):
    log = Store(folder / "models").releases(name)
    return [log.read(number).change for number in log.numbers()]


@pytest.mark.slow
def test_the_readme(tmp_path):
    program("curl")
    assert '"action":0,' in follow(blocks("README.md", after="## Use it"), tmp_path)
    assert changes(tmp_path, "cartpole-a2c") == ["publish", "canary", "promote", "rollback"]
    assert (tmp_path / "reports" / "first" / "report.html").exists()


@pytest.mark.slow
def test_the_walk_from_an_own_environment(tmp_path):
    program("curl")
    shutil.copy(SHOP, tmp_path)
    printed = follow(blocks("docs/own-environment.md"), tmp_path)
    assert "better: shop-a2c@1 is better than shop.py:top_up" in printed
    assert re.search(r'"action": ?[12]', printed)


def test_the_api(folder):
    program("curl"), program("grpcurl")
    follow(blocks("docs/api.md", "sh|console"), folder)


def test_running_a_server(folder):
    program("curl")
    assert "SERVING" in follow(blocks("docs/operations.md"), folder)


def test_the_decision_log(folder):
    program("curl")
    printed = follow(blocks("docs/decision-log.md"), folder)
    assert re.search(r"customer-18\W+1\W+1\W+1\.5\b", printed)
    assert re.search(r"customer-17\W+1\W+(\d+)\W+\1\.0\b", printed)


def test_the_prometheus_query_is_valid(tmp_path):
    ((_, query),) = blocks("docs/operations.md", "promql")
    rules = {"groups": [{"name": "drift", "rules": [{"record": "outside", "expr": query}]}]}
    (tmp_path / "rules.json").write_text(json.dumps(rules))
    subprocess.run([program("promtool"), "check", "rules", tmp_path / "rules.json"], check=True)


@pytest.mark.slow
def test_evaluation(folder):
    traced = "sh", "actserve eval cliffwalking-sarsa --models models --episodes 1 --trace trace.jsonl"
    assert "500.0" in follow([*blocks("docs/evaluation.md"), traced], folder)
    ((_, first_step),) = blocks("docs/evaluation.md", "json")
    assert (folder / "trace.jsonl").read_text().startswith(first_step)


@pytest.mark.slow
def test_releasing(folder):
    ((_, returns),) = blocks("docs/releasing.md", "csv")
    (folder / "returns.csv").write_text(returns)
    follow(blocks("docs/releasing.md"), folder)
    assert changes(folder, "cartpole-a2c") == ["publish", *["canary", "promote", "rollback"] * 2]


@pytest.mark.slow
def test_the_walk_from_a_canary_to_a_promotion(tmp_path):
    program("node")
    shutil.copytree(ROOT / "examples" / "canary", tmp_path / "examples" / "canary")
    assert "Q -" in follow(blocks("docs/canary-traffic.md"), tmp_path)
    assert changes(tmp_path, "cliff") == ["publish", "canary", "promote"]
    assert "returns.png" in {path.name for path in (tmp_path / "reports" / "canary").iterdir()}


@pytest.mark.slow
def test_history_and_estimates(tmp_path):
    printed = follow(blocks("docs/history.md"), tmp_path)
    assert 0.25 < float(re.search(r"mean return +(\S+),", printed)[1]) < 0.35


def test_reward_rules(tmp_path):
    assert "--one-step --missing 0 --window 1h" in follow(blocks("docs/rewards.md"), tmp_path)


def test_the_sweep_files_are_valid(tmp_path):
    ((_, text),) = blocks("docs/sweeps.md", "toml")
    (tmp_path / "sweep.toml").write_text(text)
    assert len(SweepPlan.read(tmp_path / "sweep.toml").trials()) == 100
    assert len(SweepPlan.read(ROOT / "examples" / "sweep.toml").trials()) == 45


@pytest.mark.slow
@pytest.mark.parametrize("page", ["training", "ppo", "a2c", "networks", "tables", "environments"])
def test_training(page, tmp_path):
    """Each run is cut to seconds. The benchmarks train for the whole length."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("clients"))
    follow(blocks(f"docs/{page}.md"), tmp_path, **BRIEFLY)
    assert list(tmp_path.glob("models/*/1/manifest.json"))


@pytest.mark.slow
def test_learning_from_traffic(tmp_path):
    program("node")
    shutil.copytree(ROOT / "examples" / "simulator", tmp_path / "examples" / "simulator")
    printed = follow(blocks("docs/learning-from-traffic.md"), tmp_path)
    print(printed)
    assert float(re.findall(r"days 1 to 50: mean return (\S+)", printed)[-1]) > -45


@pytest.mark.slow
def test_a_sweep(tmp_path):
    """The page's other command needs a cluster, as in tests/trainer/sweeps/test_ray.py."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("clients"))
    follow(blocks("docs/sweeps.md")[:1], tmp_path)
    assert list(tmp_path.glob("models/*/sweeps/*/ranking.png"))


@pytest.mark.slow
def test_stores(tmp_path):
    program("curl"), program("minio")
    store = Store(tmp_path / "models")
    score = Score(mean_return=1, episodes=100)
    pole = network_bundle(CARTPOLE_SPACE, env=CARTPOLE, score=score)
    store.publish("cliffwalking-sarsa", table_bundle(np.eye(48, 4), env=CLIFF, score=score))
    for _ in range(2):
        store.publish("cartpole-a2c", pole)
    listing, *rest = blocks("docs/stores.md")
    follow([listing], tmp_path)

    for _ in range(3):
        store.publish("cartpole-a2c", pole)
    (tmp_path / "data" / "my-bucket").mkdir(parents=True)
    minio = f"""
        export MINIO_ROOT_USER={USER} MINIO_ROOT_PASSWORD={PASSWORD} MINIO_UPDATE=off MINIO_BROWSER=off MINIO_CI_CD=on
        HOME=$PWD minio server --quiet --address 127.0.0.1:9000 data &
        until curl --silent --fail 127.0.0.1:9000/minio/health/cluster; do sleep 0.1; done
        actserve promote cartpole-a2c@4
    """
    follow(rest, tmp_path, minio, **credentials(9000))


@pytest.mark.slow
def test_importing(tmp_path):
    import torch
    from stable_baselines3 import PPO

    from tests.trainer.importing.graphs import graph
    from tests.trainer.importing.test_engines import CLAMPED, W2, unity
    from tests.trainer.importing.test_memory import PolicyExporterLSTM

    def save_linear(file, inputs, actions):
        text = f"(float[N, {inputs}] x) => (float[N, {actions}] y) {{ y = MatMul(x, w) }}"
        onnx.save(graph(text, w=np.eye(inputs, actions, dtype=np.float32)), tmp_path / file)

    save_linear("policy.onnx", 4, 2)
    save_linear("shop.onnx", 8, 3)
    hallway = unity("float[N, 4] obs_0", "float[N, 2] continuous_actions", CLAMPED, continuous=2, w=W2)
    onnx.save(hallway, tmp_path / "Hallway.onnx")
    torch.jit.script(PolicyExporterLSTM()).save(tmp_path / "motion.pt")
    PPO("MlpPolicy", gymnasium.make("Pendulum-v1")).save(tmp_path / "ppo" / "Pendulum-v1_1" / "Pendulum-v1.zip")
    np.savetxt(tmp_path / "q.csv", np.eye(48, 4), delimiter=",")
    follow(blocks("docs/importing.md"), tmp_path, ACTSERVE_SCORE_EPISODES="2")
    assert len(list(tmp_path.glob("models/*/1/manifest.json"))) == 7
