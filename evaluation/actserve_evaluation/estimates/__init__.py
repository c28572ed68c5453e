"""A version's expected return, from a log of what another policy did: off-policy evaluation."""

from actserve_evaluation.estimates.estimating import Estimate, GroupEstimate, estimate
from actserve_evaluation.estimates.support import CannotTell

__all__ = ["CannotTell", "Estimate", "GroupEstimate", "estimate"]
