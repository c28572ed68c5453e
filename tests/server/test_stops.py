"""SIGTERM, and workers that die."""

import contextlib
import os
import signal
import socket
import sys
import time

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from actserve.v1.policy_pb2_grpc import PolicyServiceStub
from actserve_client import Client
from tests.bundles import network_bundle
from tests.marks import slow
from tests.server.load import Load, checked_version, heavy_bundle, heavy_request, telltale_bundle
from tests.servers import ANY_PORT, Server, cpu_seconds, frozen, http, wait_until


@pytest.mark.parametrize("workers", [1, slow(2)])
def test_sigterm_finishes_started_calls_and_ends_idle_streams(store, workers):
    store.publish("heavy", heavy_bundle())
    options = "--workers", workers, "--metrics-address", ANY_PORT, "--grace", 3600
    with (
        Server(store.root, *options, drain=0.1) as server,
        grpc.insecure_channel(server.address) as channel,
        Client(server.address, timeout=60) as client,
        client.policy("p").episode() as idle,
    ):
        idle.predict(0)
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        stub = PolicyServiceStub(channel)
        request = heavy_request(4096)
        calls = [stub.PredictActionBatch.future(request) for _ in range(12)]
        wait_until(lambda: server.metric("in_flight") + server.metric("batch_rows_count") >= len(calls))
        assert server.stop() == 0  # long before the grace period is over
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert [list(call.result().actions.shape) for call in calls] == [[4096]] * len(calls)
        assert "Traceback" not in server.log()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, a closing port resets what waits in it")
def test_a_stop_answers_a_post_or_refuses_its_connection_but_never_resets_it(store):
    """A proxy sends a POST elsewhere only if it was refused."""

    def post():
        with contextlib.suppress(ConnectionRefusedError):
            assert http(server, "/v1/policies/p/predict", {"observation": 0})[0] == 200

    with Server(store.root, "--http-address", ANY_PORT) as server, Load(*[post] * 4, pause=0) as load:
        assert server.stop() == 0
        load.progress()


def worker_ids(server):
    return [event["pid"] for event in server.events("serving a policy")]


def test_a_killed_worker_is_replaced_and_no_call_fails(store):
    with Server(store.root, "--workers", 2, "--metrics-address", ANY_PORT) as server, contextlib.ExitStack() as stack:
        policies = [stack.enter_context(Client(server.address, timeout=60)).policy("p") for _ in range(3)]
        callers = [*policies, stack.enter_context(policies[0].episode())]
        with Load(*(lambda caller=caller: checked_version(caller.predict(0)) for caller in callers)) as load:
            for killed, worker in enumerate(worker_ids(server), 1):
                before = server.metric("calls_total")
                os.kill(worker, signal.SIGKILL)
                wait_until(lambda killed=killed: server.metric("worker_restarts_total") == killed)
                assert server.metric("calls_total") >= before
                load.progress()
                wait_until(lambda: server.metric("ready_workers") == 2)
        assert len(set(worker_ids(server))) == 4


@pytest.mark.slow
def test_a_frozen_worker_is_replaced_by_one_that_has_the_latest_release(store):
    with Server(store.root, "--workers", 2, "--metrics-address", ANY_PORT) as server:
        worker = worker_ids(server)[0]
        with frozen(worker):
            wait_until(lambda: server.metric("ready_workers") == 1)
            store.promote("p", store.publish("p", telltale_bundle(2)))
            wait_until(lambda: server.metric("serving_workers", version=2, role="live") == 2)
        assert [event["worker"] for event in server.events("a worker is frozen")] == [worker]
        assert (server.metric("worker_restarts_total"), server.metric("ready_workers")) == (1, 2)


@pytest.fixture
def endless(store):
    """A request that takes a thread many minutes."""
    store.publish("heavy", network_bundle(hidden=(2048,) * 4))
    return heavy_request(2**21 - 100)


def test_a_batch_whose_caller_has_left_stops_computing(store, endless):
    options = "--metrics-address", ANY_PORT, "--max-batch-rows", 2**21, "--threads", 1
    with Server(store.root, *options) as server, grpc.insecure_channel(server.address) as channel:
        pid = server.process.pid
        stub = PolicyServiceStub(channel)
        began = cpu_seconds(pid)
        call = stub.PredictActionBatch.future(endless)
        wait_until(lambda: cpu_seconds(pid) > began + 1)
        assert server.metric("in_flight") == 1
        call.cancel()
        wait_until(lambda: server.metric("in_flight") == 0)
        stopped = cpu_seconds(pid)
        time.sleep(0.5)
        assert cpu_seconds(pid) < stopped + 0.1
        assert (server.metric("calls_total", status="CANCELLED"), server.metric("observations_total")) == (1, 0)


def test_a_batch_does_not_outlast_the_grace_period(store, endless):
    options = "--max-batch-rows", 2**21, "--grace", 0.2, "--threads", 1
    with Server(store.root, *options) as server, grpc.insecure_channel(server.address) as channel:
        pid = server.process.pid
        began = cpu_seconds(pid)
        call = PolicyServiceStub(channel).PredictActionBatch.future(endless)
        wait_until(lambda: cpu_seconds(pid) > began + 1)
        assert (server.stop(), call.code()) == (0, grpc.StatusCode.UNAVAILABLE)


def test_workers_do_not_outlive_their_supervisor(store):
    with Server(store.root, "--workers", 2) as server:
        server.kill()
        host, port = server.address.split(":")

        def closed():
            with socket.socket() as probe:
                return probe.connect_ex((host, int(port)))

        wait_until(closed)
