"""Bearer tokens, which the server and its callers read in the same way."""

import os
import re
from pathlib import Path

from actserve_policy.errors import InvalidInput

VARIABLE = "ACTSERVE_TOKEN"


def read_tokens(file: Path | None) -> list[str]:
    """A file's tokens, one a line, or else the environment's. An empty source is an error, not an open door."""
    if file is None:
        return [check_token(os.environ[VARIABLE].strip(), VARIABLE)] if VARIABLE in os.environ else []
    try:
        lines = file.read_text("utf-8-sig").strip().splitlines() or [""]
    except (OSError, UnicodeError) as error:
        raise InvalidInput(f"cannot read {file}: {getattr(error, 'strerror', 'it is not UTF-8 text')}") from None
    return [check_token(line.strip(), str(file)) for line in lines if line.strip() or len(lines) == 1]


def check_token(token: str, source: str) -> str:
    if not re.fullmatch(r"[!-~]{1,4096}", token):
        raise InvalidInput(f"{source} holds no usable token: one is 1 to 4096 ASCII characters, with no spaces")
    return token
