"""TensorFlow's profiler, with its record converted to Chrome's trace format (microseconds)."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tensorflow as tf

from twinrun.shared.files import write_json


@contextmanager
def profiled(trace: Path) -> Iterator[None]:
    from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

    with tempfile.TemporaryDirectory() as folder:
        with tf.profiler.experimental.Profile(folder):
            yield
        space = XSpace.FromString(next(Path(folder).rglob("*.xplane.pb")).read_bytes())
    write_json(trace, {"traceEvents": list(_events(space))})


def _events(space: Any) -> Iterator[dict[str, Any]]:
    for process, plane in enumerate(space.planes):
        yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": plane.name}}
        for thread, line in enumerate(plane.lines):
            where = {"pid": process, "tid": thread}
            yield where | {"ph": "M", "name": "thread_name", "args": {"name": line.name}}
            for event in line.events:
                yield where | {
                    "ph": "X",
                    "name": plane.event_metadata[event.metadata_id].name,
                    "ts": line.timestamp_ns / 1000 + event.offset_ps * 1e-6,
                    "dur": event.duration_ps * 1e-6,
                }
