"""The margin: how much lower a candidate's mean return may be, and still pass."""

import math
from typing import TypeAlias

import numpy as np

from actserve_policy.errors import InvalidInput, brief
from actserve_policy.spaces import Array

Margin: TypeAlias = float | str | None
"""In units of return, or as a share of the baseline's mean, such as "2%". None is the default."""


def check_margin(margin: Margin) -> None:
    if margin is not None:
        _parse(margin)


def margin_in_returns(margin: Margin, baseline: Array) -> float:
    """The margin in units of return, for a baseline with these returns."""
    if margin is None:
        return default_margin(baseline)
    number, is_share = _parse(margin)
    return number / 100 * abs(float(baseline.mean())) if is_share else number


def default_margin(baseline: Array) -> float:
    """2% of the mean or a tenth of the standard deviation, whichever is larger, capped at 5% of the mean absolute
    return.

    With rare rewards such as clicks, a tenth of a deviation can exceed the whole mean. The cap uses absolute returns
    because the mean may be near 0.
    """
    usual = max(0.02 * abs(baseline.mean()), 0.1 * baseline.std(ddof=1))
    return float(min(usual, 0.05 * np.abs(baseline).mean()))


def _parse(margin: float | str) -> tuple[float, bool]:
    text = str(margin).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise InvalidInput(f"margin is {brief(margin)}, but a finite number from 0 is needed, or a share such as 2%")
    return number, text.endswith("%")
