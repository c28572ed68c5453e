import pytest


def slow_but(cases, *quick):
    """The cases for `parametrize`. `make test` runs the quick ones, and `make test-slow` the others."""
    assert set(quick) <= set(cases)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]
