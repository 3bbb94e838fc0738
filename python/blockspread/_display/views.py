"""The plain data that is drawn. `Plan`, `Trace` and `Event` document the fields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class PlanView:
    fits: bool
    summary: str
    advice: Sequence[str]
    assumptions: Sequence[str]
    # By device.
    modules: Mapping[str, Sequence[str]]
    time_share: Mapping[str, float]
    memory: Mapping[str, Mapping[str, int]]
    capacity: Mapping[str, int]
    peak_bytes: Mapping[str, int]
    weight_bytes: Mapping[str, int]
    # For the whole step.
    host_bytes: int
    micro_batches: int | None
    schedule: str | None
    idle_share: float | None
    tensor_parallel: int


@dataclass(frozen=True)
class EventView:
    device: str
    kind: str
    label: str
    micro_batch: int | None
    is_copy: bool
    start: float
    end: float


@dataclass(frozen=True)
class TraceView:
    events: Sequence[EventView]
    devices: Sequence[str]
    span: tuple[float, float]
    busy: Mapping[str, float]


@dataclass(frozen=True)
class OpTotal:
    """All of a trace's runs of one op with one shape of weight, such as "linear 960×576".

    `share_of_peak` is the time that the op's FLOPs or its bytes, whichever take longer, need at
    the devices' peak rates, divided by the time that it took.
    """

    label: str
    calls: int
    seconds: float
    flops: float
    bytes: float
    share_of_peak: float


@dataclass(frozen=True)
class OpsView:
    totals: Sequence[OpTotal]
    # The trace's duration times its devices, and the parts of that outside any op.
    seconds: float
    between: float
    idle: Mapping[str, float]
    peaks: Mapping[str, tuple[float, float]]
