"""Values, tensors and descriptions as protobuf messages, for the server and the client alike.

Decoding only unpacks. Whether a value fits its space is for `Inputs` to say.
"""

import json
import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from actserve.v1 import policy_pb2 as pb
from actserve_policy.description import EnvSpec, Example, PolicyInfo, Score, Seating, StateTensor
from actserve_policy.errors import InvalidInput, brief
from actserve_policy.spaces import Array, Dict, Discrete, Space, Tuple, flatten, leaves, plain, unflatten
from actserve_policy.wire_spaces import DATA_TYPES, DTYPES, decode_space, encode_space

_SMALL = 64  # larger arrays travel packed
MAX_AXES = 17  # a space's, and the batch's


def write_tensor(message: pb.Tensor, array: Array) -> None:
    dtype = array.dtype.newbyteorder("<")
    message.dtype = DATA_TYPES[dtype]
    message.shape.extend(array.shape)
    message.data = array.astype(dtype, copy=False).tobytes()


def read_tensor(message: pb.Tensor, field: str) -> Array:
    """A read-only view of the message's bytes."""
    dtype = DTYPES.get(message.dtype)
    if dtype is None:
        raise InvalidInput(f"{field} is a tensor with no dtype; one such as DATA_TYPE_FLOAT32 is needed")
    return unpack(message.data, dtype, message.shape, field)


def unpack(data: bytes, dtype: np.dtype[Any], axes: Sequence[int], field: str) -> Array:
    if len(axes) > MAX_AXES:
        raise InvalidInput(f"{field} has {len(axes)} axes, but at most {MAX_AXES} fit")
    shape = tuple(axes)
    size = math.prod(shape) * dtype.itemsize
    if min(shape, default=1) < 1:
        raise InvalidInput(f"{field} is empty: its shape is {list(shape)}")
    if len(data) != size:
        raise InvalidInput(f"{field} has {len(data)} bytes, but shape {list(shape)} of {dtype.name} takes {size}")
    if dtype.kind == "b":  # any other byte than 0 and 1 would be a malformed numpy bool
        truths: Array = np.frombuffer(data, np.uint8) != 0
        return truths.reshape(shape)
    return np.frombuffer(data, dtype).reshape(shape)


def write_value(message: pb.Value, space: Space, parts: Iterator[Any], *, batch: bool = False) -> None:
    """Fills a message from the leaves of a checked value or batch. One value's leaves may have a batch axis of 1."""
    if isinstance(space, Tuple):
        for item in space.items:
            write_value(message.tuple.items.add(), item, parts, batch=batch)
    elif isinstance(space, Dict):
        for name, entry in space.entries.items():
            write_value(message.dict.entries[name], entry, parts, batch=batch)
    elif batch:
        write_tensor(message.tensor, next(parts))
    elif isinstance(space, Discrete):
        leaf = next(parts)
        message.discrete = leaf if type(leaf) is int else leaf.item()
    else:
        array = next(parts)
        if array.size <= _SMALL:
            message.array.values.extend(array.ravel().tolist())
        else:
            write_tensor(message.tensor, array.reshape(space.shape))


def read_numbers(repeated: Sequence[float]) -> Sequence[float] | Array:
    """A repeated field as a list or an array, whichever is quicker for its length."""
    return repeated[:] if len(repeated) <= _SMALL else np.array(repeated)


def read_value(message: pb.Value, space: Space | None, field: str) -> Any:
    """The gymnasium value, or batch, in a message; None if it is empty. The space gives flat arrays their shape.

    Only as much is unpacked as the space has room for, so a deep or wide message costs no more than a fitting one.
    """
    kind = message.WhichOneof("kind")
    if kind == "array":
        numbers = message.array.values
        shape = getattr(space, "shape", (0,))
        if len(shape) == 1 and len(numbers) <= _SMALL:
            return numbers[:]
        values = np.asarray(read_numbers(numbers))
        return values.reshape(shape) if len(shape) != 1 and values.size == math.prod(shape) else values
    if kind == "discrete":
        return message.discrete
    if kind == "tensor":
        return read_tensor(message.tensor, field)
    if kind is None:
        return None
    if kind == "tuple" and isinstance(space, Tuple) and len(message.tuple.items) == len(space.items):
        parts = enumerate(zip(message.tuple.items, space.items, strict=True))
        return tuple(read_value(part, item, f"{field}[{i}]") for i, (part, item) in parts)
    if kind == "dict" and isinstance(space, Dict):
        entries = message.dict.entries
        known = {name: entry for name, entry in space.entries.items() if name in entries}
        others = dict.fromkeys(sorted(islice(entries, _SMALL)))  # only their names, for a message about a missing one
        return others | {name: read_value(entries[name], entry, f"{field}.{name}") for name, entry in known.items()}
    count = len(message.tuple.items if kind == "tuple" else message.dict.entries)
    raise InvalidInput(f"{field} is a {kind} of {count} parts, but the policy takes {brief(str(space))}")


