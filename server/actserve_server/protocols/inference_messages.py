"""The Open Inference Protocol's named tensors, to and from a policy's batches."""

import contextlib
import math
import struct
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from actserve.v1 import open_inference_pb2 as pb
from actserve_policy.episode_ids import identified
from actserve_policy.errors import InvalidInput, brief, listed
from actserve_policy.inputs import mask_leaves
from actserve_policy.query import Decisions, Query
from actserve_policy.spaces import Array, flatten, leaves, mask_size, unflatten
from actserve_policy.wire import MAX_AXES, read_numbers, unpack
from actserve_server.core.codecs import ONE_ROW, Codec, Extent, same
from actserve_server.core.served import Served

PLATFORM = "actserve"
_FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP16": "",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
}
_DTYPES = {name: np.dtype(name.lower().replace("fp", "float")).newbyteorder("<") for name in _FIELDS}
_DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}
_OPTIONAL_INPUTS = ("mask", "seed", "step", "state", "episode_id")
_BYTES_INPUTS = ("state", "episode_id")
_ROW_INPUTS = {"seed", "step", "episode_id"}
_PARAMETERS = ("sample", "epsilon", "episode_key", "evaluation", *_ROW_INPUTS)
_STATE_HEAD_BYTES = 64  # enough to tell its version
_DETAILS = ("q_values", "probabilities", "value")
_LENGTH = struct.Struct("<I")  # before each element of raw BYTES


def metadata(served: Served, versions: tuple[int, ...]) -> pb.ModelMetadataResponse:
    def tensor(name: str, dtype: Any, shape: tuple[int, ...]) -> pb.ModelMetadataResponse.TensorMetadata:
        return pb.ModelMetadataResponse.TensorMetadata(name=name, datatype=_DATATYPES[dtype], shape=[-1, *shape])

    parts = leaves(served.space)
    actions = served.action_space
    inputs = [tensor(path, leaf.dtype, leaf.shape) for path, leaf in parts]
    if served.info.needs_mask and not mask_leaves(served.space, actions):
        inputs.append(tensor("mask", _DTYPES["BOOL"], (mask_size(actions),)))
    state = pb.ModelMetadataResponse.TensorMetadata(name="state", datatype="BYTES", shape=[-1])
    states = [state] if served.policy.info.state else []
    return pb.ModelMetadataResponse(
        name=served.info.name,
        versions=map(str, versions),
        platform=PLATFORM,
        inputs=[*inputs, *states],
        outputs=[*(tensor(path, leaf.dtype, leaf.shape) for path, leaf in leaves(actions, "action")), *states],
    )


def parameters(request: pb.ModelInferRequest) -> dict[str, Any]:
    """The request's parameters, without those that actserve does not use."""
    given = request.parameters
    kinds = {name: given[name].WhichOneof("parameter_choice") for name in _PARAMETERS if name in given}
    return {name: kind and getattr(given[name], kind) for name, kind in kinds.items()}


def flag(given: dict[str, Any], name: str) -> bool:
    value = given.get(name)
    if value is not None and not isinstance(value, bool):
        raise InvalidInput(f"the parameter {name} is {brief(value)}, but a bool is needed")
    return bool(value)


class _Options(NamedTuple):
    outputs: tuple[str, ...] = ()
    sample: bool = False
    epsilon: Any = None

    @property
    def details(self) -> bool:
        return any(name in _DETAILS for name in self.outputs)


_DEFAULTS = _Options()


def _options(served: Served, request: pb.ModelInferRequest) -> _Options:
    if not request.outputs and not request.parameters:
        return _DEFAULTS
    most = 2 * len(served.action_paths) + len(_DETAILS) + 2  # with log_prob and state
    if len(request.outputs) > most:
        raise InvalidInput(f"{len(request.outputs)} outputs are asked for, but there are {most} at most")
    given = parameters(request)
    if given.keys() & _ROW_INPUTS:
        raise InvalidInput("seed, step and episode_id are inputs with one value per row, not parameters")
    outputs = tuple([output.name for output in request.outputs])
    return _Options(outputs=outputs, sample=flag(given, "sample"), epsilon=_number(given.get("epsilon")))


def _extent(served: Served, request: pb.ModelInferRequest) -> Extent:
    options = _options(served, request)
    greedy = options is _DEFAULTS or not (options.sample or options.details)
    rows = 0
    for tensor in request.inputs[:]:
        if (shape := tensor.shape) and shape[0] > rows:
            rows = shape[0]
    return ONE_ROW[greedy] if rows == 1 else Extent(rows, greedy)


