"""Runs `policy.onnx`.

The graph takes one input per leaf of the observation, in the space's order and the leaf's dtype, with a leading batch
axis. Its outputs go by the names in `description.OUTPUT_NAMES`. For each tensor of a state, it also takes `state.NAME`
and gives `next_state.NAME`.
"""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from actserve_policy.description import OUTPUT_NAMES, Description
from actserve_policy.errors import BrokenBundle, InvalidInput
from actserve_policy.spaces import Array, element_count, leaves

_SMALL = 64  # up to this many outputs, Python's own sum is quicker than a numpy reduction
# The most in one run, which bounds the memory of the hidden layers.
_RUN_ROWS = 1024
_RUN_ELEMENTS = 2**20
# Work is measured as rows times the model's bytes.
_RUN_WORK = 2**33  # the most in one run, as a run cannot be cancelled
_SHARE_WORK = 2**26  # the least that is worth waking a thread for
_WIDE_ELEMENTS = 4096
_ROW_THREADS = 4  # each network has its own, and more would gain little on one row


@functools.cache
def _helpers(threads: int) -> tuple[ThreadPoolExecutor, set[int]]:
    """The threads that all networks share, and the callers' threads that are running a batch."""
    return ThreadPoolExecutor(threads - 1, "network"), set()


@functools.cache
def _share_arena() -> None:
    """An arena keeps the memory of its largest run for good, so all networks use the same one."""
    kind = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    place = onnxruntime.OrtMemType.DEFAULT
    with contextlib.suppress(Exception):  # the program has registered one of its own
        onnxruntime.create_and_register_allocator(onnxruntime.OrtMemoryInfo("Cpu", kind, 0, place), None)


class Network:
    """A large batch is shared among up to `threads` threads.

    onnxruntime's own thread pool would be woken for a single row too, so only networks with wide inputs use it.
    """

    def __init__(self, data: bytes, description: Description, threads: int = 1) -> None:
        options = onnxruntime.SessionOptions()
        # Left alone, onnxruntime starts a thread for each of the host's cores, and spins them while idle.
        wide = element_count(description.observation_space) >= _WIDE_ELEMENTS
        options.intra_op_num_threads = min(threads, _ROW_THREADS) if wide else 1
        options.inter_op_num_threads = 1
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # A graph can name a file that holds its weights. A bundle's must not, so there is nowhere to look.
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
        _share_arena()
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.log_severity_level = 4
        try:
            self._session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"], enable_fallback=False)
        except Exception as error:  # onnxruntime's errors share no other base
            raise BrokenBundle(f"policy.onnx does not load: {str(error)[:500]}") from None
        taken = [node.name for node in self._session.get_inputs()]
        state = description.state
        state_inputs = [tensor.input_name for tensor in state]
        if missing := set(state_inputs).difference(taken):
            raise BrokenBundle(f"policy.onnx has no input named {min(missing)}")
        self._inputs = [name for name in taken if name not in state_inputs]
        parts = len(leaves(description.observation_space))
        if len(self._inputs) != parts:
            raise BrokenBundle(f"policy.onnx has {len(self._inputs)} inputs, but the observation has {parts} parts")
        self._inputs += state_inputs
        given = {node.name for node in self._session.get_outputs()}
        self.names: tuple[str, ...] = OUTPUT_NAMES[description.output] + (("value",) if "value" in given else ())
        self.names += tuple(tensor.output_name for tensor in state)
        if missing := set(self.names) - given:
            raise BrokenBundle(f"policy.onnx has no output named {min(missing)}")
        self._names = list(self.names)
        elements = element_count(description.observation_space) + sum(math.prod(tensor.shape) for tensor in state)
        self._run_rows = max(1, min(_RUN_ROWS, _RUN_ELEMENTS // elements, _RUN_WORK // len(data)))
        self._threads = threads
        self._share_rows = max(1, _SHARE_WORK // len(data))

    def __call__(self, observations: list[Array], abandoned: Callable[[], bool] | None = None) -> list[Array]:
        rows = len(observations[0])
        if self._threads > 1 and rows >= 2 * self._share_rows:
            outputs = self._shared(observations, rows, abandoned)
        else:
            outputs = self._run(observations, abandoned)
        for output in outputs:
            if output.size <= _SMALL:
                finite = math.isfinite(sum(output.ravel().tolist()))
            else:
                finite = output.dtype.kind != "f" or bool(np.isfinite(output).all())
            if not finite:  # NaN would pass through argmax as action 0
                raise InvalidInput(
                    "an observation is so far from what training saw that the network's output is not finite"
                )
        return outputs

    def _run(self, observations: list[Array], abandoned: Callable[[], bool] | None) -> list[Array]:
        rows = len(observations[0])
        if rows > self._run_rows:
            parts = _split(observations, math.ceil(rows / self._run_rows))
            return _joined([self._run(part, abandoned) for part in parts])
        if abandoned and abandoned():
            raise CancelledError
        try:
            outputs: list[Array] = self._session.run(self._names, dict(zip(self._inputs, observations, strict=True)))
        except Exception as error:  # onnxruntime's errors share no other base
            raise _explained(error) from None
        return outputs

    def _shared(self, observations: list[Array], rows: int, abandoned: Callable[[], bool] | None) -> list[Array]:
        """Uses only the threads that other batches leave idle."""
        helpers, running = _helpers(self._threads)
        ours, *theirs = _split(observations, max(1, min(self._threads - len(running), rows // self._share_rows)))
        running.add(threading.get_ident())
        try:
            futures = [helpers.submit(self._run, part, abandoned) for part in theirs]
            return _joined([self._run(ours, abandoned), *(future.result() for future in futures)])
        finally:
            running.discard(threading.get_ident())


def _explained(error: Exception) -> Exception:
    """Whose fault a failed run is: the machine's, the caller's or the model's."""
    cause = str(error)[:400]
    if isinstance(error, MemoryError) or any(words in str(error) for words in ("Failed to allocate", "bad_alloc")):
        return MemoryError(f"there is not enough memory to run the network: {cause}")
    if isinstance(error, InvalidArgument):  # an index past an embedding, say
        return InvalidInput(f"the network fails on this observation: {cause}")
    return BrokenBundle(f"the network fails while it runs: {cause}")


def _split(observations: list[Array], count: int) -> list[list[Array]]:
    rows = len(observations[0])
    return [[leaf[i * rows // count : (i + 1) * rows // count] for leaf in observations] for i in range(count)]


def _joined(parts: list[list[Array]]) -> list[Array]:
    return [np.concatenate(outputs) for outputs in zip(*parts, strict=True)] if len(parts) > 1 else parts[0]
