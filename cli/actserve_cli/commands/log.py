"""`actserve log`, with `merge` and `erase`."""

from typing import Annotated, TypeAlias

from cyclopts import App, Parameter

from actserve_cli.extras import needs
from actserve_cli.options import FLAG_ONLY, Json
from actserve_cli.results import result
from actserve_cli.tables import counted
from actserve_cli.terminal import err, error_line, out, show_logs
from actserve_policy.errors import InvalidInput

with needs("server"):
    from actserve_policy.decisions import tidying
    from actserve_policy.decisions.reading import DecisionLog

Name: TypeAlias = Annotated[str, FLAG_ONLY, Parameter(help="The policy's name.")]
Location: TypeAlias = Annotated[str, FLAG_ONLY, Parameter(help="The folder or bucket that serve --decisions writes.")]

app = App(name="log", help="Import history into a decision log, merge its files, or erase from it.")
app.command(
    "actserve_cli.commands.log_import:log_import",
    name="import",
    help="Add history from a CSV or Parquet file, or a Minari data set.",
)


@app.command
def merge(name: Name, /, *, decisions: Location, json: Json = False) -> int:
    """Merge each hour's files into a few, now. Servers may write, and others read, meanwhile."""
    show_logs()
    log = DecisionLog(decisions, name)
    log.check_exists()
    with result(json) as fields:
        tidied = tidying.merge_log(log)
        merged = f"merged {counted(tidied.replaced, 'file')} into {tidied.written:,}"
        out.print(f"{name}: {merged if tidied.replaced else 'nothing to merge'}")
        fields |= {"policy": name, "replaced": tidied.replaced, "written": tidied.written}
    return _status(tidied.problems)


@app.command
def erase(
    name: Name,
    /,
    *,
    decisions: Location,
    key: Annotated[
        list[str] | None, FLAG_ONLY, Parameter(help="Every call with this episode key, and all of its episodes.")
    ] = None,
    episode: Annotated[list[str] | None, FLAG_ONLY, Parameter(help="The episode with this id.")] = None,
    json: Json = False,
) -> int:
    """Remove decisions and rewards for good, and also those that arrive later. Either option can be repeated."""
    show_logs()
    if not key and not episode:
        raise InvalidInput("say what to erase, with --key KEY or --episode ID")
    with result(json) as fields:
        erased = tidying.erase(DecisionLog(decisions, name), keys=key or (), episodes=episode or ())
        rows = f"{counted(erased.decisions, 'decision')} and {counted(erased.rewards, 'reward')}"
        found = f"erased {rows} of {counted(erased.episodes, 'episode')}"
        outcome = found if erased.decisions or erased.rewards else "no row matches"
        out.print(f"{name}: {outcome}; any that arrive later are erased too")
        fields |= {
            "policy": name,
            "episodes": erased.episodes,
            "decisions": erased.decisions,
            "rewards": erased.rewards,
        }
    return _status(erased.problems)


def _status(problems: list[str]) -> int:
    for problem in problems:
        err.print(error_line(problem))
    return 1 if problems else 0
