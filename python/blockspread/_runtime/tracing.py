"""Records what each device does."""

import collections
import contextvars
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .. import _display
from .._core import TraceDetail
from .._display.views import EventView, OpsView, OpTotal, TraceView
from .._util import arguments
from .._util.signals import scope
from .placed_model import PlacedModel

if TYPE_CHECKING:
    from .._core import _Span, _Traced

# The event kinds that overlap with compute, and each kind's thread id in a saved trace.
_COPIES = {"send": 1, "receive": 2}
_open_traces: contextvars.ContextVar[tuple[tuple["Trace", TraceDetail], ...]] = (
    contextvars.ContextVar("blockspread_traces", default=())
)


@dataclass(frozen=True)
class Event:
    """One piece of a device's work. Times are seconds, on the clock of `time.perf_counter`.

    `kind` is "forward", "backward", "weight gradient" or "optimizer"; in generation, "encode",
    "prefill", "decode" or "search"; or for a copy, "send" or "receive". A prefill's `micro_batch`
    is the chunk's place in its step, and a decode step's is its group of rows.
    """

    device: str
    kind: str
    stage: int | None
    micro_batch: int | None
    start: float
    end: float

    @property
    def label(self) -> str:
        return self.kind if self.micro_batch is None else f"{self.kind} {self.micro_batch}"

    @property
    def is_copy(self) -> bool:
        return self.kind in _COPIES


@dataclass(frozen=True)
class OpEvent:
    """One run of an op, inside an `Event` of the kind `kind`.

    `module` is None for the optimizer's update, and `weight_shape` for all but matmuls. `flops`
    counts matmuls and attention, and `bytes` each operand once. `least_seconds` is the time that
    the slower of the two takes at the device's peak.
    """

    device: str
    name: str
    kind: str
    module: str | None
    micro_batch: int | None
    weight_shape: tuple[int, int] | None
    flops: float
    bytes: float
    least_seconds: float
    start: float
    end: float

    @property
    def label(self) -> str:
        return f"{self.name} {'×'.join(map(str, self.weight_shape or ()))}".strip()


def _total(label: str, runs: Sequence[OpEvent]) -> OpTotal:
    seconds = sum(op.end - op.start for op in runs)
    flops, moved = sum(op.flops for op in runs), sum(op.bytes for op in runs)
    share = sum(op.least_seconds for op in runs) / max(seconds, 1e-9)
    return OpTotal(label, len(runs), seconds, flops, moved, share)


@dataclass
class Trace:
    """The events that `trace` recorded. It prints as a timeline, and a notebook draws it.

    With `ops=True` it also has `ops`, and `peaks`: each device's best FLOP/s and bytes a second.
    """

    events: list[Event] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)
    ops: list[OpEvent] = field(default_factory=list)
    peaks: dict[str, tuple[float, float]] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A trace that was pickled by version 0.1.0 has no ops."""
        vars(self).update(vars(Trace()), **state)

    @property
    def span(self) -> tuple[float, float]:
        """When the first event started, and how long until the last one ended."""
        start = min((event.start for event in self.events), default=0.0)
        return start, max(max((event.end for event in self.events), default=0.0) - start, 1e-9)

    def _computing(self, device: str) -> list[Event]:
        return [e for e in self.events if e.device == device and not e.is_copy]

    @property
    def busy(self) -> dict[str, float]:
        """For each device, the share of the trace's duration that it spent computing."""
        seconds = self.span[1]
        return {
            device: sum(event.end - event.start for event in self._computing(device)) / seconds
            for device in self.devices
        }

    @property
    def by_op(self) -> list[OpTotal]:
        """The time of each op, summed over its runs on all the devices, the longest first."""
        runs = collections.defaultdict(list)
        for op in self.ops:
            runs[op.label].append(op)
        return sorted((_total(*entry) for entry in runs.items()), key=lambda op: -op.seconds)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a trace that Perfetto and chrome://tracing open."""
        origin = self.span[0]
        records: list[dict[str, object]] = [
            {"ph": "M", "name": "process_name", "pid": index, "args": {"name": device}}
            for index, device in enumerate(self.devices)
        ]
        records += [
            {
                "ph": "X",
                "name": event.label,
                "cat": event.kind,
                "pid": self.devices.index(event.device),
                "tid": _COPIES.get(event.kind, 0),
                "ts": (event.start - origin) * 1e6,
                "dur": (event.end - event.start) * 1e6,
                "args": {"stage": event.stage, "micro_batch": event.micro_batch},
            }
            for event in self.events
        ]
        records += [
            {
                "ph": "X",
                "name": op.label,
                "cat": "op",
                "pid": self.devices.index(op.device),
                "tid": 0,
                "ts": (op.start - origin) * 1e6,
                "dur": (op.end - op.start) * 1e6,
                "args": {"module": op.module, "flops": op.flops, "bytes": op.bytes},
            }
            for op in self.ops
        ]
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": records}, file)

    def __str__(self) -> str:
        timeline = _display.trace_text(view_of(self))
        return f"{timeline}\n\n{_display.ops_text(_ops_view(self))}" if self.ops else timeline

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """IPython's plain text, which a notebook stores beside the drawing."""
        printer.text(str(self))

    def _repr_html_(self) -> str:
        table = _display.ops_html(_ops_view(self)) if self.ops else ""
        return _display.timeline_svg({"": view_of(self)}) + table


