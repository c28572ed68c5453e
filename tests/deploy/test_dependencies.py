"""Under Compose, serving never waits for training, and scoring changes nothing."""

import re
import subprocess

import pytest

from actserve_client import Client
from actserve_policy import Store
from tests.bundles import cliff_bundle
from tests.deploy.compose import Project, config, start_order
from tests.deploy.container import require_root
from tests.servers import frozen, wait_until

POND = """
import gymnasium

def make():
    return gymnasium.make("FrozenLake-v1", desc=[{lake!r}], is_slippery=False)
"""


def trains(service):
    return service.get("build", {}).get("target") == "trainer" or "train" in (service.get("command") or [])


def waiting_for_training(services):
    return {
        name
        for name, service in services.items()
        if not trains(service) and any(trains(services[needed]) for needed in start_order(services, name))
    }


@pytest.mark.parametrize("files", [(), ("docker-compose.gpu.yml",)])
def test_only_the_scoring_of_a_plain_up_depends_on_training(files):
    services = config(*files, profiles=["*"])
    assert {"server", "replica", "proxy", "learning-server", "eval"} < set(services)
    assert waiting_for_training(services) == {"score", "scored"}


@pytest.mark.parametrize("edge", ["depends_on: [sarsa]", "links: [sarsa]", "volumes_from: [sarsa]"])
def test_a_dependency_is_seen_however_indirect(tmp_path, edge):
    (override := tmp_path / "override.yml").write_text(f"services:\n  log-owner:\n    {edge}\n")
    assert {"server", "replica", "proxy", "eval"} < waiting_for_training(config(override, profiles=["*"]))


def test_up_wait_expects_the_exit_of_every_service_that_ends():
    """Compose fails `up --wait` at any exit that no service waits for."""
    services = config()
    started = {name for name, service in services.items() if service.get("deploy", {}).get("replicas") != 0}
    edges = [edge for service in services.values() for edge in service.get("depends_on", {}).items()]
    awaited = {name for name, how in edges if how["condition"] == "service_completed_successfully"}
    assert started - awaited == {"server"}
    assert "eval" not in started


def test_on_an_empty_store_the_server_and_eval_name_the_command_that_trains(tmp_path):
    project = Project(config(), tmp_path)
    with (tmp_path / "log").open("w") as log, project.serving("server", stderr=log):
        wait_until(lambda: project.is_healthy("server"))
        done = project.run("eval")
    assert done.returncode == 1
    assert "docker compose up" in done.stderr
    assert "docker compose up" in (tmp_path / "log").read_text()
    assert not list((tmp_path / "models").iterdir())


@pytest.mark.slow
def test_an_edit_reaches_the_store_only_by_a_plain_up_which_scores_the_new_version(tmp_path):
    require_root()
    (code := tmp_path / "code").mkdir()
    source = code / "pond.py"
    source.write_text(POND.format(lake="SFG"))
    services = config(ACTSERVE_CODE=str(code), ACTSERVE_ENV="pond.py:make", ACTSERVE_ALGORITHM="q-learning")
    project = Project(services, tmp_path)
    store = Store(tmp_path / "models")
    store.publish("cliffwalking-sarsa", cliff_bundle())
    with project.up("trainer"):
        before = contents(store)

    source.write_text(POND.format(lake="GFS"))
    done = project.run_with_dependencies("eval", ["eval", "pond-q-learning", "--episodes=3"])
    assert re.search(r"pond-q-learning@1 +pond.py:make +3 ", done.stdout), done.stderr
    assert contents(store) == before

    source.write_text("def make(:")
    done = project.run_with_dependencies("eval")
    assert re.search(r"cliffwalking-sarsa@1 +CliffWalking-v1 +100 +-15 ", done.stdout), done.stderr
    assert "SyntaxError" in done.stderr
    assert contents(store) == before

    # The server is frozen from before the training until the scoring has found it behind.
    source.write_text(POND.format(lake="GFS"))
    services["score"]["environment"]["ACTSERVE_TIMEOUT"] = "2"
    with project.serving("server") as server, Client(project.address) as client:
        assert client.describe("pond-q-learning").info.version == 1
        with frozen(server.pid), project.up("trainer"):
            assert store.current("pond-q-learning").live == 2
            score = project.start("score", stderr=subprocess.PIPE)
            assert score.stderr.readline().startswith("waiting for the server")
        printed, errors = score.communicate()
    assert re.search(r"pond-q-learning@2 +pond.py:make +100 +1 ", printed), errors


def contents(store):
    return {path: path.read_bytes() for path in store.root.rglob("*") if path.is_file()}
