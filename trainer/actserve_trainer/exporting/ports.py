"""What an exported file takes and gives."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from actserve_policy.description import Description
from actserve_policy.heads import head_for
from actserve_policy.inputs import is_mask_path
from actserve_policy.spaces import Leaf, Shape, leaves, mask_size
from actserve_trainer.onnx.nodes import tensor_info

MASK = "mask"
RANDOM = "random"
EPSILON = "epsilon"
RAW = "raw."
"""Before the name of each of the model's own outputs, which are neither masked nor bounded."""


@dataclass(frozen=True)
class Port:
    name: str
    dtype: np.dtype[Any]
    shape: Shape
    """Of one row."""
    optional: bool = False

    def declared(self) -> onnx.ValueInfoProto:
        if not self.optional:
            return tensor_info(self.name, self.dtype, ["N", *self.shape])
        # It may have no rows where the others have some.
        tensor = tensor_info(self.name, self.dtype, [f"N_{self.name}", *self.shape])
        return helper.make_value_info(self.name, helper.make_optional_type_proto(tensor.type))

    def __str__(self) -> str:
        return f"{self.dtype} [{', '.join(['N', *map(str, self.shape)])}]" + (", optional" if self.optional else "")


def model_inputs(description: Description) -> list[Port]:
    """The leaves of the observation, and then the state."""
    ports = [Port(path, leaf.dtype, leaf.shape) for path, leaf in leaves(description.observation_space)]
    return ports + [Port(tensor.input_name, np.dtype(tensor.dtype), tensor.shape) for tensor in description.state]


def choice_inputs(description: Description, minimal: bool) -> list[Port]:
    """What a call may say about how the action is chosen."""
    ports = []
    if size := mask_size(description.action_space):
        required = description.needs_mask and not mask_leaves(description)
        ports.append(Port(MASK, np.dtype(bool), (size,), optional=not required))
    if count := head_for(description).uniforms:
        ports.append(Port(RANDOM, np.dtype(np.float64), (count,), optional=True))
    if description.epsilon is not None:
        ports.append(Port(EPSILON, np.dtype(np.float64), (), optional=True))
    return [port for port in ports if not (minimal and port.optional)]


def action_outputs(description: Description) -> list[Port]:
    return [Port(path, leaf.dtype, leaf.shape) for path, leaf in leaves(description.action_space, "action")]


def state_outputs(description: Description) -> list[Port]:
    return [Port(tensor.output_name, np.dtype(tensor.dtype), tensor.shape) for tensor in description.state]


def mask_leaves(description: Description) -> dict[str, Leaf]:
    """The leaves of the observation that are the mask when a call brings none, by their paths."""
    found = {path: leaf for path, leaf in leaves(description.observation_space) if is_mask_path(path)}
    size = sum(math.prod(leaf.shape) for leaf in found.values())
    return found if description.needs_mask and size == mask_size(description.action_space) else {}
