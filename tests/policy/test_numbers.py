"""Seeds as readers of the decision log give them."""

from decimal import Decimal

import numpy as np
import pytest

from actserve_policy.errors import InvalidInput
from actserve_policy.numbers import counter, counters

LARGEST = 2**64 - 1


def test_a_whole_decimal_is_a_seed_to_its_last_digit():
    assert counter(Decimal(LARGEST), "seed") == LARGEST
    assert counters(np.array([Decimal(LARGEST), Decimal(0)]), 2, "seeds").tolist() == [LARGEST, 0]


@pytest.mark.parametrize("text", ["0.5", "-1", "NaN", "Infinity", str(LARGEST + 1)])
def test_any_other_decimal_is_refused(text):
    with pytest.raises(InvalidInput, match="a whole number"):
        counter(Decimal(text), "seed")
