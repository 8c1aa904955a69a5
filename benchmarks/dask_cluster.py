"""A real Dask scheduler and one-thread workers, as separate processes on this machine's loopback interface."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from distributed import Client

_LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
_START_SECONDS = 120


@contextmanager
def loopback_cluster(workers: int, environment: Mapping[str, str] | None = None) -> Iterator[Client]:
    """Yield a client once all workers have joined, and stop every process afterwards."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        card = Path(folder, "scheduler.json")

        def start(*arguments: str) -> psutil.Popen:
            command = [sys.executable, "-m", "dask", *arguments, *_LOOPBACK, "--scheduler-file", str(card)]
            settings = {**os.environ, "DASK_TEMPORARY_DIRECTORY": folder, **(environment or {})}
            process = psutil.Popen(command, env=settings, stderr=subprocess.DEVNULL, cwd=folder)
            stack.callback(_stop, process)
            return process

        scheduler, deadline = start("scheduler", "--port", "0"), time.monotonic() + _START_SECONDS
        for _ in range(workers):
            start("worker", "--nthreads", "1", "--memory-limit", "0")
        while not card.exists():
            if scheduler.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("The Dask scheduler did not start.")
            time.sleep(0.05)
        client = stack.enter_context(Client(scheduler_file=str(card), set_as_default=False))
        client.wait_for_workers(workers, timeout=_START_SECONDS)
        yield client


def _stop(process: psutil.Popen) -> None:
    family = [process]
    with suppress(psutil.NoSuchProcess):
        family += process.children(recursive=True)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
