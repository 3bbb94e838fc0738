"""A timeline puts each event where its time axis says."""

import pytest

import blockspread as bs
from blockspread._display import timeline_svg
from support import displays

STEP = [
    ("a", "forward", 7, 0.0, 0.2),
    ("a", "send", 7, 0.2, 0.25),
    ("b", "backward", 7, 0.25, 0.6),
    ("a", "optimizer", None, 0.6, 0.8),
]


def boxes(svg):
    return {rect[0].text: rect for rect in displays.parse(svg).iterfind("{*}rect") if len(rect)}


def labels(svg):
    return {text.text: text for text in displays.parse(svg).iterfind("{*}text")}


def middle(rect):
    return float(rect.get("y")) + float(rect.get("height")) / 2


def test_events_lie_in_their_devices_lane_between_the_right_ticks():
    svg = displays.trace(*STEP)._repr_html_()
    drawn, written = boxes(svg), labels(svg)
    for title, device, start, end in [
        ("forward 7: 200 ms", "a", "0", "200 ms"),
        ("optimizer: 200 ms", "a", "600 ms", "800 ms"),
    ]:
        left, width = float(drawn[title].get("x")), float(drawn[title].get("width"))
        ticks = [float(written[tick].get("x")) for tick in (start, end)]
        assert [left, left + width] == pytest.approx(ticks, abs=1.1)
        assert middle(drawn[title]) == pytest.approx(float(written[device].get("y")), abs=5)
    rows = ["forward 7: 200 ms", "send 7: 50 ms", "backward 7: 350 ms"]
    assert middle(drawn[rows[0]]) < middle(drawn[rows[1]]) < middle(drawn[rows[2]])
    assert set(written) >= {"7", "50% busy", "44% busy", "forward", "backward", "copy"}


def test_traces_drawn_together_share_a_scale():
    slow, fast = (displays.trace(("a", "forward", 0, 0, seconds)) for seconds in (3, 1))
    svg = timeline_svg({"Slow": slow, "Fast": fast})
    widths = [float(rect.get("width")) for rect in boxes(svg).values()]
    assert widths[0] / widths[1] == pytest.approx(3, rel=0.01)
    assert set(labels(svg)) >= {"Slow: 3 s", "Fast: 1 s", "1.5 s"}


def test_a_long_trace_makes_a_small_drawing_that_counts_every_event():
    svg = displays.trace(*(("a", "forward", 0, at, at + 1) for at in range(20_000)))._repr_html_()
    assert len(svg) < 100_000
    titles = displays.parse(svg).iterfind(".//{*}title")
    assert sum(int(title.text.split()[0]) for title in titles) == 20_000


def test_nothing_and_an_instant_can_be_drawn():
    assert displays.texts(bs.Trace()._repr_html_()) == ["Nothing was recorded."]
    assert str(bs.Trace()) == "Nothing was recorded."
    assert list(boxes(displays.trace(("a", "forward", 0, 0, 0))._repr_html_())) == [
        "forward 0: 0 µs"
    ]


def test_every_name_is_shown_as_text():
    odd = '<b a="1">&\'{}'.format
    svg = timeline_svg({odd("title"): displays.trace((odd("device"), odd("kind"), None, 0, 1))})
    assert set(labels(svg)) >= {odd("title") + ": 1 s", odd("device"), odd("kind")}


def test_the_text_has_a_letter_for_each_moment_of_computing():
    assert str(displays.trace(*STEP)).splitlines() == [
        f"a        {'F' * 16}{'.' * 32}{'O' * 16}  50% busy",
        f"b        {'.' * 20}{'B' * 28}{'.' * 16}  44% busy",
    ]
