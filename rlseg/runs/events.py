"""Writes and truncates TensorBoard event files.

Python opens them, because TensorFlow cannot write to a non-ASCII path on Windows.
"""

import contextlib
import os
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.tensorflow_stub import errors
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import PyRecordReader_New
from tensorboard.summary.writer.record_writer import RecordWriter

_FRAME_BYTES = 16  # the header and checksums of each record


class EventWriter:
    """Appends summaries to a new event file in `directory`."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.path = directory / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._append([Event(wall_time=time.time(), file_version="brain.Event:2")])

    def write(self, step: int, summaries: list[Summary]) -> None:
        self._append(
            [Event(wall_time=time.time(), step=step, summary=summary) for summary in summaries]
        )

    def _append(self, events: list[Event]) -> None:
        with self.path.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())


def truncate_events(directory: Path, step: int) -> None:
    """Removes the events after `step`, in place, which Windows allows while TensorBoard reads."""
    for path in directory.glob("events.out.tfevents.*"):
        reader = PyRecordReader_New(str(path))
        end_offset = 0
        # TensorBoard stops at a damaged record too, so the data after it needs no truncation.
        with contextlib.suppress(errors.OutOfRangeError, errors.DataLossError):
            reader.GetNext()
            while Event.FromString(reader.record()).step <= step:
                end_offset += len(reader.record()) + _FRAME_BYTES
                reader.GetNext()
            os.truncate(path, end_offset)
