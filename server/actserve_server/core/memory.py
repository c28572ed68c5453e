"""A worker's memory budget. It covers requests (raw, decompressed and parsed), the work on them, and unsent replies."""

from actserve_server.core.statuses import Refusal, Status, TooLarge
from actserve_server.settings import MIB

CALL_BYTES = 2**14
"""What an open call takes before any of its data: its task, its frames, and its stream in the ASGI server."""
TINY_BYTES = 256
"""A message of up to this size is covered by `CALL_BYTES`, in all its forms."""
_SMALL_CALL_BYTES = 2 * CALL_BYTES
_REPLY_BYTES = 1024  # a reply's place in the ASGI server's queues
_ROOM_FACTOR = 256
_RESERVED_SHARE = 8


class Memory:
    """Use it only on the event loop.

    A call must leave room for 256 more of its size, but at most an eighth of the budget. So when calls of one size
    fill the budget, smaller ones still get through.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.held = 0
        self.reserve = budget // _RESERVED_SHARE
        memory = self

        class Unsent(bytes):
            __slots__ = ()

            def __del__(self) -> None:
                size = len(self) + _REPLY_BYTES
                memory.held -= size

        self._unsent = Unsent

    def until_sent(self, reply: bytes) -> bytes:
        """A copy of the reply, which counts against the budget until it is freed.

        ASGI's `send` returns once a reply is queued. The server then keeps it until the caller has read it, or left.
        """
        self.held += len(reply) + _REPLY_BYTES
        return self._unsent(reply)

    def exhausted(self) -> Refusal:
        message = f"the server is overloaded, and calls hold {self.held // MIB} MiB of its memory: try again shortly"
        return Refusal(Status.RESOURCE_EXHAUSTED, message)


class Hold:
    """One call's part of the budget. Whoever makes it must `release` it."""

    __slots__ = ("memory", "size")

    def __init__(self, memory: Memory, size: int) -> None:
        self.memory = memory
        self.size = size
        memory.held += size

    def add(self, more: int) -> None:
        """Refuses the call if there is no room. A small call is checked only once, when it arrives."""
        if self.size + more > _SMALL_CALL_BYTES:
            self.check(more)
        self.size += more
        self.memory.held += more

    def check(self, more: int) -> None:
        memory = self.memory
        size = self.size + more
        if memory.held + more + min(_ROOM_FACTOR * size, memory.reserve) <= memory.budget:
            return
        if size + memory.reserve <= memory.budget:
            raise memory.exhausted()
        raise TooLarge(  # clients know "larger than max" from gRPC's own servers
            f"the memory that this call needs is larger than max ({size // MIB} vs."
            f" {(memory.budget - memory.reserve) // MIB} MiB): send less at once, or raise --max-memory-mib"
        )

    def release(self, keep: int = 0) -> None:
        self.memory.held -= self.size - keep
        self.size = keep

    def split(self) -> "Hold":
        """Moves all but the call's own share to a new hold, for work that may outlast the call."""
        moved = self.size - CALL_BYTES
        self.release(keep=CALL_BYTES)
        return Hold(self.memory, moved)
