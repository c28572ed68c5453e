"""The policies that are served."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

from actserve_policy import Store
from actserve_policy.bundle import NETWORK, Bundle, make_probes
from actserve_policy.bundle.manifest import Range
from actserve_policy.description import Description
from actserve_policy.spaces import Box, Dict, Discrete
from tests.bundles import network_bundle, random_observations, table_bundle

HIDDEN = (256, 256)
SHOP = Dict({"stock": Box.of(0, 100, [8]), "prices": Box.of(0, 10, [8]), "day": Discrete(7)})
FRAMES = Box.of(0, 255, [84, 84, 4], np.uint8)
_DQN = """<ir_version: 8, opset_import: ["": 17]>
policy (uint8[N, 84, 84, 4] observation) => (float[N, 6] logits) {
    pixels = Cast<to = 1>(observation)
    planes = Transpose<perm = [0, 3, 1, 2]>(pixels)
    c1 = Conv<strides = [4, 4]>(planes, w1)  r1 = Relu(c1)
    c2 = Conv<strides = [2, 2]>(r1, w2)  r2 = Relu(c2)
    c3 = Conv(r2, w3)  r3 = Relu(c3)
    flat = Flatten(r3)
    dense = Gemm(flat, w4)  r4 = Relu(dense)
    logits = Gemm(r4, w5)
}"""


def vector_bundle(seed=0):
    """4-256-256-2."""
    seen = {"observation": Range(low=[-2.0] * 4, high=[2.0] * 4)}
    return network_bundle(hidden=HIDDEN, seed=seed, observation_ranges=seen)


def image_bundle():
    """The three convolutions and 512 units that are usual for Atari, with random weights."""
    model = onnx.parser.parse_model(_DQN)
    rng = np.random.default_rng(0)
    for i, shape in enumerate([(32, 4, 8, 8), (64, 32, 4, 4), (64, 64, 3, 3), (3136, 512), (512, 6)], 1):
        model.graph.initializer.append(numpy_helper.from_array(np.float32(rng.normal(size=shape) / 40), f"w{i}"))
    data = model.SerializeToString()
    observations = random_observations(FRAMES, 2)
    description = Description(algorithm="a2c", observation_space=FRAMES, action_space=Discrete(6), output="logits")
    (logits,) = onnxruntime.InferenceSession(data).run(None, {"observation": np.array(observations)})
    return Bundle.build(description, (NETWORK, data), make_probes(description, observations, None, {"logits": logits}))


BUNDLES = {
    "vector": vector_bundle,
    "table": lambda: table_bundle(np.random.default_rng(0).normal(size=(500, 6))),
    "masked": lambda: network_bundle(SHOP, Discrete(10), hidden=HIDDEN, needs_mask=True),
    "continuous": lambda: network_bundle(Box.of(-9, 9, [48]), Box.of(-1, 1, [12]), "gaussian", hidden=HIDDEN),
    "image": image_bundle,
}


def publish(models, names):
    for name in names:
        Store(models).publish(name, BUNDLES[name]())
