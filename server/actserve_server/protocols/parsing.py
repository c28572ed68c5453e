"""Parses a protobuf request, after working out from its fields how much memory that will take.

Real requests are large through a few packed arrays. One of millions of empty messages would take 25 times its size in
memory to parse, and hold the event loop for seconds.
"""

from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

from actserve_policy.errors import InvalidInput
from actserve_server.core.memory import TINY_BYTES, Hold

MAX_FIELDS = 50_000
# Up to this size, assume the worst case. Above it, that would overstate a call's time, and fewer calls would be merged.
_UNCOUNTED_BYTES = 2**12
# Up to this size, stop counting after a few fields and assume the worst case, which is quicker.
_UNLIMITED_BYTES = 2**18
_FEW_FIELDS = 64
_WORST_GROWTH = 40
_FIELD_BYTES = 160
# Bytes of memory for each byte on the wire. A one-byte varint becomes eight bytes, in each of several copies.
_VARINT_GROWTH = 32
_GROWTH = {
    FieldDescriptor.TYPE_BYTES: 1,
    FieldDescriptor.TYPE_STRING: 4,
    FieldDescriptor.TYPE_DOUBLE: 6,
    FieldDescriptor.TYPE_FLOAT: 12,
}
_VARINT = 0
_LENGTH = 2
_FIXED_SIZES = {1: 8, 5: 4}

M = TypeVar("M", bound=Message)


def parse(kind: type[M], data: bytes, hold: Hold) -> M:
    if len(data) > TINY_BYTES:
        hold.add(_memory_for(kind, data))
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidInput(f"the request is no {kind.__name__}, or is nested over 100 messages deep") from None


def _memory_for(kind: type[Message], data: bytes) -> int:
    size = None
    if len(data) > _UNLIMITED_BYTES:
        size = parsed_size(kind.DESCRIPTOR, data, MAX_FIELDS)
        if size is None:
            raise InvalidInput(f"the request has over {MAX_FIELDS} fields: send numbers packed, as a tensor")
    elif len(data) > _UNCOUNTED_BYTES:
        size = parsed_size(kind.DESCRIPTOR, data, _FEW_FIELDS)
    return size or _WORST_GROWTH * len(data)


def parsed_size(descriptor: Any, data: bytes, most_fields: int) -> int | None:
    """In bytes, or None if there are more fields. Malformed bytes are left for the parser to refuse."""
    fields = 0
    total = 0
    spans = [(descriptor, 0, len(data))]
    for message, at, end in spans:
        while at < min(end, len(data)):
            if (fields := fields + 1) > most_fields:
                return None
            tag, at = _varint(data, at)
            if tag & 7 == _LENGTH:
                size, at = _varint(data, at)
                field = message.fields_by_number.get(tag >> 3 & (2**29 - 1))
                if field and field.message_type:
                    spans.append((field.message_type, at, at + size))
                else:
                    total += min(size, len(data) - at) * (_GROWTH.get(field.type, _VARINT_GROWTH) if field else 1)
                at += size
            elif tag & 7 == _VARINT:
                at = _varint(data, at)[1]
            else:
                at += _FIXED_SIZES.get(tag & 7, 0)
    return total + fields * _FIELD_BYTES


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for i, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * i
        if byte < 128:
            return value, at + i + 1
    return 0, len(data)
