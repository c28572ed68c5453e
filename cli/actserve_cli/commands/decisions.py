"""`actserve decisions NAME`: what a policy answered, and what another version would have."""

import contextlib
import dataclasses
import io
import json as jsonlib
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated

from cyclopts import Parameter
from pydantic_core import to_json

from actserve_cli.extras import needs
from actserve_cli.log_options import TIME, Since
from actserve_cli.options import DEFAULT_MODELS, FLAG_ONLY, Json, Models
from actserve_cli.tables import number, print_fields, print_table
from actserve_cli.terminal import err, out, show_logs
from actserve_policy.errors import BrokenBundle, InvalidInput, NotFound
from actserve_policy.signature import same_spaces
from actserve_policy.store import Store, parse_reference

with needs("client"):
    import pyarrow as pa
    import pyarrow.csv

    from actserve_cli.decision_rows import DecisionRows, Record
    from actserve_evaluation.traffic.differences import Differences, summarise_replay
    from actserve_evaluation.traffic.listing import list_decisions
    from actserve_evaluation.traffic.replay import Replay
    from actserve_policy.decisions.imports import names_of
    from actserve_policy.decisions.reading import DecisionLog
    from actserve_policy.decisions.selecting import Selection

_TABLE_ROWS = 50
_EXAMPLES = 10


def decisions(
    policy: Annotated[str, Parameter(help="NAME, or NAME@VERSION for the decisions of that version alone.")],
    /,
    *,
    decisions: Annotated[str, FLAG_ONLY, Parameter(help="The folder or bucket that serve --decisions writes.")],
    models: Models = DEFAULT_MODELS,
    episode: Annotated[str | None, FLAG_ONLY, Parameter(help="Only the episode with this id.")] = None,
    key: Annotated[str | None, FLAG_ONLY, Parameter(help="Only the calls with this episode key.")] = None,
    since: Since = None,
    until: Annotated[datetime | None, TIME, Parameter(help="Only before this time, in the same forms.")] = None,
    limit: Annotated[
        int | None,
        FLAG_ONLY,
        Parameter(
            help=f"Only so many, the newest. Default: {_TABLE_ROWS} in a table, and otherwise all."
            f" With --replay, how many of the differences are listed. Default: {_EXAMPLES}."
        ),
    ] = None,
    replay: Annotated[
        str | None,
        FLAG_ONLY,
        Parameter(metavar="VERSION", help="Say how often, and where, this version would have acted differently."),
    ] = None,
    json: Json = False,
    csv: Annotated[bool, Parameter(help="Print CSV. With --replay, of every decision that differs.")] = False,
) -> int:
    """List logged decisions with their probabilities, values and rewards, or replay them on another version."""
    show_logs()
    if json and csv:
        raise InvalidInput("give --json or --csv, not both")
    name, version = parse_reference(policy)
    log = DecisionLog(decisions, name)
    store = Store(models)
    selection = Selection(episode=episode, key=key, version=version, since=since, until=until, newest=limit)
    with needs("client"):
        if replay is not None:
            replayed = Replay(log, store, _version(name, replay))
            info = replayed.policy.info
            rows = DecisionRows(info.observation_space, info.action_space, info.observation_names, info.action_names)
            # Evaluations are no traffic, unless one of their episodes is asked for.
            selection = dataclasses.replace(selection, newest=None, evaluation=episode is not None)
            if csv:
                changed = (table.filter(table["differs"]) for table in replayed.tables(selection))
                _print_decisions(changed, rows, json, csv)
                for reason, count in replayed.skipped.items():
                    err.print(f"warning: {count:,} decisions were not replayed: {reason}")
            else:
                summary, examples = summarise_replay(replayed, selection, limit or _EXAMPLES)
                _print_replay(summary, [record for table in examples for record in rows.records(table)], rows, json)
                if not (summary.decisions or summary.skipped):
                    err.print(f"no decision of {policy} matches, and those of evaluations are not replayed")
            return 0
        newest_only = not (limit or json or csv or episode)
        rows = _rows(log, store, version)
        selection = dataclasses.replace(selection, newest=_TABLE_ROWS) if newest_only else selection
        count = _print_decisions(list_decisions(log, store, selection), rows, json, csv)
    if not count:
        err.print(f"no decision of {policy} matches")
    elif newest_only and count == _TABLE_ROWS:
        err.print(f"these are the newest {_TABLE_ROWS}; --limit, --until and --episode show others")
    return 0


def _version(name: str, text: str) -> int:
    other, version = parse_reference(text if "@" in text else f"{name}@{text}")
    if other != name or version is None:
        raise InvalidInput(f"--replay takes a version of {name}, such as 2")
    return version


def _rows(log: DecisionLog, store: Store, version: int | None) -> DecisionRows:
    """Formats rows with the names of `version`, or else of the version that answered last, or else of the imports."""
    spaces = log.spaces
    with contextlib.suppress(NotFound, BrokenBundle):
        found = store.manifest(log.name, version or log.newest(["version"])[0]["version"][-1].as_py())
        if same_spaces((found.observation_space, found.action_space), spaces):
            return DecisionRows(
                found.observation_space, found.action_space, found.observation_names, found.action_names
            )
    names = names_of(log)
    return DecisionRows(*spaces, names.get("observation_names", ()), names.get("action_names", ()))


def _print_decisions(tables: Iterable[pa.Table], rows: DecisionRows, json: bool, csv: bool) -> int:
    """Returns the number of decisions printed."""
    count = 0
    lines = list[dict[str, str]]()
    for table in filter(len, tables):
        if csv:
            text = io.BytesIO()
            options = pyarrow.csv.WriteOptions(include_header=not count)
            pyarrow.csv.write_csv(rows.spreadsheet(table), text, options)
            print(text.getvalue().decode(), end="")
        elif json:
            print(b"\n".join([to_json(record, ensure_ascii=True) for record in rows.records(table)]).decode())
        else:
            lines += map(rows.table_row, rows.records(table))
        count += len(table)
    if lines:
        print_table(lines)
    return count


def _print_replay(summary: Differences, examples: list[Record], rows: DecisionRows, json: bool) -> None:
    if json:
        print(jsonlib.dumps(dataclasses.asdict(summary) | {"first_differences": examples}))
        return
    fields = {"decisions": f"{summary.replayed} acts differently in {_share(summary.different, summary.decisions)}"}
    if summary.episodes:
        fields["episodes"] = f"at least once in {_share(summary.different_episodes, summary.episodes)}"
    if len(summary.by_version) > 1:
        fields |= {f"of version {v}": _share(own.different, own.decisions) for v, own in summary.by_version.items()}
    if summary.largest_distance is not None:
        fields["distance"] = (
            f"{number(summary.mean_distance)} on average, and {number(summary.largest_distance)} at most"
        )
    if summary.changes:
        pairs = ((rows.action(c["action"]), rows.action(c["replayed_action"]), c["decisions"]) for c in summary.changes)
        fields["changes"] = ", ".join(f"{old} to {new} ({count:,})" for old, new, count in pairs)
    if summary.observations:
        commonest = (
            f"{rows.observation(place['observation'])} ({place['different']:,})" for place in summary.observations
        )
        fields["most often at"] = ", ".join(commonest)
    if summary.skipped:
        fields["not replayed"] = "; ".join(f"{count:,}: {reason}" for reason, count in summary.skipped.items())
    print_fields(fields)
    if examples:
        out.print()
        print_table(list(map(rows.table_row, examples)))


def _share(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,}" + (f" ({100 * part / whole:.3g}%)" if whole else "")
