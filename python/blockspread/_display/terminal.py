"""Plans and traces as plain text."""

import textwrap
from collections.abc import Sequence

from . import wording
from .views import PlanView, TraceView

_COLUMNS = 100
_TIMELINE_COLUMNS = 64


def _wrap(text: str, prefix: str = "") -> list[str]:
    """Wraps text with a hanging indent as wide as `prefix`."""
    return textwrap.wrap(
        text,
        _COLUMNS,
        initial_indent=prefix,
        subsequent_indent=" " * len(prefix),
        break_on_hyphens=False,
    )


def align(rows: Sequence[Sequence[str]]) -> list[str]:
    """Aligns the first column to the left, and the others to the right."""
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in rows]


def _table(plan: PlanView) -> list[str]:
    heading, *rows = wording.figures(plan)
    timed = [[*row, f"{plan.time_share[row[0]]:.0%}"] for row in rows]
    return align([[*heading, "time"], *timed])


def plan_text(plan: PlanView) -> str:
    """The verdict, each device's memory and modules, and the advice, within 100 columns."""
    width = max(map(len, ["device", *plan.modules])) + 2
    modules = [("device", "modules")]
    modules += [(device, wording.modules(plan, device)) for device in plan.modules]
    paragraphs = [
        _wrap(f"{wording.verdict(plan)}. {plan.summary}"),
        _table(plan),
        [line for device, names in modules for line in _wrap(names, device.ljust(width))],
        [line for note in (*wording.notes(plan), *plan.assumptions) for line in _wrap(note)],
        [line for sentence in plan.advice for line in _wrap(sentence, "- ")],
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def trace_text(trace: TraceView) -> str:
    """A line for each device: the initial of what it was computing at each moment, or a dot."""
    origin, seconds = trace.span
    moments = [origin + (at + 0.5) / _TIMELINE_COLUMNS * seconds for at in range(_TIMELINE_COLUMNS)]
    width = max([8, *map(len, trace.devices)]) + 1
    lines = []
    for device, share in trace.busy.items():
        events = [event for event in trace.events if event.device == device and not event.is_copy]
        cells = (
            next((e.kind[0].upper() for e in events if e.start <= moment < e.end), ".")
            for moment in moments
        )
        lines.append(f"{device:<{width}}{''.join(cells)} {share:4.0%} busy")
    return "\n".join(lines) or "Nothing was recorded."
