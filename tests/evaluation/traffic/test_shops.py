"""Verdicts on clicks, sales and refunds. `python -m benchmarks.traffic shops` tries many more canaries."""

import pytest

from tests.shops import NO_RULES, SHOPS, WEEK

CLICKS = SHOPS["clicks at 30%"]


@pytest.mark.parametrize("name", ["clicks at 30%", "clicks at 30%, with each outcome reported", "refunds"])
def test_a_tenth_worse_does_not_pass_and_a_tenth_better_does_with_the_right_rules(name):
    shop = SHOPS[name]
    assert shop.pass_rate(0.9, NO_RULES, canaries=3) == 0
    assert shop.pass_rate(0.9, shop.rules, canaries=3) == 0
    assert shop.pass_rate(1.1, shop.rules, canaries=3) == 1


def test_a_large_constant_hides_no_loss():
    assert SHOPS["10,000 ± 5"].pass_rate(1 - 5 / 10_000, NO_RULES, canaries=20) == 0


@pytest.mark.parametrize("dead_from", [0, WEEK / 2])
def test_nothing_passes_while_no_rewards_come(dead_from):
    assert CLICKS.passes_with_a_dead_feed(dead_from, canaries=5) == 0
