"""Run as `python peer_clients.py tritonclient|kserve ADDRESS` in an environment with those two, unmodified."""

import asyncio
import sys

import numpy as np

from actserve_client import Client

peer, address = sys.argv[1:]
observations = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
with Client(address, timeout=60) as client:
    policy = client.policy("deep")
    greedy = [policy.predict(observation).action for observation in observations]
    drawn = policy.sample_batch(observations, seeds=range(200))


def tritonclient():
    import tritonclient.grpc as triton

    with triton.InferenceServerClient(address) as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.is_model_ready("deep", "1")
        assert not client.is_model_ready("absent")
        assert client.get_server_metadata().name == "actserve"
        (described,) = client.get_model_metadata("deep").inputs
        assert (described.name, described.datatype, described.shape) == ("observation", "FP32", [-1, 4])
        inputs = [triton.InferInput("observation", [200, 4], "FP32").set_data_from_numpy(observations)]
        assert client.infer("deep", inputs).as_numpy("action").tolist() == greedy
        inputs.append(triton.InferInput("seed", [200], "INT64").set_data_from_numpy(np.arange(200)))
        result = client.infer("deep", inputs, parameters={"sample": True})
        assert result.as_numpy("action").tolist() == drawn.actions.tolist()
        assert result.as_numpy("log_prob").tolist() == drawn.log_probs.tolist()


async def kserve():
    from kserve import InferenceGRPCClient, InferInput, InferRequest
    from kserve.protocol.grpc.grpc_predict_v2_pb2 import ModelMetadataRequest

    async with InferenceGRPCClient(address) as client:
        assert await client.is_server_live()
        assert await client.is_server_ready()
        assert await client.is_model_ready("deep")
        described = await client._client_stub.ModelMetadata(ModelMetadataRequest(name="deep"))  # it has no method
        assert [(output.name, output.datatype) for output in described.outputs] == [("action", "INT64")]
        for raw in (True, False):
            tensor = InferInput("input-0", [200, 4], "FP32")
            tensor.set_data_from_numpy(observations, binary_data=raw)
            reply = await client.infer(InferRequest("deep", [tensor]))
            assert reply.outputs[0].as_numpy().tolist() == greedy


tritonclient() if peer == "tritonclient" else asyncio.run(kserve())
print(peer, "agrees")
