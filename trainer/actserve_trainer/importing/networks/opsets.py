"""Brings a model to an operator set that every server can run, whatever onnxruntime the importer has."""

from pathlib import Path

import onnx

from actserve_policy.errors import InvalidInput
from actserve_trainer.importing.conversion import explaining
from actserve_trainer.onnx.graphs import NEWEST_OPSET, conversion_problem, in_opset, opset_of

OLDEST_OPSET = 9


def with_supported_opset(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    version = opset_of(model)
    if version is None or OLDEST_OPSET <= version <= NEWEST_OPSET:
        return model
    if version < OLDEST_OPSET:
        with explaining(f"{path} is older than opset {OLDEST_OPSET}, and cannot be upgraded"):
            return onnx.version_converter.convert_version(model, OLDEST_OPSET)
    try:
        return in_opset(model, NEWEST_OPSET)
    except Exception as error:  # its errors share no other base
        raise InvalidInput(
            f"{path} needs opset {version}, but a server may run only {NEWEST_OPSET}, and the file cannot be converted"
            f" to that ({conversion_problem(error)}): export it with opset_version={NEWEST_OPSET}"
            " or lower"
        ) from None
