"""Threads for work that releases the GIL, within the limit that the user set for BLAS."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TypeVar

import scipy.linalg  # noqa: F401  (loads both BLAS libraries before the controller lists them)
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Value = TypeVar("Value")


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


class _SerialBlas:
    """BLAS's thread count is global, so overlapping callers share one limit and the last one lifts it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holders = 0
        self.limit = ExitStack()

    def reset_after_fork(self) -> None:
        self.limit.close()
        self.lock, self.holders = threading.Lock(), 0


_serial = _SerialBlas()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_serial.reset_after_fork)


def thread_count() -> int:
    """How many threads to use: BLAS's present count, so `OMP_NUM_THREADS` and threadpoolctl govern us too."""
    return min((library.num_threads for library in _blas().lib_controllers), default=os.cpu_count() or 1)


@contextmanager
def serial_blas() -> Iterator[None]:
    """Hold BLAS to one thread, and put its count back afterwards."""
    with _serial.lock:
        if _serial.holders == 0:
            _serial.limit.enter_context(_blas().limit(limits=1))
        _serial.holders += 1
    try:
        yield
    finally:
        with _serial.lock:
            _serial.holders -= 1
            if _serial.holders == 0:
                _serial.limit.close()


def map_threads(work: Callable[[Item], Value], items: Sequence[Item]) -> list[Value]:
    """`work` on each item, in order, across `thread_count()` threads that each get a serial BLAS."""
    workers = min(thread_count(), len(items))
    if workers <= 1:
        return [work(item) for item in items]
    with serial_blas():
        pool = ThreadPoolExecutor(workers)
        try:
            return list(pool.map(work, items))
        finally:
            pool.shutdown(cancel_futures=True)
