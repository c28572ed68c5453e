import contextlib
import re
import shutil
import subprocess
import tempfile
from http.client import HTTPConnection
from pathlib import Path
from urllib.error import HTTPError

import kubernetes_validate
import pytest
import yaml

from actserve_server.metrics.totals import Totals
from actserve_server.process.addresses import Address
from actserve_server.process.metrics_port import exposed
from tests.commands import ROOT, actserve
from tests.deploy.compose import config, tls_variables
from tests.programs import program
from tests.servers import ANY_PORT, HTTP, Server, free_address, wait_until

SERVER = "Deployment/actserve"
JOB = "Job/actserve-train"
FOLLOWER = "Deployment/actserve-follower"
WATCH = "Deployment/actserve-watch"


def built(folder="", learning=False):
    """Each resource by KIND/NAME. `learning` turns that component on, as the manual says to."""
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(ROOT / "deploy" / "kubernetes", copy, dirs_exist_ok=True)
        file = Path(copy, folder, "kustomization.yaml")
        if learning:
            file.write_text(file.read_text().replace("# components:", "components:"))
        text = subprocess.check_output([program("kustomize"), "build", file.parent])
    return {f"{each['kind']}/{each['metadata']['name']}": each for each in yaml.safe_load_all(text)}


def pod(resource):
    return resource["spec"]["template"]["spec"]


def container(resource):
    (only,) = pod(resource)["containers"]
    return only


def variables(resources, name):
    """What a workload's container gets from the config maps."""
    sources = [each["configMapRef"] for each in container(resources[name]).get("envFrom", []) if "configMapRef" in each]
    values = {key: value for each in sources for key, value in resources[f"ConfigMap/{each['name']}"]["data"].items()}
    for variable in container(resources[name]).get("env", []):
        if source := variable.get("valueFrom", {}).get("configMapKeyRef"):
            values[variable["name"]] = resources[f"ConfigMap/{source['name']}"]["data"][source["key"]]
    return values


def arguments(resources, name):
    values = variables(resources, name)
    return [re.sub(r"\$\((\w+)\)", lambda match: values[match[1]], each) for each in container(resources[name])["args"]]


@pytest.mark.parametrize(
    ("folder", "learning", "count"),
    [("", False, 8), ("gpu", False, 8), ("bucket", False, 9), ("", True, 14), ("gpu", True, 14), ("bucket", True, 14)],
)
def test_every_resource_fits_its_schema(folder, learning, count):
    resources = built(folder, learning)
    assert len(resources) == count
    for resource in resources.values():
        kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)
    container(resources[SERVER])["readinesProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(resources[SERVER], kubernetes_validate.latest_version(), strict=True)


def test_the_gpu_overlay_gives_the_job_a_gpu_and_tells_it_so():
    trainer = container(built("gpu")[JOB])
    assert (trainer["resources"]["limits"]["nvidia.com/gpu"], trainer["args"][-1]) == (1, "--device=cuda")


def test_the_bucket_overlay_shares_no_volume():
    resources = built("bucket")
    claim = resources["PersistentVolumeClaim/actserve-runs"]
    (settings,) = (each for each in resources.values() if each["kind"] == "ConfigMap")
    assert pod(resources[SERVER])["volumes"] == [{"name": "tmp", "emptyDir": {}}]
    assert [mount["name"] for mount in container(resources[SERVER])["volumeMounts"]] == ["tmp"]
    assert pod(resources[JOB])["volumes"][0]["persistentVolumeClaim"]["claimName"] == "actserve-runs"
    assert claim["spec"]["accessModes"] == ["ReadWriteOnce"]
    assert settings["data"]["ACTSERVE_MODELS"].startswith("s3://")
    for name in SERVER, JOB:
        assert container(resources[name])["envFrom"][0] == {"configMapRef": {"name": settings["metadata"]["name"]}}


def test_an_eviction_never_fails_the_job():
    """The first rule that matches decides."""
    first = built()[JOB]["spec"]["podFailurePolicy"]["rules"][0]
    assert first == {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}


def test_each_workload_has_a_service_account_of_its_own():
    resources = built(learning=True)
    used = [pod(each)["serviceAccountName"] for each in resources.values() if each["kind"] in ("Deployment", "Job")]
    assert sorted(used) == sorted(
        each["metadata"]["name"] for each in resources.values() if each["kind"] == "ServiceAccount"
    )


@pytest.mark.parametrize(("folder", "place"), [("", "/"), ("bucket", "s3://BUCKET/")])
def test_the_follower_and_watch_have_the_servers_store_and_log(folder, place):
    resources = built(folder, learning=True)
    assert variables(resources, SERVER)["ACTSERVE_DECISIONS"] == f"{place}decisions"
    for name in FOLLOWER, WATCH:
        assert variables(resources, name)["ACTSERVE_MODELS"] == f"{place}models"
        assert f"--decisions={place}decisions" in arguments(resources, name)
        assert container(resources[name])["image"].startswith("registry.example/")
    for name, read_only in {SERVER: "/models", FOLLOWER: "/decisions", WATCH: "/decisions"}.items():
        mounts = container(resources[name])["volumeMounts"]
        assert {each["mountPath"] for each in mounts} == ({"/tmp"} if folder else {"/tmp", "/models", "/decisions"})
        assert [each["mountPath"] for each in mounts if each.get("readOnly")] == ([] if folder else [read_only])
        assert {each["name"] for each in mounts} == {each["name"] for each in pod(resources[name])["volumes"]}


def test_the_follower_and_watch_have_the_commands_that_run_under_compose():
    resources = built(learning=True)
    services = config(profiles=["canaries"], ACTSERVE_WATCH_OPTIONS="--promote")
    assert sorted(arguments(resources, FOLLOWER)) == sorted(services["follower"]["command"])
    assert sorted([*arguments(resources, WATCH), "--models=/models"]) == sorted(services["watch"]["command"])


@pytest.mark.slow
def test_the_probes_say_alive_at_once_and_ready_after_the_job_even_under_mutual_tls(tmp_path):
    resources = built()
    server = container(resources[SERVER])
    command, address, *options, drain = (argument.replace("0.0.0.0:9090", ANY_PORT) for argument in server["args"])
    assert (command, address) == ("serve", "--address=0.0.0.0:50051")
    assert "--max-connection-age=60" in options  # the Service is headless
    assert resources[SERVER]["spec"]["minReadySeconds"] > 30  # a cluster's DNS cache
    assert int(drain.removeprefix("--drain=")) + 8 < pod(resources[SERVER])["terminationGracePeriodSeconds"]

    with Server(tmp_path, *options, env=tls_variables(tmp_path)) as running:

        def passes(probe):
            request = server[probe]["httpGet"]
            assert {"name": request["port"], "containerPort": 9090} in server["ports"]
            with contextlib.closing(HTTPConnection(running.metrics_address)) as connection:
                connection.request("GET", request["path"])
                reply = connection.getresponse()
                return {b"200 OK\n": True, b"503 Service Unavailable\n": False}[reply.read()]

        assert (passes("startupProbe"), passes("livenessProbe"), passes("readinessProbe")) == (True, True, False)
        actserve(*container(resources[JOB])["args"], env={"ACTSERVE_MODELS": str(tmp_path)})
        wait_until(lambda: passes("readinessProbe"))


def test_a_server_whose_event_loop_is_stuck_is_not_alive():
    def stuck():
        raise TimeoutError

    host, port = free_address().split(":")
    with exposed(Address(host, int(port)), Totals(), stuck), pytest.raises(HTTPError, match="503"):
        HTTP.open(f"http://{host}:{port}/live")
