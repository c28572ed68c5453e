"""What a policy's logged rewards mean. `decisions/episodes.py` applies these rules for every reader of the log."""

from typing import Literal, Self, TypeAlias

from pydantic import Field

from actserve_policy.description import Record
from actserve_policy.durations import duration_text

FORMAT = 1
LONGEST_WINDOW = 366 * 86_400

Combine: TypeAlias = Literal["first", "last", "sum"]


class RewardRules(Record):
    window: float | None = Field(default=None, gt=0, le=LONGEST_WINDOW)
    """Seconds after its decision within which a reward counts. No episode counts before they have passed."""
    missing: float | None = Field(default=None, allow_inf_nan=False)
    """What a step with no reward earned. Without it, that reward was lost."""
    combine: Combine | None = None
    """What a step with several rewards earned. Without it the first counts, but others must be rare."""
    one_step: bool = False
    """Whether each decision is a whole episode."""

    def with_sparse_rewards(self, sparse: bool = True) -> Self:
        """A step with no reward earned 0, unless the rules give it another value."""
        return self.model_copy(update={"missing": 0.0}) if sparse and self.missing is None else self

    def __str__(self) -> str:
        """As the options of `actserve rewards`."""
        options = [
            "--one-step" if self.one_step else "",
            f"--missing {self.missing:.15g}" if self.missing is not None else "",
            f"--combine {self.combine}" if self.combine else "",
            f"--window {duration_text(self.window)}" if self.window else "",
        ]
        return " ".join(filter(None, options))
