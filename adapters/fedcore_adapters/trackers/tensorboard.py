"""Scalars for TensorBoard, in one event file for the whole run."""

import io
from os import PathLike
from typing import Any

from fedcore.events import RunStarted
from fedcore_adapters.trackers.resumable_file import ResumableFile, place
from fedcore_adapters.trackers.tracker import (
    TrackedRound,
    check_label,
    plain_name,
    require,
    run_key,
)


class TensorBoard(ResumableFile):
    """Writes a run's curves as TensorBoard scalars.

    If recovery goes back on completed rounds, restart a TensorBoard that is open.

    Args:
        logdir: Each run gets a folder of its own in here.
        run_name: What the name of that folder begins with.
    """

    def __init__(
        self, logdir: str | PathLike[str] = "tensorboard", *, run_name: str | None = None
    ) -> None:
        require("The TensorBoard tracker", "tensorboard")
        check_label("run_name", run_name)
        super().__init__()
        self.logdir = place("logdir", logdir, folder=True)
        self._prefix = "" if run_name is None else plain_name(run_name) + "-"

    def _begin(self, first: RunStarted) -> None:
        folder = self.logdir / (self._prefix + run_key(first))
        head = _framed(wall_time=first.time, file_version="brain.Event:2")
        self._rewind(folder / f"events.out.tfevents.{int(first.time)}.fedcore", head)

    def _record(self, point: TrackedRound) -> bytes:
        values = [{"tag": name, "simple_value": value} for name, value in point.values.items()]
        return _framed(wall_time=point.time, step=point.round, summary={"value": values})


def _framed(**fields: Any) -> bytes:
    """TensorBoard's own writers begin a new file for each start, and stamp it with the clock."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    buffer = io.BytesIO()
    RecordWriter(buffer).write(Event(**fields).SerializeToString(deterministic=True))
    return buffer.getvalue()
