"""Merging an hour's files into a few, with no lock. Mergers may run at once, and die at any moment.

A merger stores a file of a later generation than its inputs, and only then deletes those. So of all the files that
ever held a source, one of the latest generation is always there. What a dead or a rival merger leaves is a source in
two files, which readers take once and the next merger mends.
"""

import hashlib
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from datetime import timedelta

import numpy as np
import pyarrow as pa

from actserve_policy.decisions.keys import Hour, LogFile
from actserve_policy.decisions.pieces import TEXTS, Piece, Spaces, open_piece, read_footer
from actserve_policy.decisions.reading import DecisionLog, from_microseconds, microseconds
from actserve_policy.decisions.records import encode, metadata_of
from actserve_policy.decisions.sources import Seen, Sources
from actserve_policy.errors import BrokenBundle

# A merged file is read whole, so it ends before it passes any of these.
MOST_ROWS = 2**18
_MOST_BYTES = 2**24
_MOST_SOURCES = 2**15
_TABLES_APART = 128  # a table of a few rows takes many times their memory
_REQUESTS_AT_ONCE = 8
_LONGEST_EPISODE = timedelta(days=1)


@dataclass
class _Output:
    """What will be one merged file."""

    spaces: Spaces
    inputs: list[LogFile] = field(default_factory=list)
    tables: list[pa.Table] = field(default_factory=list)
    sources: dict[str, int] = field(default_factory=dict)
    rows: int = 0
    size: int = 0

    def has_room(self, piece: Piece) -> bool:
        return not self.inputs or (
            self.rows + len(piece.table) <= MOST_ROWS
            and self.size + piece.table.get_total_buffer_size() <= _MOST_BYTES
            and len(self.sources) + len(piece.sources.rows) <= _MOST_SOURCES
        )

    def add(self, piece: Piece) -> None:
        self.inputs.append(piece.file)
        self.tables.append(piece.table)
        self.sources |= piece.sources.rows
        self.rows += len(piece.table)
        self.size += piece.table.get_total_buffer_size()
        if len(self.inputs) % _TABLES_APART == 0:
            self.tables[-_TABLES_APART:] = [_joined(self.tables[-_TABLES_APART:])]
            self.size = sum(table.get_total_buffer_size() for table in self.tables)


