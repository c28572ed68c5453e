"""Counting a large request's fields before it is parsed."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actserve.v1 import policy_pb2 as pb
from actserve_server.protocols.parsing import MAX_FIELDS, parsed_size
from tests.server.seeding import seeded

REQUEST = pb.PredictActionBatchRequest


def has_too_many_fields(descriptor, data, most=MAX_FIELDS):
    return parsed_size(descriptor, data, most) is None


def nested(fields):
    """`observations` and `tuple` are two of them."""
    return REQUEST(observations={"tuple": {"items": [{}] * (fields - 2)}}).SerializeToString()


def states(fields):
    """Each state looks like two more fields, but is only bytes."""
    return REQUEST(states=[b"\x08\x01\x08\x01"] * fields).SerializeToString()


def unknown(fields):
    """Field 15, as a long varint, as 8 bytes and as 4."""
    kinds = b"\x78\xff\xff\x01", b"\x79" + bytes(8), b"\x7d" + bytes(4)
    return b"".join(kinds[i % 3] for i in range(fields))


@pytest.mark.parametrize("request_of", [nested, states, unknown])
def test_the_limit_is_exact(request_of):
    assert not has_too_many_fields(REQUEST.DESCRIPTOR, request_of(MAX_FIELDS))
    assert has_too_many_fields(REQUEST.DESCRIPTOR, request_of(MAX_FIELDS + 1))


def test_a_packed_array_is_one_field():
    request = REQUEST(observations={"array": {"values": range(2 * MAX_FIELDS)}})
    assert not has_too_many_fields(REQUEST.DESCRIPTOR, request.SerializeToString())


@seeded
@given(st.binary(max_size=40))
def test_garbage_in_one_field_hides_none_in_the_next(garbage):
    observations = bytes([0x1A, len(garbage)]) + garbage
    assert has_too_many_fields(REQUEST.DESCRIPTOR, observations + nested(5), most=5)
