"""How long a fresh process takes to answer, beside one that only makes the same program's other imports."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Row, at_most, best_times

_TORCH = "from torch import nn"
_DIGITS = f"from sklearn.datasets import load_digits\n{_TORCH}\nx, y = load_digits(return_X_y=True)"
_MLP = "nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, width), nn.ReLU(), nn.Linear(width, 10))"
_PROGRAMS = {
    "`check` of an MLP on digits": (_DIGITS, "print(gm.check(mlp(256), x / 16, y))"),
    "`inspect`, `data_gram` and `PotentialPenalty`": (
        _DIGITS,
        "model = mlp(256); print(gm.inspect(model, x=x, y=y))\n"
        "gm.data_gram(model, x, normalize=True), gm.PotentialPenalty(model, 64)",
    ),
    "`rank` of three tiny modules by forecast": (
        _TORCH,
        "print(gm.rank([*map(mlp, (8, 16, 32))], input_shape=64))",
    ),
}


def times(*commands: list[object], repeats: int) -> list[float]:
    jobs = [partial(subprocess.run, command, check=True, capture_output=True) for command in commands]
    return best_times(*jobs, repeats=repeats)


def run() -> Iterator[Row]:
    python = [sys.executable, "-c"]
    found = times(
        [Path(sys.executable).with_name("gramian"), "--help"], [*python, "import numpy"], repeats=10
    )
    yield at_most("`gramian --help`", *found, "`import numpy`", 3)
    for job, (imports, work) in _PROGRAMS.items():
        program = f"{imports}\nimport gramian as gm\nmlp = lambda width: {_MLP}\n{work}"
        yield at_most(
            job, *times([*python, program], [*python, imports], repeats=3), "its other imports", 1.5
        )
