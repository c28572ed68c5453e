"""A policy's memory as the opaque bytes that its caller carries from one step to the next.

A state is a header, each of the description's state tensors (little-endian and row-major), and an end mark. The header
names the model, and has a checksum of its own so that a server can route by it without reading the rest.
"""

import struct
import zlib
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from actserve_policy.description import StateTensor
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Array

_TAG = b"AS\x00\x01"  # the last byte is this layout's version
_MODEL = struct.Struct("<4sI8s")  # the tag, the model's version, and the start of its digest
_CHECKSUM = struct.Struct("<I")
_MODEL_BYTES = _MODEL.size + _CHECKSUM.size
_HEADER_BYTES = _MODEL_BYTES + _CHECKSUM.size  # the model and its checksum, then the tensors' checksum
_END = b"\x01"  # numpy's arrays of bytes would drop zeros at the end
_ADVICE = "pass the state of the last reply unchanged, or an empty one to start an episode"


def zeros(tensors: Sequence[StateTensor], rows: int) -> list[Array]:
    """What episodes start from."""
    return [np.zeros((rows, *tensor.shape), tensor.dtype) for tensor in tensors]


def version_of(state: bytes) -> int | None:
    """The version that gave a state. None if it is empty, or its header is damaged."""
    model = state[: _MODEL.size]
    if not state.startswith(_TAG) or state[_MODEL.size : _MODEL_BYTES] != _checksum(model):
        return None
    version: int = _MODEL.unpack(model)[1]
    return version


def _checksum(data: bytes | memoryview) -> bytes:
    return _CHECKSUM.pack(zlib.crc32(data))


class StateCodec:
    """Between one model's states and its [N, ...] state arrays. A model without memory has only the empty state."""

    def __init__(self, name: str, version: int, digest: str, tensors: Sequence[StateTensor]) -> None:
        self._name = name
        self._version = version
        self._tensors = tensors
        model = _MODEL.pack(_TAG, version, bytes.fromhex(digest))
        self._model = model + _checksum(model)
        self._dtypes = [np.dtype(tensor.dtype).newbyteorder("<") for tensor in tensors]
        edges = list(accumulate((tensor.nbytes for tensor in tensors), initial=0))
        self._columns = [slice(start, end) for start, end in pairwise(edges)]
        self._tensor_bytes = edges[-1]
        self.size = _HEADER_BYTES + edges[-1] + len(_END) if tensors else 0
        """Of each state that the model gives, in bytes."""

    def decode(self, states: list[bytes] | None, single: bool) -> list[Array]:
        """Raises `InvalidInput` for a state that is missing, damaged, not finite or another model's."""
        if states is None:
            raise InvalidInput(
                f"{'state is' if single else 'states are'} missing, but {self._name}@{self._version} has memory:"
                f" {_ADVICE}. The Python client's `policy.episode()` does that for you"
            )
        fresh = None
        rows = []
        for row, state in enumerate(states):
            if not state:
                fresh = fresh or memoryview(bytes(self._tensor_bytes))
                tensors = fresh
            else:
                tensors = memoryview(state)[_HEADER_BYTES : -len(_END)]
                header = self._model + _checksum(tensors)
                if len(state) != self.size or not state.startswith(header) or not state.endswith(_END):
                    raise self._refusal(state, _field(row, single))
            rows.append(tensors)
        table = np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), self._tensor_bytes)
        arrays = []
        for tensor, dtype, columns in zip(self._tensors, self._dtypes, self._columns, strict=True):
            raw = table[:, columns].copy()
            values = raw.view(dtype)
            if dtype.kind in "fb":
                fits = np.isfinite(values) if dtype.kind == "f" else raw <= 1
                if not fits.all():
                    field = _field(int(fits.all(axis=1).argmin()), single)
                    problem = f"{field} holds a value in {tensor.name} that is no finite {dtype.name}"
                    raise InvalidInput(f"{problem}: {_ADVICE}")
            arrays.append(values.reshape(len(rows), *tensor.shape))
        return arrays

    def encode(self, arrays: Sequence[Array], rows: int) -> list[bytes]:
        if not self._tensors:
            return [b""] * rows
        typed = (np.ascontiguousarray(array, dtype) for array, dtype in zip(arrays, self._dtypes, strict=True))
        table = np.concatenate([array.reshape(rows, -1).view(np.uint8) for array in typed], axis=1)
        return [b"".join((self._model, _checksum(row.data), row.data, _END)) for row in table]

    def _refusal(self, state: bytes, field: str) -> InvalidInput:
        version = version_of(state)
        own = f"{self._name}@{self._version}"
        if version is None:
            return InvalidInput(f"{field} is damaged, or is no state that a policy gave: {_ADVICE}")
        if not self._tensors:
            return InvalidInput(f"{field} is another model's: {own} has no memory, and takes only an empty one")
        if version != self._version:
            return InvalidInput(
                f"{field} is from version {version}, but {own} was chosen by the call's version or by another of its"
                " states. An episode stays on the version that it started on"
            )
        if not state.startswith(self._model):
            return InvalidInput(f"{field} is from another model than {own}: start the episode again with an empty one")
        if len(state) != self.size:
            return InvalidInput(f"{field} has {len(state):,} bytes, but those of {own} have {self.size:,}: {_ADVICE}")
        return InvalidInput(f"{field} is damaged, as it does not match its checksum: {_ADVICE}")


def _field(row: int, single: bool) -> str:
    return "state" if single else f"states[{row}]"
