"""Starts the servers that are measured: actserve and Triton."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import grpc

from actserve_policy import load
from tests.commands import ROOT
from tests.servers import ANY_PORT, Server, free_address, wait_until

TRITON = ROOT / ".tools" / "triton"
_OPTIONS = "--metrics-address", ANY_PORT
_CONFIG = """
backend: "python"
max_batch_size: {most_rows}
dynamic_batching {{}}
input {{ name: "observation" data_type: {kind} dims: {shape} }}
output {{ name: "action" data_type: TYPE_INT64 dims: [1] }}
instance_group {{ kind: KIND_CPU }}
parameters {{ key: "network" value: {{ string_value: "{network}" }} }}
"""


def actserve(models, *options):
    return Server(models, *_OPTIONS, "--http-address", ANY_PORT, *options)


@contextlib.contextmanager
def triton(folder, models):
    """NVIDIA's server from its nvidia-pytriton wheel, which has the Python backend only. Gives its address."""
    packages = next(TRITON.glob("lib/python*/site-packages"), None)
    assert packages, "Triton is not installed: run `make bench-tools`"
    home = packages / "pytriton" / "tritonserver"
    version = packages.parent.name.removeprefix("python")
    backend = shutil.copytree(home / "backends" / "python", folder / "backends" / "python")
    shutil.copy(home / "python_backend_stubs" / version / "triton_python_backend_stub", backend)
    for name, kind, most_rows in (("vector", "TYPE_FP32", 4096), ("image", "TYPE_UINT8", 32)):
        (folder / "repository" / name / "1").mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("triton_model.py"), folder / "repository" / name / "1" / "model.py")
        shape = list(load(models / name).info.observation_space.shape)
        network = models / name / "1" / "policy.onnx"
        config = _CONFIG.format(most_rows=most_rows, kind=kind, shape=shape, network=network)
        (folder / "repository" / name / "config.pbtxt").write_text(config)
    address = free_address()
    metrics = free_address()
    options = {"model-repository": folder / "repository", "backend-directory": folder / "backends"}
    options |= {"allow-http": "false", "allow-gpu-metrics": "false"}
    for service, place in (("grpc", address), ("metrics", metrics)):
        options[f"{service}-address"], options[f"{service}-port"] = place.split(":")
    command = [home / "bin" / "tritonserver", *(f"--{name}={value}" for name, value in options.items())]
    variables = {"LD_LIBRARY_PATH": str(packages / "nvidia_pytriton.libs"), "TRITON_PACKAGES": str(packages)}
    with (folder / "triton.log").open("w") as log, grpc.insecure_channel(address) as channel:
        process = subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log)
        try:
            ready = channel.unary_unary("/inference.GRPCInferenceService/ServerReady")
            wait_until(lambda: process.poll() is not None or ready.future(b"").code() == grpc.StatusCode.OK, 60)
            assert process.poll() is None, (folder / "triton.log").read_text()
            yield address
        finally:
            process.send_signal(signal.SIGTERM)  # so that it ends its Python processes, and frees their shared memory
            process.wait()
