"""`actserve compare A B`: whether A is better than B."""

import dataclasses
import json as jsonlib
from typing import Annotated

from cyclopts import Parameter

from actserve_cli.connection import NO_CONNECTION, Connection
from actserve_cli.extras import needs
from actserve_cli.gate_terms import DEFAULT_TERMS, GateTerms
from actserve_cli.options import DEFAULT_MODELS, Json
from actserve_cli.sources import Local, PolicySource, open_source
from actserve_cli.terminal import show_logs
from actserve_policy.errors import InvalidInput
from actserve_policy.store import Store, parse_reference

with needs("client"):
    from actserve_cli import verdicts
    from actserve_evaluation.baselines import is_baseline
    from actserve_evaluation.comparison import Side
    from actserve_evaluation.gate import Evidence
    from actserve_evaluation.returns_file import compare_file


def compare(
    candidate: Annotated[str, Parameter(help="NAME, NAME@VERSION, random, or a rule as file.py:function.")],
    baseline: Annotated[str, Parameter(help="What the candidate is measured against, in the same forms.")],
    /,
    *,
    models: Local = None,
    connection: Connection = NO_CONNECTION,
    gate: GateTerms = DEFAULT_TERMS,
    json: Json = False,
) -> int:
    """Play two policies on the same seeds, or with --decisions judge a canary by its real traffic.

    In a game with opposed sides, they play each other.
    Exits with 3 unless the first is better, or within the margin.
    """
    show_logs()
    gate.checked()
    comparison: Evidence
    with needs("client"):
        if gate.decisions:
            comparison = gate.judge_traffic(candidate, baseline, Store(models or DEFAULT_MODELS))
        elif gate.returns:
            comparison = compare_file(gate.returns, candidate, baseline, gate.margin)
        else:
            with open_source(models, connection) as source:
                comparison = gate.play(_side(source, candidate), _side(source, baseline), source)
    if json:
        print(jsonlib.dumps(dataclasses.asdict(comparison)))
    else:
        verdicts.print_comparison(comparison)
    return 0 if comparison.passed else 3


def _side(source: PolicySource, text: str) -> Side:
    if text.endswith(".py"):
        raise InvalidInput(f"{text} is a file: name the function that chooses an action, as {text}:NAME")
    return text if is_baseline(text) else source.policy(*parse_reference(text))
