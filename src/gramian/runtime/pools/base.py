"""What a pool of workers offers, and what each worker does."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from gramian.runtime.progress import show_progress
from gramian.runtime.threads import serial_blas

Work: TypeAlias = Callable[[Any], Any]
Outcome: TypeAlias = tuple[list[Any], float]


class WorkerDied(Exception):
    """The process that ran a batch ended before it answered."""


class NotPortable(Exception):
    """The work or a batch cannot be carried to another process, and must run in this one."""


class Pool(Protocol):
    """Workers that hold one function. `knows_culprit` says that a death fails only the batch that ran."""

    knows_culprit: bool

    def capacity(self) -> int:
        """How many batches should be in flight now."""

    def submit(self, batch: Sequence[Any]) -> Any:
        """Start a batch, and return a future that has `add_done_callback`."""

    def result(self, future: Any) -> Outcome:
        """What `run_batch` gave for a finished future."""

    def close(self) -> None:
        """Abandon what is in flight, and stop what the pool started."""


def run_batch(work: Work, batch: Sequence[Any]) -> Outcome:
    """The value of each item, and the seconds that they took."""
    start = time.perf_counter()
    with serial_blas(), show_progress(False):
        values = [work(item) for item in batch]
    return values, time.perf_counter() - start
