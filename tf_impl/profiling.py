"""TensorFlow's profiler, with its record converted to Chrome's trace format (microseconds)."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tensorflow as tf

from twinrun.shared.files import write_json


@contextmanager
def profiled(trace: Path) -> Iterator[None]:
    from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

    with tempfile.TemporaryDirectory() as folder:
        with tf.profiler.experimental.Profile(folder):
            yield
        space = XSpace.FromString(next(Path(folder).rglob("*.xplane.pb")).read_bytes())
    events = []
    for process, plane in enumerate(space.planes):
        where = {"pid": process}
        events.append(where | {"ph": "M", "name": "process_name", "args": {"name": plane.name}})
        for thread, line in enumerate(plane.lines):
            where = {"pid": process, "tid": thread}
            events.append(where | {"ph": "M", "name": "thread_name", "args": {"name": line.name}})
            for event in line.events:
                name = plane.event_metadata[event.metadata_id].name
                start = line.timestamp_ns / 1000 + event.offset_ps * 1e-6
                duration = event.duration_ps * 1e-6
                events.append(where | {"ph": "X", "name": name, "ts": start, "dur": duration})
    write_json(trace, {"traceEvents": events})
