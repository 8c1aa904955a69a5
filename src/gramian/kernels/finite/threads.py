"""Share PyTorch jobs among threads. They do better on a job each than all together on one job after another."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TypeVar

import torch

from gramian.runtime.threads import map_threads, serial_blas, thread_count

Item = TypeVar("Item")
Value = TypeVar("Value")

_LONG = 5e8  # multiply-adds. In shorter jobs, new threads and NumPy's only get in the way of PyTorch's.


def shared_out(
    job: Callable[[Item], Value], items: Sequence[Item], work: Sequence[float], allowed: bool
) -> list[Value]:
    """The job for each item, a thread each if that is `allowed` and there is enough `work` to go round."""
    threads, most = torch.get_num_threads(), max(work, default=0)
    if allowed and sum(work) > 2 * _LONG and 1 < thread_count() <= min(threads, 1.3 * sum(work) / most):
        torch.set_num_threads(1)
        try:
            return map_threads(job, items)
        finally:
            torch.set_num_threads(threads)
    with serial_blas() if most < _LONG else nullcontext():
        return [job(item) for item in items]
