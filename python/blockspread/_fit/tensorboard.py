"""Writes a run's history as TensorBoard's events, under the tags that transformers uses."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .._util.signals import scope


def check_installed() -> None:
    try:
        import tensorboardX  # noqa: F401
    except ImportError as error:
        raise ValueError(
            "report_to='tensorboard' needs tensorboardX: pip install 'blockspread[tensorboard]'"
        ) from error


def _tag(name: str) -> str:
    return f"eval/{name.removeprefix('eval_')}" if name.startswith("eval_") else f"train/{name}"


@scope
def writing(output: Path) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yields a function that logs an entry of the history, in a new folder under `output`/runs."""
    # SummaryWriter writes on a thread, whose failure on a full disk would block the run for good.
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.proto.summary_pb2 import Summary

    places = (output / "runs" / f"run-{number}" for number in itertools.count(1))
    folder = next(place for place in places if not place.exists())
    folder.mkdir(parents=True)
    writer = EventsWriter(str(folder / "events"))

    def write(entry: Mapping[str, Any]) -> None:
        values = [Summary.Value(tag=_tag(k), simple_value=entry[k]) for k in entry if k != "step"]
        summary = Summary(value=values)
        writer.write_event(Event(wall_time=time.time(), step=entry["step"], summary=summary))
        writer.flush()

    try:
        yield write
    finally:
        writer.close()
