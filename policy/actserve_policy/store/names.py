"""Policy names and version numbers."""

import re

from actserve_policy.errors import InvalidInput, brief

NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,62}")
NUMBER = "[1-9][0-9]{0,8}"


def check_name(name: str) -> str:
    """A name becomes a path, a metric label and part of a page, so only harmless ones pass."""
    if not NAME.fullmatch(name):
        raise InvalidInput(
            f"{brief(name)} is not a policy name: use up to 63 of a-z, 0-9, _ and -, starting with a letter or digit"
        )
    return name


def parse_reference(reference: str) -> tuple[str, int | None]:
    """`NAME` or `NAME@VERSION`."""
    name, at, version = reference.partition("@")
    if at and not re.fullmatch(NUMBER, version):
        raise InvalidInput(f"{brief(reference)} has no version after its @: versions count from 1")
    return check_name(name), int(version) if at else None


def names_among(entries: dict[str, str]) -> list[str]:
    """The folders in a store's own listing that can be policies, sorted."""
    return sorted(entry[:-1] for entry in entries if entry[-1] == "/" and NAME.fullmatch(entry[:-1]))


def numbers_among(entries: dict[str, str], before: str = "", after: str = "") -> list[int]:
    """The N of each entry of the form {before}N{after}, ascending."""
    pattern = re.compile(f"{re.escape(before)}({NUMBER}){re.escape(after)}")
    return sorted(int(match[1]) for match in map(pattern.fullmatch, entries) if match)
