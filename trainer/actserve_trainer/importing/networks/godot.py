"""Files of Godot RL Agents. They give one row of numbers, and only the game knows which actions those are."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from actserve_policy.errors import InvalidInput, brief
from actserve_policy.spaces import BRANCHES, Box, Dict, Leaf, Space, choices, leaves, mask_size
from actserve_trainer.importing.conversion import CERTAIN, GAUSSIANS, Ambiguous, ImportOptions, OutputKind
from actserve_trainer.importing.networks.composite import continuous_part
from actserve_trainer.importing.networks.meanings import check_unit_output
from actserve_trainer.importing.networks.onnx_files import OnnxFile
from actserve_trainer.onnx.nodes import Nodes

_STATE = "state_ins"
_GAUSSIAN_OF: dict[OutputKind, OutputKind] = {"action": "gaussian", "normalized_action": "normalized_gaussian"}
_ONE_ENTRY_OR_MORE: dict[str, dict[str, Any]] = {
    "it has one continuous entry": {"output": "action"},
    "it has several continuous entries, with these sizes": {"output": "action", "entry_sizes": ["SIZE", "SIZE"]},
}
_BOTH_KINDS = "Dict(NAME=Box(-1, 1, (SIZE,)), NAME=Discrete(SIZE))"

logger = logging.getLogger(__name__)


def is_godot(file: OnnxFile) -> bool:
    """Its other inputs are named by the game, after the entries of its observation."""
    return _STATE in [port.name for port in file.ports] and file.outputs == ["output", "state_outs"]


def godot_options(file: OnnxFile, given: ImportOptions) -> ImportOptions:
    given = replace(given, observation_space=given.observation_space or _observation_space(file))
    width = file.evaluate(["output"])[0].size
    space = given.action_space
    # RLlib's networks give a log deviation for each mean. Each of their layers keeps its weights under this name.
    with_spread = any("._model." in tensor.name for tensor in file.model.graph.initializer)
    if isinstance(space, BRANCHES):
        return _by_entries(file, given, space, width, with_spread)
    output = given.output or (None if space is None else "action" if isinstance(space, Box) else "logits")
    # Fewer than four logits cannot be split into parts.
    if output is None or (space is None and output == "logits" and width >= 4):
        one = f"Discrete({width})"
        several = "MultiDiscrete([SIZE, SIZE])"
        continuous = {"its actions are continuous": {"output": "action"}}
        raise Ambiguous(
            f"{file.path} is a Godot RL policy that gives {width} numbers, and only get_action_space() in the game"
            " says what they are",
            {
                **(_ONE_ENTRY_OR_MORE if with_spread and width > 2 else continuous),
                "it has one discrete action": {"output": "logits", "action_space": one},
                "it has several, with these sizes": {"output": "logits", "action_space": several},
                "it has both kinds, with these entries in this order": {"output": None, "action_space": _BOTH_KINDS},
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
        tensor = _means_first(file, given.entry_sizes, width)
        given = replace(given, entry_sizes=())
    if space is None and (gaussian or output == "action"):
        space = Box.of(-1, 1, (width // 2 if gaussian else width,))  # the engine clamps to these
    spread = given.spread or ("log_std" if gaussian else None)
    return replace(given, output=output, spread=spread, action_space=space, graph_outputs=[tensor])


def _by_entries(file: OnnxFile, given: ImportOptions, space: Space, width: int, with_spread: bool) -> ImportOptions:
    """The space's leaves are the entries of get_action_space(), and the row has each one's numbers in turn."""
    entries = [leaf for _, leaf in leaves(space)]
    engines = [role for leaf in entries for role in _engines_roles(leaf)]
    # Stable-Baselines3 and CleanRL learn a mix as one Box, where a number above 0 is the second of two choices.
    flat = [role for leaf in entries for role in ["mean" if isinstance(leaf, Box) else "sign"] * math.prod(leaf.shape)]
    can_be_flat = set(choices(space)[0]) <= {2} and not with_spread
    if width != len(engines) and not (can_be_flat and width == len(flat)):
        raise InvalidInput(
            f"{file.path} gives {width} numbers, but the action space ({space}) needs {len(engines)}"
            f"{f', or {len(flat)} from Stable-Baselines3 or CleanRL' if can_be_flat else ''}:"
            " give every entry of get_action_space(), in its order"
            + (", with Discrete(2) for a choice of yes or no whose size is 1" if 1 in choices(space)[0] else "")
        )
    roles = engines if width == len(engines) else flat

    graph = Nodes("entries/")
    tensors = {
        role: graph("Gather", "output", np.flatnonzero(np.equal(roles, role)), axis=1)
        for role in ("logit", "sign", "mean", "log_std")
        if role in roles
    }
    if "sign" in tensors:
        # The logits 0 and x, so far apart that a draw is the greedy action too.
        logits = np.kron(np.eye(roles.count("sign")), [0, CERTAIN]).astype(np.float32)
        tensors["sign"] = graph("MatMul", tensors["sign"], logits)
    file.extend(graph, list(tensors.values()))

    output = given.output or ("action" if "mean" in roles else "logits")
    if "log_std" in roles:
        given = replace(given, spread="log_std")
        output = _GAUSSIAN_OF.get(output, output)
    elif given.output is None and (box := continuous_part(space)):
        check_unit_output(file.model.graph, "output", box)
    return replace(given, output=output, graph_outputs=list(tensors.values()))


def _engines_roles(leaf: Leaf) -> list[str]:
    """The role of each of an entry's numbers, in the layout that RLlib writes and the engine reads."""
    if not isinstance(leaf, Box):
        return ["logit"] * mask_size(leaf)
    size = math.prod(leaf.shape)
    return ["mean"] * size + ["log_std"] * size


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
