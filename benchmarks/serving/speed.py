"""Throughput and latency, in rounds that take the servers in turn, so that the machine's moods touch all alike."""

import contextlib
import queue
import statistics
import time
from functools import partial

import grpc
import numpy as np
import onnxruntime

from actserve.v1 import policy_pb2 as pb
from actserve_client import Client
from actserve_policy import load
from benchmarks.serving import peers
from benchmarks.serving.figures import SERVICE, batch_request, predict_request, report
from tests.servers import ANY_PORT, Server, wait_until

ROUNDS, ROWS = 5, 1024


def medians(**measures):
    rounds = [{name: measure() for name, measure in measures.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(figures[name] for figures in rounds) for name in measures}


def latency(call, argument, expected, calls):
    """The median, in microseconds. Every answer is checked."""
    times = []
    for _ in range(calls):
        began = time.perf_counter()
        answer = call(argument)
        times.append(time.perf_counter() - began)
        assert np.array_equal(answer, expected)
    return statistics.median(times) * 1e6


def run(folder, models):
    network = models / "bench" / "1" / "policy.onnx"
    local = load(models / "bench")
    batch = np.random.default_rng(0).normal(size=(ROWS, 4)).astype(np.float32)
    actions = local.predict_batch(batch).actions
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(Server(models, "--metrics-address", ANY_PORT)).address
        empty = stack.enter_context(peers.empty_server())
        theirs = stack.enter_context(peers.mlserver(folder / "mlserver", network))
        channel = stack.enter_context(grpc.insecure_channel(theirs))
        raw, typed = peers.infer_caller(channel, raw=True), peers.infer_caller(channel, raw=False)
        wait_until(lambda: _answers(raw, batch))
        policy = stack.enter_context(Client(ours)).policy("bench")
        episode = stack.enter_context(policy.episode())

        def load_with(address, path, request, calls):
            return partial(peers.calls_per_second, address, path, request, calls, folder)

        one = predict_request(batch[0])
        rate = medians(
            ours=load_with(ours, f"{SERVICE}/PredictAction", one, 8000),
            empty=load_with(empty, f"{SERVICE}/PredictAction", one, 10000),
            raw=load_with(theirs, peers.INFER, peers.infer_request(batch[:1], raw=True), 2500),
            typed=load_with(theirs, peers.INFER, peers.infer_request(batch[:1], raw=False), 2500),
            sample=load_with(ours, f"{SERVICE}/SampleAction", _seeded(one), 4000),
        )
        best = max(rate["raw"], rate["typed"])
        report("unary calls/s", rate["ours"], "MLServer", best, at_least=2.5)
        report("unary calls/s", rate["ours"], "an empty handler", rate["empty"], at_least=0.65)
        print(f"SampleAction calls/s: {rate['sample']:,.0f}")

        bare_channel, sent = stack.enter_context(grpc.insecure_channel(empty)), queue.SimpleQueue()
        empty_unary = bare_channel.unary_unary(f"{SERVICE}/PredictAction")
        empty_stream = bare_channel.stream_stream(f"{SERVICE}/StreamActions")(iter(sent.get, None))
        stack.callback(sent.put, None)
        step = medians(
            unary=partial(latency, lambda x: policy.predict(x).action, batch[0], actions[0], 600),
            stream=partial(latency, lambda x: episode.predict(x).action, batch[0], actions[0], 600),
            empty_unary=partial(latency, partial(empty_unary, timeout=10), b"", b"\x18\x01", 600),
            empty_stream=partial(latency, lambda x: sent.put(x) or next(empty_stream), b"", b"\x18\x01", 600),
            raw=partial(latency, raw, batch[:1], actions[:1], 300),
            typed=partial(latency, typed, batch[:1], actions[:1], 300),
        )
        best = min(step["raw"], step["typed"])
        report("median microseconds a step, unary", step["unary"], "MLServer", best, at_most=1 / 2)
        report("median microseconds a step, stream", step["stream"], "MLServer", best, at_most=1 / 4)
        print(f"the same, empty handler and bare stub: {step['empty_unary']:.0f} and {step['empty_stream']:.0f}")

        took = medians(
            ours=partial(latency, lambda x: policy.predict_batch(x).actions, batch, actions, 200),
            raw=partial(latency, raw, batch, actions, 100),
            typed=partial(latency, typed, batch, actions, 100),
        )
        best = min(took["raw"], took["typed"])
        report("actions/s in batches, one caller", ROWS / took["ours"] * 1e6, "MLServer", ROWS / best * 1e6, at_least=2)

        rate = medians(
            ours=load_with(ours, f"{SERVICE}/PredictActionBatch", batch_request(batch), 600),
            raw=load_with(theirs, peers.INFER, peers.infer_request(batch, raw=True), 256),
            typed=load_with(theirs, peers.INFER, peers.infer_request(batch, raw=False), 256),
        )
        best = max(rate["raw"], rate["typed"])
        report("actions/s in batches, 64 at a time", ROWS * rate["ours"], "MLServer", ROWS * best, at_least=2)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    bare = partial(onnxruntime.InferenceSession(network, options).run, None)
    feed = {"observation": batch[:1]}
    took = medians(
        ours=partial(latency, lambda x: local.predict(x).action, batch[0], actions[0], 3000),
        bare=partial(latency, bare, feed, bare(feed), 3000),
    )
    report("microseconds a predict in process", took["ours"], "onnxruntime", took["bare"], at_most=3)


def _seeded(request):
    return pb.SampleActionRequest(policy=request.policy, observation=request.observation, seed=7)


def _answers(infer, batch):
    with contextlib.suppress(grpc.RpcError):
        return len(infer(batch))