class Merger:
    def __init__(self, log: DecisionLog, *, give_way: bool = False) -> None:
        """With `give_way`, it leaves an hour to another merger that turns out to be at work on it."""
        self.log = log
        self._give_way = give_way
        self._gone: set[LogFile] = set()
        self.damaged: dict[LogFile, str] = {}
        """What is wrong with the files that were left as they are."""
        self.replaced = 0
        self.written = 0

    def merge(self, hour: Hour, chosen: Collection[LogFile]) -> None:
        """Replaces the `chosen` files, and any two that share a source. What they hold of erased rows is left out."""
        while True:
            files = [file for file in hour.files() if self.may_be_readable(file)]
            # After the listing: a merger that does not know of an erasure must not replace a file that applies it.
            self.log.erasures.refresh()
            gone = len(self._gone)
            needed, small = self._plan(files, chosen)
            if needed and len(self._gone) == gone:
                self._replace(needed, small)
            if len(self._gone) == gone and not needed:
                break
            if len(self._gone) > gone and self._give_way:
                return
            hour = hour.again(self.log.blobs)
        self.log.blobs.delete(*hour.half_written())

    def may_be_readable(self, file: LogFile) -> bool:
        return file not in self.damaged and file not in self._gone

    def open(self, file: LogFile, columns: Sequence[str] | None = None) -> Piece | None:
        """None if the file is gone or damaged, which is noted."""
        try:
            piece = open_piece(self.log.blobs, file, columns, TEXTS[file.kind])
        except BrokenBundle as error:
            self.damaged[file] = str(error)
            return None
        if piece is None:
            self._gone.add(file)
        return piece

    def _plan(self, files: list[LogFile], chosen: Collection[LogFile]) -> tuple[set[LogFile], set[LogFile]]:
        """The files that must be replaced, and the merged ones that have room for their rows."""
        sources: dict[LogFile, Collection[str]] = {file: [file.name] for file in files if file in chosen}
        small = set()
        for file in files:
            try:
                footer = read_footer(self.log.blobs, file) if file.generation else None
            except BrokenBundle as error:
                self.damaged[file] = str(error)
                sources.pop(file, None)
                continue
            if footer:
                sources[file] = footer.sources.rows
                if footer.rows < MOST_ROWS // 2 and footer.size < _MOST_BYTES // 2:
                    small.add(file)
            elif file.generation:
                self._gone.add(file)
        holders = Counter(name for names in sources.values() for name in names)
        needed = {file for file, names in sources.items() if file in chosen or any(holders[n] > 1 for n in names)}
        return needed, small - needed

    def _replace(self, needed: set[LogFile], small: set[LogFile]) -> None:
        inputs = sorted(needed | small)
        generation = max(file.generation for file in inputs) + 1
        seen = Seen()
        outputs: list[_Output] = []  # several only if the policy's name was made again, with other spaces
        with closing(self.log.each(self.open, inputs, _REQUESTS_AT_ONCE)) as opened:
            for file, whole in opened:
                if file in self._gone:
                    return
                if whole is None:
                    continue
                piece = whole.unseen(seen)
                output = next((output for output in outputs if output.spaces == piece.spaces), None)
                if output and not output.has_room(piece):
                    self._store(output, generation, small)
                    outputs = [other for other in outputs if other is not output]
                    output = None
                if output is None:
                    output = _Output(piece.spaces)
                    outputs.append(output)
                output.add(piece)
        for output in outputs:
            self._store(output, generation, small)

    def _store(self, output: _Output, generation: int, small: set[LogFile]) -> None:
        if len(output.inputs) == 1 and output.inputs[0] in small:
            return
        if output.sources:
            output.tables = [_joined(output.tables)]
            table, sources = self._in_order_and_erased(output.tables.pop(), Sources(output.sources))
            # Two mergers with the same work to do store the same file, and not two.
            made_of = [*(file.name for file in output.inputs), *output.sources, *self.log.erasures.records]
            digest = hashlib.sha256("\n".join(made_of).encode()).hexdigest()[:16]
            merged = max(output.inputs)._replace(writer=digest, sequence=0, generation=generation)
            table = table.replace_schema_metadata(metadata_of(*output.spaces))
            self.log.blobs.create(merged.key, encode(table, sources.packed()))
            self.written += 1
        self.log.blobs.delete(*(file.key for file in output.inputs))
        self.replaced += len(output.inputs)

    def _in_order_and_erased(self, table: pa.Table, sources: Sources) -> tuple[pa.Table, Sources]:
        """Without the erased rows, and with the sources in the order of their times."""
        erasures = self.log.erasures
        erased = erasures.erased(table)
        if erased.any() and (episodes := erasures.unlisted_episodes(table.filter(erased))):
            # An erased key has come again. Its rewards can be told only by these episodes, so they are stored first.
            first = from_microseconds(microseconds(table)[erased].min())
            erasures.add([], episodes, first - _LONGEST_EPISODE)
            erased = erasures.erased(table)
        names = sorted(sources.rows)
        ranks = {name: rank for rank, name in enumerate(names)}
        row_ranks = np.array([ranks[name] for name in sources.rows])[sources.of_each_row()]
        kept = np.flatnonzero(~erased)
        counts = np.bincount(row_ranks[kept], minlength=len(names)).tolist()
        if erased.any() or names != list(sources.rows):
            table = table.take(kept[np.argsort(row_ranks[kept], kind="stable")])
        return table, Sources(dict(zip(names, counts, strict=True)))


def _joined(tables: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="default").combine_chunks()
