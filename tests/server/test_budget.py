"""All that calls make a worker hold counts against one budget."""

import contextlib
import functools
import resource
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from actserve.v1 import policy_pb2 as pb
from actserve.v1.policy_pb2_grpc import PolicyServiceStub
from actserve_client import Client, InvalidInput
from actserve_policy.spaces import Box, Discrete
from actserve_policy.wire import write_tensor
from actserve_server.core.served import Served
from actserve_server.metrics.counters import Counters
from actserve_server.protocols.messages import CODECS
from tests.bundles import network_bundle, table_bundle
from tests.marks import slow_but
from tests.programs import program
from tests.server import floods
from tests.server.frames import Caller, framed
from tests.server.load import Load
from tests.servers import ANY_PORT, Server, http, peak_mib, wait_until

MIB = 2**20
PORTS = "--http-address", ANY_PORT, "--metrics-address", ANY_PORT
SMALL_FLOODS = {
    "details": functools.partial(floods.batches_with_details, calls=20, rows=2048),
    "large": functools.partial(floods.large_requests, calls=16, rows=400),
    "unread": functools.partial(floods.unread_replies, calls=40, rows=1024),
    "compressed": functools.partial(floods.compressed_calls, calls=16, rows=400),
    "half-sent": functools.partial(floods.half_sent_calls, calls=500),
    "header-only": functools.partial(floods.half_sent_calls, calls=2500, sent=1),
    "sent ahead": functools.partial(floods.streams_that_never_read, connections=4),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return floods.publish(tmp_path_factory.mktemp("models")).root


@pytest.fixture(scope="module")
def server(models):
    with Server(models, *PORTS, "--max-memory-mib", 32) as server:
        yield server
        assert '"error"' not in server.log()


@contextlib.contextmanager
def small_calls(server):
    """Health checks, single calls and an episode's steps, none of which is tried again."""
    request = pb.PredictActionRequest(policy="p", observation={"discrete": 0})
    with grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        stub = PolicyServiceStub(channel)

        def step():
            (reply,) = stub.StreamActions(iter([pb.StreamActionsRequest(predict=request)]))
            assert reply.predict.action.discrete == 1, reply

        with Load(
            lambda: channel.unary_unary(floods.HEALTH)(b""),
            lambda: stub.PredictAction(request),
            step,
            pause=0.02,
        ) as load:
            yield
            load.progress(3)


def assert_all_is_given_back(server):
    with Client(server.address) as client:
        # The server learns that a reply has been sent only at its next call, and a health watch stays open.
        wait_until(lambda: client.is_ready() and server.metric("held_bytes") < 2**15)


@pytest.mark.parametrize("name", slow_but(SMALL_FLOODS, "large", "unread", "compressed", "half-sent"))
def test_a_flood_is_refused_while_small_calls_get_through(server, name):
    refused = server.metric("calls_total", status="RESOURCE_EXHAUSTED")
    with (
        contextlib.ExitStack() as stack,
        small_calls(server),
        Load(lambda: server.metric("held_bytes"), pause=0.1) as held,
    ):
        outcomes = SMALL_FLOODS[name](server, stack)
        held.progress(2)
    assert set(outcomes) <= {"OK", "RESOURCE_EXHAUSTED"}
    assert outcomes["OK"]
    assert server.metric("calls_total", status="RESOURCE_EXHAUSTED") > refused
    assert max(held.results[0]) < 34 * MIB
    assert_all_is_given_back(server)


def test_a_reply_counts_until_its_caller_has_read_it(server):
    with Caller(server.address) as caller:
        caller.send(stream := caller.open(floods.BATCH), framed(floods.detailed(1024)), end=True)
        caller.wait_for_headers(stream)
        assert MIB < server.metric("held_bytes") < 1.1 * MIB
        assert caller.wait(stream).code == grpc.StatusCode.OK
        assert_all_is_given_back(server)


def test_a_stream_whose_replies_are_not_read_is_charged_for_what_it_may_still_send(server):
    step = {"policy": "many-actions", "details": True, "observation": {"array": {"values": [0] * 4}}}
    with Caller(server.address) as caller:
        caller.acknowledges = False
        stream = caller.open(f"{floods.SERVICE}/StreamActions")
        answered = before = server.metric("calls_total", method="StreamActions")
        while server.metric("held_bytes") < 20 * MIB:
            caller.send(stream, framed(pb.StreamActionsRequest(predict=step)) * 200)
            caller.flush()
            answered += 200
            wait_until(
                lambda goal=answered: (
                    server.metric("calls_total", method="StreamActions") == goal
                    or server.metric("held_bytes") > 20 * MIB
                )
            )
            assert answered < before + 4000
    assert_all_is_given_back(server)


def test_a_call_that_could_never_fit_is_told_so_and_not_to_try_again(server):
    with Client(server.address, timeout=600) as client, pytest.raises(InvalidInput, match="--max-memory-mib"):
        client.policy("many-actions").predict_batch(np.zeros((8192, 4)), details=True)
    assert http(server, "/v1/policies/p/predict", {"observation": [[]] * 500_000})[0] == 413
    assert_all_is_given_back(server)


@pytest.mark.parametrize("method", ["PredictActionBatch", "SampleActionBatch"])
@pytest.mark.parametrize("details", [False, True])
@pytest.mark.parametrize(
    "bundle",
    [
        lambda: table_bundle(np.zeros((3, 200))),
        lambda: network_bundle(action_space=Discrete(200), output="logits"),
        lambda: network_bundle(action_space=Box.of(-1, 1, [200]), output="gaussian"),
        lambda: network_bundle(action_space=Box.of(-1, 1, [200]), output="squashed_gaussian"),
        lambda: network_bundle(Box.of(0, 1, [2000])),
    ],
    ids=["table", "logits", "gaussian", "squashed", "wide"],
)
def test_what_a_batch_is_charged_covers_the_arrays_that_answering_it_makes(store, bundle, details, method):
    policy = store.load("q", store.publish("q", bundle()))
    served = Served(policy, Counters(), max_rows=2**16, max_bytes=32 * MIB)
    codec = CODECS[method]
    request = getattr(pb, f"{method}Request")(details=details)
    write_tensor(request.observations.tensor, np.zeros((500, *served.space.shape), np.uint8))
    tracemalloc.start()
    try:
        (reply,) = codec.encode(served, [request], policy.act(codec.decode(served, request)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    protobufs_own = 3 * len(reply)  # the message, and the buffer that it is written to, which grows by doubling
    extent = codec.extent(served, request)
    assert peak + protobufs_own < served.bytes_for(extent.rows, extent.greedy)


@pytest.mark.slow
@pytest.mark.parametrize(
    "chosen", [*([flood] for flood in floods.FLOODS), floods.FLOODS], ids=[*(f.__name__ for f in floods.FLOODS), "all"]
)
def test_default_settings_stay_under_a_gibibyte(models, chosen):
    """The kernel refuses the server any memory past that, touched or not. So it is told to reserve less ahead."""
    cap = program("prlimit"), f"--data={2**30}:unlimited", f"--stack={2 * MIB}"
    with Server(models, *PORTS, prefix=cap, env={"MIMALLOC_ARENA_RESERVE": "32MiB"}) as server:
        with small_calls(server), contextlib.ExitStack() as stack, ThreadPoolExecutor(len(chosen)) as threads:
            outcomes = list(threads.map(lambda flood: flood(server, stack), chosen))
        print(f"at most {peak_mib(server.process.pid):.0f} MiB:", *map(dict, outcomes))
        assert peak_mib(server.process.pid) < 1024
        assert '"error"' not in server.log()
        assert_all_is_given_back(server)
        # The cap also counts addresses whose memory has gone back to the system, which by now are most of them.
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        assert floods.large_requests(server, None, calls=1) == {"OK": 1}
        assert floods.batches_with_details(server, None, calls=1) == {"OK": 1}
        assert peak_mib(server.process.pid) < 1024
