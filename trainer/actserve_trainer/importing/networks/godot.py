"""Files of Godot RL Agents. They give one row of numbers, and only the game knows which actions those are."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from actserve_policy.errors import InvalidInput, brief
from actserve_policy.spaces import Box, Dict, Space
from actserve_trainer.importing.conversion import GAUSSIANS, Ambiguous, ImportOptions, OutputKind
from actserve_trainer.importing.networks.meanings import check_unit_output
from actserve_trainer.importing.networks.onnx_files import OnnxFile
from actserve_trainer.onnx.nodes import Nodes

_STATE = "state_ins"
_GAUSSIAN_OF: dict[OutputKind, OutputKind] = {"action": "gaussian", "normalized_action": "normalized_gaussian"}
_ONE_ENTRY_OR_MORE: dict[str, dict[str, Any]] = {
    "it has one continuous entry": {"output": "action"},
    "it has several continuous entries, with these sizes": {"output": "action", "entry_sizes": ["SIZE", "SIZE"]},
}

logger = logging.getLogger(__name__)


def is_godot(file: OnnxFile) -> bool:
    """Its other inputs are named by the game, after the entries of its observation."""
    return _STATE in [port.name for port in file.ports] and file.outputs == ["output", "state_outs"]


def godot_options(file: OnnxFile, given: ImportOptions) -> ImportOptions:
    given = replace(given, observation_space=given.observation_space or _observation_space(file))
    width = file.evaluate(["output"])[0].size
    space = given.action_space
    output = given.output or (None if space is None else "action" if isinstance(space, Box) else "logits")
    # RLlib's networks give a log deviation for each mean. Each of their layers keeps its weights under this name.
    with_spread = any("._model." in tensor.name for tensor in file.model.graph.initializer)
    # Fewer than four logits cannot be split into parts.
    if output is None or (space is None and output == "logits" and width >= 4):
        one, several = f"Discrete({width})", "MultiDiscrete([SIZE, SIZE])"
        raise Ambiguous(
            f"{file.path} is a Godot RL policy that gives {width} numbers, and only get_action_space() in the game"
            " says what they are",
            {
                **(
                    _ONE_ENTRY_OR_MORE
                    if with_spread and width > 2
                    else {"its actions are continuous": {"output": "action"}}
                ),
                "it has one discrete action": {"output": "logits", "action_space": one},
                "it has several, with these sizes": {"output": "logits", "action_space": several},
            },
        )
    if isinstance(space, Box) and given.output is None:
        check_unit_output(file.model.graph, "output", space)
    if output in _GAUSSIAN_OF and (with_spread if space is None else space.shape == (width / 2,)):
        output = _GAUSSIAN_OF[output]
        if width > 2 and not given.entry_sizes:
            logger.info("get_action_space() is taken to have one entry; if it has several, give their `entry_sizes=`")
    tensor = "output"
    gaussian = output in GAUSSIANS
    if gaussian and given.entry_sizes:
        tensor, given = _means_first(file, given.entry_sizes, width), replace(given, entry_sizes=())
    if space is None and (gaussian or output == "action"):
        space = Box.of(-1, 1, (width // 2 if gaussian else width,))  # the engine clamps to these
    spread = given.spread or ("log_std" if gaussian else None)
    return replace(given, output=output, spread=spread, action_space=space, graph_outputs=[tensor])


def _observation_space(file: OnnxFile) -> Space | None:
    """One entry alone, or a Dict of them by the names of the inputs. A camera's is bytes."""
    boxes = {}
    for port in file.ports:
        if port.name == _STATE:
            continue
        if not port.shape or not port.batched or None in port.shape[1:]:
            return None
        if port.dtype == np.uint8:
            boxes[port.name] = Box.of(0, 255, port.zeros().shape[1:], port.dtype)
        elif port.dtype.kind == "f":
            boxes[port.name] = Box.of(-np.inf, np.inf, port.zeros().shape[1:], port.dtype)
        else:
            return None
    return Dict(dict(boxes)) if len(boxes) > 1 else next(iter(boxes.values()), None)


def _means_first(file: OnnxFile, sizes: Sequence[int], width: int) -> str:
    """RLlib gives each entry's means and then its log deviations, entry after entry."""
    if min(sizes) < 1 or 2 * sum(sizes) != width:
        raise InvalidInput(f"`entry_sizes=` is {brief(sizes)}, but {file.path} needs sizes that add up to {width // 2}")
    is_spread = np.repeat([False, True] * len(sizes), np.repeat(sizes, 2))
    graph = Nodes("entries/")
    ordered = graph("Gather", "output", np.argsort(is_spread, kind="stable"), axis=1)
    file.extend(graph, [ordered])
    return ordered
