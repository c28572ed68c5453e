"""Files of Unity ML-Agents, which describe themselves in constant outputs."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from actserve_policy.actions import boxes
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Array, Box, Dict, Discrete, MultiDiscrete, Space, leaves, mask_size
from actserve_trainer.importing.conversion import ImportOptions
from actserve_trainer.importing.networks.composite import continuous_part, discrete_part
from actserve_trainer.importing.networks.draws import find_draw, from_log_probabilities
from actserve_trainer.importing.networks.meanings import action_bounds
from actserve_trainer.importing.networks.onnx_files import OnnxFile

_CONTINUOUS = "continuous_actions"
_DISCRETE = "discrete_actions"
_OBSERVATION = re.compile(r"obs_[0-9]+|vector_observation|visual_observation_[0-9]+")


def is_unity(file: OnnxFile) -> bool:
    actions = {"action", _CONTINUOUS, _DISCRETE}
    return {"version_number", "memory_size"} <= set(file.outputs) and bool(actions.intersection(file.outputs))


def unity_options(file: OnnxFile, given: ImportOptions) -> ImportOptions:
    given = replace(given, observation_space=_observation_space(file, given.observation_space))
    one_kind = list(given.graph_outputs) in ([_CONTINUOUS], [_DISCRETE])
    if given.graph_outputs and not (one_kind and given.graph_outputs[0] in file.outputs):
        return given
    names = [name for name in file.outputs if name.endswith(("_shape", "_control", "version_number"))]
    facts = {name: values.ravel().astype(int) for name, values in zip(names, file.evaluate(names), strict=True)}
    continuous, branches = (
        facts.get(f"{kind}_action_output_shape", np.zeros(1)) for kind in ("continuous", "discrete")
    )
    if one_kind:
        return _of_one_kind(file, given, facts, given.graph_outputs[0], given.graph_outputs[0] == _CONTINUOUS)
    if continuous.any() and branches.any():
        return _hybrid(file, given, facts)
    is_continuous = bool(continuous.any() or facts.get("is_continuous_control", np.zeros(1)).any())
    # The oldest files have only `action`, and those of the next release have it too.
    name = "action" if "action" in file.outputs else _CONTINUOUS if is_continuous else _DISCRETE
    return _of_one_kind(file, given, facts, name, is_continuous)


def _of_one_kind(
    file: OnnxFile, given: ImportOptions, facts: Mapping[str, Array], name: str, is_continuous: bool
) -> ImportOptions:
    draw = find_draw(file.model.graph, name)
    if draw is None and not is_continuous and facts["version_number"][0] < 3:
        draw = from_log_probabilities(file.model.graph, name)
    if draw is not None:
        return draw.expose(file, given)
    if not is_continuous and given.action_space is None:
        branches = facts.get("discrete_action_output_shape", np.zeros(1))
        given = replace(given, action_space=MultiDiscrete.of(branches) if branches[1:].any() else Discrete(branches[0]))
    return replace(given, output=given.output or "action", graph_outputs=[name])


def _hybrid(file: OnnxFile, given: ImportOptions, facts: Mapping[str, Array]) -> ImportOptions:
    """By default the action has the two entries of Unity's own ActionTuple."""
    space = given.action_space
    if space is not None and not (boxes(space) and mask_size(space)):
        raise InvalidInput(
            f"{file.path} has both continuous and discrete actions, but the action space ({space}) has not. To serve"
            f' one kind alone, pass `graph_outputs="{_CONTINUOUS}"` or `graph_outputs="{_DISCRETE}"`'
        )
    for_discrete = replace(given, action_space=space and discrete_part(space), output=None)
    discrete = _of_one_kind(file, for_discrete, facts, _DISCRETE, is_continuous=False)
    for_continuous = replace(given, action_space=space and continuous_part(space))
    continuous = _of_one_kind(file, for_continuous, facts, _CONTINUOUS, is_continuous=True)
    if space is None:
        assert discrete.action_space is not None
        low, high = action_bounds(file.model.graph, _CONTINUOUS)
        undrawn = Box.of(low, high, facts["continuous_action_output_shape"].tolist())
        space = Dict({"continuous": continuous.action_space or undrawn, "discrete": discrete.action_space})
    return replace(continuous, action_space=space, graph_outputs=[*discrete.graph_outputs, *continuous.graph_outputs])


def _observation_space(file: OnnxFile, given: Space | None) -> Space:
    """One sensor's values alone, or a Dict of them by the names of the inputs."""
    ports = [port for port in file.ports if _OBSERVATION.fullmatch(port.name)]
    if given is None and ports:
        sensors = {port.name: Box.of(-np.inf, np.inf, port.zeros().shape[1:]) for port in ports}
        return Dict(dict(sensors)) if len(sensors) > 1 else sensors[ports[0].name]
    if given is None:
        raise InvalidInput(f"{file.path} has no input that Unity would give an observation: pass `observation_space=`")
    if any(leaf.dtype == np.uint8 and len(leaf.shape) == 3 for _, leaf in leaves(given)):
        raise InvalidInput(
            f"Unity's networks take images as floats from 0 to 1, but the observation ({given}) has bytes:"
            " give the space, or the environment, with floats"
        )
    return given
