"""An interrupted run behind ClipAction: a checkpoint in format 2, and a version without bounds. Never edited."""

import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from actserve_cli.main import main
from actserve_client import Client
from actserve_policy import Incompatible, Store
from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.spaces import Box
from actserve_trainer import train
from tests.bundles import network_bundle
from tests.servers import Server
from tests.stored import clipped_task
from tests.stored.clipped_task import SETTINGS, make

ENV = f"{clipped_task.__file__}:make"
TRUE_ACTIONS = Box.of(-1, 5, [1])
OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (200, 3))


@pytest.fixture
def store(tmp_path):
    return Store(shutil.copytree(Path(__file__).parent / "clipped" / "models", tmp_path / "models"))


def assert_same_draws_within_the_bounds(store, version):
    old, new = (store.load("arm", v).sample_batch(OBSERVATIONS, seeds=range(200)) for v in (1, version))
    assert store.manifest("arm", version).action_space == TRUE_ACTIONS
    assert old.actions.min() < -1 < 5 < old.actions.max()
    np.testing.assert_allclose(new.actions, old.actions.clip(-1, 5), atol=1e-5)
    np.testing.assert_allclose(new.log_probs, old.log_probs, atol=1e-5)


def test_its_checkpoint_resumes_to_the_same_policy_within_the_true_bounds(store):
    resumed = train("ppo", make, name="arm", models=store.root, resume=True, **SETTINGS)
    assert resumed.run_folder.name == "stored"
    assert_same_draws_within_the_bounds(store, resumed.version)


def test_it_is_a_start_for_the_next_version(store):
    settings = {name: value for name, value in SETTINGS.items() if name != "initial_std"}
    trained = train("ppo", make, name="arm", models=store.root, start_from="arm@1", **settings)
    assert_same_draws_within_the_bounds(store, trained.version)


def test_it_is_scored_beside_a_rule_that_leaves_the_clipping_to_the_wrapper(store, tmp_path, capsys):
    (tmp_path / "rules.py").write_text("wild = lambda seen: [50]\ntame = lambda seen: [5]\n")
    baselines = [word for rule in ("wild", "tame") for word in ("--baseline", f"{tmp_path}/rules.py:{rule}")]
    assert main(["eval", "arm@1", "--models", str(store.root), "--env", ENV, "--episodes=2", "--json", *baselines]) == 0
    policy, wild, tame = (json.loads(line)["mean_return"] for line in capsys.readouterr().out.splitlines())
    assert policy != wild == tame


def test_versions_with_and_without_bounds_share_a_name_and_a_log(store, tmp_path, capsys):
    store.publish("arm", network_bundle(store.manifest("arm", 1).observation_space, TRUE_ACTIONS, "gaussian"))
    with pytest.raises(Incompatible, match="its actions lack bounds"):
        store.promote("arm", 1)
    for version in 1, 2:
        with Server(store.root, "--decisions", tmp_path / "log") as server, Client(server.address) as client:
            client.policy(f"arm@{version}").sample_batch(OBSERVATIONS)
    assert sum(map(len, DecisionLog(tmp_path / "log", "arm").batches("decisions", ["action"]))) == 400
    places = ["--models", str(store.root), "--decisions", str(tmp_path / "log")]
    assert main(["decisions", "arm", "--replay", "1", "--json", *places]) == 0
    assert json.loads(capsys.readouterr().out)["by_version"]["1"] == {"decisions": 200, "different": 0}


def test_a_start_without_bounds_may_also_be_a_graph_of_today(store):
    """As one that was learnt from the log of a stored version is."""

    def unbounded():
        return gymnasium.wrappers.TransformAction(make(), np.tanh, None)

    still = SETTINGS | {"steps": 1, "evaluations": 1}
    del still["initial_std"]
    assert train("ppo", unbounded, name="arm", models=store.root, start_from="arm@1", **still).version == 2
    assert store.manifest("arm", 2).action_space == store.manifest("arm", 1).action_space
    train("ppo", make, name="arm", models=store.root, start_from="arm@2", **still)
    assert_same_draws_within_the_bounds(store, 3)
