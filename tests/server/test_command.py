"""`actserve serve` and `actserve health`, as a person meets them."""

from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from actserve_policy import Store
from actserve_policy.cores import usable_cores
from actserve_policy.errors import InvalidInput
from actserve_server.process.addresses import claimed
from actserve_server.settings import Settings
from tests.commands import actserve, actserve_process
from tests.server.load import telltale_bundle
from tests.servers import Server, free_address


def test_an_empty_store_is_alive_but_not_ready_until_a_policy_arrives(tmp_path):
    with Server(tmp_path / "models") as server, grpc.insecure_channel(server.address) as channel:
        health = health_pb2_grpc.HealthStub(channel)
        serving = health_pb2.HealthCheckResponse.SERVING
        assert health.Check(health_pb2.HealthCheckRequest(service="liveness")).status == serving
        watch = health.Watch(health_pb2.HealthCheckRequest(), timeout=60)
        assert next(watch).status != serving
        assert "is not ready" in actserve("health", "--server", server.address, status=1).stderr
        Store(tmp_path / "models").publish("p", telltale_bundle(1))
        assert next(watch).status == serving
        assert actserve("health", env={"ACTSERVE_SERVER": server.address}).stdout == "SERVING\n"


def test_health_names_a_server_that_is_down():
    address = free_address()
    assert f"error: no server is listening at {address}" in actserve("health", "--server", address, status=1).stderr


@pytest.mark.parametrize("workers", [1, 2])
def test_a_second_server_does_not_share_a_port(store, workers):
    with Server(store.root, "--workers", workers) as server:
        done = actserve_process("serve", "--models", store.root, "--address", server.address, "--workers", 2, status=1)
        assert (
            done.stderr == f"error: {server.address} is already in use: stop what listens there, or change --address\n"
        )


@pytest.mark.parametrize("address", ["50051", ":50051", "127.0.0.1:", "127.0.0.1:70000", "127.0.0.1:-1"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(InvalidInput, match="HOST:PORT is needed"), claimed(address, "--address"):
        pass


def test_port_zero_never_gives_a_port_that_is_claimed_already():
    with ExitStack() as stack:
        ports = {stack.enter_context(claimed("127.0.0.1:0", "--address")).port for _ in range(600)}
    assert len(ports) == 600


def test_settings_default_to_the_loopback_and_name_a_misfit():
    assert Settings().address == "127.0.0.1:50051"
    assert actserve_process("serve", "--workers", 0, status=2).stderr == "error: --workers is 0, but 1 to 1024 fit\n"


def test_serving_loads_no_training_library(catalogue_server, catalogue_client):
    catalogue_client.policy("deep").predict([0, 0, 0, 0])
    libraries = Path(f"/proc/{catalogue_server.process.pid}/maps").read_text()
    assert "onnxruntime" in libraries
    assert "torch" not in libraries


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "50000 100000\n"}, 0.5),
        ({"cpu/cpu.cfs_quota_us": "25000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 0.25),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_threads_follow_the_containers_quota(tmp_path, files, cores):
    unlimited = usable_cores(tmp_path)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == (cores or unlimited)
