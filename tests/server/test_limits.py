"""Past each limit comes a refusal, and the server goes on."""

import collections
import json
import math
import queue
import time

import grpc
import numpy as np
import pytest

from actserve.v1 import policy_pb2 as pb
from actserve.v1.policy_pb2_grpc import PolicyServiceStub
from actserve_client import Client, InvalidInput, Overloaded
from actserve_policy import Store
from actserve_policy.spaces import Box
from actserve_policy.wire import write_tensor
from tests.bundles import network_bundle
from tests.server.frames import Caller, framed
from tests.server.load import heavy_bundle, heavy_request, telltale_bundle
from tests.servers import ANY_PORT, Server, http, resident_mb, wait_until

IN_FLIGHT = 8


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("models"))
    store.publish("p", telltale_bundle(1))
    store.publish("heavy", heavy_bundle())
    limits = "--max-in-flight", IN_FLIGHT, "--max-streams", 2, "--max-message-mib", 1, "--max-batch-rows", 20_000
    with Server(store.root, *limits, "--threads", 1, "--metrics-address", ANY_PORT) as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture
def client(server):
    wait_until(lambda: server.metric("in_flight") == server.metric("open_streams") == 0)
    with Client(server.address, timeout=60) as client:
        yield client


@pytest.fixture
def bare(server):
    with grpc.insecure_channel(server.address) as channel:
        yield PolicyServiceStub(channel)


def test_rows_and_bytes(client):
    policy = client.policy("p")
    assert len(policy.predict_batch(np.zeros(20_000, int)).actions) == 20_000
    with pytest.raises(InvalidInput, match="20001 rows, but this server takes 20000"):
        policy.predict_batch(np.zeros(20_001, int))
    with pytest.raises(InvalidInput, match="too large"):
        policy.predict_batch(np.zeros(200_000, int))


def test_the_defaults_take_more_than_grpcs_four_megabytes_both_ways(catalogue_client):
    assert (
        len(catalogue_client.policy("image").predict_batch(np.zeros((12_000, 12, 12, 3), np.uint8)).actions) == 12_000
    )
    assert catalogue_client.policy("steady").predict_batch(np.zeros(20_000)).actions.nbytes > 2**22


def test_open_streams(server, client):
    policy = client.policy("p")
    with Client(server.address, timeout=1) as impatient, policy.episode() as first, policy.episode() as second:
        first.predict(0), second.predict(0)
        with impatient.policy("p").episode() as third:
            with pytest.raises(Overloaded, match="limit of 2 streams"):
                third.predict(0)
            first.close()
            assert third.predict(0).action == 1


def test_ten_times_the_in_flight_limit_is_refused_while_light_calls_and_health_are_answered(server, client, bare):
    policy = client.policy("p")
    request = heavy_request(8192)
    bare.PredictActionBatch(request)
    before = resident_mb(server.process.pid)
    calls = [bare.PredictActionBatch.future(request) for _ in range(10 * IN_FLIGHT)]
    assert client.is_ready()
    assert policy.predict(0).action == 1
    assert not all(call.done() for call in calls)  # those two did not wait for the batches
    assert server.metric("in_flight") <= IN_FLIGHT
    codes = collections.Counter(call.code() for call in calls)
    assert set(codes) == {grpc.StatusCode.OK, grpc.StatusCode.RESOURCE_EXHAUSTED}
    assert codes[grpc.StatusCode.RESOURCE_EXHAUSTED] > 5 * IN_FLIGHT
    assert resident_mb(server.process.pid) < before + 60
    assert server.metric("in_flight") == 0
    calls = [bare.PredictActionBatch.future(heavy_request(256)) for _ in range(IN_FLIGHT)]
    assert {call.code() for call in calls} == {grpc.StatusCode.OK}


def test_a_flood_of_light_calls_is_answered_and_so_is_health(client, bare):
    request = pb.PredictActionRequest(policy="p", observation={"discrete": 0})
    calls = [bare.PredictAction.future(request) for _ in range(2000)]
    assert client.is_ready()
    assert {call.code() for call in calls} == {grpc.StatusCode.OK}


def test_work_whose_deadline_passes_in_the_queue_is_ended_by_the_server_and_not_done(server, client, bare):
    before = server.metric("observations_total", policy="heavy")
    slow = [bare.PredictActionBatch.future(heavy_request(20_000)) for _ in range(6)]
    wait_until(lambda: server.metric("in_flight") >= 4)
    with Caller(server.address) as caller:  # which never resets a call itself
        path = "/actserve.v1.PolicyService/PredictActionBatch"
        reply = caller.call(path, framed(heavy_request(1001)), headers={"grpc-timeout": "50m"})
    assert reply.code == grpc.StatusCode.DEADLINE_EXCEEDED
    assert not all(call.done() for call in slow)
    late = bare.PredictActionBatch.future(heavy_request(1001), timeout=0.05)
    assert late.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    assert {call.code() for call in slow} == {grpc.StatusCode.OK}
    assert server.metric("observations_total", policy="heavy") == before + 6 * 20_000


