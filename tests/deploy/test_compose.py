import re

from actserve_client import Client
from actserve_policy import Store
from tests.bundles import cliff_bundle
from tests.commands import ROOT
from tests.deploy.compose import Project, config

OWN_ENVIRONMENT = """
import gymnasium

def make():
    return gymnasium.make("FrozenLake-v1", desc=["SFG"], is_slippery=False)
"""


def test_up_trains_serves_and_evaluates_and_a_second_up_trains_nothing(tmp_path):
    project = Project(config(), tmp_path)
    for first in (True, False):
        with project.up() as printed, Client(project.address) as client:
            assert all(("trained already" in printed[name]) != first for name in ("sarsa", "trainer"))
            assert re.search(r"cliffwalking-sarsa@1 +CliffWalking-v1 +100 +-1[35] ", printed["eval"])
            assert re.search(r"cartpole-a2c@1 +CartPole-v1 +100 +(500|49[5-9])", printed["eval"])
            assert client.policy("cliffwalking-sarsa").predict(36).action_name == "Up"


def test_variables_alone_bring_in_an_own_environment(tmp_path):
    (code := tmp_path / "code").mkdir()
    (code / "pond.py").write_text(OWN_ENVIRONMENT)
    services = config(ACTSERVE_CODE=str(code), ACTSERVE_ENV="pond.py:make", ACTSERVE_ALGORITHM="q-learning")
    with Project(services, tmp_path).up() as printed:
        assert re.search(r"pond-q-learning@1 +pond.py:make +100 +1 ", printed["eval"])
        assert re.search(r"cliffwalking-sarsa@1 +CliffWalking-v1", printed["eval"])
    assert {services[name]["build"]["additional_contexts"]["code"] for name in ("trainer", "eval")} == {str(code)}


def test_the_server_alone_serves_a_folder_of_the_host(tmp_path):
    Store(tmp_path / "mine").publish("walker", cliff_bundle())
    project = Project(config(ACTSERVE_STORE=str(tmp_path / "mine")), tmp_path)
    with project.up(only=["server"]), Client(project.address) as client:
        assert client.policy("walker").predict(36).action == 0


def test_only_the_gpu_file_asks_for_a_gpu():
    plain, gpu = config(), config("docker-compose.gpu.yml")
    assert not any("deploy" in service for service in plain.values())
    assert gpu["trainer"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert " ".join(gpu["trainer"]["command"]).replace(" --device cuda", "", 1).split() == plain["trainer"]["command"]
    assert "cuda" in gpu["trainer"]["command"]


def test_every_port_stays_on_the_loopback_and_every_mounted_file_exists():
    services = config(profiles=["replicas"])
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    mounts = [mount for service in services.values() for mount in service["volumes"]]
    assert all((ROOT / mount["source"]).exists() for mount in mounts if mount["type"] == "bind")
    assert all(services[name]["volumes"][0]["read_only"] for name in ("server", "replica"))
