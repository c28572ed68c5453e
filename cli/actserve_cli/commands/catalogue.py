"""`actserve list` and `actserve show`: what a store or a server holds."""

import json as jsonlib
from typing import Annotated, Any

from cyclopts import Parameter

from actserve_cli.connection import NO_CONNECTION, Connection
from actserve_cli.example_request import example_request, grpcurl_command
from actserve_cli.extras import needs
from actserve_cli.options import FLAG_ONLY, Json
from actserve_cli.sources import Local, PolicyOverview, StoreSource, open_source
from actserve_cli.space_fields import space_fields
from actserve_cli.tables import number, print_fields, print_table
from actserve_cli.terminal import err, one_line, out, show_logs
from actserve_policy.description import Score, Seating
from actserve_policy.errors import ActserveError, NotFound, listed
from actserve_policy.store import parse_reference
from actserve_policy.store.releases import Canary, Release


def list_policies(*, models: Local = None, connection: Connection = NO_CONNECTION, json: Json = False) -> int:
    """List the policies of a store, by default ./models, or of a server."""
    show_logs()
    overviews = []
    status = 0
    with needs("client"), open_source(models, connection) as source:
        for name in source.names():
            try:
                overviews.append(source.overview(name, None))
            except ActserveError as error:
                err.print(one_line(f"error: {error}"))
                status = 1
    if json:
        for overview in overviews:
            print(jsonlib.dumps(_record(overview)))
    elif overviews:
        print_table([{"name": overview.info.name} | _fields(overview) for overview in overviews])
    elif not status:
        err.print(one_line(f"{source.place} has no policies"))
    return status


def show(
    policy: Annotated[str, Parameter(help="NAME or NAME@VERSION.")],
    /,
    *,
    models: Local = None,
    connection: Connection = NO_CONNECTION,
    example: Annotated[bool, Parameter(help="Print a grpcurl call that works; with --json, its request.")] = False,
    decisions: Annotated[
        str | None,
        FLAG_ONLY,
        Parameter(help="Describe what was imported into this decision log, in place of a version."),
    ] = None,
    json: Json = False,
) -> int:
    """Describe one policy of a store, by default ./models, or of a server."""
    show_logs()
    name, version = parse_reference(policy)
    if decisions:
        return _show_imports(name, decisions, json)
    with needs("client"), open_source(models, connection) as source:
        overview = source.overview(name, version)
    info = overview.info
    if example:
        request = jsonlib.dumps(example_request(info, version))
        print(request if json else grpcurl_command(request, connection))
        return 0
    releases = source.store.releases(name).entries() if isinstance(source, StoreSource) else []
    if json:
        print(jsonlib.dumps(_record(overview) | {"releases": [entry.model_dump(mode="json") for entry in releases]}))
        return 0
    print_fields(
        {"policy": f"{info.name}@{info.version}"}
        | _fields(overview)
        | ({"step limit": str(info.env.max_episode_steps)} if info.env else {})
        | ({"env kwargs": jsonlib.dumps(info.env.kwargs)} if info.env and info.env.kwargs else {})
        | (_seating_fields(info.env.seating) if info.env and info.env.seating else {})
        | space_fields(info)
        | {
            "mask": "needed" if info.needs_mask else "not needed",
            "output": info.output + ("" if info.epsilon is None else f", sampled with epsilon {info.epsilon:g}"),
        }
        | ({"calls": "sample, since an opponent could exploit greedy play"} if info.sample else {})
        | ({"state": f"needed: {listed(info.state)}"} if info.state else {})
    )
    if releases:
        out.print()
        print_table([_release_row(release) for release in releases])
    return 0


def _seating_fields(seating: Seating) -> dict[str, str]:
    agents = "each side, by self-play" if seating.self_play else listed(seating.agents) if seating.agents else "all"
    return {"agents": agents} | ({"others": listed(seating.others)} if seating.others else {})


def _show_imports(name: str, decisions: str, json: bool) -> int:
    with needs("client"):
        from actserve_policy.decisions.imports import imports_of
        from actserve_policy.decisions.reading import DecisionLog

    imports = imports_of(DecisionLog(decisions, name))
    if not imports:
        raise NotFound(f"nothing was imported into {decisions} under the name {name}")
    layout = imports[-1].layout
    if json:
        files = [record.model_dump(mode="json", include={"file", "digest", "time", "rows"}) for record in imports]
        print(jsonlib.dumps({"name": name} | layout.model_dump(mode="json") | {"imports": files}))
        return 0
    print_fields({"policy": name} | space_fields(layout))
    out.print()
    print_table([{"when (UTC)": f"{i.time:%Y-%m-%d %H:%M:%S}", "rows": f"{i.rows:,}", "file": i.file} for i in imports])
    return 0


def _record(overview: PolicyOverview) -> dict[str, Any]:
    canary = overview.canary and overview.canary.model_dump()
    return overview.info.model_dump(mode="json") | {
        "live": overview.live,
        "versions": overview.versions,
        "canary": canary,
    }


def _fields(overview: PolicyOverview) -> dict[str, str]:
    info = overview.info
    return {
        "live": str(overview.live or "-"),
        "canary": _trial(overview.canary),
        "versions": listed(overview.versions[::-1], 6),
        "algorithm": info.algorithm,
        "env": info.env.id if info.env else "-",
        "score": _score(info.score) if info.score else "-",
    }


def _score(score: Score) -> str:
    source = "estimated from" if score.interval else "over"
    return f"{number(score.mean_return)} {source} {score.episodes:,} episodes"


def _trial(canary: Canary | None) -> str:
    return f"{canary.version} at {canary.percent:g}%" if canary else "-"


def _release_row(release: Release) -> dict[str, str]:
    evidence = release.evidence
    notes = ["forced"] if evidence.get("forced") else []
    match evidence.get("comparison"):
        case {"verdict": verdict, "difference": float(difference), "baseline": baseline}:
            notes.append(f"{verdict}, {number(difference, '+')} against {baseline}")
    notes += [str(evidence["reason"])] if "reason" in evidence else []
    return {
        "when (UTC)": f"{release.created:%Y-%m-%d %H:%M:%S}" if release.created else "-",
        "change": release.change,
        "live": str(release.live),
        "canary": _trial(release.canary),
        "evidence": "; ".join(notes) or "-",
    }
