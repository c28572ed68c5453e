"""What the outputs of a network mean, and how they become the outputs that a bundle has."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from actserve_policy.description import OUTPUT_NAMES, Output
from actserve_policy.errors import InvalidInput, brief, listed
from actserve_policy.spaces import BRANCHES, Array, Box, Discrete, Leaf, choices, mask_size
from actserve_trainer.importing.conversion import GAUSSIANS, Ambiguous, ImportOptions, OutputKind
from actserve_trainer.onnx.graphs import clip_bounds, origin
from actserve_trainer.onnx.nodes import Nodes, one_hot_columns

_TINY = np.float32(1e-30)  # stands in for 0 under a logarithm
_NEVER = np.float32(-1000)  # a logit whose probability is exactly 0 beside a logit of 0

_NAMES: dict[OutputKind, tuple[str, ...]] = {
    "logits": ("logits",),
    "probabilities": ("probabilities", "probs"),
    "q_values": ("q_values",),
    "action": ("action", "actions", "continuous_actions"),
}
_IN_WORDS: dict[OutputKind, str] = {
    "action": "the action itself",
    "normalized_action": "an action from -1 to 1, to be scaled to the bounds",
    "logits": "a logit for each action",
    "probabilities": "a probability for each action",
    "q_values": "a value for each action",
    "gaussian": "a mean and a spread",
    "squashed_gaussian": "a mean and a spread, whose draws go through tanh",
}
_STD_NAMES = ("std", "sigma", "scale", "stddev")
_MEAN, _SPREAD, _VARIANCE = (
    re.compile(rf"(?<![a-z])(log)?({'|'.join(words)})s?(?![a-z])")
    for words in (("mean", "mu", "loc"), (*_STD_NAMES, "var", "variance"), ("var", "variance"))
)
_LAST_OPERATORS: dict[str, OutputKind] = {"Softmax": "probabilities", "LogSoftmax": "logits"}


@dataclass(frozen=True)
class Meaning:
    kind: OutputKind
    sources: tuple[str, ...]
    """The network's outputs that are used."""
    space: Leaf
    logarithm: bool = False
    """Whether the last of them is probabilities or a standard deviation, whose logarithm is needed."""

    @property
    def output(self) -> Output:
        match self.kind:
            case "action" | "normalized_action":
                return "action" if isinstance(self.space, Box) else "logits"
            case "probabilities":
                return "logits"
            case "raw_gaussian" | "normalized_gaussian":
                return "gaussian"
        return self.kind

    @property
    def width(self) -> int:
        """Of each of the bundle's outputs."""
        return mask_size(self.space) or math.prod(self.space.shape)

    def values(self, outputs: Mapping[str, Array]) -> dict[str, Array]:
        """The bundle's outputs, from the network's [N, size] ones."""
        arrays = [outputs[name].astype(np.float64) for name in self.sources]
        if len(arrays) < len(OUTPUT_NAMES[self.output]):
            arrays = np.hsplit(arrays[0], 2)
        if self.logarithm:
            arrays[-1] = np.log(np.maximum(arrays[-1], _TINY))
        if self.kind == "normalized_action":
            center, radius = self._center_and_radius()
            arrays = [center + radius * arrays[0]]
        if self.kind == "normalized_gaussian":
            center, radius = self._center_and_radius()
            arrays = [center + radius * arrays[0], arrays[1] + np.log(np.maximum(radius, _TINY))]
        if self.kind == "action" and self.output == "logits":
            counts, starts = choices(self.space)
            chosen = np.repeat(arrays[0], counts, axis=1) == one_hot_columns(counts, starts)
            if len(wrong := arrays[0][chosen.sum(axis=1) < len(counts)]):
                raise InvalidInput(f"the network gives {wrong[0].tolist()}, which is no action ({self.space})")
            arrays = [np.where(chosen, 0, _NEVER)]
        return dict(zip(OUTPUT_NAMES[self.output], np.broadcast_arrays(*arrays), strict=True))

    def build(self, graph: Nodes, sources: Sequence[str], sizes: Sequence[int]) -> list[str]:
        """The same as `values`, in ONNX."""
        tensors = [graph.reshape(name, -1, size) for name, size in zip(sources, sizes, strict=True)]
        if self.kind == "action" and self.output == "logits":
            chosen = graph.cast(graph.one_hot(tensors[0], *choices(self.space)), np.float32)
            # Where the network gives no action of the space, this divides by 0, and the call is refused.
            found = graph("MatMul", chosen, np.ones((self.width, 1), np.float32))
            valid = graph("Floor", graph("Div", found, np.float32(sizes[0])))
            return [graph("Div", graph("Mul", graph("Sub", np.float32(1), chosen), _NEVER), valid)]
        tensors = [graph.cast(tensor, np.float32) for tensor in tensors]
        if len(tensors) < len(OUTPUT_NAMES[self.output]):
            tensors = [graph("Gather", tensors[0], half, axis=1) for half in np.arange(sizes[0]).reshape(2, -1)]
        if self.logarithm:
            tensors[-1] = graph("Log", graph("Max", tensors[-1], _TINY))
        if self.kind == "normalized_action":
            center, radius = self._center_and_radius()
            return [graph("Add", graph("Mul", tensors[0], radius), center)]
        if self.kind == "normalized_gaussian":
            center, radius = self._center_and_radius()
            mean = graph("Add", graph("Mul", tensors[0], radius), center)
            tensors = [mean, graph("Add", tensors[1], np.log(np.maximum(radius, _TINY)))]
        return tensors[:1] + [graph("Expand", spread, graph("Shape", tensors[0])) for spread in tensors[1:]]

    def _center_and_radius(self) -> tuple[Array, Array]:
        assert isinstance(self.space, Box)
        low, high = (bound.ravel() for bound in self.space.bounds())
        if not np.isfinite([low, high]).all():
            raise InvalidInput(f"{self.kind} needs finite action bounds to be scaled to: give them in `action_space=`")
        return ((high + low) / 2).astype(np.float32), ((high - low) / 2).astype(np.float32)


