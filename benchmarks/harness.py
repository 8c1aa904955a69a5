"""What every benchmark shares: timing in turns, peers in their own environments, and rows with targets.

A benchmark is a module here with `def run() -> Iterator[Row]`. Peers' scripts are in `peers/`.
"""

import json
import os
import subprocess
import sys
import time
import venv
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PEERS = {
    "nt": ["neural-tangents==0.6.5", "jax==0.4.30", "jaxlib==0.4.30"],
    "nt-finite": [
        "neural-tangents==0.6.5",
        "jax==0.4.23",
        "jaxlib==0.4.23",
        "numpy<2",
        "scipy<1.13",
        "tensorflow==2.15.1",
        "tf2jax==0.3.6",
    ],
    "sparse": ["spams-bin", "sporco", "threadpoolctl"],
}


@dataclass(frozen=True)
class Row:
    """One line of the results table."""

    job: str
    ours: str
    reference: str
    result: str
    target: str
    met: bool | None


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def faster(job: str, ours: float, theirs: float, against: str, times: float) -> Row:
    """Two times in seconds; the target is to be at least `times` as fast as `against`."""
    ratio = theirs / ours
    reference = f"{against}: {_figure(theirs)} s"
    return Row(
        job, f"{_figure(ours)} s", reference, f"{_figure(ratio)}x faster", f">= {times:g}x", ratio >= times
    )


def at_most(job: str, ours: float, theirs: float, against: str, times: float, unit: str = "s") -> Row:
    """Two costs; the target is to cost at most `times` what `against` does."""
    ratio = ours / theirs
    reference = f"{against}: {_figure(theirs)} {unit}"
    return Row(
        job, f"{_figure(ours)} {unit}", reference, f"{_figure(ratio)}x", f"<= {times:.3g}x", ratio <= times
    )


def within(job: str, value: float, limit: float, unit: str = "") -> Row:
    """One quantity, such as memory or an error, with an absolute limit."""
    return Row(
        job, f"{_figure(value)} {unit}".strip(), "", "", f"<= {limit:g} {unit}".strip(), value <= limit
    )


def measured(job: str, value: str) -> Row:
    """A figure with no target."""
    return Row(job, value, "", "", "", None)


def best_times(
    *jobs: Callable[[], object], repeats: int = 3, warm: bool = True, rest: float = 0.0
) -> list[float]:
    """Each job's best time in seconds. Jobs take turns, so that drift in the machine hits all alike.

    `rest` is a pause before each timing, long enough for the previous job's BLAS threads to stop spinning.
    """
    best = [float("inf")] * len(jobs)
    for turn in range(-1 if warm else 0, repeats):
        for index, job in enumerate(jobs):
            time.sleep(rest)
            start = time.perf_counter()
            job()
            if turn >= 0:
                best[index] = min(best[index], time.perf_counter() - start)
    return best


def _last_json(command: list[str], env: Mapping[str, str] | None = None) -> Any:
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=ROOT, env={**os.environ, **(env or {})}
    )
    if done.returncode:
        raise RuntimeError(f"{command[1]} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def peer(environment: str, script: str, *arguments: object, env: Mapping[str, str] | None = None) -> Any:
    """Run `peers/<script>` in a peer's environment, made on first use, and return its last line as JSON."""
    folder = ROOT / ".venv-peers" / environment
    python, ready = folder / "bin" / "python", folder / "ready"
    if not ready.exists():
        if not python.exists():
            venv.create(folder, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *PEERS[environment]], check=True)
        ready.touch()
    return _last_json([str(python), str(ROOT / "benchmarks" / "peers" / script), *map(str, arguments)], env)


def peak_memory(setup: str, work: str) -> tuple[float, float]:
    """Run two pieces of code in a fresh process. Gives the peak resident bytes after `setup`, and after `work`.

    This reads Linux's high-water mark, since `getrusage` would inherit the parent's peak.
    """
    peak = "1024 * int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    before, after = _last_json(
        [sys.executable, "-c", f"{setup}\n_before = {peak}\n{work}\nprint([_before, {peak}])"]
    )
    return before, after
