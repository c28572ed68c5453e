"""A large request from far away, beside grpcio's own server with the same policy.

python -m benchmarks.serving.distance POLICY_FOLDER    is that server, and prints its address
"""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import numpy as np

from actserve.v1 import policy_pb2 as pb
from actserve_policy import Store, load
from actserve_policy.spaces import Box
from actserve_policy.wire import read_tensor, write_tensor
from benchmarks.figures import medians, report
from benchmarks.serving import peers
from tests.bundles import network_bundle
from tests.server.relay import relay
from tests.servers import running

SERVICE = "actserve.v1.PolicyService"
ROUND_TRIP = 0.04
SHAPE = 512, 4096  # of float32: 8 MiB


def large_request(_, models):
    """The network is small, so that the time is that of the way there."""
    Store(models).publish("wide", network_bundle(Box.of(-9, 9, SHAPE[1:])))
    observations = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)
    expected = load(models / "wide").predict_batch(observations).actions
    request = pb.PredictActionBatchRequest(policy="wide")
    write_tensor(request.observations.tensor, observations)
    data = request.SerializeToString()

    def milliseconds(address, earlier_calls):
        """grpcio's server widens its window while data comes, so a connection's first call takes it longer."""
        with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            grpc.channel_ready_future(channel).result(30)
            send = channel.unary_unary(f"/{SERVICE}/PredictActionBatch")
            for _ in range(earlier_calls + 1):
                began = time.perf_counter()
                reply = send(data, timeout=30)
                took = time.perf_counter() - began
        actions = read_tensor(pb.PredictActionBatchResponse.FromString(reply).actions, "actions")
        assert np.array_equal(actions, expected)
        return took * 1000

    command = [sys.executable, "-m", __name__, models / "wide"]
    with (
        peers.actserve(models) as server,
        running(command, stdout=subprocess.PIPE, text=True) as peer,
        relay(server.address, ROUND_TRIP) as ours,
        relay(peer.stdout.readline().strip(), ROUND_TRIP) as theirs,
    ):
        for which, earlier in (("a connection's first call", 0), ("its fifth", 4)):
            took = medians(ours=partial(milliseconds, ours, earlier), theirs=partial(milliseconds, theirs, earlier))
            report(f"ms for 8 MiB with a round trip of 40 ms, {which}", took["ours"], "grpcio's server", took["theirs"])


def _serve(folder):
    policy = load(folder)

    def answer(data, _):
        observations = read_tensor(pb.PredictActionBatchRequest.FromString(data).observations.tensor, "observations")
        reply = pb.PredictActionBatchResponse()
        write_tensor(reply.actions, policy.predict_batch(observations).actions)
        return reply.SerializeToString()

    methods = {"PredictActionBatch": grpc.unary_unary_rpc_method_handler(answer)}
    handlers = [grpc.method_handlers_generic_handler(SERVICE, methods)]
    server = grpc.server(ThreadPoolExecutor(2), handlers, options=[("grpc.max_receive_message_length", -1)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(f"127.0.0.1:{port}", flush=True)
    server.wait_for_termination()


if __name__ == "__main__":
    _serve(sys.argv[1])
