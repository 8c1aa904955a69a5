"""How long the command line takes to answer."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Row, at_most, best_times


def run() -> Iterator[Row]:
    commands = [Path(sys.executable).with_name("gramian"), "--help"], [sys.executable, "-c", "import numpy"]
    jobs = [partial(subprocess.run, command, check=True, capture_output=True) for command in commands]
    ours, theirs = best_times(*jobs, repeats=10)
    yield at_most("`gramian --help`", ours, theirs, "`import numpy`", 3)
