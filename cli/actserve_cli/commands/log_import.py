"""`actserve log import`: history from a file."""

from pathlib import Path
from typing import Annotated, TypeAlias

from cyclopts import Parameter

from actserve_cli.extras import needs
from actserve_cli.options import DEFAULT_MODELS, FLAG_ONLY, Json, Models
from actserve_cli.results import result
from actserve_cli.space_fields import space_fields
from actserve_cli.tables import counted, print_fields
from actserve_cli.terminal import err, out, show_logs

with needs("client"):
    from actserve_evaluation.history import Columns, Imported, import_history

Column: TypeAlias = Annotated[str | None, FLAG_ONLY, Parameter(metavar="COLUMN")]
Several: TypeAlias = Annotated[tuple[str, ...], FLAG_ONLY, Parameter(consume_multiple=True, metavar="COLUMN...")]
GivenSpace: TypeAlias = Annotated[str | None, FLAG_ONLY, Parameter(metavar="SPACE")]


def log_import(
    file: Annotated[Path, Parameter(help="A CSV or Parquet file, or the folder or id of a Minari data set.")],
    /,
    *,
    decisions: Annotated[str, FLAG_ONLY, Parameter(help="The decision log to add to: a folder or a bucket.")],
    name: Annotated[str, FLAG_ONLY, Parameter(help="The policy's name. It need not exist yet.")],
    observation: Annotated[Several, Parameter(help="What was known before the decision: numbers or text.")] = (),
    action: Annotated[Several, Parameter(help="What was chosen.")] = (),
    reward: Annotated[Column, Parameter(help="What the decision earned.")] = None,
    probability: Annotated[
        Column, Parameter(help="The probability that the chosen action had: its propensity.")
    ] = None,
    episode: Annotated[Column, Parameter(help="The episode's id. Default: each row is a whole episode.")] = None,
    key: Annotated[Column, Parameter(help="Who it was for. Episodes of one key count as one sample.")] = None,
    time: Annotated[
        Column, Parameter(help="When it was, in UTC unless it says. Default: now, in the file's order.")
    ] = None,
    terminated: Annotated[Column, Parameter(help="Whether the task ended. Default: a column of that name.")] = None,
    truncated: Annotated[Column, Parameter(help="Whether the episode was cut off. Default: likewise.")] = None,
    category: Annotated[Several, Parameter(help="Columns whose numbers are only labels, such as postcodes.")] = (),
    observation_space: Annotated[
        GivenSpace, Parameter(help='In place of the inferred one, such as "Box(-1, 1, (3,))" or "Discrete(16)".')
    ] = None,
    action_space: Annotated[GivenSpace, Parameter(help="Likewise.")] = None,
    models: Models = DEFAULT_MODELS,
    json: Json = False,
) -> int:
    """Add history from a CSV or Parquet file, or a Minari data set. Rows that the log has are not added again."""
    show_logs()
    columns = Columns(
        observation=observation,
        action=action,
        reward=reward,
        probability=probability,
        episode=episode,
        key=key,
        time=time,
        terminated=terminated,
        truncated=truncated,
        category=category,
    )
    with result(json) as fields, needs("minari"):
        imported = import_history(
            file,
            decisions,
            name,
            columns,
            observation_space=observation_space,
            action_space=action_space,
            models=models,
        )
        out.print(f"{name}: {_outcome(imported)}")
        print_fields(space_fields(imported.layout))
        if not imported.has_rewards:
            err.print("without rewards, these rows can only be imitated")
        elif not imported.has_probabilities:
            err.print("without probabilities, these rows can give no estimate")
        counts = {field: getattr(imported, field) for field in ("rows", "episodes", "added", "erased")}
        fields |= {"policy": name} | counts | imported.layout.model_dump(mode="json")
    return 0


def _outcome(imported: Imported) -> str:
    whole = f"{counted(imported.rows, 'decision')} in {counted(imported.episodes, 'episode')}"
    if imported.added == imported.rows:
        return f"imported {whole}"
    present = imported.rows - imported.added - imported.erased
    reasons = [f"the log already has {present:,}"] if present else []
    reasons += [f"{imported.erased:,} are of erased keys or episodes"] if imported.erased else []
    return f"imported {imported.added:,} of {whole}; {', and '.join(reasons)}"
