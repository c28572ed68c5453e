"""Whether a policy's callers send masks. One that was learnt under masks cannot be played without them."""

import pyarrow as pa

from actserve_policy.description import Record

_LEAST_CALLS = 100


class MaskUse(Record):
    """Counts of calls, without evaluation traffic."""

    masked: int = 0
    unmasked: int = 0

    def plus(self, decisions: pa.Table) -> "MaskUse":
        masks = decisions["mask"].filter(~decisions["evaluation"].to_numpy())
        return MaskUse(masked=self.masked + len(masks) - masks.null_count, unmasked=self.unmasked + masks.null_count)

    @property
    def needed(self) -> bool | None:
        """Whether a new version may ask for a mask with every call. None while it is too early to tell."""
        if self.unmasked:
            return False
        return True if self.masked >= _LEAST_CALLS else None
