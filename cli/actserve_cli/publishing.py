"""What `train`, `sweep` and `import` do once they have published a version."""

import shlex

from actserve_cli.options import DEFAULT_MODELS
from actserve_cli.terminal import out, printable
from actserve_policy.store import Store


def announce(store: Store, name: str, version: int, *, promote: bool, env: str | None) -> int:
    """Says where the version is, then promotes it or prints the command that would. Returns the exit status.

    `env` is the environment as the user named it.
    """
    live = store.releases(name).current()[1].live == version
    out.print(
        printable(f"published {name}@{version} to {store.folder(name, version)}") + ("; it is live" if live else "")
    )
    if live:
        return 0
    if promote:
        from actserve_cli.commands.release import promote_version

        return promote_version(store, name, version, env=env)
    command = ["actserve", "promote", f"{name}@{version}"]
    command += [] if store.root == DEFAULT_MODELS else ["--models", str(store.root)]
    command += ["--env", env] if env and ":" in env else []
    out.print(printable(f"to make it live: {shlex.join(command)}"))
    return 0
