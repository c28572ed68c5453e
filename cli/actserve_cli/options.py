"""Options that several commands have."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from cyclopts import Parameter, Token

DEFAULT_MODELS = "models"
DEFAULT_ADDRESS = "127.0.0.1:50051"


def _json_object(_: Any, tokens: Sequence[Token]) -> dict[str, Any]:
    try:
        value = json.loads(tokens[0].value)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError('a JSON object is needed, such as {"is_slippery": false}')
    return value


FLAG_ONLY = Parameter(allow_config=False)
"""For an option that a variable meant for another command must not set."""
Models: TypeAlias = Annotated[
    str, Parameter(help="The store: a folder, or a bucket as s3://, gs:// or az://BUCKET/PREFIX.")
]
WorkDir: TypeAlias = Annotated[
    Path | None, Parameter(help="A folder for checkpoints and logs. Default: the store, or ./runs if that is a bucket.")
]
Json: TypeAlias = Annotated[bool, Parameter(help="Print JSON, one object a line, and nothing else on stdout.")]
Concurrency: TypeAlias = Annotated[
    int | None,
    Parameter(
        allow_config=True,
        help="The most instances of the environment that are open at once. Default: chosen by checking it.",
    ),
]
LeaveOut: TypeAlias = Annotated[
    list[str] | None,
    Parameter(
        consume_multiple=True,
        help="Entries of a Dict observation that the policy does without, such as text. A nested one is outer.inner.",
    ),
]
Agents: TypeAlias = Annotated[
    list[str] | None,
    FLAG_ONLY,
    Parameter(
        consume_multiple=True,
        help="With several agents: those that the policy plays, by name or as adversary for adversary_0 and so on.",
    ),
]
Others: TypeAlias = Annotated[
    list[str] | None,
    FLAG_ONLY,
    Parameter(
        consume_multiple=True,
        help="Who plays the rest: random, a rule as FILE.py:NAME, or NAME[@VERSION]. For some agents only, AGENTS=WHO.",
    ),
]
EnvKwargs: TypeAlias = Annotated[
    Any,
    Parameter(
        converter=_json_object,
        n_tokens=1,
        accepts_keys=False,
        metavar="JSON",
        help="Arguments for the environment, as a JSON object.",
    ),
]
