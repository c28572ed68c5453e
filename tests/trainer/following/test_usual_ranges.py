"""The ranges that the drift metric goes by."""

import numpy as np
import pytest

from actserve_policy.spaces import Box
from actserve_trainer.following.usual_ranges import UsualRanges
from tests.trainer.traffic.played import episodes_of

SPACE = Box.of(-1000, 1000, (2,))


def seen(observations):
    return episodes_of([[(observation, 0, 0.5, 0)] for observation in observations])


@pytest.mark.parametrize("at_once", [1, 70, 3000])
def test_a_field_in_the_wrong_unit_never_widens_its_range_while_the_others_grow(at_once):
    rng = np.random.default_rng(0)
    ranges = UsualRanges(SPACE, {})
    observations = rng.uniform(-1, 1, (3000, 2))
    observations[1000:] *= [12, 2]
    for first in range(0, 3000, at_once):
        ranges.add(seen(observations[first : first + at_once]))
    restarted = UsualRanges(SPACE, ranges.ranges)
    restarted.add(seen(observations[1000:]))
    usual = restarted.ranges["observation"]
    assert (*usual.low, *usual.high) == pytest.approx((-1, -2, 1, 2), abs=0.02)


def test_a_few_episodes_make_no_range():
    ranges = UsualRanges(SPACE, {})
    ranges.add(seen(np.ones((10, 2))))
    assert ranges.ranges == {}