def _query(served: Served, requests: list[pb.ModelInferRequest]) -> Query:
    """The rows of requests that differ only in their values, end to end."""
    parts = dict(leaves(served.space))
    inputs = _inputs(requests, list(parts), served.max_rows)
    observations = unflatten(served.space, (_rows(inputs[path], leaf.shape) for path, leaf in parts.items()))
    mask, seeds, steps, states, ids = (inputs.get(name) for name in _OPTIONAL_INPUTS)
    options = same([_options(served, request) for request in requests])
    query = served.batch(observations, mask, options.details, states)
    seeds = None if seeds is None else _rows(seeds, ())
    steps = None if steps is None else _rows(steps, ())
    ids = ids and [episode_id.decode(errors="surrogateescape") for episode_id in ids]  # refused if it is not UTF-8
    if options.sample:
        return served.inputs.draw(query, seeds, steps, options.epsilon, ids)
    if seeds is not None or options.epsilon is not None or (steps is not None and not ids):
        raise InvalidInput("seed, epsilon and step without episode_id are for draws: set the parameter sample to true")
    return identified(query, ids, steps)


def _number(value: Any) -> Any:
    with contextlib.suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


def _rows(array: Array, shape: tuple[int, ...]) -> Array:
    """Clients of this protocol are used to sending one number per row as [N, 1]."""
    return array[:, 0] if not shape and array.shape[1:] == (1,) else array


def _inputs(requests: list[pb.ModelInferRequest], paths: list[str], max_rows: int) -> dict[str, Any]:
    request = requests[0]
    tensors = request.inputs
    names = [tensor.name for tensor in tensors[: len(paths) + len(_OPTIONAL_INPUTS) + 1]]
    if len(paths) == len(names) == 1 and names[0] not in _OPTIONAL_INPUTS:
        names = paths  # tools that know nothing of the model make a name up, such as "input-0"
    if len(set(names)) < len(tensors) or not set(paths) <= set(names) <= {*paths, *_OPTIONAL_INPUTS}:
        raise InvalidInput(
            f"the inputs are {brief(names)}, but {request.model_name} takes {listed(paths)}"
            f" and optionally {listed(_OPTIONAL_INPUTS)}"
        )
    raw_count, _ = same([(len(request.raw_input_contents), len(request.inputs)) for request in requests])
    if raw_count not in (0, len(tensors)):
        raise InvalidInput(f"there are {raw_count} raw_input_contents for {len(tensors)} inputs")
    inputs: dict[str, Any] = {}
    for i, name in enumerate(names):
        column = [request.inputs[i] for request in requests]
        same([(tensor.name, tensor.datatype, *tensor.shape[: MAX_AXES + 1]) for tensor in column])
        raws = [request.raw_input_contents[i] for request in requests] if raw_count else None
        if name in _BYTES_INPUTS:
            given = zip_longest(column, raws or ())
            inputs[name] = [element for tensor, raw in given for element in _read_bytes(name, tensor, raw, max_rows)]
        else:
            inputs[name] = _read(name, column, raws)
    return inputs


def _read_bytes(
    name: str, tensor: pb.ModelInferRequest.InferInputTensor, raw: bytes | None, max_rows: int
) -> list[bytes]:
    shape = list(tensor.shape[:3])
    if tensor.datatype != "BYTES" or not shape or shape[1:] not in ([], [1]) or not 1 <= shape[0] <= max_rows:
        raise InvalidInput(
            f"{name} is {brief(tensor.datatype)} of shape {shape}, but BYTES of shape [N] are needed,"
            f" with N from 1 to {max_rows}"
        )
    if raw is None:
        elements = tensor.contents.bytes_contents[: shape[0] + 1]
        whole = True
    else:
        elements = []
        end = 0
        while len(elements) < shape[0] and (start := end + _LENGTH.size) <= len(raw):
            end = start + _LENGTH.unpack_from(raw, end)[0]
            elements.append(raw[start:end])
        whole = end == len(raw)
    if len(elements) != shape[0] or not whole:
        raise InvalidInput(f"the contents of {name} are not the {shape[0]} elements that its shape says")
    return elements