def test_a_stream_that_is_never_read_holds_up_no_one(server, client, bare):
    request = pb.StreamActionsRequest(predict={"policy": "x" * 60})  # each reply is a long error
    stream = bare.StreamActions(iter([request] * 3000))
    wait_until(lambda: server.metric("calls_total", status="NOT_FOUND") > 100)
    assert client.policy("p").predict(0).action == 1
    stream.cancel()
    wait_until(lambda: server.metric("open_streams") == 0)


def test_senders_that_stall_hold_up_no_batch(server, client):
    never = queue.SimpleQueue()
    with grpc.insecure_channel(server.address) as channel:
        send = channel.stream_unary("/actserve.v1.PolicyService/PredictActionBatch")
        stalled = [send.future(iter(never.get, None)) for _ in range(IN_FLIGHT - 2)]
        wait_until(lambda: server.metric("in_flight") == len(stalled))
        assert client.policy("p").predict_batch([0]).actions == [1]
        assert not any(call.done() for call in stalled)
        for _ in stalled:
            never.put(None)
        assert {call.code() for call in stalled} == {grpc.StatusCode.INVALID_ARGUMENT}


def test_a_request_of_very_many_fields_is_refused_unparsed(bare):
    request = pb.PredictActionRequest(policy="p")
    request.observation.dict.entries["a"].tuple.MergeFromString(b"\x0a\x00" * 200_000)
    assert "over 50000 fields" in bare.PredictAction.future(request).details()


def test_a_flood_of_large_batches_is_not_held_in_memory(tmp_path):
    Store(tmp_path).publish("wide", network_bundle(Box.of(0, 255, [2**14], np.uint8), hidden=(64,)))
    request = pb.PredictActionBatchRequest(policy="wide")
    write_tensor(request.observations.tensor, np.zeros((56, 2**14), np.uint8))
    message = request.SerializeToString()
    with Server(tmp_path, "--max-memory-mib", 32, "--threads", 1) as server:
        before = resident_mb(server.process.pid)
        with grpc.insecure_channel(server.address) as channel:
            send = channel.unary_unary("/actserve.v1.PolicyService/PredictActionBatch")
            calls = [send.future(message) for _ in range(300)]
            most = 0
            while not all(call.done() for call in calls):
                most = max(most, resident_mb(server.process.pid))
                time.sleep(0.01)
    assert {call.code() for call in calls} == {grpc.StatusCode.OK, grpc.StatusCode.RESOURCE_EXHAUSTED}
    assert most - before < 100  # of the 275 MB that were sent


def test_ten_times_the_stream_limit_is_refused_and_not_left_waiting(server, client):
    step = framed(pb.StreamActionsRequest(predict={"policy": "p", "observation": {"discrete": 0}}))
    with Caller(server.address) as caller:
        streams = [caller.open("/actserve.v1.PolicyService/StreamActions") for _ in range(20)]
        for stream in streams:
            caller.send(stream, step)
        refused = [reply.code for reply in (caller.wait(stream, 1) for stream in streams) if reply.ended]
        assert refused == [grpc.StatusCode.RESOURCE_EXHAUSTED] * 18
        assert client.is_ready()


def test_a_single_call_that_needs_a_thread_does_not_queue_behind_batches(store):
    store.publish("heavy", network_bundle(hidden=(2048, 2048)))
    options = "--threads", 1, "--metrics-address", ANY_PORT
    with Server(store.root, *options) as server, Client(server.address, timeout=60) as client:
        policy = client.policy("heavy")
        calls = [client._stub.PredictActionBatch.future(heavy_request(60_000)) for _ in range(4)]
        wait_until(lambda: server.metric("in_flight") == 4)
        assert policy.predict([1, 1, 1, 1]).version == 1
        assert all(call.cancel() for call in calls)  # none had ended


@pytest.mark.parametrize(
    "frames",
    [
        Box.of(0, 255, [300, 1000], np.int64),
        pytest.param(Box.of(0, 255, [480, 640, 3], np.int32), marks=pytest.mark.slow),
    ],
)
def test_large_observations_fit_a_stock_clients_list_and_with_an_option_http(tmp_path, frames):
    bundle = network_bundle(frames, hidden=(), weights=[np.zeros((math.prod(frames.shape), 2))])
    for name in ("left", "right"):
        Store(tmp_path).publish(name, bundle)
    with Server(tmp_path, "--http-address", ANY_PORT, "--max-body-mib", 16) as server:
        with grpc.insecure_channel(server.address) as channel, Client(server.address, timeout=60) as client:
            listed = PolicyServiceStub(channel).ListPolicies(pb.ListPoliciesRequest()).policies
            assert [info.example_observation.WhichOneof("kind") for info in listed] == ["array", "tensor"]
            assert [np.shape(info.example.observation) for info in client.list_policies()] == [frames.shape] * 2
        body = {"observation": np.full(frames.shape, 10**14 if frames.dtype == np.int64 else 125).tolist()}
        assert len(json.dumps(body)) > 2**22
        assert http(server, "/v1/policies/left/predict", body) == (200, {"action": 0, "version": 1})
