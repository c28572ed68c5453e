"""Requests for a load, with the actions that the policy gives for them in this process."""

import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from actserve.v1 import open_inference_pb2 as oip
from actserve.v1 import policy_pb2 as pb
from actserve_client.messages import PolicyCodec
from actserve_policy.spaces import plain, stack
from benchmarks.serving import load
from benchmarks.serving.caller import INFER, infer_actions, infer_request
from tests.bundles import random_observations

SERVICE = "/actserve.v1.PolicyService"
DISTINCT = 32


class Case(NamedTuple):
    path: str | list[str]
    requests: list[bytes]
    expected: list[np.ndarray | None]
    """None for a request that asks for no action."""
    read: Callable
    protocol: str = "unary"

    def rate(self, address, seconds=1, at_once=64, pauses=None):
        """Calls a second. Every reply must hold the right actions."""
        rate, replies = load.run(address, self.path, self.requests, seconds, at_once, self.protocol, pauses)
        for index, reply in replies:
            assert reply is not None, f"a call to {self.path} failed"
            if self.expected[index] is not None:
                np.testing.assert_allclose(np.ravel(self.read(reply)), self.expected[index].ravel(), atol=1e-4)
        return rate


def _queries(policy, rows, draw):
    info = policy.info
    rng = np.random.default_rng(0)
    for i in range(DISTINCT if rows is None else 4):
        observations = random_observations(info.observation_space, rows or 1, seed=i)
        mask = np.arange(info.output_width) != rng.integers(info.output_width) if info.needs_mask else None
        if rows:
            yield policy.inputs.batch(stack(info.observation_space, observations), None, False)
        else:
            query = policy.inputs.single(observations[0], mask, False)
            yield policy.inputs.draw(query, 7, i, None) if draw else query


def grpc_case(policy, *, rows=None, draw=False, stream=False):
    codec = PolicyCodec(policy.info, pb.GetPolicyRequest(policy=policy.info.name))
    queries = list(_queries(policy, rows, draw))
    method = codec.request(queries[0])[0]
    requests = [codec.request(query)[1] for query in queries]
    if stream:
        field = "sample" if draw else "predict"
        method = "StreamActions"
        requests = [pb.StreamActionsRequest(**{field: request}) for request in requests]

    def read(data):
        reply = getattr(pb, f"{method}Response").FromString(data)
        return codec.read(getattr(reply, field) if stream else reply, queries[0]).actions

    encoded = [request.SerializeToString() for request in requests]
    expected = [policy.act(query).actions for query in queries]
    return Case(f"{SERVICE}/{method}", encoded, expected, read, "stream" if stream else "unary")


def http_case(policy):
    queries = list(_queries(policy, None, False))
    space = policy.info.observation_space
    bodies = [json.dumps({"observation": plain(space, query.observations[0][0])}).encode() for query in queries]
    expected = [policy.act(query).actions for query in queries]
    return Case(f"/v1/policies/{policy.info.name}/predict", bodies, expected, lambda x: json.loads(x)["action"], "http")


def inference_case(policy, *, rows=None, raw=True):
    queries = list(_queries(policy, rows, False))
    requests = [infer_request(policy.info.name, query.observations[0], raw).SerializeToString() for query in queries]
    expected = [policy.act(query).actions for query in queries]
    return Case(INFER, requests, expected, lambda data: infer_actions(oip.ModelInferResponse.FromString(data)))
