"""`actserve copy` and `actserve prune`."""

from typing import Annotated

from cyclopts import Parameter

from actserve_cli.options import DEFAULT_MODELS, FLAG_ONLY, Json, Models
from actserve_cli.results import release_fields, release_sentence, result
from actserve_cli.tables import counted
from actserve_cli.terminal import out, show_logs
from actserve_policy.errors import NotFound, listed
from actserve_policy.store import Store, copying, pruning


def copy(
    source: Annotated[str, FLAG_ONLY, Parameter(help="A store: a folder, or a bucket such as s3://BUCKET/PREFIX.")],
    target: Annotated[str, FLAG_ONLY, Parameter(help="The store to copy to. Servers may follow it meanwhile.")],
    /,
    *names: Annotated[str, FLAG_ONLY, Parameter(help="The policies to copy. Default: all.")],
    json: Json = False,
) -> int:
    """Copy the versions and releases that a store lacks. Nothing is overwritten, deleted or renumbered."""
    show_logs()
    copied = None
    for copied in copying.copy(Store(source), Store(target), names):
        with result(json) as fields:
            added = f"copied {counted(len(copied.versions), 'version')} and {counted(copied.releases, 'release')}"
            out.print(f"{copied.name}: {added}; {release_sentence(copied.name, copied.current)}")
            fields |= {"policy": copied.name, "versions": copied.versions, "releases": copied.releases}
            fields |= release_fields(copied.current)
    if copied is None:
        raise NotFound(f"{source} has no policies")
    return 0


def prune(
    name: Annotated[str, FLAG_ONLY, Parameter(help="The policy's name.")],
    /,
    *,
    keep: Annotated[int, FLAG_ONLY, Parameter(help="Keep this many newest versions, and this many to roll back to.")],
    models: Models = DEFAULT_MODELS,
    dry_run: Annotated[bool, Parameter(help="Only say what would be deleted.")] = False,
    json: Json = False,
) -> int:
    """Delete old versions. The live one, the canary, and any that was live within the hour always stay."""
    show_logs()
    with result(json) as fields:
        pruned = pruning.prune(Store(models), name, keep, dry_run=dry_run)
        for version, reason in reversed(pruned.kept.items()):
            out.print(f"keeping {name}@{version}: {reason}")
        versions = f": {listed(pruned.deleted[::-1], len(pruned.deleted))}" if pruned.deleted else ""
        out.print(f"{'would delete' if dry_run else 'deleted'} {counted(len(pruned.deleted), 'version')}{versions}")
        fields |= {"policy": name, "deleted": pruned.deleted, "kept": list(pruned.kept), "dry_run": dry_run}
    return 0
