"""Starts the servers that actserve is measured beside, and loads any server with h2load."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import grpc
import numpy as np
import onnxruntime

from actserve.v1 import open_inference_pb2 as oip
from tests.commands import ROOT
from tests.servers import free_address, running

MLSERVER = ROOT / ".tools" / "mlserver"
INFER = "/inference.GRPCInferenceService/ModelInfer"


@contextlib.contextmanager
def _listening(command, address, **options):
    with running(command, **options), grpc.insecure_channel(address) as channel:
        grpc.channel_ready_future(channel).result(60)
        yield address


def empty_server():
    address = free_address()
    return _listening([sys.executable, "-m", "benchmarks.serving.empty_server", address], address, cwd=ROOT)


def mlserver(folder, network):
    """With no worker processes and no debug log, which is its fastest set-up for a small model."""
    if not (MLSERVER / "bin" / "mlserver").exists():
        subprocess.run([sys.executable, "-m", "venv", MLSERVER], check=True)
        packages = ["mlserver==1.7.*", f"grpcio=={grpc.__version__}", f"onnxruntime=={onnxruntime.__version__}"]
        subprocess.run([MLSERVER / "bin" / "pip", "install", "--quiet", *packages], check=True)
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("mlserver_runtime.py"), folder)
    ports = {f"{kind}_port": int(free_address().split(":")[1]) for kind in ("grpc", "http", "metrics")}
    settings = {"host": "127.0.0.1", "parallel_workers": 0, "debug": False} | ports
    model = {"name": "bench", "implementation": "mlserver_runtime.Runtime", "parameters": {"uri": str(network)}}
    (folder / "settings.json").write_text(json.dumps(settings))
    (folder / "model-settings.json").write_text(json.dumps(model))
    command = [MLSERVER / "bin" / "mlserver", "start", "."]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return _listening(command, f"127.0.0.1:{ports['grpc_port']}", cwd=folder, **quiet)


def infer_request(observations, raw):
    request = oip.ModelInferRequest(model_name="bench")
    tensor = request.inputs.add(name="observation", datatype="FP32", shape=observations.shape)
    if raw:
        request.raw_input_contents.append(observations.tobytes())
    else:
        tensor.contents.fp32_contents.extend(observations.ravel().tolist())
    return request


def infer_caller(channel, raw):
    """From observations to actions, through the bare stub."""
    call = channel.unary_unary(INFER, oip.ModelInferRequest.SerializeToString, oip.ModelInferResponse.FromString)

    def infer(observations):
        reply = call(infer_request(observations, raw), timeout=10)
        if reply.raw_output_contents:
            return np.frombuffer(reply.raw_output_contents[0], np.int64)
        return np.array(reply.outputs[0].contents.int64_contents)

    return infer


def calls_per_second(address, path, request, calls, folder, at_once=64, all_answered=True):
    """Over 4 connections. h2load reads no gRPC status, but only an answered call has a body: so count bytes."""
    message = request.SerializeToString()
    with grpc.insecure_channel(address) as channel:
        reply = channel.unary_unary(path)(message, timeout=10)
    body = folder / "request"
    body.write_bytes(b"\0" + len(message).to_bytes(4) + message)
    headers = ["-H", "content-type: application/grpc", "-H", "te: trailers"]
    command = ["h2load", f"-n{calls}", "-c4", f"-m{at_once // 4}", "-d", body, *headers, f"http://{address}{path}"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    answered = int(re.search(r"\((\d+)\) data", output)[1]) / (5 + len(reply))
    assert answered >= calls or not all_answered, output  # a reply grows by a byte at version 128
    return float(re.search(r"([\d.]+) req/s", output)[1]) * answered / calls
