"""The rule behind `--device`."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from actserve_policy.errors import InvalidInput


class Device(NamedTuple):
    kind: Literal["cpu", "cuda"]
    reason: str


def choose_device(asked: str, too_small: str | None, lacking: Callable[[], str | None]) -> Device:
    """`too_small` says why a GPU would not speed this job up, and `lacking()` why none can be used. Either may be None.

    The choice never depends on a timing, so a seed gives the same policy on the same machine.
    """
    if asked == "cpu":
        return Device("cpu", "as asked")
    if asked == "auto" and too_small:
        return Device("cpu", too_small)
    if problem := lacking():
        if asked == "cuda":
            raise InvalidInput(f'`device="cuda"` cannot be used: {problem}. Pass `device="cpu"`, or leave it out')
        return Device("cpu", problem)
    return Device("cuda", "as asked" if asked == "cuda" else "a GPU is present, and the job is large enough for it")
