"""TensorBoard logs."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter


class ScalarLog:
    """Writes on the caller's thread, so that a full disk is an error there and a killed run loses nothing."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._writer = RecordWriter((folder / f"events.out.tfevents.{time.time_ns()}").open("xb"))
        self._write(Event(file_version="brain.Event:2"))
        # Tells TensorBoard to drop what a killed run logged after its last checkpoint.
        self._write(Event(step=first_step + 1, session_log=SessionLog(status=SessionLog.START)))
        self._writer.flush()

    def add(self, step: int, scalars: Mapping[str, float | None]) -> None:
        self.add_all([(step, scalars)])

    def add_all(self, points: Iterable[tuple[int, Mapping[str, float | None]]]) -> None:
        for step, scalars in points:
            event = Event(step=step)
            for tag, value in scalars.items():
                if value is not None:
                    event.summary.value.add(tag=tag, simple_value=value)
            self._write(event)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        self._writer.write(event.SerializeToString())
