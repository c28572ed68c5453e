"""Runs examples/clients as it is written."""

import contextlib
import json
import os
import subprocess

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckResponse, HealthListRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.commands import ROOT
from tests.programs import PATH, program, require

EXAMPLES = ROOT / "examples" / "clients"


def run(tool, *command):
    program(tool)
    return subprocess.run(
        command, env=os.environ | {"PATH": PATH}, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def two_objects(text):
    first, end = json.JSONDecoder().raw_decode(text)
    return first, json.loads(text[end:])


@pytest.fixture
def draw(catalogue_store):
    return catalogue_store.load("cartpole-a2c").sample([0, 0, 0.1, 0], seed=7)


def test_grpcurl(catalogue_server, draw):
    greedy, drawn = two_objects(run("grpcurl", EXAMPLES / "grpcurl.sh", catalogue_server.address))
    assert greedy == {"action": {"discrete": 0}, "actionName": "Up", "version": 1}
    assert (drawn["action"], drawn["logProb"]) == ({"discrete": draw.action}, draw.log_prob)


def test_grpcurl_finds_the_open_inference_protocol_by_reflection(catalogue_server):
    request = {
        "modelName": "cliffwalking-sarsa",
        "inputs": [{"datatype": "INT32", "shape": [1], "contents": {"intContents": [12]}}],
    }
    call = catalogue_server.address, "inference.GRPCInferenceService/ModelInfer"
    reply = json.loads(run("grpcurl", "grpcurl", "-plaintext", "-d", json.dumps(request), *call))
    assert reply["outputs"][0]["contents"] == {"int64Contents": ["1"]}


def test_every_method_that_reflection_lists_is_served(catalogue_server, channel):
    def listed(*service):
        return run("grpcurl", "grpcurl", "-plaintext", catalogue_server.address, "list", *service).split()

    methods = [method for service in listed() for method in listed(service)]
    assert "grpc.reflection.v1.ServerReflection.ServerReflectionInfo" in methods
    for method in methods:
        call = channel.unary_stream("/" + "/".join(method.rsplit(".", 1)))(b"")
        with contextlib.suppress(grpc.RpcError):
            next(call)
        call.cancel()
        assert call.code() != grpc.StatusCode.UNIMPLEMENTED, method
    statuses = HealthStub(channel).List(HealthListRequest()).statuses
    assert statuses[""].status == statuses["liveness"].status == HealthCheckResponse.SERVING


def test_curl(catalogue_server, draw):
    greedy, drawn = two_objects(run("curl", EXAMPLES / "curl.sh", catalogue_server.http_address))
    assert greedy == {"action": 0, "action_name": "Up", "version": 1}
    assert (drawn["action"], drawn["log_prob"]) == (draw.action, draw.log_prob)


def test_node_plays_an_episode(catalogue_server):
    require((EXAMPLES / "node" / "node_modules").is_dir(), "@grpc/grpc-js (make tools)")
    played = run("node", "node", EXAMPLES / "node" / "play.js", catalogue_server.address)
    assert played == f"return -15 in 15 steps: Up Up {'Right ' * 11}Down Down\n"
