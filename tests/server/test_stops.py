"""SIGTERM, and workers that die."""

import contextlib
import os
import signal
import socket

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from actserve.v1.policy_pb2_grpc import PolicyServiceStub
from actserve_client import Client
from tests.server.load import Load, checked_version, heavy_bundle, heavy_request
from tests.servers import ANY_PORT, Server, wait_until


@pytest.mark.parametrize("workers", [1, 2])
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
        stub, request = PolicyServiceStub(channel), heavy_request(4096)
        calls = [stub.PredictActionBatch.future(request) for _ in range(12)]
        wait_until(lambda: server.metric("in_flight") + server.metric("batch_rows_count") >= len(calls))
        assert server.stop() == 0  # long before the grace period is over
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert [list(call.result().actions.shape) for call in calls] == [[4096]] * len(calls)
        assert "Traceback" not in server.log()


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


def test_workers_do_not_outlive_their_supervisor(store):
    with Server(store.root, "--workers", 2) as server:
        server.kill()
        host, port = server.address.split(":")

        def closed():
            with socket.socket() as probe:
                return probe.connect_ex((host, int(port)))

        wait_until(closed)
