"""Calls that are answered together each get the answer that they would get alone."""

import dataclasses
import itertools
import random

import grpc
import numpy as np
import pytest

from actserve.v1 import open_inference_pb2 as oip
from actserve.v1 import policy_pb2 as pb
from actserve_client.messages import PolicyCodec
from actserve_policy import InvalidInput, Store
from actserve_policy.query import Query
from actserve_policy.spaces import Box, Discrete, leaves, mask_size, stack
from actserve_server.core.codecs import Unlike
from actserve_server.core.served import Served
from actserve_server.metrics.counters import Counters
from actserve_server.protocols.inference_messages import CODEC
from actserve_server.protocols.messages import CODECS
from tests.bundles import cartpole_bundle, network_bundle, random_observations, table_bundle
from tests.server.catalogue import STOCK, UNEVEN
from tests.server.frames import Caller, framed
from tests.servers import ANY_PORT, Server

SERVICE = "/actserve.v1.PolicyService"
TOLERANCE = 1e-4  # a bundle's
BUNDLES = {
    "table": lambda seed: table_bundle(np.random.default_rng(seed).normal(size=(9, 4))),
    "stock": lambda seed: network_bundle(STOCK, Discrete(3), "q_values", seed=seed),
    "clipped": lambda seed: network_bundle(action_space=UNEVEN, output="gaussian", value=True, seed=seed),
    "cartpole": lambda seed: cartpole_bundle((0.5, seed, 10, 2)),
    "on-a-thread": lambda seed: network_bundle(Box.of(-1, 1, [4]), Discrete(5), hidden=(2048, 2048), seed=seed),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("models"))
    for name, seed in itertools.product(BUNDLES, (1, 2)):
        store.publish(name, BUNDLES[name](seed))
    return store


@pytest.fixture(scope="module")
def server(models):
    with Server(models.root, "--metrics-address", ANY_PORT, "--max-in-flight", 1000) as server:
        yield server
        assert "Traceback" not in server.log()


def random_query(policy, chance):
    info = policy.info
    rows = chance.choice([None, None, None, 1, 3])
    observations = random_observations(info.observation_space, rows or 1, chance.getrandbits(32))
    if info.name == "cartpole" and chance.random() < 0.1:
        observations[-1][2] = 3e38  # passes every check, and overflows in the network
    size = mask_size(info.action_space)
    details = chance.random() < 0.3
    masks = (
        [np.arange(size) != chance.randrange(size) for _ in observations] if size and chance.random() < 0.5 else None
    )
    if rows:
        query = policy.inputs.batch(stack(info.observation_space, observations), masks, details)
    else:
        query = policy.inputs.single(observations[0], masks and masks[0], details)
    if chance.random() < 0.4:
        return query
    seeds, steps = ([chance.getrandbits(64) for _ in observations] for _ in range(2))
    epsilon = chance.choice([None, 0, 1, chance.random()]) if info.output == "q_values" else None
    return policy.inputs.draw(query, seeds if rows else seeds[0], steps if rows else steps[0], epsilon)


def assert_close(given, expected):
    assert given.version == expected.version
    pairs = [(getattr(given, name), getattr(expected, name)) for name in ("actions", "log_probs", "unclipped_actions")]
    if expected.details:
        names = ("q_values", "probabilities", "value")
        pairs += [(getattr(given.details, name), getattr(expected.details, name)) for name in names]
    for ours, theirs in pairs:
        assert (ours is None) == (theirs is None)
        if ours is not None:
            np.testing.assert_allclose(ours, theirs, rtol=TOLERANCE, atol=TOLERANCE, strict=True)


