"""Bearer tokens, which the server and its callers read in the same way."""

import os
import re
from pathlib import Path

import webencodings

from actserve_policy.errors import InvalidInput

VARIABLE = "ACTSERVE_TOKEN"
MAX_FILE_BYTES = 2**20


def read_tokens(file: Path | None) -> list[str]:
    """A file's tokens, one a line, or else the variable's. An empty one is an error, as it would turn tokens off."""
    if file is None:
        return [check_token(os.environ[VARIABLE].strip(), VARIABLE)] if VARIABLE in os.environ else []
    try:
        with file.open("rb") as opened:
            data = opened.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"cannot read {file}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InvalidInput(f"{file} is larger than the limit of 1 MiB")
    text, _ = webencodings.decode(data, "utf-8")
    lines = enumerate(map(str.strip, re.split(r"\r\n?|\n", text)), 1)
    tokens = [check_token(line, f"line {number} of {file}") for number, line in lines if line and line[0] != "#"]
    if not tokens:
        raise InvalidInput(f"{file} holds no token; a line that starts with # is a comment")
    return tokens


def check_token(token: str, source: str) -> str:
    if not re.fullmatch(r"[!-~]{1,4096}", token):
        raise InvalidInput(f"{source} holds no usable token: one is 1 to 4096 ASCII characters, with no spaces")
    return token
