"""The weights in a graph that the trainer wrote node by node, before it used torch's exporter.

They have no names there, so the order of the nodes says which is which.
"""

import numpy as np
import onnx

from actserve_policy.errors import InvalidInput
from actserve_trainer.migrations.layers import LOG_STD, preprocessing, weight_names
from actserve_trainer.networks.export import weights_of
from actserve_trainer.networks.policy import PolicyNetwork
from actserve_trainer.run.learner import Arrays


def is_handwritten(model: onnx.ModelProto) -> bool:
    return bool(model.producer_name == "actserve")


def weights_of_handwritten(model: onnx.ModelProto, policy: PolicyNetwork) -> Arrays:
    """By the names that they have in `policy`, which must have the same layers."""
    constants = weights_of(model)
    nodes = model.graph.node
    producers = {node.output[0]: node for node in nodes}

    names = weight_names(policy, "encoder", "memory", "actor", "actor_output")
    if "value" in producers:
        names += weight_names(policy, "critic", "critic_output")
    layers = [constants[name] for node in nodes if node.op_type in ("Conv", "Gemm") for name in node.input[1:]]
    shapes = policy.state_dict()
    if [array.shape for array in layers] != [shapes[name].shape for name in names]:
        raise InvalidInput("its network is not the one that these settings make for this environment")
    weights = dict(zip(names, layers, strict=True))
    weights["value_unit"] = np.array(1, np.float32)  # the critic's unit was folded into its last layer

    for gaussian in policy.heads.gaussians:  # and so were the actions' bounds
        center = gaussian.center.cpu().numpy()
        radius = gaussian.radius.cpu().numpy()
        weights["actor_output.weight"] = weights["actor_output.weight"] / radius[:, None]
        weights["actor_output.bias"] = (weights["actor_output.bias"] - center) / radius
        weights[LOG_STD] = constants[producers["log_std"].input[0]] - np.log(radius)

    mean = None
    scale = None
    for clip in (node for node in nodes if node.op_type == "Clip"):  # Clip(Mul(Sub(x, mean), scale))
        scaling = producers[clip.input[0]]
        scale = constants[scaling.input[1]]
        mean = constants[producers[scaling.input[0]].input[1]]
    return weights | preprocessing(policy, mean, scale)
