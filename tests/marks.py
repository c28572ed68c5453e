import pytest


def slow(*values):
    """A case for `parametrize` that only `make test-slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_but(cases, *quick):
    """The cases for `parametrize`. `make test` runs the quick ones, and `make test-slow` the others."""
    assert set(quick) <= set(cases)
    return [case if case in quick else slow(case) for case in cases]
