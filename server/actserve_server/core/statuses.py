"""The one map from failures to statuses."""

import logging
from enum import IntEnum

from actserve_policy.errors import BrokenBundle, InvalidInput, NoDecisionLog, NotFound, Unreachable


class Status(IntEnum):
    """How a call ended, on any protocol. The names and numbers are gRPC's."""

    OK = 0
    CANCELLED = 1
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


_MAX_MESSAGE = 600  # gRPC clients drop a status of over 8 kB, and one character can take 12 bytes in it
_STATUSES = {
    InvalidInput: Status.INVALID_ARGUMENT,
    NotFound: Status.NOT_FOUND,
    BrokenBundle: Status.FAILED_PRECONDITION,
    NoDecisionLog: Status.FAILED_PRECONDITION,
    Unreachable: Status.UNAVAILABLE,
}

logger = logging.getLogger(__name__)


class Refusal(Exception):
    """A failure as the caller gets it. With `counted`, it is not added to the metrics (again)."""

    def __init__(self, status: Status, message: str, *, counted: bool = False) -> None:
        self.status = status
        self.message = message[:_MAX_MESSAGE]
        self.counted = counted
        super().__init__(self.status, self.message)


class TooLarge(Refusal):
    """A request that is past a size limit. Unlike an overload, it is not worth retrying."""

    def __init__(self, message: str) -> None:
        super().__init__(Status.RESOURCE_EXHAUSTED, message)


def refusal_for(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return Refusal(status, str(error))
    if isinstance(error, MemoryError):
        logger.error("a call ran out of memory", extra={"problem": str(error)})
        return Refusal(Status.RESOURCE_EXHAUSTED, "the server is out of memory: try again, or send fewer rows at once")
    logger.error("a call failed unexpectedly", exc_info=error)
    return Refusal(Status.INTERNAL, "the server failed unexpectedly; its log has the cause")
