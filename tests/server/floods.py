"""Loads that are within every limit on a single call, and together would take gigabytes.

Each runs until its calls have been answered or refused. What it leaves open stays so until `stack` closes.
"""

import contextlib
import gzip
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

from actserve.v1 import policy_pb2 as pb
from actserve_policy import Store
from actserve_policy.spaces import Box, Discrete
from actserve_policy.wire import write_tensor
from tests.bundles import network_bundle
from tests.server.frames import Caller, framed
from tests.server.load import telltale_bundle
from tests.servers import http

SERVICE = "/actserve.v1.PolicyService"
BATCH = f"{SERVICE}/PredictActionBatch"
HEALTH = "/grpc.health.v1.Health/Check"
PIXELS = 2**14
NUMBERS = 200_000


def publish(models):
    store = Store(models)
    store.publish("p", telltale_bundle(1))
    store.publish("many-actions", network_bundle(action_space=Discrete(64), output="q_values", hidden=(256, 256)))
    store.publish("pixels", network_bundle(Box.of(0, 255, [PIXELS], np.uint8), hidden=(64,)))
    store.publish("numbers", network_bundle(Box.of(0, 1, [NUMBERS]), hidden=(), weights=[np.zeros((NUMBERS, 2))]))
    return store


def detailed(rows):
    """Its reply takes a kilobyte a row."""
    request = pb.PredictActionBatchRequest(policy="many-actions", details=True)
    write_tensor(request.observations.tensor, np.ones((rows, 4), np.float32))
    return request


def pixels(rows):
    request = pb.PredictActionBatchRequest(policy="pixels")
    write_tensor(request.observations.tensor, np.zeros((rows, PIXELS), np.uint8))
    return request


def settled(caller):
    """Returns once the server has seen all that the caller has sent."""
    assert caller.call(HEALTH, framed(b"")).code == grpc.StatusCode.OK


def batches_with_details(server, _, calls=120, rows=32_768):
    with grpc.insecure_channel(server.address, [("grpc.max_receive_message_length", -1)]) as channel:
        send = channel.unary_unary(BATCH, response_deserializer=len)
        request = detailed(rows).SerializeToString()
        return Counter(call.code().name for call in [send.future(request) for _ in range(calls)])


def large_requests(server, _, calls=32, rows=2000):
    """Each on a connection of its own."""
    request = pixels(rows).SerializeToString()

    def send(_):
        with grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            return channel.unary_unary(BATCH).future(request).code().name

    with ThreadPoolExecutor(calls) as threads:
        return Counter(threads.map(send, range(calls)))


def unread_replies(server, stack, calls=215, rows=8192):
    """One after another, each on a connection of its own."""
    request = framed(detailed(rows))
    outcomes = Counter()
    for _ in range(calls):
        caller = stack.enter_context(Caller(server.address))
        caller.send(stream := caller.open(BATCH), request, end=True)
        reply = caller.wait_for_headers(stream)
        outcomes[reply.code.name if reply.trailers_only else "OK"] += 1
    return outcomes


def json_bodies(server, _, calls=32):
    """Of 4 MB: a fitting observation, and what takes the most memory to parse."""
    observations = [1 / 3] * NUMBERS, [0.5] * 1_000_000, [[]] * 900_000, [[[[[]]]]] * 440_000
    bodies = [json.dumps({"observation": one}, separators=(",", ":")).encode() for one in observations]
    with ThreadPoolExecutor(calls) as threads:
        replies = threads.map(lambda i: http(server, "/v1/policies/numbers/predict", bodies[i % 4]), range(calls))
        return Counter(
            {200: "OK", 400: "INVALID_ARGUMENT", 413: "too large", 429: "RESOURCE_EXHAUSTED"}[status]
            for status, _ in replies
        )


def compressed_calls(server, stack, calls=64, rows=2000):
    request = framed(gzip.compress(pixels(rows).SerializeToString()), compressed=1)
    caller = stack.enter_context(Caller(server.address))
    streams = [caller.open(BATCH, {"grpc-encoding": "gzip"}) for _ in range(calls)]
    for stream in streams:
        caller.send(stream, request, end=True)
    return Counter(caller.wait(stream).code.name for stream in streams)


def half_sent_calls(server, stack, calls=10_845, sent=60_000):
    start = framed(bytes(2**16))[:sent]
    outcomes = Counter()
    for first in range(0, calls, 500):
        caller = stack.enter_context(Caller(server.address))
        streams = []
        for _ in range(min(500, calls - first)):
            streams.append(caller.open(f"{SERVICE}/PredictAction"))
            caller.send(streams[-1], start)
            caller.flush()
        settled(caller)
        replies = [caller.replies[stream] for stream in streams]
        outcomes.update(reply.code.name if reply.trailers_only else "OK" for reply in replies)
    return outcomes


def streams_that_never_read(server, stack, connections=64):
    """A stock client that sends requests for as long as it may, and reads no reply."""
    step = pb.StreamActionsRequest(
        predict={"policy": "many-actions", "details": True, "observation": {"array": {"values": [0] * 4}}}
    )
    step.predict.episode_key = "k" * 3000
    requests = framed(step) * 4000
    outcomes = Counter()
    for _ in range(connections):
        caller = stack.enter_context(Caller(server.address))
        caller.acknowledges = False
        stream = caller.open(f"{SERVICE}/StreamActions")
        with contextlib.suppress(TimeoutError):
            caller.send_within(stream, requests, seconds=0.2)
        reply = caller.replies[stream]
        outcomes[reply.code.name if reply.trailers or reply.trailers_only else "OK"] += 1
    return outcomes


FLOODS = [
    batches_with_details,
    large_requests,
    unread_replies,
    json_bodies,
    compressed_calls,
    half_sent_calls,
    streams_that_never_read,
]
