"""Where the log's files lie, with times in UTC.

    NAME/KIND/HOUR/TIME-WRITER-SEQUENCE.parquet          as a server wrote it
    NAME/KIND/HOUR/END-mergedGENERATION...-OFFSET.parquet    several of those, merged

END is the hour's last microsecond, so a merged file sorts after all that it replaces, as `Blobs.walk` needs.
"""

import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from itertools import groupby
from typing import Literal, NamedTuple, TypeAlias

from actserve_policy.store.blobs import Blobs
from actserve_policy.store.folder import ASIDE

Kind: TypeAlias = Literal["decisions", "rewards"]
KINDS: tuple[Kind, ...] = "decisions", "rewards"
HOUR = timedelta(hours=1)
MICROSECOND = timedelta(microseconds=1)
ERASURES = "erasures/"
UNFINISHED_ERASURE = "asked-"

_HOUR = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}/")
_FILE = re.compile(
    r"(?P<time>[0-9]{8}T[0-9]{6}\.[0-9]{6}Z)-(?:merged(?P<generation>[0-9]{6}))?(?P<writer>[0-9a-z]+)"
    r"-(?P<number>[0-9]{6}|[1-9][0-9]{6,9})\.parquet"
)


class LogFile(NamedTuple):
    """Files sort by their time."""

    time: datetime
    """After all its rows: when a server made it or, if it is merged, the last of those that it holds.

    A server stores it a moment later or, if the log is down, much later.
    """
    writer: str
    """Different for each process that has ever written. For a merged file, a digest of what went into it."""
    sequence: int
    """Counts one writer's files of this policy and kind, from 0."""
    policy: str
    kind: Kind
    generation: int = 0
    """0 for a server's file. For a merged one, more than that of any file that it replaces."""

    @property
    def hour(self) -> datetime:
        return hour_of(self.time)

    @property
    def name(self) -> str:
        if not self.generation:
            return f"{_timestamp(self.time)}-{self.writer}-{self.sequence:06}.parquet"
        end = self.hour + HOUR - MICROSECOND
        offset = (self.time - self.hour) // MICROSECOND
        return f"{_timestamp(end)}-merged{self.generation:06}{self.writer}-{offset:06}.parquet"

    @property
    def key(self) -> str:
        return f"{self.policy}/{self.kind}/{hour_folder(self.time)}{self.name}"

    @classmethod
    def parse(cls, policy: str, kind: Kind, entry: str) -> "LogFile | None":
        """From an entry of an hour's folder. None if that is not a file of the log."""
        match = _FILE.fullmatch(entry)
        time = match and _time(match["time"])
        if not match or not time:
            return None
        number = int(match["number"])
        if not match["generation"]:
            return cls(time=time, writer=match["writer"], sequence=number, policy=policy, kind=kind)
        return cls(
            time=hour_of(time) + number * MICROSECOND,
            writer=match["writer"],
            sequence=0,
            policy=policy,
            kind=kind,
            generation=int(match["generation"]),
        )


class Hour(NamedTuple):
    """One listing of an hour's folder."""

    policy: str
    kind: Kind
    start: datetime
    entries: list[str]

    @classmethod
    def listed(cls, blobs: Blobs, policy: str, kind: Kind, start: datetime) -> "Hour":
        return cls(policy, kind, start, list(blobs.walk(f"{policy}/{kind}/{hour_folder(start)}")))

    def again(self, blobs: Blobs) -> "Hour":
        return self.listed(blobs, self.policy, self.kind, self.start)

    def files(self) -> list[LogFile]:
        """Oldest first."""
        files = (LogFile.parse(self.policy, self.kind, entry) for entry in self.entries)
        end = self.start + HOUR
        return sorted(file for file in files if file and self.start <= file.time < end)

    def half_written(self) -> list[str]:
        """The keys of files that are being written, or whose writer was killed."""
        folder = f"{self.policy}/{self.kind}/{hour_folder(self.start)}"
        return [folder + entry for entry in self.entries if entry.startswith(ASIDE)]

    def is_merged(self) -> bool:
        """Whether its names alone show that a merger has nothing to do."""
        files = self.files()
        return len(files) <= 1 and all(file.generation for file in files) and not self.half_written()


def hours(blobs: Blobs, policy: str, kind: Kind, since: datetime | None = None) -> Iterator[Hour]:
    """Oldest first, each listed as it is reached. They hold every file from `since` on, and a few earlier ones."""
    after = hour_folder(since) + _timestamp(since) if since else ""
    parts = (key.partition("/") for key in blobs.walk(f"{policy}/{kind}/", after))
    for folder, inside in groupby(parts, key=lambda part: part[0]):
        if start := parse_hour(f"{folder}/"):
            yield Hour(policy, kind, start, [entry for _, _, entry in inside])


def hours_among(entries: Iterable[str]) -> list[datetime]:
    """The starts of the hours that a kind's own listing has folders for, ascending."""
    return sorted(filter(None, map(parse_hour, entries)))


def hour_of(time: datetime) -> datetime:
    return time.astimezone(UTC).replace(minute=0, second=0, microsecond=0)


def hour_folder(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%dT%H}/"


def parse_hour(entry: str) -> datetime | None:
    """When the hour starts. None if the entry is not an hour's folder."""
    return _time(f"{entry[:-1]}:00Z") if _HOUR.fullmatch(entry) else None


def _timestamp(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y%m%dT%H%M%S.%fZ}"


def _time(text: str) -> datetime | None:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        return None
