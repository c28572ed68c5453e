import subprocess

import grpc
import numpy as np
import pytest

from actserve.v1 import policy_pb2 as pb
from actserve.v1.policy_pb2_grpc import PolicyServiceStub
from actserve_client import Client
from actserve_server.metrics.counters import Series
from actserve_server.metrics.totals import KEPT_VERSIONS, MetricsReport, Totals
from tests.marks import slow
from tests.programs import program
from tests.server.load import telltale_bundle
from tests.server.logged import post
from tests.servers import ANY_PORT, HTTP, Server, http


@pytest.mark.parametrize("workers", [slow(1), 2])
def test_counts_are_exact_across_workers(catalogue_store, workers):
    inside = [0.5, -1, 1, 0]
    outside = [0, 0, -1.5, 0]
    clients = 10
    local = catalogue_store.load("deep")
    with Server(catalogue_store.root, "--workers", workers, "--metrics-address", ANY_PORT) as server:
        for _ in range(clients):  # each has a connection of its own, which either worker may get
            with Client(server.address, timeout=60) as client, client.policy("deep").episode() as episode:
                policy = client.policy("deep")
                policy.predict(inside), policy.predict(outside, details=True), episode.predict(outside)
                policy.predict_batch([inside] * 4 + [outside])
                client.policy("image").sample(np.zeros((12, 12, 3), np.uint8))
                client.policy("clipped").predict_batch(np.full((2, 2, 2), 1e6))

        def each(name, policy="deep", **labels):
            return server.metric(name, policy=policy, version=1, **labels) / clients

        assert each("calls_total", method="PredictAction", status="OK") == 2
        assert each("call_seconds_count", method="StreamActions") == 1
        assert each("call_seconds_bucket", method="PredictAction", le="+Inf") == 2
        assert each("observations_total") == 8
        assert each("observations_outside_total", part="observation") == 3
        assert [each("batch_rows_bucket", le=bound) for bound in ("4.0", "16.0")] == [0, 1]
        assert each("batch_rows_sum") == 5
        assert [each("actions_total", action=local.predict(seen).action) for seen in (inside, outside)] == [5, 3]
        assert each("observations_total", "image") == 1
        assert each("actions_total", "clipped", action="low") + each("actions_total", "clipped", action="high") == 4
        assert server.metric("loads_total", policy="deep", result="ok") == workers
        assert server.metric("serving_workers", policy="deep", version=1, role="live") == workers


def test_counters_that_alerts_use_are_there_before_they_move(logging_server):
    logging_server.store.publish("untouched", telltale_bundle(1))
    http(logging_server, "/v1/policies/untouched")
    zeros = {
        (sample.name.removeprefix("actserve_"), *sample.labels.values())
        for sample in logging_server.samples()
        if sample.value == 0
    }
    assert zeros >= {
        ("worker_restarts_total",),
        ("load_failures_total",),
        ("loads_total", "untouched", "failed", "1"),
        ("log_dropped_total", "decisions", "untouched"),
        ("log_written_total", "rewards", "untouched"),
        ("reward_losses_total", "untouched", "1"),
        ("episodes_total", "truncated", "untouched", "1"),
    }


def test_decisions_leave_evaluations_out(logging_server):
    logging_server.store.publish("tested", telltale_bundle(1))
    for evaluation, rows in ((True, 5), (False, 3)):
        with Client(logging_server.address, evaluation=evaluation) as client:
            client.policy("tested").predict_batch([0] * rows)
    assert [logging_server.metric(name, policy="tested") for name in ("observations_total", "decisions_total")] == [
        8,
        3,
    ]


def test_promtool_finds_no_fault(logging_server):
    post(logging_server, "cartpole-a2c/sample", observation=[0, 0, 0, 0], episode_id="lint", step=0)
    post(logging_server, "cartpole-a2c/reward", episode_id="lint", step=0, reward=-1, terminated=True)
    with HTTP.open(f"http://{logging_server.metrics_address}/metrics", timeout=30) as reply:
        checked = subprocess.run([program("promtool"), "check", "metrics"], input=reply.read(), capture_output=True)
    assert (checked.returncode, checked.stderr) == (0, b"")


def test_callers_cannot_add_series(store):
    with Server(store.root, "--metrics-address", ANY_PORT) as server, grpc.insecure_channel(server.address) as channel:
        stub = PolicyServiceStub(channel)
        sizes = []
        for i in range(2, 12):
            stub.PredictAction.future(pb.PredictActionRequest(policy=f"name{i}")).code()
            stub.PredictAction.future(pb.PredictActionRequest(policy="p", version=i)).code()
            stub.PredictAction.future(pb.PredictActionRequest(policy="p", observation={"discrete": i})).code()
            channel.unary_unary(f"/actserve.v1.PolicyService/Method{i}").future(b"").code()
            sizes.append(len(server.samples()))
        assert len(set(sizes)) == 1
        assert server.metric("calls_total", policy="", status="NOT_FOUND") == 20
        assert server.metric("calls_total", policy="p", status="INVALID_ARGUMENT") == 10


def test_old_versions_leave_the_metrics_but_a_live_one_stays():
    totals = Totals()
    live = {Series("serving_workers", "p", "1", ("live",)): 1}
    for version in range(1, 100):
        totals.update([MetricsReport({Series("observations", "p", str(version)): 1}, live)])
    (family,) = (family for family in totals.collect() if family.name == "actserve_observations")
    assert {int(sample.labels["version"]) for sample in family.samples} == {1, *range(100 - KEPT_VERSIONS, 100)}
