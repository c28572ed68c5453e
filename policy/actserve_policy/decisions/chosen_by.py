"""The values of the column `chosen_by`, for a server that has not imported pyarrow too."""

from enum import StrEnum


class ChosenBy(StrEnum):
    """What chose the version that answered. The first step tells it for an episode, as later ones are often pinned."""

    LIVE = "live"
    """There was no canary, or the call had no key to draw with."""
    DRAW = "draw"
    """The canary's draw, whichever side it fell on."""
    VERSION = "version"
    STATE = "state"
    STREAM = "stream"
    IMPORT = "import"
    """No version: the row is from `actserve log import`."""
