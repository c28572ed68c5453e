"""A policy that was trained behind gymnasium's NormalizeObservation, made to take the raw observations of callers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from actserve_evaluation.environments.normalizers import Statistics
from actserve_policy.bundle import NETWORK
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Array, Box
from actserve_trainer.importing.conversion import Converted, ImportOptions
from actserve_trainer.importing.sources import convert, takes_raw_observations

_NORMALIZED = "normalizer/result"


def convert_for_raw_observations(source: Any, given: ImportOptions) -> Converted:
    """If the environment has the wrapper, its statistics go into the graph."""
    if given.task is None or (taken_off := given.task.env.facts.normalizers).space is None:
        return convert(source, given)
    if takes_raw_observations(source):
        return convert(source, given)
    space = given.task.observation_space
    statistics = taken_off.frozen
    if statistics is None or not isinstance(space, Box):
        raise InvalidInput(
            f"{given.task.spec.id} has the wrapper NormalizeObservation, but not the statistics that the policy was"
            " trained with. In the factory, give its obs_rms the saved ones and set update_running_mean = False, with"
            " at most clipping after it. If the policy takes raw observations, name the environment without the wrapper"
        )
    converted = convert(source, replace(given, observation_space=taken_off.space))

    def forward(observations: list[Array]) -> Mapping[str, Array]:
        normalized = (observations[0] - statistics.mean) / statistics.deviation
        clipped = normalized.clip(statistics.low, statistics.high).astype(np.float32)
        return converted.forward([clipped, *observations[1:]])

    model = NETWORK, _with_normalizer(converted.model[1], space, statistics)
    return replace(converted, observation_space=space, model=model, forward=forward)


def _with_normalizer(network: bytes, space: Box, statistics: Statistics) -> bytes:
    import onnx  # only now, since importing a table does without it

    from actserve_trainer.onnx.graphs import walk
    from actserve_trainer.onnx.nodes import Nodes, tensor_info

    model = onnx.load_model_from_string(network)
    graph = model.graph
    raw = model.graph.input[0].name
    for node in walk(graph.node):
        node.input[:] = [_NORMALIZED if name == raw else name for name in node.input]
    graph.input[0].CopyFrom(tensor_info(raw, space.dtype, ["N", *space.shape]))
    added = Nodes("normalizer/")
    x = added.cast(raw, np.float64)  # the mean may be far larger than the deviation
    x = added("Div", added("Sub", x, statistics.mean.astype(np.float64)), statistics.deviation.astype(np.float64))
    x = added("Max", added.cast(x, np.float32), statistics.low.astype(np.float32))
    added("Min", x, statistics.high.astype(np.float32), output=_NORMALIZED)
    graph.initializer.extend(added.constants)
    for node in reversed(added.nodes):
        graph.node.insert(0, node)
    return bytes(model.SerializeToString())
