"""gRPC's PROTOCOL-HTTP2 document, frame by frame: on our server and, as a slow test, on a second ASGI server."""

import gzip
import os
import subprocess
import sys
import zlib

import grpc
import pytest
from grpc import StatusCode
from hypothesis import given, settings
from hypothesis import strategies as st

from actserve.v1 import policy_pb2 as pb
from actserve.v1.policy_pb2_grpc import PolicyServiceStub
from actserve_client import Client
from tests.commands import ROOT
from tests.programs import require
from tests.server.frames import Caller, framed
from tests.server.seeding import seeded
from tests.servers import Server, free_address, wait_until

PREDICT = "/actserve.v1.PolicyService/PredictAction"
STREAM = "/actserve.v1.PolicyService/StreamActions"
UP = pb.PredictActionRequest(policy="cliffwalking-sarsa", observation={"discrete": 36})
LIMIT = 2**20
STREAMS = 4
PYVOY = ROOT / ".tools" / "pyvoy" / "bin"


@pytest.fixture(scope="module", params=["h2corn", pytest.param("pyvoy", marks=pytest.mark.slow)])
def address(request, catalogue_store):
    if request.param == "h2corn":
        with Server(catalogue_store.root, "--max-message-mib", 1, "--max-streams", STREAMS) as server:
            yield server.address
            assert "error" not in server.log().lower()
        return
    require(PYVOY.exists(), "pyvoy (make test-slow)")
    address = free_address()
    command = [PYVOY / "pyvoy", "tests.server.other_asgi_server", "--no-lifespan", "--port", address.split(":")[1]]
    variables = {"MODELS": str(catalogue_store.root), "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    with subprocess.Popen(command, env=os.environ | variables) as process:
        try:
            with Client(address, timeout=60) as client:
                client.list_policies()
            yield address
        finally:
            process.terminate()


@pytest.fixture
def caller(address):
    with Caller(address) as caller:
        yield caller


def step(number):
    return framed(pb.StreamActionsRequest(id=number, predict=UP))


def answered(reply):
    (message,) = reply.messages
    return reply.code == StatusCode.OK and pb.PredictActionResponse.FromString(message).action_name == "Up"


def ids(reply):
    steps = [pb.StreamActionsResponse.FromString(message) for message in reply.messages]
    assert all(step.predict.action_name == "Up" for step in steps)
    return [step.id for step in steps]


def padded(size):
    """A request of this many bytes."""
    request = pb.PredictActionRequest(policy=UP.policy, observation=UP.observation, episode_key="k" * size)
    request.episode_key = "k" * (2 * size - request.ByteSize())
    assert request.ByteSize() == size
    return request.SerializeToString()


def test_a_reply_is_headers_one_message_and_trailers(caller):
    reply = caller.call(PREDICT, framed(UP))
    assert answered(reply)
    assert (reply.headers[":status"], reply.headers["content-type"]) == ("200", "application/grpc")
    assert reply.trailers == {"grpc-status": "0"}


def test_a_message_may_be_split_at_any_byte(caller):
    data = framed(UP)
    assert answered(caller.call(PREDICT, *(bytes([byte]) for byte in data)))
    assert all(answered(caller.call(PREDICT, data[:cut], b"", data[cut:])) for cut in range(1, len(data)))


def test_a_frame_may_hold_several_messages_and_the_start_of_another(caller):
    data = b"".join(map(step, range(50)))
    stream = caller.open(STREAM)
    caller.send(stream, data[:-3])
    assert ids(caller.wait(stream, 49)) == list(range(49))
    caller.send(stream, data[-3:], end=True)
    assert ids(caller.wait(stream)) == list(range(50))


@pytest.mark.parametrize("count", [0, 3])
def test_a_half_closed_stream_is_answered_to_its_end_and_is_ok(caller, count):
    reply = caller.call(STREAM, *map(step, range(count)))
    assert (ids(reply), reply.code) == (list(range(count)), StatusCode.OK)


def test_a_message_at_the_limit_is_answered_and_one_past_it_is_refused_unread(caller):
    assert answered(caller.call(PREDICT, framed(padded(LIMIT))))
    for path in (PREDICT, STREAM):
        reply = caller.call(path, b"\0" + (LIMIT + 1).to_bytes(4) + bytes(2**16), half_close=False)
        assert reply.code == StatusCode.RESOURCE_EXHAUSTED
        assert "larger than max" in reply.details


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_compression_is_per_message_and_the_limit_holds_after_it(caller, encoding, compress):
    def call(data):
        return caller.call(PREDICT, data, headers={"grpc-encoding": encoding})

    for size in (100, 2**16 - 1, 2**16, 2**16 + 1, LIMIT):
        assert answered(call(framed(compress(padded(size)), 1)))
    assert answered(call(framed(UP)))
    assert call(framed(compress(padded(LIMIT + 1)), 1)).code == StatusCode.RESOURCE_EXHAUSTED
    assert call(framed(compress(bytes(50 * LIMIT)), 1)).code == StatusCode.RESOURCE_EXHAUSTED
    for damaged in (compress(padded(100))[:-1], compress(padded(100)) + b"\0", b"plain"):
        assert call(framed(damaged, 1)).code == StatusCode.INTERNAL


def test_an_unknown_encoding_is_told_the_known_ones(caller):
    reply = caller.call(PREDICT, framed(UP, 1), headers={"grpc-encoding": "snappy"})
    assert (reply.code, reply.headers["grpc-accept-encoding"]) == (StatusCode.UNIMPLEMENTED, "identity,gzip,deflate")


@pytest.mark.parametrize(
    ("path", "data", "headers", "code"),
    [
        ("/actserve.v1.PolicyService/Nope", framed(UP), {}, StatusCode.UNIMPLEMENTED),
        ("/nope", framed(UP), {}, StatusCode.UNIMPLEMENTED),
        (PREDICT, framed(UP) * 2, {}, StatusCode.UNIMPLEMENTED),
        (PREDICT, b"", {}, StatusCode.INVALID_ARGUMENT),
        (PREDICT, framed(UP)[:3], {}, StatusCode.INTERNAL),
        (PREDICT, framed(UP)[:-1], {}, StatusCode.INTERNAL),
        (PREDICT, framed(UP, 1), {}, StatusCode.INTERNAL),
        (PREDICT, framed(UP, 2), {"grpc-encoding": "gzip"}, StatusCode.INTERNAL),
        (PREDICT, framed(UP), {"grpc-timeout": "soon"}, StatusCode.INTERNAL),
        (PREDICT, framed(UP), {"grpc-timeout": "123456789S"}, StatusCode.INTERNAL),
        (PREDICT, framed(UP), {"grpc-timeout": "1n"}, StatusCode.DEADLINE_EXCEEDED),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_failure_before_any_reply_is_trailers_only_and_the_connection_goes_on(caller, path, data, headers, code):
    reply = caller.call(path, *filter(None, [data]), headers=headers)
    assert (reply.headers[":status"], reply.code, reply.trailers_only) == ("200", code, True)
    assert answered(caller.call(PREDICT, framed(UP)))


def test_a_failure_after_a_reply_is_in_the_trailers(caller):
    reply = caller.call(STREAM, step(1) + step(2)[:-1])
    assert (ids(reply), reply.trailers["grpc-status"]) == ([1], "13")


@pytest.mark.parametrize("timeout", ["1H", "1M", "30S", "30000m", "30000000u", "99999999H"])
def test_each_unit_of_a_timeout(caller, timeout):
    assert answered(caller.call(PREDICT, framed(UP), headers={"grpc-timeout": timeout}))


@pytest.mark.parametrize("path", [PREDICT, STREAM, "/grpc.health.v1.Health/Watch"])
def test_the_server_ends_a_silent_call_at_its_deadline(caller, path):
    assert caller.call(path, headers={"grpc-timeout": "50m"}, half_close=False).code == StatusCode.DEADLINE_EXCEEDED


def test_what_is_no_grpc_call_gets_an_http_error(caller):
    assert answered(caller.call(PREDICT, framed(UP), headers={"content-type": "application/grpc+proto"}))
    for kind in ("application/json", "application/grpc-web", "application/grpc+json"):
        assert caller.call(PREDICT, framed(UP), headers={"content-type": kind}).headers[":status"] == "415"
    assert caller.call(PREDICT, framed(UP), headers={":method": "PUT"}).headers[":status"] == "405"


def test_an_error_message_is_percent_encoded(caller, address):
    request = pb.PredictActionRequest(policy="é 100% 策略")
    reply = caller.call(PREDICT, framed(request))
    assert reply.headers["grpc-message"].startswith("no policy '%C3%A9 100%25 %E7%AD%96%E7%95%A5'")
    with grpc.insecure_channel(address) as channel:
        assert PolicyServiceStub(channel).PredictAction.future(request).details() == reply.details


def test_a_cancelled_stream_frees_its_place(caller):
    streams = [caller.open(STREAM) for _ in range(STREAMS)]
    for stream in streams:
        caller.send(stream, step(1))
        assert ids(caller.wait(stream, 1)) == [1]
    assert caller.call(STREAM, step(1)).code == StatusCode.RESOURCE_EXHAUSTED
    for stream in streams:
        caller.cancel(stream)
    wait_until(lambda: caller.call(STREAM, step(1)).code == StatusCode.OK)


def test_grpcio_compresses(address):
    with grpc.insecure_channel(address, compression=grpc.Compression.Gzip) as channel:
        assert PolicyServiceStub(channel).PredictAction(pb.PredictActionRequest.FromString(padded(10**5))).version == 1


def cut_up(data, cuts):
    places = sorted(cut % (len(data) + 1) for cut in cuts)
    return [data[start:end] for start, end in zip([0, *places], [*places, len(data)], strict=True) if start < end]


CUTS = st.lists(st.integers(0, 500), max_size=6)


@settings(seeded, max_examples=150)
@given(st.lists(st.booleans(), max_size=8), CUTS)
def test_any_framing_of_good_messages_gets_every_reply(address, compressed, cuts):
    data = b"".join(framed(gzip.compress(step(i)[5:]), 1) if flag else step(i) for i, flag in enumerate(compressed))
    with Caller(address) as caller:
        reply = caller.call(STREAM, *cut_up(data, cuts), headers={"grpc-encoding": "gzip"})
    assert (ids(reply), reply.code) == (list(range(len(compressed))), StatusCode.OK)


PIECES = st.one_of(
    st.sampled_from([framed(UP), step(1), framed(b""), framed(gzip.compress(step(1)[5:]), 1)]),
    st.builds(framed, st.binary(max_size=20), st.integers(0, 2)),
    st.binary(max_size=8),
)
PATHS = [PREDICT, STREAM, f"{PREDICT}Batch", "/grpc.health.v1.Health/Check"]
PATHS += [
    "/inference.GRPCInferenceService/ModelInfer",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
]
HEADERS = st.dictionaries(
    st.sampled_from(["grpc-encoding", "grpc-timeout", "authorization"]),
    st.sampled_from(["gzip", "deflate", "identity", "10S", "0m"]) | st.text("019-+.Smx%", max_size=10),
)


@settings(seeded, max_examples=500)
@given(st.sampled_from(PATHS), HEADERS, st.lists(PIECES, max_size=4), CUTS)
def test_any_bytes_get_a_status_that_is_explained(address, path, headers, pieces, cuts):
    with Caller(address) as caller:
        reply = caller.call(path, *cut_up(b"".join(pieces), cuts), headers=headers)
        assert reply.code == StatusCode.OK or (reply.details and "unexpectedly" not in reply.details)
        assert answered(caller.call(PREDICT, framed(UP)))
