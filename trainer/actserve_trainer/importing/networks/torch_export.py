"""torch's ONNX exporter, set up for serving."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import onnx
import onnxscript  # noqa: F401, so that its absence is not taken for a fault of the model
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Array
from actserve_trainer.importing.conversion import explaining, summary

_OPSET = 18

M = TypeVar("M", bound=torch.nn.Module)


class _Detaching(TorchFunctionMode):
    """`deepcopy` refuses the results of a forward pass, which many modules keep."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def frozen_copy(module: M) -> M:
    """On the CPU and in evaluation mode. The caller's own module may be in the middle of training."""
    with explaining("the model cannot be copied"), _Detaching(), torch.no_grad():
        duplicate = copy.deepcopy(module)
    for weights in duplicate.parameters():
        weights.requires_grad_(False)
    return duplicate.cpu().float().eval()


def export(
    module: torch.nn.Module, inputs: dict[str, Array], outputs: Sequence[str], any_batch: bool, record: bool = False
) -> onnx.ModelProto:
    """`module.forward(*inputs)` gives the `outputs`. A batch axis is only traced as free if it is longer than 1.

    The exporter reads neither TorchScript nor a module that changes itself. With `record`, it gets the operators of one
    run instead.
    """
    tensors = tuple(map(torch.tensor, inputs.values()))
    axes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in tensors),) if any_batch else None
    try:
        with _tracing():
            if record:
                # Fused kernels would hide the operators.
                with torch.no_grad(), torch.backends.mkldnn.flags(enabled=False):
                    module = make_fx(module.forward)(*tensors)
            program = torch.onnx.export(
                module.eval(),
                tensors,
                input_names=list(inputs),
                output_names=list(outputs),
                opset_version=_OPSET,
                dynamic_shapes=axes,
                verbose=False,
            )
    except Exception as error:
        raise InvalidInput(
            f"torch cannot export the model to ONNX: {summary(error.__cause__ or error)}."
            " It must compute its outputs with tensor operations alone, and not branch on their values"
        ) from error
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    return model


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """Silences the exporter's remarks on its own workings, and distributions' checks, which branch on the data."""
    distribution = torch.distributions.Distribution
    validating = distribution._validate_args
    disabled = logging.root.manager.disable
    distribution.set_default_validate_args(False)
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)
        distribution.set_default_validate_args(validating)
