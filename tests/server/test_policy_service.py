"""The wire, as a client in another language meets it: with no checks of ours before the server's."""

import math

import grpc
import numpy as np
import pytest
from scipy import stats

from actserve.v1 import policy_pb2 as pb
from actserve_policy.wire import write_tensor
from tests.server.catalogue import NAMES

INVALID = grpc.StatusCode.INVALID_ARGUMENT
NOT_FOUND = grpc.StatusCode.NOT_FOUND


def floats(*values):
    return {"array": {"values": values}}


def refusal(call, request):
    with pytest.raises(grpc.RpcError) as caught:
        call(request, timeout=60)
    return caught.value.code(), caught.value.details()


@pytest.mark.parametrize(
    ("fields", "code", "message"),
    [
        ({}, INVALID, "policy is missing; this server has cartpole-a2c,"),
        ({"policy": "cartpole"}, NOT_FOUND, 'no policy "cartpole"; this server has cartpole-a2c, cliffwalking-sarsa'),
        ({"policy": "../catalogue0/deep"}, NOT_FOUND, "no policy '../catalogue0/deep'"),
        ({"policy": "é" * 50_000}, NOT_FOUND, "no policy"),
        ({"policy": "deep", "version": 2}, NOT_FOUND, "deep has no version 2; it has 1"),
        ({"policy": "deep"}, INVALID, "observation is missing"),
        (
            {"policy": "deep", "observation": floats(0, 0, 0)},
            INVALID,
            "has 3 values, but deep takes 4 (Box, shape [4])",
        ),
        ({"policy": "deep", "observation": floats(0, math.nan, 0, 0)}, INVALID, "observation[1] is nan"),
        ({"policy": "deep", "observation": floats(0, 0, 0, 1e39)}, INVALID, "observation[3] is 1e+39"),
        ({"policy": "deep", "observation": {"tensor": {"shape": [4]}}}, INVALID, "no dtype"),
        ({"policy": "cliffwalking-sarsa", "observation": {"discrete": -1}}, INVALID, "observation is -1"),
        ({"policy": "cliffwalking-sarsa", "observation": {"discrete": 48}}, INVALID, "Discrete, 0 to 47"),
        ({"policy": "masked", "observation": {"discrete": 0}}, INVALID, "mask is missing"),
        ({"policy": "masked", "observation": {"discrete": 0}, "mask": [False] * 3}, INVALID, "mask allows no action"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_request_gets_the_same_status_unary_and_on_a_stream_that_goes_on(stub, fields, code, message):
    given_code, given_message = refusal(stub.PredictAction, pb.PredictActionRequest(**fields))
    assert given_code == code
    assert message in given_message
    good = pb.StreamActionsRequest(id=9, predict={"policy": "cliffwalking-sarsa", "observation": {"discrete": 0}})
    bad, answered = stub.StreamActions(iter([pb.StreamActionsRequest(id=8, predict=fields), good]), timeout=60)
    assert (bad.id, bad.error.code, bad.error.message) == (8, code.value[0], given_message)
    assert (answered.id, answered.predict.action_name) == (9, "Right")


def test_bytes_that_are_no_request_or_nest_too_deep_are_invalid(channel):
    deep = pb.PredictActionRequest(policy="nested")
    value = deep.observation
    for _ in range(60):
        value = value.tuple.items.add()
    call = channel.unary_unary("/actserve.v1.PolicyService/PredictAction")
    for data in (b"\xff\xff", deep.SerializeToString()):
        assert refusal(call, data) == (
            INVALID,
            "the request is no PredictActionRequest, or is nested over 100 messages deep",
        )


def test_policies_are_listed_by_name(stub):
    assert [info.name for info in stub.ListPolicies(pb.ListPoliciesRequest()).policies] == NAMES


def test_ten_thousand_served_actions_are_the_models(catalogue_store, catalogue_client):
    observations = np.random.default_rng(0).normal(size=(10_000, 4)).astype(np.float32)
    local = catalogue_store.load("deep")
    policy = catalogue_client.policy("deep")
    expected = [local.predict(observation).action for observation in observations]
    assert len(set(expected)) > 2
    assert policy.predict_batch(observations).actions.tolist() == expected


def test_flat_values_and_a_tensor_get_the_same_answer(stub, catalogue_store):
    """At zero all scores tie."""
    observations = [np.zeros(4), *np.random.default_rng(0).normal(size=(1000, 4)) * 3]
    for name in ("deep", "cartpole-a2c"):
        requests = []
        for observation in observations:
            requests.append(pb.StreamActionsRequest(predict={"policy": name, "observation": floats(*observation)}))
            requests.append(pb.StreamActionsRequest(predict={"policy": name}))
            write_tensor(requests[-1].predict.observation.tensor, observation)
        replies = [reply.predict for reply in stub.StreamActions(iter(requests), timeout=60)]
        assert replies[::2] == replies[1::2]
        assert replies[0].action.discrete == catalogue_store.load(name).info.action_space.start


@pytest.mark.parametrize(("name", "observation"), [("deep", [0.5, -1, 2, 0]), ("cliffwalking-sarsa", 36)])
def test_sampled_frequencies_fit_the_reported_probabilities(catalogue_client, name, observation):
    policy = catalogue_client.policy(name)
    drawn = policy.sample_batch([observation] * 10_000, seeds=range(10_000), details=True)
    probabilities = drawn.details.probabilities[0]
    picks = drawn.actions - policy.info.action_space.start
    assert stats.chisquare(np.bincount(picks), 10_000 * probabilities).pvalue > 0.01
    np.testing.assert_allclose(drawn.log_probs, np.log(probabilities[picks]), atol=1e-6)
