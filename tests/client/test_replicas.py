"""Three real servers, behind the client's own balancing and behind the shipped HAProxy and Prometheus set-ups."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import urllib.error

import grpc
import pytest
import yaml

from actserve.v1 import policy_pb2 as pb
from actserve.v1.policy_pb2_grpc import PolicyServiceStub
from actserve_client import Client
from tests.client.name_server import name_server
from tests.commands import ROOT
from tests.programs import program
from tests.server.load import Load
from tests.servers import HTTP, Server, free_address, frozen, running, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8 as the loopback")


@pytest.fixture
def replicas(store, request):
    """Like containers, each has the usual ports on an address of its own."""
    network = f"127.{secrets.randbelow(200) + 20}.{secrets.randbelow(256)}"
    with contextlib.ExitStack() as stack:
        options = "--max-connection-age", getattr(request, "param", 2), "--metrics-address"
        servers = [
            stack.enter_context(Server(store.root, *options, f"{host}:9090", address=f"{host}:50051", drain=1))
            for host in (f"{network}.{i}" for i in (1, 2, 3))
        ]
        yield servers
        for server in servers:
            server.kill()


def hosts(replicas):
    return [replica.address.split(":")[0] for replica in replicas]


def wait_for_calls(replica):
    before = replica.metric("calls_total", method="SampleAction")
    wait_until(lambda: replica.metric("calls_total", method="SampleAction") > before)


def restart_each_then_kill_one(store, replicas, target, *unretried):
    """No call fails, and a seeded draw is the same whichever replica makes it."""
    local = store.load("p")
    with Client(target, timeout=30) as client, client.policy("p").episode(seed=1) as episode:
        policy = client.policy("p")
        with Load(lambda: policy.sample(0, seed=7, epsilon=1), lambda: episode.sample(0, epsilon=1)) as load:
            for replica in replicas:
                wait_for_calls(replica)
            with Load(*unretried):
                for replica in replicas:
                    assert replica.stop() == 0
                    replica.start()
                    wait_for_calls(replica)
            replicas[0].kill()
            load.progress(100)
    draws, steps = load.results
    assert all(draw == local.sample(0, seed=7, epsilon=1) for draw in draws)
    assert steps == [local.sample(0, seed=1, step=step, epsilon=1) for step in range(len(steps))]


def test_the_client_balances_over_a_list(store, replicas):
    restart_each_then_kill_one(store, replicas, [replica.address for replica in replicas])


def test_the_client_finds_replicas_that_join_a_dns_name_later(replicas):
    listed = hosts(replicas)[:1]
    with name_server(listed) as dns, Client(f"dns://{dns}/replica.test:50051", timeout=30) as client:
        policy = client.policy("p")
        with Load(lambda: policy.sample(0)):
            assert replicas[1].metric("calls_total") == 0
            listed += hosts(replicas)[1:]
            for replica in replicas:
                wait_for_calls(replica)


@pytest.mark.parametrize("replicas", [60], indirect=True)
def test_a_frozen_replica_is_left_and_no_call_fails(replicas):
    with Client([replica.address for replica in replicas[:2]], timeout=5) as client, contextlib.ExitStack() as stack:
        policy = client.policy("p")
        with Load(lambda: policy.sample(0)):
            for replica in replicas[:2]:
                wait_for_calls(replica)
        episodes = [stack.enter_context(policy.episode()) for _ in range(2)]
        assert [episode.predict(0).action for episode in episodes] == [1, 1]
        assert replicas[0].metric("open_streams") == 1
        # Each call has 5 s, so one that met the frozen replica passes only if the client has left that by then.
        with Load(*(lambda caller=caller: caller.sample(0) for caller in (policy, *episodes))) as load:
            with frozen(replicas[0].process.pid):
                load.progress(200)
            wait_for_calls(replicas[0])


def proxy(dns, address):
    command = [program("haproxy"), "-db", "-f", ROOT / "deploy" / "haproxy.cfg"]
    return running(command, env=os.environ | {"NAMESERVER": dns, "LISTEN": address})


@pytest.fixture
def haproxy(replicas):
    with name_server(hosts(replicas)) as dns, proxy(dns, address := free_address()):
        yield address


@pytest.mark.slow
def test_haproxy_loses_no_call_even_of_a_client_that_never_retries(store, replicas, haproxy):
    with grpc.insecure_channel(haproxy) as channel:
        stub = PolicyServiceStub(channel)
        request = pb.PredictActionRequest(policy="p", observation={"discrete": 0})
        restart_each_then_kill_one(store, replicas, haproxy, lambda: stub.PredictAction(request, timeout=30))


@pytest.mark.parametrize("replicas", [60], indirect=True)
def test_haproxy_carries_hundreds_of_episodes_and_sends_a_large_request_again(replicas, haproxy):
    with Client(haproxy, timeout=10) as client, contextlib.ExitStack() as stack:
        policy = client.policy("p")
        with Load(lambda: policy.sample(0)):
            for replica in replicas:
                wait_for_calls(replica)
        assert [stack.enter_context(policy.episode()).predict(0).action for _ in range(150)] == [1] * 150
    request = pb.PredictActionRequest(policy="p", observation={"discrete": 0}, episode_key="k" * 200_000)
    with grpc.insecure_channel(haproxy) as channel, frozen(replicas[0].process.pid):
        calls = [PolicyServiceStub(channel).PredictAction.future(request, timeout=30) for _ in range(6)]
        wait_until(lambda: sum(call.done() for call in calls) >= 4)
        assert not all(call.done() for call in calls)
        replicas[0].kill()
        assert [call.code() for call in calls] == [grpc.StatusCode.OK] * 6


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [60], indirect=True)
def test_new_replicas_can_join_haproxy_and_the_old_ones_then_leave_and_no_call_fails(replicas):
    """The steps of docs/containers.md for a changed setting. Docker's DNS lists a container until it has stopped."""
    old, *new = replicas
    listed = hosts([old])
    address = free_address()
    with name_server(listed) as dns, proxy(dns, address), Client(address, timeout=30) as client:
        policy = client.policy("p")
        stub = PolicyServiceStub(channel := grpc.insecure_channel(address))
        request = pb.SampleActionRequest(policy="p", observation={"discrete": 0})
        with channel, Load(lambda: policy.sample(0), lambda: stub.SampleAction(request, timeout=30)) as load:
            listed += hosts(new)
            for replica in new:
                wait_for_calls(replica)
            assert old.stop() == 0
            del listed[0]
            load.progress(200)


@pytest.mark.slow
def test_prometheus_sums_the_replicas(replicas, tmp_path):
    shipped = ROOT / "deploy" / "prometheus.yml"
    subprocess.run([program("promtool"), "check", "config", shipped], check=True)
    # Prometheus asks only the system's name server, so the test does the lookup for it.
    config = yaml.safe_load(shipped.read_text())
    (job,) = config["scrape_configs"]
    (lookup,) = job.pop("dns_sd_configs")
    job["static_configs"] = [{"targets": [f"{host}:{lookup['port']}" for host in hosts(replicas)]}]
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    for replica in replicas:
        with Client(replica.address) as client:
            client.policy("p").predict_batch([0] * 5)
    address = free_address()

    def observations():
        query = f"http://{address}/api/v1/query?query=sum(actserve_observations_total)"
        with contextlib.suppress(urllib.error.URLError), HTTP.open(query) as reply:
            return [series["value"][1] for series in json.load(reply)["data"]["result"]]

    command = [program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with running([*command, f"--web.listen-address={address}"], cwd=tmp_path):
        wait_until(lambda: observations() == ["15"], 60)
