"""Records a function's kernels once, so that one launch runs them all."""

import gc
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from actserve_trainer.data.snapshots import load, save
from actserve_trainer.data.trajectory import Trajectory

_WARM_UPS = 3


def capture(function: Callable[[], Tensor], generator: torch.Generator) -> Callable[[], Tensor]:
    """A quicker `function`, whose result lasts until its next call. `generator` is the one that it draws from.

    Capturing runs the function a few times, so the caller must put back whatever it changes.
    """
    stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # cuBLAS sets up its workspace on first use, which a graph cannot hold
        for _ in range(_WARM_UPS):
            function()
    torch.cuda.current_stream().wait_stream(stream)
    gc.collect()  # freeing an earlier run's graph in the middle of a capture would spoil it
    graph = torch.cuda.CUDAGraph()
    if torch.__version__ < "2.14":  # from then on a capture finds its generators itself
        graph.register_generator_state(generator)
    # A simulator's own threads may use the GPU meanwhile.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        result = function()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def capture_and_restore(
    function: Callable[[], Tensor], generator: torch.Generator, changed: Mapping[str, Tensor]
) -> Callable[[], Tensor]:
    """`capture`, which then puts back the generator and the `changed` tensors."""
    before = save(changed)
    draws = generator.get_state()
    replay = capture(function, generator)
    load(changed, before)
    generator.set_state(draws)
    return replay


class CapturedUpdate:
    """An update as a graph, where the simulator cannot be in one: each trajectory is copied into the graph."""

    def __init__(
        self, update: Callable[[Trajectory], Tensor], generator: torch.Generator, changed: Mapping[str, Tensor]
    ) -> None:
        """`changed` has every tensor that outlives an update, and that it writes to."""
        self._update = update
        self._generator = generator
        self._changed = changed
        self._graphs: dict[tuple[Any, ...], tuple[list[Tensor | None], Callable[[], Tensor]]] = {}
        """By the shapes of a trajectory: the graph's copy of its tensors, and the graph."""

    def __call__(self, data: Trajectory) -> Tensor:
        tensors = tree_leaves(data)
        shapes = tuple(None if tensor is None else tensor.shape for tensor in tensors)
        if shapes not in self._graphs:
            copy = tree_map_only(Tensor, torch.clone, data)
            graph = capture_and_restore(lambda: self._update(copy), self._generator, self._changed)
            self._graphs[shapes] = tree_leaves(copy), graph
        inputs, replay = self._graphs[shapes]
        for held, tensor in zip(inputs, tensors, strict=True):
            if held is not None:
                held.copy_(tensor)
        return replay()
