"""Reads a user's TOML file, as any editor saves it and within limits."""

import re
import tomllib
from pathlib import Path
from typing import Any

import webencodings

from actserve_policy.errors import InvalidInput

MAX_FILE_BYTES = 2**20
MAX_KEY_PARTS = 16
MAX_DEPTH = 32

_COMMENTS_AND_STRINGS = re.compile(
    r'#.*|"""(?:[^"\\]|\\[\s\S]|"(?!""))*+"{0,5}|"(?:[^"\\\n]|\\.)*+"?'
    r"|'{3}[\s\S]*?(?:'{3,5}|\Z)|'[^'\n]*+'?"
)
_LONG_KEY = re.compile(rf"\.(?:[\w\- \t]*+\.){{{MAX_KEY_PARTS - 1}}}")
_LONG_NUMBER = re.compile(r"(?<![\w.])[0-9]\w{300}")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise InvalidInput(f"{path} is larger than the limit of 1 MiB")
        text = webencodings.decode(data, "utf-8")[0]
        _check_sizes(path, _COMMENTS_AND_STRINGS.sub("", text))
        fields = tomllib.loads(text)
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InvalidInput(f"{path} is not valid TOML: {error}") from None
    if _depth(fields) > MAX_DEPTH:
        raise InvalidInput(f"{path} has tables or lists inside each other past the limit of {MAX_DEPTH} levels")
    if "\N{REPLACEMENT CHARACTER}" in repr(fields):
        raise InvalidInput(f"a value in {path} has letters of an unknown encoding: save the file as UTF-8")
    return fields


def _check_sizes(path: Path, code: str) -> None:
    """Before parsing, whose time grows with the square of a key's parts and of a number's digits."""
    if _LONG_KEY.search(code):
        raise InvalidInput(f"{path} has a dotted key with more than the limit of {MAX_KEY_PARTS} parts")
    if _LONG_NUMBER.search(code):
        raise InvalidInput(f"{path} has a number with more than the limit of 300 digits")


def _depth(fields: dict[str, Any]) -> int:
    depth = 0
    level = list[Any]([fields])
    while level:
        inside = (item for held in level for item in (held.values() if isinstance(held, dict) else held))
        depth += 1
        level = [item for item in inside if isinstance(item, dict | list)]
    return depth
