"""What a command that changes a store prints: sentences for a person, or with --json one object for a pipeline."""

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any

from actserve_policy.store.releases import Release


@contextlib.contextmanager
def result(as_json: bool) -> Iterator[dict[str, Any]]:
    """Yields a dict to fill. With --json it is printed at the end, and all other output goes to stderr."""
    fields: dict[str, Any] = {}
    with contextlib.redirect_stdout(sys.stderr) if as_json else contextlib.nullcontext():
        yield fields
    if as_json:
        print(json.dumps(fields))


def release_fields(current: Release | None) -> dict[str, Any]:
    return {"live": current and current.live, "canary": current and current.canary and current.canary.model_dump()}


def release_sentence(name: str, current: Release | None) -> str:
    if current is None:
        return f"no version of {name} is live"
    trial = current.canary
    return f"{name}@{current.live} is live" + (
        f", and {name}@{trial.version} gets {trial.percent:g}% of episodes" if trial else ""
    )
