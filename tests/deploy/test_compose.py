import os
import re

import numpy as np
import pytest

from actserve_client import Client
from actserve_policy import Store
from tests.bundles import CLIFF, cliff_bundle, table_bundle
from tests.commands import ROOT
from tests.deploy.compose import Project, check_the_log, config, tls_variables
from tests.deploy.container import require_root
from tests.servers import wait_until

OWN_ENVIRONMENT = """
import gymnasium

def make():
    return gymnasium.make("FrozenLake-v1", desc=["SFG"], is_slippery=False)
"""
WRITING = """
with open("pond.log", "a") as log:
    log.write("imported")
"""
ME = 1234


def own_code(folder, text):
    require_root()
    (code := folder / "code").mkdir()
    (code / "pond.py").write_text(text)
    os.chown(code, ME, ME)
    return code


@pytest.mark.slow
def test_up_trains_serves_and_evaluates_and_a_second_up_trains_nothing(tmp_path):
    project = Project(config(), tmp_path)
    for first in (True, False):
        with project.up() as printed, Client(project.address) as client:
            assert all(("trained already" in printed[name]) != first for name in ("sarsa", "trainer"))
            assert re.search(r"cliffwalking-sarsa@1 +CliffWalking-v1 +100 +-1[35] ", printed["score"])
            assert re.search(r"cartpole-a2c@1 +CartPole-v1 +100 +(500|49[5-9])", printed["score"])
            assert client.policy("cliffwalking-sarsa").predict(36).action_name == "Up"


def test_up_trains_serves_and_evaluates_the_algorithm_that_is_named(tmp_path):
    project = Project(config(ACTSERVE_ALGORITHM="q-learning", ACTSERVE_ENV="CliffWalking-v1"), tmp_path)
    with project.up() as printed:
        assert re.search(r"cliffwalking-sarsa@1 +CliffWalking-v1 +100 +-1[35] ", printed["score"])
        assert re.search(r"cliffwalking-q-learning@1 +CliffWalking-v1 +100 +-13 ", printed["score"])


@pytest.mark.slow
def test_an_own_environment_that_writes_files_and_a_report_reach_the_host(tmp_path):
    code = own_code(tmp_path, WRITING + OWN_ENVIRONMENT)
    variables = {"ACTSERVE_CODE": str(code), "ACTSERVE_ENV": "pond.py:make", "ACTSERVE_ALGORITHM": "q-learning"}
    project = Project(config(**variables), tmp_path)
    Store(tmp_path / "models").publish("cliffwalking-sarsa", cliff_bundle())
    with project.up(only=["store-owner"]):
        refused = project.run("trainer")
    assert refused.returncode == 2
    assert re.search(r"pond.log.*export ACTSERVE_USER=", refused.stderr)

    # The volume is now the default user's, and has to follow.
    project = Project(config(**variables, ACTSERVE_USER=f"{ME}:{ME}"), tmp_path)
    with project.up(only=["store-owner", "trainer", "server"]):
        done = project.run("eval", ["eval", "pond-q-learning", "--episodes", "3", "--report", "reports/first"])
    assert re.search(r"pond-q-learning@1 +pond.py:make +3 +1 ", done.stdout), done.stderr
    for written in ("pond.log", "reports/first/report.html", "reports/first/pond-q-learning@1-training.png"):
        assert (code / written).stat().st_uid == ME
    for name in "trainer", "eval", "score":
        assert project.services[name]["build"]["additional_contexts"]["code"] == str(code)


def test_eval_scores_what_this_up_trained_each_on_its_own_environment(tmp_path):
    code = own_code(tmp_path, OWN_ENVIRONMENT)
    store = Store(tmp_path / "models")
    store.publish("cliffwalking-sarsa", cliff_bundle())
    for name in ("pond", "shop"):
        env = CLIFF.model_copy(update={"id": f"{name}.py:make"})
        store.publish(f"{name}-sarsa", table_bundle(np.eye(4)[[2, 2, 2]], env=env))
    services = config(ACTSERVE_CODE=str(code), ACTSERVE_ENV="pond.py:make", ACTSERVE_ALGORITHM="sarsa")
    with Project(services, tmp_path).up(only=["server", "score"]) as printed:
        scored = [line.split()[:4] for line in printed["score"].splitlines() if re.match(r"\S+@1 +\S", line)]
    assert scored == [
        ["cliffwalking-sarsa@1", "CliffWalking-v1", "100", "-15"],
        ["pond-sarsa@1", "pond.py:make", "100", "1"],
    ]


def test_only_a_folder_that_docker_has_just_created_changes_its_owner(tmp_path):
    require_root()
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "file").touch()
    (tmp_path / "theirs").mkdir()
    os.chown(tmp_path / "theirs", ME + 1, ME + 1)
    for name, owner in {"new": ME, "full": 0, "theirs": ME + 1}.items():
        services = config(ACTSERVE_STORE=str(tmp_path / name), ACTSERVE_USER=f"{ME}:{ME}")
        with Project(services, tmp_path).up(only=["store-owner"]):
            assert {path.stat().st_uid for path in [tmp_path / name, *(tmp_path / name).iterdir()]} == {owner}


