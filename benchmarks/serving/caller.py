"""Times one call after another, in a process of its own.

python caller.py WAY ADDRESS POLICY ARRAYS.npz SECONDS    prints the median and the 99th percentile, in microseconds
"""

import sys
import time

import grpc
import numpy as np

from actserve.v1 import open_inference_pb2 as oip
from actserve_client import Client

INFER = "/inference.GRPCInferenceService/ModelInfer"


def infer_request(name, observations, raw):
    request = oip.ModelInferRequest(model_name=name)
    datatype = "UINT8" if observations.dtype == np.uint8 else "FP32"
    tensor = request.inputs.add(name="observation", datatype=datatype, shape=observations.shape)
    if raw:
        request.raw_input_contents.append(observations.tobytes())
    else:
        tensor.contents.fp32_contents.extend(observations.ravel().tolist())
    return request


def infer_actions(reply):
    if reply.raw_output_contents:
        return np.frombuffer(reply.raw_output_contents[0], np.int64)
    return np.array(reply.outputs[0].contents.int64_contents)


def caller(way, address, name):
    """From an [N, ...] array to its actions. "infer" is a bare gRPC stub, which is quicker than tritonclient."""
    if way == "infer":
        kinds = oip.ModelInferRequest.SerializeToString, oip.ModelInferResponse.FromString
        call = grpc.insecure_channel(address).unary_unary(INFER, *kinds)
        return lambda rows: infer_actions(call(infer_request(name, rows, raw=True), timeout=10))
    policy = Client(address).policy(name)
    if way == "batch":
        return lambda rows: policy.predict_batch(rows).actions
    target = policy.episode() if way == "stream" else policy
    return lambda rows: target.predict(rows[0]).action


def main(way, address, name, arrays, seconds):
    call = caller(way, address, name)
    times = []
    with np.load(arrays) as loaded:
        cases = list(zip(loaded["observations"], loaded["actions"], strict=True))
    call(cases[0][0])
    end = time.perf_counter() + float(seconds)
    while (began := time.perf_counter()) < end:
        observations, expected = cases[len(times) % len(cases)]
        actions = call(observations)
        times.append(time.perf_counter() - began)
        assert np.array_equal(np.ravel(actions), expected)
    print(*np.percentile(times, [50, 99]) * 1e6)


if __name__ == "__main__":
    main(*sys.argv[1:])
