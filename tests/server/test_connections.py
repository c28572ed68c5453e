"""Connections that are old, idle, half sent or reset, and callers that speak HTTP/1.0."""

import asyncio
import contextlib
import queue
import socket
import time
from pathlib import Path

import grpc
import pytest

from actserve.v1 import policy_pb2 as pb
from actserve.v1.policy_pb2_grpc import PolicyServiceStub
from actserve_client import AsyncClient, Client
from actserve_policy import Store
from actserve_server.process.addresses import Address, listening
from tests.programs import program
from tests.server.frames import Caller, framed
from tests.server.load import Load, telltale_bundle
from tests.servers import ANY_PORT, HTTP, Server, http, wait_until

PREDICT = "/actserve.v1.PolicyService/PredictAction"
STREAM = "/actserve.v1.PolicyService/StreamActions"
REQUEST = pb.PredictActionRequest(policy="p", observation={"discrete": 0})
STEP = pb.StreamActionsRequest(predict=REQUEST)
EVERY_PORT = "--http-address", ANY_PORT, "--metrics-address", ANY_PORT


def connected(address, data=b""):
    host, port = address.split(":")
    connection = socket.create_connection((host, int(port)), timeout=100)
    connection.sendall(data)
    return connection


def status(address, request):
    with connected(address, request) as connection:
        return int(connection.recv(100).split()[1])


def test_http_1_0_reaches_readiness_but_not_the_json_api(tmp_path):
    with Server(tmp_path, *EVERY_PORT) as server:
        assert status(server.metrics_address, b"GET /ready HTTP/1.0\r\n\r\n") == 503
        Store(tmp_path).publish("p", telltale_bundle(1))
        wait_until(lambda: status(server.metrics_address, b"GET /ready HTTP/1.0\r\n\r\n") == 200)
        assert status(server.http_address, b"GET /v1/health HTTP/1.0\r\n\r\n") == 400
        assert status(server.http_address, b"HEAD /v1/health HTTP/1.1\r\nHost: a\r\n\r\n") == 200


@pytest.mark.slow
def test_an_old_connection_is_asked_to_go_while_its_stream_goes_on_and_no_call_of_a_stock_client_fails(store):
    """grpcio retries a call only once, and can pause for seconds when many channels reconnect. The age is longer."""
    steps = queue.SimpleQueue()
    with Server(store.root, "--max-connection-age", 15) as server, contextlib.ExitStack() as stack:
        own_connection = [("grpc.use_local_subchannel_pool", 1)]
        stubs = [
            PolicyServiceStub(stack.enter_context(grpc.insecure_channel(server.address, own_connection)))
            for _ in range(6)
        ]
        replies = stubs[0].StreamActions(iter(steps.get, None))

        def burst(stub):
            return [call.result() for call in [stub.PredictAction.future(REQUEST, timeout=30) for _ in range(10)]]

        with Load(
            *(lambda stub=stub: burst(stub) for stub in stubs), lambda: steps.put(STEP) or next(replies), pause=0
        ) as load:
            for _ in range(2):
                with connected(server.address, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0") as idle:
                    assert b"\0\0\x08\x07\0\0\0\0\0" in idle.makefile("rb").read()  # GOAWAY
            load.progress()
        steps.put(None)
        assert replies.code() == grpc.StatusCode.OK
        assert len(server.log().splitlines()) == 3  # a load, a release and a start, and nothing for a renewal


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="needs Linux")
def test_a_connection_gives_up_on_a_caller_that_acknowledges_nothing():
    with listening(Address("127.0.0.1", 0), shared=False) as port, socket.create_connection(port.getsockname()):
        accepted, _ = port.accept()
        with accepted:
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 80_000


def test_idle_connections_keep_no_probe_out(store):
    with Server(store.root, *EVERY_PORT) as server, contextlib.ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(connected(server.metrics_address))
        assert status(server.metrics_address, b"GET /live HTTP/1.0\r\n\r\n") == 200


def test_a_caller_may_send_a_large_request_without_waiting_for_a_reply(catalogue_server):
    """So it takes one round trip, however long that is."""
    with Caller(catalogue_server.address) as caller:
        caller.call("/grpc.health.v1.Health/Check", framed(b""))
        assert caller.window(caller.open(PREDICT)) > 8.1 * 2**20


def test_a_stopping_server_asks_http_callers_to_close(store):
    with Server(store.root, *EVERY_PORT, drain=600) as server, connected(server.http_address) as connection:

        def head():
            connection.sendall(b"HEAD /v1/policies HTTP/1.1\r\nHost: a\r\n\r\n")
            return connection.recv(1000).lower()

        assert b"connection: close" not in head()
        server.process.terminate()
        wait_until(lambda: status(server.metrics_address, b"GET /ready HTTP/1.0\r\n\r\n") == 503)
        assert b"connection: close" in head()
        server.kill()


