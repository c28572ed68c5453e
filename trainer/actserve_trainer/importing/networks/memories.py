"""The state of a network that was made elsewhere: which tensors are state, and how a bundle carries them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from actserve_policy.description import StateTensor
from actserve_policy.errors import InvalidInput, brief, listed
from actserve_trainer.importing.networks.feeds import GraphInput
from actserve_trainer.onnx.nodes import Nodes

_TIME_WORDS = {"in", "ins", "input", "prev", "initial", "init", "out", "outs", "output", "next", "new", "final", "n"}
_NEVER_STATE = {"", "obs", "observation", "observations", "action", "actions", "x"}


@dataclass(frozen=True)
class Memory:
    """An input, and the output that is its value at the next step. A bundle carries it flat, as [N, size]."""

    input: str
    output: str
    shape: tuple[int, ...]
    """As the network takes it for one observation."""
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def tensor(self, index: int) -> StateTensor:
        return StateTensor.checked(name=f"memory_{index}", shape=(self.size,), dtype=self.dtype.name)

    def build_input(self, graph: Nodes, flat: str, name: str, batch_axis: int | None) -> None:
        """With no `batch_axis`, the network gets one row."""
        axis = self._axis(batch_axis)
        shape = [-1 if i == axis else size for i, size in enumerate(self.shape)]
        before = math.prod(self.shape[: axis or 0])
        if before > 1:
            flat = graph("Transpose", graph.reshape(flat, -1, before, self.size // before), perm=[1, 0, 2])
        graph.reshape(flat, *shape, output=name)

    def build_output(self, graph: Nodes, tensor: str, batch_axis: int | None) -> str:
        before = math.prod(self.shape[: self._axis(batch_axis) or 0])
        if before > 1:
            tensor = graph("Transpose", graph.reshape(tensor, before, -1, self.size // before), perm=[1, 0, 2])
        return graph.reshape(graph.cast(tensor, self.dtype), -1, self.size)

    def _axis(self, wanted: int | None) -> int | None:
        """Only an axis of length 1 can be the batch."""
        axes = [i for i, size in enumerate(self.shape) if size == 1]
        return None if wanted is None or not axes else wanted if wanted in axes else axes[0]


def pair_memories(ports: Sequence[GraphInput], outputs: Sequence[str], named: Sequence[str]) -> list[Memory]:
    """Pairs state inputs with outputs: by the user's `INPUT=OUTPUT`, or else by names such as `h_in` and `h_out`."""
    by_name = {port.name: port for port in ports}
    pairs = dict(pair.partition("=")[::2] for pair in named)
    for name, output in pairs.items():
        if name not in by_name or output not in outputs:
            raise InvalidInput(
                f"`graph_state=` has {brief(f'{name}={output}')}, but needs INPUT=OUTPUT with one of the inputs"
                f" {listed(list(by_name))} and one of the outputs {listed(outputs)}"
            )
    for port in ports:
        alike = [name for name in outputs if _stem(name) == _stem(port.name)]
        if len(alike) > 1:  # h0 and hn, but state_in_0 and state_out_0
            alike = [name for name in alike if _digits(name) == _digits(port.name)]
        if len(alike) == 1 and alike[0] not in pairs.values() and _stem(port.name) not in _NEVER_STATE:
            pairs.setdefault(port.name, alike[0])
    return [Memory(p.name, pairs[p.name], p.zeros().shape, p.dtype) for p in ports if p.name in pairs]


def _stem(name: str) -> str:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    kept = [word for word in words if word not in _TIME_WORDS]
    return "_".join(word[0] if word in ("hn", "cn", "hx", "cx") else word for word in kept)


def _digits(name: str) -> list[str]:
    return re.findall(r"[0-9]+", name)