def view_of(trace: Trace) -> TraceView:
    events = [
        EventView(e.device, e.kind, e.label, e.micro_batch, e.is_copy, e.start, e.end)
        for e in trace.events
    ]
    return TraceView(events, trace.devices, trace.span, trace.busy)


def _ops_view(trace: Trace) -> OpsView:
    totals, duration = trace.by_op, trace.span[1]
    idle = {device: (1 - share) * duration for device, share in trace.busy.items()}
    seconds = duration * len(trace.devices)
    between = seconds - sum(idle.values()) - sum(op.seconds for op in totals)
    return OpsView(totals, seconds, max(between, 0), idle, trace.peaks)


@scope
def trace(*, ops: bool = False) -> Iterator[Trace]:
    """Records the steps and the generation that this thread runs inside the block.

    With `ops`, it also times each op of a native model, and prints each op's share of the time
    and of the devices' peak. A GPU then gets its ops one at a time, and so runs more slowly.

    >>> with bs.trace() as t:
    ...     model.forward_backward(**batch)
    >>> t.busy
    {'cpu:0': 0.89, 'cpu:1': 0.87}
    """
    recording = Trace()
    wanted = TraceDetail.OPS if arguments.flag("ops", ops) else TraceDetail.PASSES
    token = _open_traces.set((*_open_traces.get(), (recording, wanted)))
    try:
        yield recording
    finally:
        _open_traces.reset(token)


def is_tracing() -> bool:
    return bool(_open_traces.get())


def detail(placed: PlacedModel) -> TraceDetail:
    """What the core is to record of the call that follows."""
    most = max((wanted for _, wanted in _open_traces.get()), default=TraceDetail.NOTHING)
    if most == TraceDetail.OPS:
        _ = placed.peaks  # measured now, so that it takes no time between the traced calls
    return most


def record_call(placed: PlacedModel, traced: "_Traced") -> None:
    """Adds what the core recorded to every open trace."""
    passes, op_spans = traced
    record([str(name) for name in placed.names], passes)
    ops = []
    for device, name, _, kind, module, part, shape, flops, moved, start, end in op_spans:
        peak_flops, bandwidth = placed.peaks[device]
        work = flops, moved, max(flops / peak_flops, moved / bandwidth)
        number, weight = None if part < 0 else part, shape if all(shape) else None
        ops.append(OpEvent(device, name, kind, module, number, weight, *work, start, end))
    for recording, wanted in _open_traces.get():
        if wanted == TraceDetail.OPS:
            recording.ops += sorted(ops, key=lambda op: op.start)
            recording.peaks |= placed.peaks


def record(devices: Sequence[str], spans: Iterable["_Span"]) -> None:
    """Adds passes and copies to every open trace."""
    events = [
        Event(device, kind, None if stage < 0 else stage, None if part < 0 else part, start, end)
        for device, kind, stage, part, start, end in sorted(spans, key=lambda span: span[4])
    ]
    for recording, _ in _open_traces.get():
        recording.events += events
        recording.devices += [device for device in devices if device not in recording.devices]
