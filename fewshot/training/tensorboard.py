"""TensorBoard events, one small file for each checkpoint.

A file is named after its step and written with that checkpoint, so a resumed run logs no step twice and no file is
uploaded twice.
"""

import io
import json
import time
from collections.abc import Callable, Mapping
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import summary_v2 as hparams
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from fewshot.storage import Location

BEST_VALIDATION = "accuracy/best_validation"


class EventWriter:
    def __init__(self, directory: Location) -> None:
        self.directory = directory
        self._events: list[Event] = []

    def add_summary(self, summary: Summary, step: int = 0) -> None:
        self._events.append(Event(wall_time=time.time(), step=step, summary=summary))

    def add_scalars(self, step: int, values: Mapping[str, float]) -> None:
        self.add_summary(
            Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]), step
        )

    def add_image(self, tag: str, step: int, png: bytes) -> None:
        self.add_summary(Summary(value=[Summary.Value(tag=tag, image=Summary.Image(encoded_image_string=png))]), step)

    def add_config(self, config: Mapping[str, Any], name: str) -> None:
        # An indented block keeps Markdown from interpreting a user's text.
        self.add_summary(
            text_pb("settings", "\n".join("    " + line for line in json.dumps(config, indent=2).splitlines()))
        )
        values = {
            key: value if isinstance(value, int | float | str) else json.dumps(value) for key, value in config.items()
        }
        self.add_summary(hparams.hparams_pb(values, trial_id=name))

    def detach_writer(self, suffix: str) -> Callable[[], None]:
        """Remove the buffered events, and return a function that writes them to the file named by `suffix`."""
        events, self._events = self._events, []

        def write_events() -> None:
            content = io.BytesIO()
            records = RecordWriter(content)
            for event in [Event(wall_time=events[0].wall_time, file_version="brain.Event:2"), *events]:
                records.write(event.SerializeToString())
            (self.directory / f"events.out.tfevents.{suffix}").write_bytes(content.getvalue())

        return write_events
