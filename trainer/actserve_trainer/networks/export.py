"""A policy network as a bundle's graph, and back.

torch's exporter takes seconds, so a run traces its graph once, and each version's weights go in by name.
"""

import gc
import itertools
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import onnx
import torch
from onnx import numpy_helper

from actserve_evaluation.environments.user_code import cause_of
from actserve_policy.errors import InvalidInput
from actserve_trainer.networks.policy import PolicyNetwork
from actserve_trainer.run.learner import Arrays

if TYPE_CHECKING:
    from onnxscript import ir

_OPSET = 18
_TRACED_ROWS = 2  # a batch axis is only traced as free if it is longer than 1


def trace(policy: PolicyNetwork) -> bytes:
    """The graph of `policy.forward`, on the CPU. Each weight in it is an initializer with its `state_dict` name."""
    inputs = {
        path: torch.from_numpy(np.zeros((_TRACED_ROWS, *leaf.shape), leaf.dtype)) for path, leaf in policy.layout.leaves
    }
    inputs |= {f"state.{name}": held for name, held in policy.initial_state(_TRACED_ROWS).items()}
    arguments = tuple(inputs.values())
    silenced = logging.root.manager.disable
    logging.disable(logging.ERROR)  # the exporter remarks on its own workings
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad(), _without_collections():
            output_names = list(policy(*arguments))
            program = torch.onnx.export(
                policy,
                arguments,
                opset_version=_OPSET,
                dynamic_shapes=(tuple({0: torch.export.Dim.DYNAMIC} for _ in arguments),),
                optimize=False,  # it would fold weights into each other, and drop biases that are 0 for now
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise InvalidInput(
            f"torch cannot export the network to ONNX: {cause_of(error.__cause__ or error).splitlines()[0]}."
            " An encoder must use tensor operations alone, and not branch on their values"
        ) from error
    finally:
        logging.disable(silenced)
    assert program is not None
    _tidy(program.model, list(inputs), output_names)
    model = program.model_proto
    del model.graph.value_info[:]  # onnxruntime infers the inner shapes
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].dim_param = "N"
    return bytes(model.SerializeToString())


def with_weights(graph: bytes, weights: Arrays) -> bytes:
    model = onnx.load_from_string(graph)
    for initializer in model.graph.initializer:
        if initializer.name in weights:
            initializer.CopyFrom(numpy_helper.from_array(weights[initializer.name], initializer.name))
    return bytes(model.SerializeToString())


def weights_of(model: onnx.ModelProto) -> Arrays:
    return {initializer.name: numpy_helper.to_array(initializer) for initializer in model.graph.initializer}


@contextmanager
def _without_collections() -> Iterator[None]:
    """Pauses the garbage collector. The exporter creates millions of objects, and scanning them takes a quarter of its
    time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # moves them all to the oldest generation, which is seldom scanned
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def _tidy(model: "ir.Model", input_names: list[str], output_names: list[str]) -> None:
    """Names the graph's ports, and takes out the exporter's notes, which quote source code and its paths.

    The exporter calls inner results "value" or "mean" too, so those are numbered first.
    """
    graph = model.graph
    for name, weights in list(graph.initializers.items()):
        if not weights.uses() and not weights.is_graph_output():  # such as a critic that gives no value
            del graph.initializers[name]
    numbers = itertools.count()
    for node in graph.all_nodes():
        node.metadata_props.clear()
        for result in node.outputs:
            result.name = f"_{next(numbers)}"
            result.metadata_props.clear()
    graph.metadata_props.clear()
    for given in (*graph.inputs, *graph.initializers.values()):
        given.metadata_props.clear()
    for port, name in zip([*graph.inputs, *graph.outputs], input_names + output_names, strict=True):
        port.name = name
