"""A trace's time by op, as a table for terminals and for notebooks."""

from . import markup
from .terminal import align
from .views import OpsView

# Smaller ops share one row.
_LEAST_SHARE = 0.002


def _rate(amount: float, seconds: float) -> str:
    return f"{amount / seconds / 1e9:.0f}" if amount and seconds else ""


def _table(view: OpsView) -> list[list[str]]:
    digits = 1 if view.seconds >= 0.1 else 3

    def timed(name: str, seconds: float, calls: int | str = "") -> list[str]:
        return [name, str(calls), f"{seconds * 1e3:.{digits}f}", f"{seconds / view.seconds:.1%}"]

    shown = [op for op in view.totals if op.seconds >= _LEAST_SHARE * view.seconds]
    rows = [["op", "calls", "ms", "share", "GFLOP/s", "GB/s", "of peak"]]
    rows += [
        [
            *timed(op.label, op.seconds, op.calls),
            _rate(op.flops, op.seconds),
            _rate(op.bytes, op.seconds),
            f"{op.share_of_peak:.0%}",
        ]
        for op in shown
    ]
    others = view.totals[len(shown) :]
    rest = [timed(f"{device} idle", seconds) for device, seconds in view.idle.items()]
    rest.insert(0, timed("between ops", view.between))
    if others:
        seconds, calls = sum(op.seconds for op in others), sum(op.calls for op in others)
        rest.insert(0, timed(f"{len(others)} smaller", seconds, calls))
    return [*rows, *([*row, "", "", ""] for row in rest)]


def _notes(view: OpsView) -> list[str]:
    return [
        f"The peak of {device} is {flops / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.0f} GB/s."
        for device, (flops, bandwidth) in view.peaks.items()
    ]


def ops_text(view: OpsView) -> str:
    return "\n".join([*(line.rstrip() for line in align(_table(view))), "", *_notes(view)])


def ops_html(view: OpsView) -> str:
    def row(cells: list[str], name: str) -> str:
        sides = ["left", *["right"] * (len(cells) - 1)]
        styles = [f"text-align:{side};padding:1px 8px" for side in sides]
        pairs = zip(cells, styles, strict=True)
        return markup.tag("tr", *(markup.tag(name, cell, style=style) for cell, style in pairs))

    heading, *rows = _table(view)
    table = markup.tag("table", row(heading, "th"), *(row(cells, "td") for cells in rows))
    return markup.container(table, markup.div(markup.QUIET, " ".join(_notes(view))))