def read_column(messages: list[pb.Value], space: Space) -> Any:
    """The batch that single values make. Raises `ValueError` unless all are written in the same way."""
    (kind,) = {message.WhichOneof("kind") for message in messages}
    if isinstance(space, Tuple) and {len(message.tuple.items) for message in messages} == {len(space.items)}:
        items = enumerate(space.items)
        return tuple(read_column([message.tuple.items[i] for message in messages], item) for i, item in items)
    if isinstance(space, Dict) and kind == "dict":
        dicts = [message.dict.entries for message in messages]
        if all(name in entries for name in space.entries for entries in dicts):
            return {name: read_column([one[name] for one in dicts], entry) for name, entry in space.entries.items()}
    if isinstance(space, Tuple | Dict):
        raise ValueError("a value does not have the parts of its space")
    if kind == "discrete":
        return np.array([message.discrete for message in messages])
    if kind == "array":
        rows = np.array([read_numbers(message.array.values) for message in messages])
        return rows.reshape(len(messages), *space.shape)
    return np.stack([read_tensor(message.tensor, "tensor") for message in messages], casting="no")


def count_rows(message: pb.Value, space: Space) -> int:
    """The length that a batch's longest leaf claims, without unpacking any."""
    if isinstance(space, Tuple):
        return max(map(count_rows, message.tuple.items, space.items), default=0)
    if isinstance(space, Dict):
        entries = message.dict.entries
        return max(
            (count_rows(entries[name], part) for name, part in space.entries.items() if name in entries), default=0
        )
    shape = message.tensor.shape
    return shape[0] if shape else len(message.array.values)


def _typed(space: Space, value: Any) -> Iterator[Array]:
    return (np.asarray(part, leaf.dtype) for part, (_, leaf) in zip(flatten(space, value), leaves(space), strict=True))


def encode_info(info: PolicyInfo) -> pb.PolicyInfo:
    message = pb.PolicyInfo(
        name=info.name,
        version=info.version,
        algorithm=info.algorithm,
        observation_space=encode_space(info.observation_space),
        action_space=encode_space(info.action_space),
        needs_mask=info.needs_mask,
        action_names=info.action_names,
        observation_names=info.observation_names,
        categories=[pb.Categories(column=column, texts=texts) for column, texts in info.categories.items()],
        # A caller cannot tell the two apart, so the protocol has one name for both.
        output="logits" if info.output == "inverse_gap" else info.output,
        epsilon=info.epsilon,
        sample=info.sample,
        score=_encode_score(info.score) if info.score else None,
        example_mask=info.example.mask,
    )
    if env := info.env:
        kwargs = json.dumps(env.public_kwargs)
        message.env.CopyFrom(pb.Environment(id=env.id, kwargs_json=kwargs, max_episode_steps=env.max_episode_steps))
        if env.seating:
            message.env.seating.CopyFrom(pb.Seating(**env.seating.without_code().model_dump()))
    for tensor in info.state:
        message.state.tensors.add(name=tensor.name, shape=tensor.shape, dtype=DATA_TYPES[np.dtype(tensor.dtype)])
    space = info.observation_space
    write_value(message.example_observation, space, _typed(space, info.example.observation))
    return message


def _encode_score(score: Score) -> pb.Score:
    message = pb.Score(mean_return=score.mean_return, episodes=score.episodes)
    if score.interval:
        message.low, message.high = score.interval
    return message


def _decode_score(score: pb.Score) -> Score:
    interval = (score.low, score.high) if score.HasField("low") else None
    return Score(mean_return=score.mean_return, episodes=score.episodes, interval=interval)


def _decode_env(env: pb.Environment) -> EnvSpec:
    seating = Seating(
        agents=tuple(env.seating.agents), others=tuple(env.seating.others), self_play=env.seating.self_play
    )
    return EnvSpec(
        id=env.id,
        kwargs=json.loads(env.kwargs_json),
        max_episode_steps=env.max_episode_steps,
        seating=seating if env.HasField("seating") else None,
    )


def decode_info(message: pb.PolicyInfo) -> PolicyInfo:
    space = decode_space(message.observation_space)
    example = plain(space, unflatten(space, _typed(space, read_value(message.example_observation, space, "example"))))
    return PolicyInfo.model_validate(
        {
            "name": message.name,
            "version": message.version,
            "algorithm": message.algorithm,
            "env": _decode_env(message.env) if message.HasField("env") else None,
            "observation_space": space,
            "action_space": decode_space(message.action_space),
            "needs_mask": message.needs_mask,
            "action_names": tuple(message.action_names),
            "observation_names": tuple(message.observation_names),
            "categories": {entry.column: tuple(entry.texts) for entry in message.categories},
            "output": message.output,
            "epsilon": message.epsilon if message.HasField("epsilon") else None,
            "sample": message.sample,
            "score": _decode_score(message.score) if message.HasField("score") else None,
            "state": [
                StateTensor(name=tensor.name, shape=tuple(tensor.shape), dtype=DTYPES[tensor.dtype].name)
                for tensor in message.state.tensors
            ],
            "example": Example(observation=example, mask=list(message.example_mask) or None),
        }
    )
