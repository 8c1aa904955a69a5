"""Refuse a job that would not fit in memory, before anything is allocated."""

import psutil
from tqdm import tqdm

from gramian.errors import TooLargeError

_ALWAYS_FITS = 1 << 24


def free_memory() -> int:
    """Bytes that can be allocated without swapping."""
    return int(psutil.virtual_memory().available)


def size_text(size: float) -> str:
    """A byte count in decimal units, such as '3.20 GB'."""
    text = tqdm.format_sizeof(size, suffix="B")
    number = text.rstrip("kMGTPEZYB")
    return f"{number} {text[len(number) :]}"


def require_memory(size: float, what: str, way_out: str) -> None:
    """Raise `TooLargeError` unless `size` bytes are free. `what` opens the message and `way_out` ends it."""
    if size > _ALWAYS_FITS and size > (free := free_memory()):
        raise TooLargeError(
            f"{what} needs {size_text(size)} of memory, and {size_text(free)} is free. {way_out}"
        )
