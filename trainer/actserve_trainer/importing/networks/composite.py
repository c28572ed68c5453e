"""Dict and Tuple actions. A network gives all their discrete leaves end to end, and all their Boxes likewise.

So each kind is imported as if it were one leaf.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import onnx

from actserve_policy.actions import boxes
from actserve_policy.description import OUTPUT_NAMES, Output
from actserve_policy.errors import InvalidInput, listed
from actserve_policy.spaces import BRANCHES, Array, Box, MultiDiscrete, Space, choices
from actserve_trainer.importing.conversion import ImportOptions
from actserve_trainer.importing.networks.meanings import Meaning, evident_kind, find_meaning
from actserve_trainer.onnx.nodes import Nodes


def discrete_part(space: Space) -> MultiDiscrete | None:
    counts, starts = choices(space)
    return MultiDiscrete.of(counts, starts) if counts else None


def continuous_part(space: Space) -> Box | None:
    if not (found := boxes(space)):
        return None
    low, high = np.hstack([np.reshape(box.bounds(), (2, -1)) for box in found])
    return Box.of(low, high, low.shape, np.result_type(np.float32, *(box.dtype for box in found)))


@dataclass(frozen=True)
class Meanings:
    """A `Meaning` for each kind of leaf that the action has, the discrete one first."""

    space: Space
    kinds: Sequence[Meaning]

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(name for meaning in self.kinds for name in meaning.sources)

    @property
    def output(self) -> Output:
        return cast(Output, "+".join(meaning.output for meaning in self.kinds))

    @property
    def widths(self) -> list[int]:
        """Of the bundle's outputs."""
        return [meaning.width for meaning in self.kinds for _ in OUTPUT_NAMES[meaning.output]]

    def values(self, outputs: Mapping[str, Array]) -> dict[str, Array]:
        return {name: values for meaning in self.kinds for name, values in meaning.values(outputs).items()}

    def build(self, graph: Nodes, prefix: str, sizes: Mapping[str, int]) -> list[str]:
        """The same as `values`, in a graph where the network's names have a prefix."""
        results = []
        for meaning in self.kinds:
            sources = meaning.sources
            results += meaning.build(graph, [prefix + name for name in sources], [sizes[name] for name in sources])
        return results


def find_meanings(graph: onnx.GraphProto, outputs: Mapping[str, Array], given: ImportOptions) -> Meanings:
    """With both kinds of leaf, `given.output` is about the continuous ones."""
    space = given.action_space
    if not isinstance(space, BRANCHES):
        meaning = find_meaning(graph, outputs, given)
        return Meanings(meaning.space, [meaning])
    discrete = discrete_part(space)
    continuous = continuous_part(space)
    if discrete is None or continuous is None:
        return Meanings(space, [find_meaning(graph, outputs, replace(given, action_space=discrete or continuous))])

    evident = {name: evident_kind(graph, name, values) for name, values in outputs.items()}
    scores = given.graph_outputs[:1] or [name for name in outputs if evident[name] in ("logits", "probabilities")]
    if len(scores) != 1 or len(given.graph_outputs or outputs) < 2:
        raise InvalidInput(
            f"the action space ({space}) is both discrete and continuous, so the network needs outputs for each kind."
            f" Name them from {listed(list(outputs))} with `graph_outputs=`: first the logits, and then the others"
        )
    kind = evident.get(scores[0])
    for_discrete = replace(
        given,
        action_space=discrete,
        graph_outputs=scores,
        output=kind if kind in ("probabilities", "action") else "logits",
    )
    others = [name for name in given.graph_outputs or outputs if name != scores[0]]
    for_continuous = replace(given, action_space=continuous, graph_outputs=others)
    return Meanings(space, [find_meaning(graph, outputs, options) for options in (for_discrete, for_continuous)])
