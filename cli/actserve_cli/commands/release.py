"""`actserve promote`, `canary` and `rollback`: each adds one entry to a policy's releases, which servers follow."""

import dataclasses
from typing import Annotated, Any, TypeAlias

from cyclopts import Parameter

from actserve_cli.extras import needs
from actserve_cli.gate_terms import DEFAULT_TERMS, GateTerms
from actserve_cli.options import DEFAULT_MODELS, FLAG_ONLY, Json, Models
from actserve_cli.results import release_fields, release_sentence, result
from actserve_cli.sources import StoreSource
from actserve_cli.terminal import err, out, printable, show_logs, with_flags
from actserve_policy.errors import Incompatible, InvalidInput
from actserve_policy.local import LocalPolicy
from actserve_policy.store import Store, parse_reference

Reason: TypeAlias = Annotated[str | None, Parameter(help="Why, to be recorded with the change.")]
Versioned: TypeAlias = Annotated[str, Parameter(help="NAME@VERSION.")]


def promote(
    policy: Versioned,
    /,
    *,
    models: Models = DEFAULT_MODELS,
    force: Annotated[bool, FLAG_ONLY, Parameter(help="Promote it even if it is worse, or breaks callers.")] = False,
    terms: GateTerms = DEFAULT_TERMS,
    reason: Reason = None,
    json: Json = False,
) -> int:
    """Make a version live, if it is better than the live one or within the margin. Exits with 3 if it is not."""
    show_logs()
    name, version = _versioned(policy)
    with result(json) as fields:
        fields |= {"policy": name, "version": version}
        return pass_gate(Store(models), name, version, terms, fields, force=force, reason=reason)


def pass_gate(
    store: Store,
    name: str,
    version: int,
    terms: GateTerms,
    fields: dict[str, Any],
    *,
    force: bool = False,
    reason: str | None = None,
) -> int:
    """Prints the verdict, and adds it to the `fields` of the command's result. Returns the exit status."""
    policy = f"{name}@{version}"
    refusal = None
    comparison = None
    release = None
    with needs("client"):
        from actserve_cli import verdicts
        from actserve_evaluation import gate
        from actserve_evaluation.returns_file import compare_file

        terms.checked()

        def judge(candidate: LocalPolicy, live: LocalPolicy) -> gate.Evidence:
            if terms.decisions:
                return terms.judge_traffic(candidate, live, store)
            if terms.returns:
                return compare_file(terms.returns, policy, f"{name}@{live.info.version}", terms.margin)
            if not (terms.env or candidate.info.env or live.info.env):
                raise InvalidInput("neither records an environment: give --env, --returns or --decisions")
            return terms.play(candidate, live, StoreSource(store))

        try:
            promotion = gate.promote(store, name, version, judge, force=force, reason=reason)
        except Incompatible as error:
            refusal = with_flags(str(error))
        else:
            comparison = promotion.comparison
            release = promotion.release
            refusal = None if promotion.live else f"{policy} was not promoted; --force overrides the verdict"
    if comparison:
        verdicts.print_comparison(comparison)
    if refusal:
        err.print(printable(refusal))
    else:
        out.print(release_sentence(name, release) if release else f"{policy} is live already")
    fields |= release_fields(release or store.current(name)) | {"changed": bool(release), "refusal": refusal}
    fields["comparison"] = comparison and dataclasses.asdict(comparison)
    return 3 if refusal else 0


def canary(
    policy: Versioned,
    /,
    *,
    percent: Annotated[float, Parameter(help="The share of episodes, up to 100. 0 ends the trial.")],
    models: Models = DEFAULT_MODELS,
    force: Annotated[bool, FLAG_ONLY, Parameter(help="Start it even if it breaks the live version's callers.")] = False,
    reason: Reason = None,
    json: Json = False,
) -> int:
    """Send a share of episodes to a version, by the caller's episode key. It replaces any other canary."""
    show_logs()
    name, version = _versioned(policy)
    store = Store(models)
    evidence = _evidence_of(reason)
    with result(json) as fields:
        if percent and (score := store.manifest(name, version).score):
            evidence["score"] = score.model_dump()
        release = store.canary(name, version, percent, evidence, force=force)
        out.print(release_sentence(name, release))
        if percent:
            err.print("only episodes on a stream, and calls with an episode key, can reach a canary")
        fields |= {"policy": name, "version": version} | release_fields(release) | {"changed": True}
    return 0


def rollback(
    policy: Annotated[str, Parameter(help="NAME@VERSION, which is safe to repeat, or NAME for one step back.")],
    /,
    *,
    models: Models = DEFAULT_MODELS,
    reason: Reason = None,
    json: Json = False,
) -> int:
    """Withdraw a version: end its trial if it is the canary, or else make the one before it live again."""
    show_logs()
    store = Store(models)
    name, version = parse_reference(policy)
    with result(json) as fields:
        release = store.rollback(policy, _evidence_of(reason))
        current = release or store.current(name)
        version = release.evidence["withdrawn"] if release else version
        label = f"{name}@{version}" if version else "the version"
        out.print(f"{label} {'is withdrawn' if release else 'was replaced already'}; {release_sentence(name, current)}")
        fields |= {"policy": name, "version": version} | release_fields(current) | {"changed": bool(release)}
    return 0


def _versioned(policy: str) -> tuple[str, int]:
    name, version = parse_reference(policy)
    if version is None:
        raise InvalidInput(f"a version is needed, as in {name}@2; actserve list shows them")
    return name, version


def _evidence_of(reason: str | None) -> dict[str, Any]:
    return {"reason": reason} if reason else {}
