import gc
import logging
import os
import tempfile

import pytest


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # xdist's workers inherit it
        cache = tempfile.TemporaryDirectory()
        config.add_cleanup(cache.cleanup)
        os.environ["XDG_CACHE_HOME"] = cache.name
    gc.set_threshold(20_000)  # as the command does: with torch imported, a full collection takes most of a second


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True)
def _loggers_restored(monkeypatch):
    """A command that runs in this process takes the logs for itself, and later tests would not see them."""
    for package in "policy", "evaluation", "trainer", "client":
        logger = logging.getLogger(f"actserve_{package}")
        monkeypatch.setattr(logger, "handlers", [])
        monkeypatch.setattr(logger, "propagate", True)
