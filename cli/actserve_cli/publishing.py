"""What `train`, `sweep` and `import` do once they have published a version."""

import shlex
from pathlib import Path
from typing import Any

from actserve_cli.commands.release import pass_gate
from actserve_cli.gate_terms import GateTerms
from actserve_cli.options import DEFAULT_MODELS
from actserve_cli.results import release_fields
from actserve_cli.terminal import out, printable
from actserve_policy.store import Store


def announce(store: Store, name: str, version: int, fields: dict[str, Any], *, promote: bool, terms: GateTerms) -> int:
    """Prints where the version is, then promotes it or prints the command that would. Returns the exit status.

    `fields` collects the command's JSON result. `terms` holds the environment as the user named it.
    """
    fields |= version_fields(store, name, version)
    live = fields["live"] == version
    out.print(
        printable(f"published {name}@{version} to {store.folder(name, version)}") + ("; it is live" if live else "")
    )
    if live:
        return 0
    if promote:
        return pass_gate(store, name, version, terms, fields)
    env = terms.env
    command = ["actserve", "promote", f"{name}@{version}"]
    command += [] if store.root == Path(DEFAULT_MODELS) else ["--models", str(store.root)]
    command += ["--env", env] if env and ":" in env else []
    command += ["--others", *terms.others] if terms.others else []
    command += ["--concurrency", str(terms.concurrency)] if terms.concurrency else []
    if env or not fields["live"]:
        out.print(printable(f"to make it live: {shlex.join(command)}"))
    else:
        out.print("it has no environment to be compared in: give promote --env ENV or --returns FILE, or skip the gate")
        out.print(printable(f"to make it live: {shlex.join(command)} --force"))
    return 0


def version_fields(store: Store, name: str, version: int) -> dict[str, Any]:
    score = store.manifest(name, version).score
    return {
        "policy": name,
        "version": version,
        "digest": store.bundles(name).digest(version),
        "location": str(store.folder(name, version)),
        "score": score and score.model_dump(),
    } | release_fields(store.current(name))