def find_meaning(graph: onnx.GraphProto, outputs: Mapping[str, Array], given: ImportOptions) -> Meaning:
    """`outputs` holds each output's [N, size] values on some observations. The action is one leaf."""
    shown = listed([f"{name!r} ({values.shape[1]} of {values.dtype})" for name, values in outputs.items()])
    if unknown := set(given.graph_outputs) - outputs.keys():
        raise InvalidInput(f"the network has no output {min(unknown)!r}; it has {shown}")
    outputs = {name: outputs[name] for name in given.graph_outputs or outputs}
    evident = {name: evident_kind(graph, name, values) for name, values in outputs.items()}
    kind = given.output or _certain_kind(evident, shown)
    space = given.action_space
    assert not isinstance(space, BRANCHES)
    floats = kind == "action" and all(values.dtype.kind == "f" for values in outputs.values())
    as_it_is = floats and given.output == "action"
    scores = kind in ("logits", "probabilities", "q_values")
    if space is None and not scores and not as_it_is:
        raise InvalidInput(
            "the network does not say which actions there are: pass `env=`, or `action_space=`"
            + (', or `output="action"` to serve them as it gives them' if floats else "")
        )
    if space is not None and kind != "action" and isinstance(space, Box) == scores:
        raise InvalidInput(f"an output of {kind} does not fit the action space ({space}): correct `output=`")
    if kind in GAUSSIANS:
        assert space is not None
        return _gaussian(kind, outputs, space, given, shown)
    size = None
    if space is not None:
        size = math.prod(space.shape) if kind == "action" or isinstance(space, Box) else mask_size(space)
    fitting = [name for name, values in outputs.items() if size in (None, values.shape[1])]
    if not fitting:
        halves = isinstance(space, Box) and any(values.shape[1] / 2 == size for values in outputs.values())
        raise InvalidInput(
            f"the network gives {shown}, but {kind} for the action space ({space}) has {size} values."
            " Correct `output=` or `action_space=`"
            + ('. Twice as many may be a mean and a spread: pass `output="gaussian"`' if halves else "")
        )
    fitting = [name for name in fitting if evident[name] == kind] or fitting
    if len(fitting) > 1:
        raise InvalidInput(f"which of the outputs {shown} is the {kind}? Name it with `graph_outputs=`")
    name = fitting[0]
    width = outputs[name].shape[1]
    space = space or (Box.of(*action_bounds(graph, name), (width,)) if as_it_is else Discrete(width))
    if kind == "action" and given.output is None and isinstance(space, Box):
        _check_scale_is_certain(graph, name, outputs[name], space, given)
    if kind == "logits" and origin(graph, name).op_type == "Softmax":
        raise InvalidInput(
            f"the output {name!r} comes from a softmax, so it is probabilities, not logits: correct `output=`"
        )
    if kind == "probabilities":
        sums = np.add.reduceat(outputs[name], np.cumsum((0, *choices(space)[0][:-1])), axis=1)
        if outputs[name].min() < 0 or not np.allclose(sums, 1, atol=1e-2):
            raise InvalidInput(
                f"the output {name!r} is not probabilities: it is negative, or does not sum to 1. Correct `output=`"
            )
    return Meaning(kind, (name,), space, logarithm=kind == "probabilities")


def action_bounds(graph: onnx.GraphProto, name: str) -> tuple[float, float]:
    """The bounds that the graph's last Clip or Tanh puts on an output."""
    node = origin(graph, name)
    if node.op_type == "Clip":
        (low, high) = clip_bounds(graph, node) or (-np.inf, np.inf)
        inner = action_bounds(graph, node.input[0])
        return max(low, inner[0]), min(high, inner[1])
    return (-1, 1) if node.op_type == "Tanh" else (-np.inf, np.inf)


