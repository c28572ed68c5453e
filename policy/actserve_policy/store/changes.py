"""`.changes/`: a short list of the names that were written to last, so that a server need not read them all.

In a bucket, a listing costs 12 times as much as a HEAD request. So each notice is followed by a "bell": an object with
the next key of the series `bell-1`, `bell-2`, ... A server polls for that key, and lists the notices once it exists.
"""

import logging
import re
import secrets
from typing import NamedTuple

from actserve_policy.errors import ActserveError
from actserve_policy.store.blobs import Blobs
from actserve_policy.store.names import NAME, numbers_among

FOLDER = ".changes/"
KEPT = 64
_NOTICE = re.compile(rf"(?P<number>[0-9]{{12}})-[0-9a-f]{{8}}-(?P<name>{NAME.pattern})")
_BELL = "bell-"

logger = logging.getLogger(__name__)


class Changes(NamedTuple):
    notices: dict[str, str]
    """The name that each notice is about, oldest first."""
    bells: list[int]

    @classmethod
    def read(cls, blobs: Blobs) -> "Changes":
        entries = blobs.list(FOLDER)
        notices = {match[0]: match["name"] for match in map(_NOTICE.fullmatch, sorted(entries)) if match}
        return cls(notices, numbers_among(entries, _BELL))

    @property
    def next_bell(self) -> int:
        return max(self.bells, default=0) + 1


def bell_key(number: int) -> str:
    return f"{FOLDER}{_BELL}{number}"


def notify(blobs: Blobs, name: str) -> None:
    """Only a hint: servers also read every name in rotation, so a failure here delays a change and does not lose it."""
    try:
        earlier = Changes.read(blobs)
        notices = list(earlier.notices)
        number = int(notices[-1][:12]) + 1 if notices else 1
        notice = f"{number:012}-{secrets.token_hex(4)}-{name}"
        blobs.create(FOLDER + notice, b"")
        bell = earlier.next_bell
        while blobs.remote and not blobs.create(bell_key(bell), notice.encode()):
            bell += 1
        blobs.delete(*(FOLDER + old for old in notices[:-KEPT]), *map(bell_key, earlier.bells[:-KEPT]))
    except ActserveError as error:
        logger.warning("servers may be slow to notice the change to %s: %s", name, error)
