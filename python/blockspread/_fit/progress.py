"""Shows a run's progress on standard error: lines, and a bar on a terminal or in a notebook."""

import collections
import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from .._util.audience import progress_bar
from .._util.signals import scope
from .options import Options

_Item = TypeVar("_Item")
_STREAM_STRIDE = 256
_TEMPORARY = {"leave": False, "delay": 0.5}
_BAR = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}, {remaining} left{postfix}]"


class Progress:
    def __init__(self, options: Options) -> None:
        self._quiet = options.quiet
        self._has_bars = not options.quiet and not options.disable_tqdm
        self._bar: Any = None
        self._total = 0
        # The last updates: their loss, tokens and seconds.
        self._recent: collections.deque[tuple[float, int, float]] = collections.deque(maxlen=20)

    def say(self, line: str) -> None:
        # A closed terminal, or a pipe that Ctrl-C closed, must not prevent the checkpoint.
        with contextlib.suppress(OSError):
            if self._bar is not None:
                self._bar.write(line, file=sys.stderr)
            elif not self._quiet:
                print(line, file=sys.stderr, flush=True)

    @scope
    def training(self, step: int, total: int) -> Iterator[None]:
        self._total, self._first, self._started = total, step, time.monotonic()
        with progress_bar(self._has_bars, total=total, initial=step, bar_format=_BAR) as self._bar:
            try:
                yield
            finally:
                self._bar = None

    def _speed(self) -> str:
        _, tokens, seconds = map(sum, zip(*self._recent, strict=True))
        return f"{tokens / seconds:,.0f} tokens/s"

    def advance(self, loss: float, tokens: int, seconds: float) -> None:
        self._recent.append((loss, tokens, seconds))
        if self._bar is not None:
            mean = sum(loss for loss, _, _ in self._recent) / len(self._recent)
            self._bar.set_postfix_str(f"loss {mean:.4f}, {self._speed()}", refresh=False)
            self._bar.update()

    def show(self, entry: Mapping[str, Any]) -> None:
        """Prints an entry of the history."""
        step = entry["step"]
        parts = [f"{name} {value:.4g}" for name, value in entry.items() if name != "step"]
        if "loss" in entry and self._bar is None and self._recent:
            left = (time.monotonic() - self._started) * (self._total - step) / (step - self._first)
            minutes, seconds = divmod(round(left), 60)
            parts += [self._speed(), f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left"]
        self.say(f"step {step}/{self._total}: {', '.join(parts)}")

    @scope
    def counting(self, total: int, what: str) -> Iterator[Callable[[int], object]]:
        """Shows a temporary bar for side work, such as evaluating, and yields what advances it."""
        with progress_bar(self._has_bars, total=total, desc=what, **_TEMPORARY) as bar:
            yield (lambda count: None) if bar is None else bar.update

    def track(self, items: Sequence[_Item], what: str) -> Iterator[_Item]:
        with self.counting(len(items), what) as advance:
            for item in items:
                yield item
                advance(1)

    def stream(
        self, items: Iterator[_Item], share_read: Callable[[], float | None], name: str
    ) -> Iterator[_Item]:
        """Shows a temporary bar for examples whose number can only be estimated."""
        options = {"desc": f"tokenizing {name}", "unit": " examples", "unit_scale": True}
        with progress_bar(self._has_bars, **options, **_TEMPORARY) as bar:
            for count, item in enumerate(items, 1):
                yield item
                if bar is not None and count % _STREAM_STRIDE == 0:
                    bar.total = (
                        max(count, round(count / share)) if (share := share_read()) else None
                    )
                    bar.update(_STREAM_STRIDE)
