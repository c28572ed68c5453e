"""ONNX files: recognises the exporter, whose conventions may settle the options, and finds each input's role."""

from collections.abc import Sequence

import numpy as np

from actserve_policy.actions import boxes
from actserve_policy.errors import InvalidInput, listed
from actserve_policy.inputs import is_mask_path
from actserve_policy.spaces import Box, Space, leaves, mask_size
from actserve_trainer.importing.conversion import Converted, ImportOptions
from actserve_trainer.importing.networks.conversion import SourceNetwork, convert_network
from actserve_trainer.importing.networks.draws import DiscreteDraw, find_draw
from actserve_trainer.importing.networks.feeds import GraphInput, entry_names, plan_feeds, takes_whole
from actserve_trainer.importing.networks.godot import godot_options, is_godot
from actserve_trainer.importing.networks.lost_state import restore_lost_state
from actserve_trainer.importing.networks.masks import is_mask
from actserve_trainer.importing.networks.memories import pair_memories
from actserve_trainer.importing.networks.onnx_files import OnnxFile
from actserve_trainer.importing.networks.robots import is_robot, robot_options, with_metadata
from actserve_trainer.importing.networks.unity import is_unity, unity_options
from actserve_trainer.onnx.graphs import needed

_FORMATS = (
    ("ml-agents", is_unity, unity_options),
    ("godot-rl", is_godot, godot_options),
    ("onnx", is_robot, robot_options),
)
_SCALES = "normalized_action", "normalized_gaussian", "raw_gaussian"
"""The answers to a question about a draw's scale."""


def convert_onnx(file: OnnxFile, given: ImportOptions) -> Converted:
    label = "onnx"
    for name, recognises, options in _FORMATS:
        if recognises(file):
            label = name
            given = options(file, given)
            break
    if given.entry_sizes:  # a format that takes them has used them up
        raise InvalidInput("`entry_sizes=` is only for a continuous Godot RL policy that RLlib exported")
    given = _cut_before_draw(file, given)
    return with_metadata(convert_network(_wired(label, file, given), given), file.metadata)


def _cut_before_draw(file: OnnxFile, given: ImportOptions) -> ImportOptions:
    """A greedy choice needs no cut, unless it comes after a mask."""
    if given.action_space and boxes(given.action_space) and mask_size(given.action_space):
        return given  # no one draw is the whole action
    outputs = [name for name in given.graph_outputs or file.outputs if name in file.outputs]
    masked = any(is_mask(port.name) for port in file.ports)
    draws = {name: draw for name in outputs if (draw := find_draw(file.model.graph, name))}
    draws = {name: draw for name, draw in draws.items() if masked or not isinstance(draw, DiscreteDraw) or draw.drawn}
    others = set(outputs) - draws.keys()
    if len(draws) != 1 or others & {"action", "actions"}:
        return given
    if others and given.output not in (None, "action", *_SCALES):
        return given
    return draws.popitem()[1].expose(file, given)


def _wired(label: str, file: OnnxFile, given: ImportOptions) -> SourceNetwork:
    space = given.observation_space
    claimed = entry_names(space) if space else []
    every = len(given.graph_inputs) == len(file.ports)
    free = [] if every else [port for port in file.ports if port.name not in claimed]
    memories = pair_memories(free, file.outputs, given.graph_state)
    if len(memories) == len(file.ports):  # then one is an observation that the network predicts
        memories = memories[1:]
    free = [port for port in free if port.name not in {memory.input for memory in memories}]
    read = needed(file.model.graph, [*(given.graph_outputs or file.outputs), *(m.output for m in memories)])[1]
    unused = [port for port in free if port.name not in read and len(file.ports) > 1]
    masks = [port for port in free if is_mask(port.name) and port not in unused]
    if space and any(is_mask_path(path) for path, _ in leaves(space)):
        masks = []  # the observation brings it
    apart = {part.name for part in (*unused, *masks[:1])} | {memory.input for memory in memories}
    ports = [port for port in file.ports if port.name not in apart]
    if space and len(ports) + len(unused) == len(claimed) and not (len(ports) == 1 and takes_whole(ports[0], space)):
        # A part of the observation may be unused too.
        ports = [port for port in file.ports if port in (*ports, *unused)]
        unused = []
    space = space or _space_of(ports)
    feeds = plan_feeds(ports, space, given.graph_inputs)
    memories += restore_lost_state(file, feeds, space, given)
    return SourceNetwork(
        algorithm=label,
        model=file.model,
        run=file.run,
        space=space,
        feeds=feeds,
        memories=memories,
        mask=masks[0] if masks else None,
        unused={port.name: port.zeros() for port in unused},
    )


def _space_of(ports: Sequence[GraphInput]) -> Space:
    """Infers the observation space, which is possible only for one float input: integers have an unknown range."""
    if len(ports) > 1:
        raise InvalidInput(
            f"the network takes {listed(ports)}, and each input must be the observation, its mask or its state. If they"
            " are parts of the observation, pass `env=`, or `observation_space=` with an entry for each. If one is a"
            " recurrent state, name it and the output with its next value: `graph_state=INPUT=OUTPUT`"
        )
    shape = ports[0].shape if ports else None
    if not shape or ports[0].dtype.kind != "f" or not ports[0].batched or None in shape[1:]:
        raise InvalidInput(
            f"the network takes {listed(ports)}, which does not say what the observations are:"
            " pass `env=`, or `observation_space=`"
        )
    return Box.of(-np.inf, np.inf, [size for size in shape[1:] if size], ports[0].dtype)
