"""Progress on standard error, for work that turns out to be long."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

_QUIET_SECONDS = 1.5
_shown: ContextVar[bool | None] = ContextVar("gramian_progress", default=None)


class _Bar(tqdm):
    monitor_interval = 0  # tqdm would otherwise leave a thread running


_Bar.set_lock(threading.RLock())  # tqdm's own lock would fix multiprocessing's start method


@contextmanager
def show_progress(shown: bool = True) -> Iterator[None]:
    """Turn progress bars on or off within the block. By default they show when standard error is a terminal."""
    token = _shown.set(shown)
    try:
        yield
    finally:
        _shown.reset(token)


@contextmanager
def progress(label: str, total: float | None) -> Iterator[Callable[[float], object]]:
    """Yield `advance(amount)`, which any thread may call. Work nested in the block shows no bar of its own."""
    terminal = sys.stderr is not None and sys.stderr.isatty()
    shown = _shown.get()
    if not (terminal if shown is None else shown):
        yield lambda amount: None
        return
    layout = "{l_bar}{bar}| {elapsed}<{remaining}" if total else "{desc}: {n_fmt} in {elapsed}"
    interval = 0.2 if terminal else 5.0
    bar = _Bar(
        desc=label, total=total, delay=_QUIET_SECONDS, mininterval=interval, leave=False, bar_format=layout
    )
    with bar, show_progress(False):
        yield bar.update