def test_the_health_check_needs_no_python_and_follows_readiness_under_mutual_tls(tmp_path):
    project = Project(config(ACTSERVE_WORKERS="2"), tmp_path)
    (store := tmp_path / "models").mkdir()
    tls = {name: value.replace(str(store), "/models") for name, value in tls_variables(store).items()}
    project.services["server"]["environment"] |= tls
    assert not re.search("python|actserve", str(project.services["server"]["healthcheck"]["test"]))
    assert not project.is_healthy("server")
    with project.serving("server"):
        assert project.is_healthy("server")  # for as long as the first training takes
    Store(store).publish("broken", cliff_bundle())
    (store / "broken/1/manifest.json").write_text("{")
    with project.serving("server"):
        assert not project.is_healthy("server")
        Store(store).publish("walker", cliff_bundle())
        wait_until(lambda: project.is_healthy("server"))


def test_one_variable_turns_the_decision_log_on(tmp_path):
    Store(tmp_path / "models").publish("walker", cliff_bundle())
    project = Project(config(), tmp_path)
    with project.up(only=["log-owner", "server"]), Client(project.address) as client:
        client.policy("walker").predict(36)
    assert not list((tmp_path / "decisions").iterdir())
    check_the_log(Project(config(ACTSERVE_DECISION_LOG=str(tmp_path / "new"), ACTSERVE_USER=f"{ME}:{ME}"), tmp_path))


@pytest.mark.slow
def test_the_learning_profile_trains_on_what_its_server_logs_and_saves_at_a_stop(tmp_path):
    project = Project(config(profiles=["learning"]), tmp_path)
    store = Store(tmp_path / "models")
    with project.up("learning-server"), project.running("learner") as learner:
        wait_until(lambda: store.current("greenhouse"), 120)
        with Client(project.address) as client, client.policy("greenhouse").episode() as episode:
            action = episode.sample([3, 0]).action
            episode.reward(5, terminated=True, durable=True)
        wait_until(lambda: store.current("greenhouse").live > 1, 120)
        learner.terminate()
        assert "the same command goes on" in learner.stdout.read()  # so the shell passed the signal on
    assert learner.returncode == 0
    assert store.load("greenhouse").predict([3, 0]).action == action


def test_the_learner_is_started_again_after_a_crash_and_not_after_a_refusal(tmp_path):
    code = own_code(tmp_path, "")
    (code / "actserve").write_text('#!/bin/sh\necho "$1"\nexit $STATUS\n')
    (code / "actserve").chmod(0o755)
    project = Project(config(profiles=["learning"], ACTSERVE_CODE=str(code)), tmp_path)
    learner = project.services["learner"]
    assert "restart" not in learner
    for status, attempts in {0: 1, 1: 4, 2: 1, 137: 4}.items():
        learner["environment"] |= {"PATH": "/code:/usr/bin:/bin", "STATUS": str(status)}
        done = project.run("learner")
        assert (done.returncode, done.stdout) == (status, "train\n" * attempts)


def test_the_checkpoints_of_a_run_on_a_bucket_are_in_the_volume():
    trainer = config()["trainer"]
    volumes = [mount["target"] for mount in trainer["volumes"] if mount["type"] == "volume"]
    assert trainer["environment"]["ACTSERVE_WORK_DIR"] in volumes


def test_the_server_alone_serves_a_folder_of_the_host(tmp_path):
    Store(tmp_path / "mine").publish("walker", cliff_bundle())
    project = Project(config(ACTSERVE_STORE=str(tmp_path / "mine")), tmp_path)
    with project.up("server"), Client(project.address) as client:
        assert client.policy("walker").predict(36).action == 0


def test_only_the_gpu_file_asks_for_a_gpu():
    plain = config()
    gpu = config("docker-compose.gpu.yml")
    assert not any(service.get("deploy", {}).get("resources") for service in plain.values())
    assert gpu["trainer"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert " ".join(gpu["trainer"]["command"]).replace(" --device cuda", "", 1).split() == plain["trainer"]["command"]
    assert "cuda" in gpu["trainer"]["command"]
    assert "cuda" in gpu["trainer"]["build"]["args"]["EXTRAS"]
    assert gpu["trainer"]["image"] != plain["trainer"].get("image")


def test_every_port_stays_on_the_loopback_and_every_mounted_file_exists():
    services = config(profiles=["*"])
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    mounts = [mount for service in services.values() for mount in service.get("volumes", [])]
    assert all((ROOT / mount["source"]).exists() for mount in mounts if mount["type"] == "bind")
    assert all(services[name]["volumes"][0]["read_only"] for name in ("server", "replica"))
