"""What a log holds, as its readers see it and as its files have it."""

import io
from collections import Counter

import pyarrow.parquet as pq

from actserve_policy.decisions.keys import KINDS
from actserve_policy.decisions.reading import DecisionLog


class Killed(BaseException):
    pass


def _kill():
    raise Killed


def interrupted(log, countdown, event=_kill):
    """The same log, which meets the event once: at that count of the moments before and after each change."""
    log = DecisionLog(log.blobs.location, log.name)

    def tick():
        nonlocal countdown
        countdown -= 1
        if countdown == -1:
            event()

    def create(key, data, original=log.blobs.create):
        tick()
        created = original(key, data)
        tick()
        return created

    def delete(*keys, original=log.blobs.delete):
        for key in keys[:1]:
            original(key)
            tick()
        original(*keys)

    log.blobs.create = create
    log.blobs.delete = delete
    return log


def counted(kind, table):
    return Counter((kind, row["episode_id"], row["step"]) for row in table.select(["episode_id", "step"]).to_pylist())


def rows_read(log):
    log = DecisionLog(log.blobs.location, log.name)
    tables = ((kind, table) for kind in KINDS for table in log.batches(kind, ["episode_id", "step"]))
    return sum((counted(*pair) for pair in tables), Counter())


def _files(log):
    for key in log.blobs.walk(f"{log.name}/"):
        if key.endswith(".parquet"):
            data = io.BytesIO(log.blobs.get(f"{log.name}/{key}", 2**30))
            yield key.partition("/")[0], pq.read_table(data, read_dictionary=["episode_id", "episode_key"])


def rows_stored(log):
    return sum((counted(*pair) for pair in _files(log)), Counter())


def texts_stored(log):
    """The ids and keys in the files' dictionaries, whether or not a row uses them."""
    columns = (table[name] for _, table in _files(log) for name in table.column_names if name.startswith("episode_"))
    return {text for column in columns for chunk in column.chunks for text in chunk.dictionary.to_pylist()}
