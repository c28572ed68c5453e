"""An episode's id and step, on every protocol, whether or not the server keeps a log."""

import hashlib

import grpc
import numpy as np
import pytest

from actserve.v1 import policy_pb2 as pb
from actserve_policy.wire import write_tensor
from tests.server.inference import call
from tests.server.logged import post

NAME = "cliffwalking-sarsa"
SEEN = 36


def unary(server, channel, stub, sample, **named):
    if sample:
        request = pb.SampleActionRequest(policy=NAME, observation={"discrete": SEEN}, epsilon=1, **named)
        return stub.SampleAction(request).action.discrete
    return stub.PredictAction(pb.PredictActionRequest(policy=NAME, observation={"discrete": SEEN}, **named))


def streamed(server, channel, stub, sample, **named):
    asked = {"policy": NAME, "observation": {"discrete": SEEN}} | named
    request = pb.StreamActionsRequest(**{"sample": asked | {"epsilon": 1}} if sample else {"predict": asked})
    (reply,) = stub.StreamActions(iter([request]))
    if reply.error.code:
        raise ValueError(reply.error.message)
    return reply.sample.action.discrete


def batch(server, channel, stub, sample, episode_id=None, step=None):
    request = pb.SampleActionBatchRequest(epsilon=1) if sample else pb.PredictActionBatchRequest()
    request.policy = NAME
    request.episode_ids.extend([episode_id] if episode_id else [])
    write_tensor(request.observations.tensor, np.array([SEEN]))
    if step is not None:
        write_tensor(request.steps, np.array([step]))
    return (stub.SampleActionBatch if sample else stub.PredictActionBatch)(request).actions.data[0]


def json(server, channel, stub, sample, **named):
    path, draw = (f"{NAME}/sample", {"epsilon": 1}) if sample else (f"{NAME}/predict", {})
    status, reply = post(server, path, observation=SEEN, **draw, **named)
    if status == 400:
        raise ValueError(reply["error"])
    return reply["action"]


def inference(server, channel, stub, sample, episode_id=None, step=None):
    def tensor(name, datatype, **contents):
        return {"name": name, "datatype": datatype, "shape": [1], "contents": contents}

    inputs = [tensor("observation", "INT64", int64_contents=[SEEN])]
    inputs += [tensor("episode_id", "BYTES", bytes_contents=[episode_id.encode()])] if episode_id else []
    inputs += [tensor("step", "INT64", int64_contents=[step])] if step is not None else []
    parameters = {"sample": {"bool_param": True}, "epsilon": {"double_param": 1}} if sample else {}
    reply = call(channel, "ModelInfer", model_name=NAME, inputs=inputs, parameters=parameters)
    return reply.outputs[0].contents.int64_contents[0]


@pytest.fixture(params=[unary, streamed, batch, json, inference])
def ask(request, catalogue_server, channel, stub):
    return lambda sample, **named: request.param(catalogue_server, channel, stub, sample, **named)


def test_the_id_seeds_a_draw_as_the_docs_say(ask, catalogue_store):
    local = catalogue_store.load(NAME)
    seed = int.from_bytes(hashlib.sha256(f"{NAME}:épisode".encode()).digest()[:8])
    expected = [local.sample(SEEN, seed=seed, step=step, epsilon=1).action for step in range(16)]
    assert [ask(True, episode_id="épisode", step=step) for step in range(16)] == expected
    assert len(set(expected)) > 1


def test_a_step_alone_still_draws_afresh(ask):
    assert len({ask(True, step=3) for _ in range(24)}) > 1


@pytest.mark.parametrize(
    ("sample", "named", "message"),
    [
        (False, {"episode_id": "e"}, "came without step"),
        (True, {"episode_id": "e"}, "came without step"),
        (False, {"step": 0}, "without episode_id"),
        (False, {"episode_id": "e" * 257, "step": 0}, "1 to 256 printable characters"),
        (True, {"episode_id": "a\nb", "step": 0}, "1 to 256 printable characters"),
    ],
)
def test_half_a_name_or_a_bad_one_is_refused(ask, sample, named, message):
    with pytest.raises((grpc.RpcError, ValueError), match=message):
        ask(sample, **named)


def test_a_seed_wins_over_the_id(catalogue_client):
    policy = catalogue_client.policy("squashed")
    named = policy.sample([0] * 4, seed=0, step=2, episode_id="e").action
    np.testing.assert_array_equal(named, policy.sample([0] * 4, seed=0, step=2).action)
