"""A policy's calls, in this process and through each client and protocol."""

import asyncio
import contextlib
import inspect
import json
from functools import partial
from http.client import HTTPConnection

import grpc
import numpy as np

from actserve.v1 import open_inference_pb2 as inference
from actserve_client import AsyncClient, Client
from actserve_policy import load
from benchmarks.commands import inputs
from benchmarks.commands.cases import Cases
from tests.servers import ANY_PORT, Server

CASES = Cases()
WIDTH = 23


def observations(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def serving(*options):
    return Server("models", "--http-address", ANY_PORT, *options)


@contextlib.contextmanager
def connected(interface, *options):
    """The client, if there is one, its policy, and a function that waits for what their calls give."""
    if interface == "in process":
        yield None, load("models/p"), lambda result: result
        return
    with serving(*options) as server, asyncio.Runner() as runner:

        def wait(result):
            return runner.get_loop().run_until_complete(result) if inspect.isawaitable(result) else result

        async def connect():
            return {"Client": Client, "AsyncClient": AsyncClient}[interface](server.address)

        client = wait(connect())
        try:
            yield client, wait(client.policy("p")), wait
        finally:
            wait(client.close())


@contextlib.contextmanager
def open_episode(policy, wait):
    stack = contextlib.AsyncExitStack()
    episode = policy.episode()
    if hasattr(episode, "__aenter__"):
        yield wait(stack.enter_async_context(episode))
        wait(stack.aclose())
    else:
        with episode:
            yield episode


def single(interface, method, in_episode, size):
    inputs.store(bundle=inputs.network(size))
    with connected(interface) as (_, policy, wait), open_episode(policy, wait) as episode:
        call = getattr(episode if in_episode else policy, method)
        observation = observations(size)
        yield lambda: wait(call(observation))


def batch(interface, method, size):
    inputs.store(bundle=inputs.network(WIDTH))
    with connected(interface) as (_, policy, wait):
        rows = observations(size, WIDTH)
        yield lambda: wait(getattr(policy, method)(rows))


def mixed_actions(interface, size):
    inputs.store(bundle=inputs.mixed_network(WIDTH))
    with connected(interface) as (_, policy, wait):
        rows = observations(size, WIDTH)
        yield lambda: wait(policy.sample_batch(rows))


def catalogue(interface, method, arguments, unit, size):
    inputs.store(**{unit: size})
    with connected(interface) as (client, _, wait):
        yield lambda: wait(getattr(client, method)(*arguments))


def over_http(path, unit, size):
    posted = unit not in ("policies", "versions")
    inputs.store(**({"bundle": inputs.network(size)} if posted else {unit: size}))
    body = json.dumps({"observation": observations(size).tolist()}) if posted else None
    with serving() as server, contextlib.closing(HTTPConnection(server.http_address)) as connection:
        yield partial(http_call, connection, path, body)


def http_call(connection, path, body):
    connection.request("POST" if body else "GET", path, body and body.encode(), {"content-type": "application/json"})
    reply = connection.getresponse()
    text = reply.read()
    assert reply.status == 200, text


def model_infer(raw, size):
    inputs.store(bundle=inputs.network(WIDTH))
    rows = observations(size, WIDTH)
    request = inference.ModelInferRequest(model_name="p")
    tensor = request.inputs.add(name="observation", datatype="FP32", shape=rows.shape)
    if raw:
        request.raw_input_contents.append(rows.tobytes())
    else:
        tensor.contents.fp32_contents.extend(rows.ravel().tolist())
    with serving() as server, grpc.insecure_channel(server.address) as channel:
        yield partial(channel.unary_unary("/inference.GRPCInferenceService/ModelInfer"), request.SerializeToString())


def add(name, usual, unit, prepare, *arguments):
    CASES.add(f"call {name}", usual, unit, repeat=True)(partial(prepare, *arguments))


NUMBERS = "numbers in an observation"
for interface in "in process", "Client", "AsyncClient":
    for method in "predict", "sample":
        add(f"{method}, {interface}", 700, NUMBERS, single, interface, method, False)
        add(f"episode.{method}, {interface}", 700, NUMBERS, single, interface, method, True)
        add(f"{method}_batch, {interface}", 700, "rows", batch, interface, f"{method}_batch")
    add(f"sample_batch with Dict actions, {interface}", 700, "rows", mixed_actions, interface)
for interface in "Client", "AsyncClient":
    add(f"list_policies, {interface}", 70, "policies", catalogue, interface, "list_policies", (), "policies")
    add(f"is_ready, {interface}", 70, "policies", catalogue, interface, "is_ready", (), "policies")
    add(f"describe, {interface}", 70, "versions", catalogue, interface, "describe", ("p",), "versions")
for route, usual, unit in [
    ("policies/p/predict", 700, NUMBERS),
    ("policies/p/sample", 700, NUMBERS),
    ("policies", 70, "policies"),
    ("policies/p", 70, "versions"),
    ("health", 70, "policies"),
]:
    add(f"/v1/{route}, HTTP", usual, unit, over_http, f"/v1/{route}", unit)
for form in "raw", "typed":
    add(f"ModelInfer with {form} contents, Open Inference", 700, "rows", model_infer, form == "raw")
