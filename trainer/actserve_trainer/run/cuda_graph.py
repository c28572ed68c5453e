"""Records a function's kernels once, so that one launch runs them all."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor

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
    with torch.cuda.graph(graph, stream=stream):
        result = function()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay
