"""All the keys under a folder, from listings of one folder at a time."""

from collections.abc import Callable, Iterable, Iterator


def walk_by_listing(entries_of: Callable[[str], Iterable[str]], folder: str, after: str) -> Iterator[str]:
    """As `Blobs.walk`. A folder that holds only keys up to `after` is not opened."""
    first, slash, rest = after.partition("/")
    start = first + slash
    for entry in sorted(entry for entry in entries_of(folder) if entry >= start):
        if entry.endswith("/"):
            inside = walk_by_listing(entries_of, folder + entry, rest if entry == start else "")
            yield from (entry + key for key in inside)
        elif entry != after:
            yield entry
