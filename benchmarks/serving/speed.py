"""Throughput and latency, beside Triton."""

import contextlib
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from actserve_policy import load
from benchmarks.figures import medians, report
from benchmarks.serving import peers
from benchmarks.serving.cases import grpc_case, http_case, inference_case
from tests.bundles import random_observations

ROWS = 1024


@contextlib.contextmanager
def _servers(folder, models):
    with peers.actserve(models) as ours, peers.triton(folder, models) as triton:
        yield ours, triton


def _timer(folder, policy, rows=1):
    """Gives a function from a way of calling and an address to (median, 99th percentile), in microseconds."""
    name = policy.info.name
    space = policy.info.observation_space
    observations = np.array([random_observations(space, rows, seed) for seed in range(8)])
    arrays = folder / f"{name}-{rows}.npz"
    np.savez(arrays, observations=observations, actions=[policy.predict_batch(batch).actions for batch in observations])

    def measure(way, address, seconds=1):
        command = [
            sys.executable,
            "-P",
            Path(__file__).with_name("caller.py"),
            way,
            address,
            name,
            arrays,
            str(seconds),
        ]
        return tuple(map(float, subprocess.check_output(command).split()))

    return measure


def calls(folder, models):
    """Single observations, 64 at a time."""
    vector, table, masked, continuous = (load(models / name) for name in ("vector", "table", "masked", "continuous"))
    others = {
        "a Q-table": grpc_case(table),
        "a Q-table, drawn": grpc_case(table, draw=True),
        "Dict observations with masks": grpc_case(masked),
        "Dict observations with masks, drawn": grpc_case(masked, draw=True),
        "12 continuous actions": grpc_case(continuous),
        "12 continuous actions, drawn": grpc_case(continuous, draw=True),
        "64 streams": grpc_case(vector, stream=True),
    }
    with _servers(folder, models) as (ours, triton):
        rate = medians(
            raw=partial(inference_case(vector).rate, triton),
            typed=partial(inference_case(vector, raw=False).rate, triton),
            PredictAction=partial(grpc_case(vector).rate, ours.address),
            SampleAction=partial(grpc_case(vector, draw=True).rate, ours.address),
            ModelInfer=partial(inference_case(vector).rate, ours.address),
            HTTP=partial(http_case(vector).rate, ours.http_address),
            **{name: partial(case.rate, ours.address) for name, case in others.items()},
        )
    best = max(rate["raw"], rate["typed"])
    for method in ("PredictAction", "SampleAction"):
        report(f"{method} calls/s", rate[method], "Triton", best)
    report("ModelInfer calls/s", rate["ModelInfer"], "Triton", best)
    for name in (*others, "HTTP"):
        report(f"calls/s, {name}", rate[name], "PredictAction", rate["PredictAction"])


def steps(folder, models):
    """One caller, one observation at a time."""
    measure = _timer(folder, load(models / "vector"))
    with _servers(folder, models) as (ours, triton):
        took = medians(
            triton=lambda: measure("infer", triton)[0],
            stream=lambda: measure("stream", ours.address)[0],
            unary=lambda: measure("unary", ours.address)[0],
        )
    report("microseconds a step on a stream", took["stream"], "a call to Triton", took["triton"])
    report("microseconds a unary call", took["unary"], "a call to Triton", took["triton"])


def large(folder, models):
    """Batches and images, from one caller and 64 at a time."""
    with _servers(folder, models) as (ours, triton):
        for what, name, rows in (("batches of 1,024", "vector", ROWS), ("84x84x4 images", "image", None)):
            policy = load(models / name)
            way = "batch" if rows else "unary"
            measure = _timer(folder, policy, rows or 1)
            case = grpc_case(policy, rows=rows)
            rate = medians(
                ours=partial(case.rate, ours.address),
                triton=partial(inference_case(policy, rows=rows).rate, triton),
                ours_alone=lambda measure=measure, way=way: 1e6 / measure(way, ours.address)[0],
                triton_alone=lambda measure=measure: 1e6 / measure("infer", triton)[0],
            )
            for callers, suffix in (("64 at a time", ""), ("one caller", "_alone")):
                report(f"{what} a second, {callers}", rate["ours" + suffix], "Triton", rate["triton" + suffix])


def mixed(folder, models):
    """One caller's small calls, while 64 batches at a time keep every core busy."""
    vector = load(models / "vector")
    measure = _timer(folder, vector)
    batches = grpc_case(vector, rows=4000)
    with peers.actserve(models) as ours, ThreadPoolExecutor(1) as background:

        def tail():
            loading = background.submit(batches.rate, ours.address, seconds=4)
            microseconds = measure("unary", ours.address, seconds=2)[1]
            assert not loading.done()
            loading.result()
            return microseconds / 1000

        report("99th percentile of small calls beside batches of 4,000, ms", medians(tail=tail)["tail"])


def in_process(_, models):
    policy = load(models / "vector")
    observation = np.float32([0.5, -1, 0.1, 2])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(models / "vector" / "1" / "policy.onnx", options)
    feed = {"observation": observation[None]}
    assert policy.predict(observation).action == session.run(None, feed)[0].argmax()

    def microseconds(call, *arguments):
        times = []
        for _ in range(5000):
            began = time.perf_counter()
            call(*arguments)
            times.append(time.perf_counter() - began)
        return statistics.median(times) * 1e6

    took = medians(
        predict=partial(microseconds, policy.predict, observation),
        sample=partial(microseconds, policy.sample, observation),
        bare=partial(microseconds, session.run, None, feed),
    )
    report("microseconds a predict in process", took["predict"], "onnxruntime", took["bare"])
    report("microseconds a sample in process", took["sample"], "onnxruntime", took["bare"])