def test_callers_that_leave_are_no_error_and_a_real_one_has_a_time(store):
    with Server(store.root) as server:
        for _ in range(10):
            with Caller(server.address) as caller:
                for _ in range(100):
                    caller.send(caller.open(PREDICT), b"\0\0")
                caller.call(PREDICT, framed(REQUEST))
        with Caller(server.address) as caller:
            caller.call(PREDICT, framed(REQUEST), headers={"te": None})
        (event,) = wait_until(lambda: server.events("the HTTP server met an error"))
        assert "TE: trailers" in event["problem"]
        assert all(line.startswith('{"time"') for line in server.log().splitlines())


@pytest.mark.slow
def test_by_default_a_connection_is_neither_renewed_nor_closed_within_a_minute(store):
    request = b"GET /v1/health HTTP/1.1\r\nHost: a\r\n\r\n"
    with Server(store.root, *EVERY_PORT) as server, Caller(server.address) as caller:
        caller.call(PREDICT, framed(REQUEST))
        with connected(server.http_address, request) as connection:
            assert b" 200 " in connection.recv(1000)
            time.sleep(65)
            connection.sendall(request)
            assert b" 200 " in connection.recv(1000)
        assert (caller.call(PREDICT, framed(REQUEST)).code, caller.goaway) == (grpc.StatusCode.OK, None)


def test_renewals_do_not_let_in_more_connections_than_the_files_allow(store):
    """Each connection keeps a stream open, so it outlives its renewal."""
    prefix = program("prlimit"), "--nofile=160"
    with Server(store.root, "--max-connection-age", 1, prefix=prefix) as server, contextlib.ExitStack() as stack:
        for _ in range(4):
            for _ in range(40):
                caller = stack.enter_context(Caller(server.address))
                caller.open(STREAM)
                caller.flush()
            time.sleep(1.1)
        assert len(list(Path(f"/proc/{server.process.pid}/fd").iterdir())) < 100
        assert '"error"' not in server.log()


def test_over_200_resets_close_a_connection(store):
    with Server(store.root) as server, Caller(server.address) as caller:
        for _ in range(200):
            caller.cancel(caller.open(STREAM))
        assert caller.call(PREDICT, framed(REQUEST)).code == grpc.StatusCode.OK
        caller.cancel(caller.open(STREAM))
        with pytest.raises(ConnectionError):
            caller.wait(caller.open(PREDICT))


def test_episodes_end_without_a_reset(store):
    """A bare stream on the same connection, which no retry would open again, outlives them."""

    async def play(address):
        async with AsyncClient(address) as client:
            policy = await client.policy("p")
            witness = client._stub.StreamActions()
            await witness.write(STEP)
            await witness.read()
            for _ in range(450):
                async with policy.episode() as episode:
                    await episode.predict(0)
            await witness.done_writing()
            return await witness.code()

    steps = queue.SimpleQueue()
    with Server(store.root) as server, Client(server.address) as client:
        policy = client.policy("p")
        witness = client._stub.StreamActions(iter(steps.get, None))
        for _ in range(450):
            with policy.episode() as episode:
                episode.predict(0)
        steps.put(None)
        assert witness.code() == asyncio.run(play(server.address)) == grpc.StatusCode.OK


@pytest.mark.parametrize(
    "sent",
    [
        [b""],
        pytest.param(
            [
                b"POST /v1/poli",
                b"GET /v1/health HTTP/1.1\r\nHost: a\r\n\r\n",
                b"POST /v1/policies/p/predict HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{",
            ],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["before a request", "after or inside one"],
)
def test_idle_connections_are_closed_and_meanwhile_take_no_files_that_others_need(store, sent):
    prefix = program("prlimit"), "--nofile=300"
    with Server(store.root, *EVERY_PORT, prefix=prefix) as server, contextlib.ExitStack() as stack:
        first = [stack.enter_context(connected(server.http_address, data)) for data in sent]
        for address in [server.http_address] * 400 + [server.metrics_address] * 100:
            stack.enter_context(connected(address, b"G"))
        with Client(server.address, timeout=3) as client:
            store.promote("p", store.publish("p", telltale_bundle(2)))
            wait_until(lambda: client.policy("p").predict(0).version == 2, 3)
        for connection in first:
            connection.makefile("rb").read()  # ends when the server closes it
        stack.close()
        assert http(server, "/v1/health")[0] == 200
        assert '"level": "error"' not in server.log()


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_the_wildcard_address_takes_ipv6_callers_too(store):
    ports = "--http-address", "0.0.0.0:0", "--metrics-address", "0.0.0.0:0"
    with Server(store.root, *ports, address="0.0.0.0:0") as server:
        for host in ("127.0.0.1", "[::1]"):
            for address, path in ((server.http_address, "v1/health"), (server.metrics_address, "ready")):
                assert HTTP.open(f"http://{host}:{address.split(':')[1]}/{path}").status == 200
            with Client(f"{host}:{server.address.split(':')[1]}") as client:
                assert client.is_ready()
