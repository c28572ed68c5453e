"""Calling the Open Inference Protocol."""

from actserve.v1 import open_inference_pb2 as pb
from tests.commands import ROOT

PEERS = ROOT / ".tools" / "peers" / "bin" / "python"
"""A Python with tritonclient and kserve."""


def call(channel, method, **fields):
    request = getattr(pb, f"{method}Request")(**fields)
    reply = getattr(pb, f"{method}Response")
    send = channel.unary_unary(f"/inference.GRPCInferenceService/{method}")
    return reply.FromString(send(request.SerializeToString(), timeout=60))
