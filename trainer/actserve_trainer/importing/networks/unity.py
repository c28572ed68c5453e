"""Files of Unity ML-Agents, which describe themselves in constant outputs."""

import re
from dataclasses import replace

import numpy as np

from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Box, Dict, Discrete, MultiDiscrete, Space, leaves
from actserve_trainer.importing.conversion import ImportOptions
from actserve_trainer.importing.networks.draws import find_draw, from_log_probabilities
from actserve_trainer.importing.networks.onnx_files import OnnxFile

_OBSERVATION = re.compile(r"obs_[0-9]+|vector_observation|visual_observation_[0-9]+")


def is_unity(file: OnnxFile) -> bool:
    actions = {"action", "continuous_actions", "discrete_actions"}
    return {"version_number", "memory_size"} <= set(file.outputs) and bool(actions.intersection(file.outputs))


def unity_options(file: OnnxFile, given: ImportOptions) -> ImportOptions:
    given = replace(given, observation_space=_observation_space(file, given.observation_space))
    one_kind = list(given.graph_outputs) in (["continuous_actions"], ["discrete_actions"])
    if given.graph_outputs and not (one_kind and given.graph_outputs[0] in file.outputs):
        return given
    names = [name for name in file.outputs if name.endswith(("_shape", "_control", "version_number"))]
    facts = {name: values.ravel().astype(int) for name, values in zip(names, file.evaluate(names), strict=True)}
    continuous, branches = (
        facts.get(f"{kind}_action_output_shape", np.zeros(1)) for kind in ("continuous", "discrete")
    )
    if continuous.any() and branches.any() and not one_kind:
        raise InvalidInput(
            f"{file.path} is a Unity ML-Agents policy with hybrid actions, both continuous and discrete, and a bundle"
            ' has only one kind. To serve each kind under a name of its own, pass `graph_outputs="continuous_actions"`'
            ' for one and `graph_outputs="discrete_actions"` for the other'
        )
    is_continuous = bool(continuous.any() or facts.get("is_continuous_control", np.zeros(1)).any())
    # The oldest files have only `action`, and those of the next release have it too.
    name = "action" if "action" in file.outputs else "continuous_actions" if is_continuous else "discrete_actions"
    if one_kind:
        name, is_continuous = given.graph_outputs[0], given.graph_outputs[0] == "continuous_actions"
    draw = find_draw(file.model.graph, name)
    if draw is None and not is_continuous and facts["version_number"][0] < 3:
        draw = from_log_probabilities(file.model.graph, name)
    if draw is not None:
        return draw.expose(file, given)
    if not is_continuous and given.action_space is None:
        given = replace(given, action_space=MultiDiscrete.of(branches) if branches[1:].any() else Discrete(branches[0]))
    return replace(given, output=given.output or "action", graph_outputs=[name])


def _observation_space(file: OnnxFile, given: Space | None) -> Space:
    """One sensor's values alone, or a Dict of them by the names of the inputs."""
    ports = [port for port in file.ports if _OBSERVATION.fullmatch(port.name)]
    if given is None and ports:
        boxes = {port.name: Box.of(-np.inf, np.inf, port.zeros().shape[1:]) for port in ports}
        return Dict(dict(boxes)) if len(boxes) > 1 else boxes[ports[0].name]
    if given is None:
        raise InvalidInput(f"{file.path} has no input that Unity would give an observation: pass `observation_space=`")
    if any(leaf.dtype == np.uint8 and len(leaf.shape) == 3 for _, leaf in leaves(given)):
        raise InvalidInput(
            f"Unity's networks take images as floats from 0 to 1, but the observation ({given}) has bytes:"
            " give the space, or the environment, with floats"
        )
    return given