def check_unit_output(graph: onnx.GraphProto, name: str, space: Box) -> None:
    """Asks about an action that the graph keeps from -1 to 1, if the space's bounds are others."""
    low, high = (bound.ravel() for bound in space.bounds())
    other_bounds = np.isfinite([low, high]).any() and (space.low, space.high) != ((-1,), (1,))
    if other_bounds and action_bounds(graph, name) == (-1, 1):
        raise Ambiguous(
            f"the output {name!r} lies between -1 and 1, but actions go from {brief(low.tolist())} to"
            f" {brief(high.tolist())}, so its scale is not certain",
            {
                "it is to be scaled to those bounds": {"output": "normalized_action"},
                "it is the action as it is": {"output": "action"},
            },
        )


def _check_gaussian_scale(space: Leaf) -> None:
    """Nothing in a network shows whether its trainer mapped [-1, 1] to the bounds."""
    assert isinstance(space, Box)
    low, high = (bound.ravel() for bound in space.bounds())
    if np.isfinite([low, high]).all() and (space.low, space.high) != ((-1,), (1,)):
        raise Ambiguous(
            f"actions go from {brief(low.tolist())} to {brief(high.tolist())}, and the network does not show whether"
            " its Gaussian is in those units, so its scale is not certain",
            {
                "-1 and 1 stand for the bounds, as by default in RLlib and rl_games": {"output": "normalized_gaussian"},
                "it is in the actions' own units, as in Stable-Baselines3 and CleanRL": {"output": "raw_gaussian"},
            },
        )


def _check_scale_is_certain(graph: onnx.GraphProto, name: str, values: Array, space: Box, given: ImportOptions) -> None:
    """Asks about the scale of an output whose name is the only sign that it is an action."""
    low, high = (bound.ravel() for bound in space.bounds())
    if not np.isfinite([low, high]).any():
        return
    check_unit_output(graph, name, space)
    unbounded = origin(graph, name).op_type in ("Gemm", "MatMul") or ((values < low) | (values > high)).any()
    if unbounded and given.task is None:
        raise Ambiguous(
            f"the output {name!r} does not keep to the bounds of the action space that you gave",
            {
                "actions are to be served as the network gives them": {"output": "action", "action_space": None},
                "they are to be clipped to those bounds": {"output": "action"},
            },
        )


def evident_kind(graph: onnx.GraphProto, name: str, values: Array) -> OutputKind | None:
    if values.dtype.kind != "f":
        return "action"
    by_name = next((kind for kind, names in _NAMES.items() if name.lower() in names), None)
    return _LAST_OPERATORS.get(origin(graph, name).op_type, by_name)


def _certain_kind(evident: Mapping[str, OutputKind | None], shown: str) -> OutputKind:
    kinds = {kind for kind in evident.values() if kind}
    if len(kinds) != 1:
        raise Ambiguous(
            f"the network gives {shown}, and what that means is not certain",
            {f"it is {words}": {"output": kind} for kind, words in _IN_WORDS.items()},
        )
    return kinds.pop()


def _gaussian(kind: OutputKind, outputs: Mapping[str, Array], space: Leaf, given: ImportOptions, shown: str) -> Meaning:
    """The mean and the spread are two outputs, or the halves of one."""
    size = math.prod(space.shape)
    names = list(outputs)
    means, spreads = ([name for name in names if pattern.search(name.lower())] for pattern in (_MEAN, _SPREAD))
    if len(means) == len(spreads) == 1 and means != spreads:
        names = means + spreads
    else:  # one recognised name is enough to order two outputs
        names.sort(key=lambda name: (name in spreads) - (name in means))
    if [outputs[name].shape[1] for name in names] not in ([size, size], [size, 1], [2 * size]):
        raise InvalidInput(
            f"the network gives {shown}, but a Gaussian for the action space ({space}) is a mean and a spread of"
            f" {size} values each. If two of the outputs are those, name them with `graph_outputs=`"
        )
    label = names[-1].lower()
    positive = outputs[names[-1]][:, -size:].min() > 0
    if _VARIANCE.search(label) and not given.spread:
        raise InvalidInput(
            f"the output {names[-1]!r} is named as a variance: export the standard deviation or its logarithm."
            " If it is one of those already, say which with `spread=`"
        )
    spread = given.spread or ("log_std" if "log" in label or not positive else "std" if label in _STD_NAMES else None)
    if spread is None:
        raise Ambiguous(
            f"the spread in {names[-1]!r} is always positive, so its scale is not certain",
            {"it is a standard deviation": {"spread": "std"}, "it is the logarithm of one": {"spread": "log_std"}},
        )
    if spread == "std" and not positive:
        raise InvalidInput(
            f"the spread in {names[-1]!r} is not always positive, so it is no standard deviation: correct `spread=`"
        )
    if kind == "gaussian":
        _check_gaussian_scale(space)
    return Meaning(kind, tuple(names), space, logarithm=spread == "std")
