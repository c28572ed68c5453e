"""Behind each shipped proxy, what one caller does costs the others nothing."""

import contextlib
import queue
import sys
from types import SimpleNamespace

import grpc
import pytest

from actserve.v1 import policy_pb2 as pb
from actserve.v1.policy_pb2_grpc import PolicyServiceStub
from actserve_client import Client
from tests.server import proxies
from tests.server.frames import Caller, framed
from tests.server.load import Load
from tests.servers import frozen, http, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8 as the loopback")

REQUEST = pb.PredictActionRequest(policy="p", observation={"discrete": 0})
STEP = pb.StreamActionsRequest(predict=REQUEST)
MANY = 300  # a server closes a connection at 200 resets
SLOW_PROXIES = [pytest.param(name, marks=pytest.mark.slow) for name in ("envoy", "nginx")]


@contextlib.contextmanager
def behind(name, store, folder, count):
    """The proxy's host, and its replicas."""
    front, *hosts = proxies.loopback_hosts(count + 1)
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(proxies.replica(store.root, host)) for host in hosts]
        stack.callback(lambda: [replica.kill() for replica in replicas])
        stack.enter_context(getattr(proxies, name)(front, hosts, folder))
        with Client(f"{front}:50051", timeout=60) as client:
            client.policy("p")
        yield front, replicas


def own_channel(address):
    return grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_retries", 0)])


def open_episodes(caller):
    streams = [caller.open("/actserve.v1.PolicyService/StreamActions") for _ in range(MANY)]
    for stream in streams:
        caller.send(stream, framed(STEP))
        assert caller.wait(stream, 1).messages
    return streams


def exits(address, _):
    with Caller(address) as caller:
        open_episodes(caller)


def cancels(address, _):
    with Caller(address) as caller, contextlib.suppress(ConnectionError):
        for stream in open_episodes(caller):
            caller.cancel(stream)


def misses_deadlines(address, server):
    with own_channel(address) as channel:
        stub = PolicyServiceStub(channel)
        stub.PredictAction(REQUEST)
        with frozen(server.process.pid):
            calls = [stub.PredictAction.future(REQUEST, timeout=1) for _ in range(MANY)]
            assert grpc.StatusCode.OK not in {call.code() for call in calls}


@pytest.mark.parametrize("name", ["haproxy", *SLOW_PROXIES])
def test_one_callers_exit_cancels_and_deadlines_end_no_other_callers_stream(store, tmp_path, name):
    with behind(name, store, tmp_path, 1) as (front, (server,)), own_channel(f"{front}:50051") as channel:
        stub = PolicyServiceStub(channel)
        queues = [queue.SimpleQueue() for _ in range(20)]
        streams = [stub.StreamActions(iter(steps.get, None)) for steps in queues]

        def step_all():
            for steps, stream in zip(queues, streams, strict=True):
                steps.put(STEP)
                assert next(stream).predict.action.discrete == 1

        step_all()
        for offence in (exits, cancels, misses_deadlines):
            offence(f"{front}:50051", server)
            wait_until(lambda: server.metric("open_streams") <= len(streams))
            step_all()
        assert server.metric("lost_streams_total") > MANY
        assert '"error"' not in server.log()
        for steps in queues:
            steps.put(None)


@pytest.mark.parametrize("name", SLOW_PROXIES)
def test_a_rolling_restart_loses_no_call_of_a_client_that_never_retries(store, tmp_path, name):
    """tests/client/test_replicas.py has this for HAProxy. nginx cannot send every gRPC call again, so it gets HTTP."""
    with behind(name, store, tmp_path, 2) as (front, replicas), own_channel(f"{front}:50051") as channel:
        stub = PolicyServiceStub(channel)
        proxy = SimpleNamespace(http_address=f"{front}:50080")

        def post():
            assert http(proxy, "/v1/policies/p/predict", {"observation": 0}) == (200, {"action": 1, "version": 1})

        with Load(*[post if name == "nginx" else lambda: stub.PredictAction(REQUEST, timeout=30)] * 4, pause=0):
            for replica in replicas * 2:
                assert replica.stop() == 0
                replica.start()
                wait_until(lambda replica=replica: replica.metric("observations_total"))
