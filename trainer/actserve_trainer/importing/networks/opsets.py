"""Brings a model to an operator set that every server can run, whatever onnxruntime the importer has."""

from pathlib import Path

import onnx
import onnx.inliner

from actserve_policy.errors import InvalidInput
from actserve_trainer.importing.conversion import explaining

OLDEST_OPSET = 9
NEWEST_OPSET = 21
"""The newest that the oldest supported onnxruntime, 1.22, runs whole. Of 22 it lacks a few operators."""


def with_supported_opset(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    version = max((opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")), default=None)
    if version is None or OLDEST_OPSET <= version <= NEWEST_OPSET:
        return model
    if version < OLDEST_OPSET:
        with explaining(f"{path} is older than opset {OLDEST_OPSET}, and cannot be upgraded"):
            return onnx.version_converter.convert_version(model, OLDEST_OPSET)
    try:
        # The converter leaves functions as they are.
        return onnx.version_converter.convert_version(onnx.inliner.inline_local_functions(model), NEWEST_OPSET)
    except Exception as error:  # its errors share no other base
        raise InvalidInput(
            f"{path} needs opset {version}, but a server may run only {NEWEST_OPSET}, and the file cannot be converted"
            f" to that ({str(error).rpartition('failed: ')[2].strip()}): export it with opset_version={NEWEST_OPSET}"
            " or lower"
        ) from None
