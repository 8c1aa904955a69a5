"""Refuse a job that would not fit in memory, before anything is allocated."""

from rich.filesize import decimal

from gramian.errors import TooLargeError
from gramian.runtime.limits import free_memory as free_memory

_ALWAYS_FITS = 1 << 24


def require_memory(size: float, what: str, way_out: str) -> None:
    """Raise `TooLargeError` unless `size` bytes are free. `what` opens the message and `way_out` ends it."""
    if size > _ALWAYS_FITS and size > (free := free_memory()):
        needed, left = (decimal(int(amount), precision=2) for amount in (size, free))
        raise TooLargeError(f"{what} needs {needed} of memory, and {left} is free. {way_out}")