def _first_state(request: pb.ModelInferRequest) -> bytes | None:
    for i, tensor in enumerate(request.inputs[:]):  # a list is quicker to walk
        if tensor.name == "state":
            if i >= len(request.raw_input_contents):
                return next(filter(None, tensor.contents.bytes_contents), None)
            raw = request.raw_input_contents[i]
            empty = (len(raw) - len(raw.lstrip(b"\0"))) // _LENGTH.size  # each is only its length, 0
            return raw[(empty + 1) * _LENGTH.size :][:_STATE_HEAD_BYTES]
    return None


def _read(name: str, column: list[pb.ModelInferRequest.InferInputTensor], raws: list[bytes] | None) -> Array:
    """Tensors of one datatype and shape, joined along their rows."""
    tensor = column[0]
    dtype = _DTYPES.get(tensor.datatype)
    if dtype is None:
        raise InvalidInput(f"{name} has the datatype {brief(tensor.datatype)}, but one of {listed([*_DTYPES])} fits")
    shape = tensor.shape[: MAX_AXES + 1]
    if len(column) > 1:
        shape[0] *= len(column)
    if raws:
        same(map(len, raws))
        return unpack(b"".join(raws), dtype, shape if len(shape) <= MAX_AXES else tensor.shape, name)
    field = _FIELDS[tensor.datatype]
    if not field:
        raise InvalidInput(f"{name} is FP16, which travels only in raw_input_contents")
    values = np.array([read_numbers(getattr(tensor.contents, field)) for tensor in column])
    if len(shape) > MAX_AXES or min(shape, default=1) < 1 or values.size != math.prod(shape):
        raise InvalidInput(f"{name} has {values.size} values in {field}, which does not fit shape {brief(shape)}")
    return values.reshape(shape)


def _outputs(served: Served, request: pb.ModelInferRequest, decisions: Decisions) -> list[tuple[str, Any]]:
    """Each leaf of an action is an output, named by its path."""
    wanted = [output.name for output in request.outputs]
    given: dict[str, Any] = dict(zip(served.action_paths, flatten(served.action_space, decisions.actions), strict=True))
    if decisions.log_probs is not None:
        given["log_prob"] = decisions.log_probs
    if decisions.unclipped_actions is not None:
        unclipped = flatten(served.action_space, decisions.unclipped_actions)
        given |= {f"unclipped_{path}": leaf for path, leaf in zip(served.action_paths, unclipped, strict=True)}
    if decisions.states is not None:
        given["state"] = decisions.states
    if details := decisions.details:
        given |= {name: array for name in _DETAILS if (array := getattr(details, name)) is not None}
    if missing := [name for name in wanted if name not in given]:
        raise InvalidInput(f"there is no output {brief(missing[0])}; this call can give {listed([*given])}")
    return [(name, given[name]) for name in wanted or given]


def _replies(served: Served, requests: list[pb.ModelInferRequest], decisions: Decisions) -> list[bytes]:
    """The replies differ only in their id and their contents, so one message is filled again for each."""
    first = requests[0]
    outputs = _outputs(served, first, decisions)
    rows = len(outputs[0][1]) // len(requests)
    raw = bool(first.raw_input_contents) or any(
        name != "state" and array.dtype == np.float16 for name, array in outputs
    )
    reply = pb.ModelInferResponse(model_name=first.model_name, model_version=str(decisions.version))
    for name, array in outputs:
        if name == "state":
            reply.outputs.add(name=name, datatype="BYTES", shape=[rows])
        else:
            reply.outputs.add(name=name, datatype=_DATATYPES[array.dtype], shape=[rows, *array.shape[1:]])
    replies = []
    for start, request in zip(range(0, rows * len(requests), rows), requests, strict=True):
        reply.id = request.id
        if raw:
            reply.raw_output_contents[:] = [_packed(array[start : start + rows]) for _, array in outputs]
        else:
            for output, (_, array) in zip(reply.outputs, outputs, strict=True):
                _fill(output, array[start : start + rows])
        replies.append(reply.SerializeToString())
    return replies


def _packed(values: Array | list[bytes]) -> bytes:
    if isinstance(values, list):
        return b"".join(_LENGTH.pack(len(state)) + state for state in values)
    return values.tobytes()


def _fill(output: pb.ModelInferResponse.InferOutputTensor, values: Array | list[bytes]) -> None:
    if isinstance(values, list):
        output.contents.bytes_contents[:] = values
    else:
        getattr(output.contents, _FIELDS[output.datatype])[:] = values.ravel().tolist()


CODEC: Codec[pb.ModelInferRequest] = Codec(
    state=_first_state,
    extent=_extent,
    decode=lambda served, request: _query(served, [request]),
    decode_columns=_query,
    encode=_replies,
)
