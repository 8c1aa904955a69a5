"""The options that `rank` and `search` share."""

from pathlib import Path
from typing import Annotated

import typer

from gramian.cli import common

By = Annotated[str, typer.Option(metavar="forecast|potential", help="The score that orders the candidates.")]
MaxParameters = Annotated[
    str | None, typer.Option(metavar="COUNT", help="Leave out larger networks: 250000, 250k or 1M.")
]
MaxMacs = Annotated[str | None, typer.Option(metavar="COUNT", help="The most multiply-adds for one input.")]
Known = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Accuracies to learn from: a table of name and accuracy, JSON or YAML."
    ),
]
Effort = Annotated[float, typer.Option(help="How hard to minimise each potential; 0.2 suits a long sweep.")]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
]
Sweep = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Keep each finished row here, and resume from it.")
]
Csv = Annotated[Path | None, common.output_file("--csv", "Write every candidate's row as CSV.")]