@pytest.mark.parametrize("name", BUNDLES)
def test_mixed_calls_sent_at_once(server, models, name):
    chance = random.Random(0)
    versions = {version: models.load(name, version) for version in (1, 2)}
    codecs = {
        v: PolicyCodec(policy.info, pb.GetPolicyRequest(policy=name, version=v)) for v, policy in versions.items()
    }
    sent = []
    failures = 0
    with Caller(server.address) as caller:
        caller.call(f"{SERVICE}/GetPolicy", framed(pb.GetPolicyRequest(policy=name, version=2)))
        for _ in range(300):
            version = chance.choice([1, 2])
            query = random_query(versions[version], chance)
            method, request = codecs[version].request(query)
            if spoilt := query.single and chance.random() < 0.1:
                request.observation.array.values[:] = [np.nan] * 7
            stream = caller.open(f"{SERVICE}/{method}")
            caller.send(stream, framed(request), end=True)
            sent.append((stream, method, version, query, spoilt))
        for stream, method, version, query, spoilt in sent:
            reply = caller.wait(stream)
            try:
                expected = None if spoilt else versions[version].act(query)
            except InvalidInput as error:
                assert reply.details == str(error)  # noqa: PT017
                expected = None
                failures = failures + 1
            if expected is None:
                assert reply.code == grpc.StatusCode.INVALID_ARGUMENT
            else:
                message = getattr(pb, f"{method}Response").FromString(reply.messages[0])
                assert_close(codecs[version].read(message, query), expected)
    assert (failures > 0) == (name == "cartpole")
    assert server.metric("merged_calls_sum", policy=name) > 1.2 * server.metric("merged_calls_count", policy=name)


@pytest.mark.parametrize("name", ["nested", "stock", "image", "clipped", "masked", "steady", "mixed"])
@pytest.mark.parametrize("method", ["PredictAction", "SampleAction", "ModelInfer", "ModelInfer, typed"])
def test_requests_that_are_read_by_column_get_the_replies_that_they_get_alone(catalogue_store, name, method):
    policy = catalogue_store.load(name)
    served = Served(policy, Counters(), max_rows=100, max_bytes=2**20)
    requests = [alike_request(policy, method, i) for i in range(5)]
    codec = CODECS.get(method, CODEC)
    query = codec.decode_columns(served, requests)
    alone = [codec.decode(served, request) for request in requests]
    np.testing.assert_equal(dataclasses.asdict(query), dataclasses.asdict(Query.merged(alone)))
    decisions = policy.act(query)
    rows = len(alone[0])
    assert codec.encode(served, requests, decisions) == [
        codec.encode(served, [request], decisions.rows(slice(i * rows, (i + 1) * rows)))[0]
        for i, request in enumerate(requests)
    ]


def alike_request(policy, method, i):
    info = policy.info
    observations = random_observations(info.observation_space, 2, seed=i)
    mask = np.arange(info.output_width) != i % 3 if info.needs_mask else None
    if method.startswith("ModelInfer"):
        request = oip.ModelInferRequest(model_name=info.name, id=f"call {i}")
        arrays = policy.inputs.observations(stack(info.observation_space, observations))
        named = dict(zip(dict(leaves(info.observation_space)), arrays, strict=True))
        for path, array in (named if mask is None else named | {"mask": np.array([mask, mask])}).items():
            tensor = request.inputs.add(name=path, datatype="FP64", shape=array.shape)
            if method == "ModelInfer":
                request.raw_input_contents.append(array.astype(float).tobytes())
            else:
                tensor.contents.fp64_contents.extend(array.astype(float).ravel())
        return request
    query = policy.inputs.single(observations[0], mask, True, b"")
    if method == "SampleAction":
        query = policy.inputs.draw(query, 2**64 - 1 - i, i, None, f"episode {i}")
    return PolicyCodec(info, pb.GetPolicyRequest(policy=info.name)).request(query)[1]


def test_inference_requests_whose_errors_would_cancel_out_are_not_read_as_one(catalogue_store):
    """One is a row short and the other has a row too many, so together they have the bytes that their shapes say."""
    policy = catalogue_store.load("deep")
    requests = [alike_request(policy, "ModelInfer", i) for i in range(2)]
    requests[0].raw_input_contents[0] += bytes(32)
    requests[1].raw_input_contents[0] = bytes(32)
    with pytest.raises(Unlike):
        CODEC.decode_columns(Served(policy, Counters(), max_rows=100, max_bytes=2**20), requests)


def test_steps_of_many_streams_are_merged_and_unseeded_draws_stay_independent(models):
    step = framed(pb.StreamActionsRequest(sample={"policy": "clipped", "observation": {"array": {"values": [0] * 4}}}))
    with Server(models.root, "--metrics-address", ANY_PORT) as server, Caller(server.address) as caller:
        streams = [caller.open(f"{SERVICE}/StreamActions") for _ in range(300)]  # more than h2corn's default of 256
        for count in (1, 2, 3):
            for stream in streams:
                caller.send(stream, step)
            replies = [caller.wait(stream, count).messages for stream in streams]
        assert len({message for messages in replies for message in messages}) == 900
        assert server.metric("merged_calls_sum") == 900
        assert server.metric("merged_calls_count") < 450
