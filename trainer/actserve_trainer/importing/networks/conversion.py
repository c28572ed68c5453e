"""The conversion that ONNX files and torch modules share: run the source, find what it means, rewrite it, compare."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np
import onnx

from actserve_policy.bundle import NETWORK
from actserve_policy.description import StateTensor
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Array, Space
from actserve_trainer.importing.conversion import Converted, ImportOptions, explaining
from actserve_trainer.importing.networks.composite import find_meanings
from actserve_trainer.importing.networks.feeds import Feed, GraphInput
from actserve_trainer.importing.networks.masks import check_mask
from actserve_trainer.importing.networks.memories import Memory
from actserve_trainer.importing.networks.rewriting import Rewriting
from actserve_trainer.importing.sequences import first_difference, sample_steps, served_outputs
from actserve_trainer.onnx.graphs import RANDOM, needed, serialised, walk

GraphRunner: TypeAlias = Callable[[dict[str, Array]], Mapping[str, Array]]
"""Runs the source on the inputs for one observation."""

_BATCH_AXES = (0, 1, 2)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SourceNetwork:
    """Each of its inputs is a part of the observation, a memory, the mask, or one that no action depends on."""

    algorithm: str
    model: onnx.ModelProto
    run: GraphRunner
    space: Space
    feeds: Sequence[Feed]
    memories: Sequence[Memory] = ()
    mask: GraphInput | None = None
    unused: Mapping[str, Array] = field(default_factory=dict)

    @property
    def state(self) -> tuple[StateTensor, ...]:
        return tuple(memory.tensor(place) for place, memory in enumerate(self.memories))

    def outputs(self, inputs: list[Array], masks: Array | None = None) -> dict[str, Array]:
        """[N, size] for each output, from the observation's leaves and then the state. It runs row by row."""
        results = []
        for i in range(len(inputs[0])):
            row = [values[i : i + 1] for values in inputs]
            fed = {feed.name: feed.values(row) for feed in self.feeds} | dict(self.unused)
            for memory, values in zip(self.memories, row[len(row) - len(self.memories) :], strict=True):
                fed[memory.input] = values.reshape(memory.shape)
            if self.mask:
                blank = self.mask.zeros()
                fed[self.mask.name] = np.ones_like(blank) if masks is None else np.resize(masks[i], blank.shape)
                fed[self.mask.name] = fed[self.mask.name].astype(blank.dtype)
            with explaining("the network fails on an observation"):
                results.append(self.run(fed))
        with explaining("the network's outputs change their size"):
            outputs = {name: np.stack([np.ravel(result[name]) for result in results]) for name in results[0]}
        for memory, tensor in zip(self.memories, self.state, strict=True):
            if (size := outputs[memory.output].shape[1]) != memory.size:
                raise InvalidInput(
                    f"the state {memory.input!r} has {memory.size} values, but its next one, {memory.output!r}, has"
                    f" {size}. Only a state of a fixed size can be carried: export the network with one"
                )
            outputs[tensor.output_name] = outputs[memory.output].astype(memory.dtype)
        return outputs


def convert_network(source: SourceNetwork, given: ImportOptions) -> Converted:
    samples = sample_steps(source.space, source.state, source.outputs)
    outputs = source.outputs(samples)
    of_state = {*(tensor.output_name for tensor in source.state), *(memory.output for memory in source.memories)}
    of_state -= set(given.graph_outputs)
    meaning = find_meanings(source.model.graph, {k: v for k, v in outputs.items() if k not in of_state}, given)
    if (leaner := _without_unread(source, meaning.sources)) is not source:
        return convert_network(leaner, replace(given, graph_outputs=meaning.sources))
    _check_repeatable(source, meaning.sources, samples, outputs)

    def forward(inputs: list[Array], masks: Array | None = None) -> dict[str, Array]:
        outputs = source.outputs(inputs, masks)
        return meaning.values(outputs) | {tensor.output_name: outputs[tensor.output_name] for tensor in source.state}

    if source.mask:
        check_mask(source.mask, meaning.space, len(samples[0]), lambda masks: forward(samples, masks))
    sizes = {name: outputs[name].shape[1] for name in meaning.sources}
    rewriting = Rewriting(
        original=source.model,
        space=source.space,
        feeds=source.feeds,
        memories=source.memories,
        mask=source.mask,
        meaning=meaning,
        sizes=sizes,
    )

    def converted(batch_axis: int | None) -> Converted:
        return Converted(
            algorithm=source.algorithm,
            observation_space=source.space,
            action_space=meaning.space,
            output=meaning.output,
            model=(NETWORK, serialised(rewriting.model(batch_axis))),
            forward=forward,
            masked=True if source.mask and given.task and given.task.masked else None,
            state=source.state,
        )

    # A graph that was made for one observation may fail on a batch, or quietly mix its rows.
    expected = forward(samples)
    for axis in _BATCH_AXES if source.memories else _BATCH_AXES[:1]:
        batched = converted(axis)
        description = batched.describe()
        with suppress(Exception):  # onnxruntime's errors share no other base
            if first_difference(served_outputs(batched, description)(samples), expected, 1e-5) is None:
                return batched
    logger.info("the network takes one observation at a time, so it will answer a batch row by row")
    return converted(None)


def _without_unread(source: SourceNetwork, used: Sequence[str]) -> SourceNetwork:
    """Drops a mask or a memory that cannot reach an action, now or at a later step, such as a critic's."""
    memories: list[Memory] = []
    while True:
        read = needed(source.model.graph, [*used, *(memory.output for memory in memories)])[1]
        if len(reaching := [memory for memory in source.memories if memory.input in read]) == len(memories):
            break
        memories = reaching
    unused = {m.input: np.zeros(m.shape, m.dtype) for m in source.memories if m not in memories}
    mask = source.mask
    if mask and mask.name not in read:
        unused[mask.name] = np.ones_like(mask.zeros())
        mask = None
    return replace(source, memories=memories, mask=mask, unused={**source.unused, **unused}) if unused else source


def _check_repeatable(
    source: SourceNetwork, used: Sequence[str], samples: list[Array], outputs: Mapping[str, Array]
) -> None:
    used = [*used, *(memory.output for memory in source.memories)]
    if drawing := [node.op_type for node in walk(needed(source.model.graph, used)[0]) if node.op_type in RANDOM]:
        raise InvalidInput(
            f"the network draws random numbers ({drawing[0]}), so no seed could repeat its answers:"
            " export the distribution that it draws from, or its greedy action"
        )
    # In reverse order, so that a hidden state would differ at every step.
    again = source.outputs([values[::-1].copy() for values in samples])
    if first_difference({name: again[name][::-1] for name in used}, {name: outputs[name] for name in used}, 1e-5):
        raise InvalidInput(
            "the network answers differently when it is asked the same again, so it draws random numbers or has a"
            " memory that cannot be carried. Keep any state in tensors of a fixed shape: buffers, or an argument that"
            " it returns"
        )
