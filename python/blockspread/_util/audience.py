"""Shows progress bars, if there is a person to show them to."""

import sys
from collections.abc import Iterator
from typing import Any

from .signals import scope


def is_watched() -> bool:
    """True in a notebook and on a terminal, and false where the output goes to a file or a pipe."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@scope
def progress_bar(is_wanted: bool, **options: Any) -> Iterator[Any]:
    """Yields a tqdm bar with these options, or None. tqdm is imported only to show a bar."""
    if not is_wanted or not is_watched():
        yield None
        return
    from tqdm import tqdm

    with tqdm(dynamic_ncols=True, **options) as bar:
        yield bar
