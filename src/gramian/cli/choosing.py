"""The options and the output that `rank` and `search` share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gramian.cli import common
from gramian.errors import DataError

if TYPE_CHECKING:
    from gramian.io.dataset import Dataset
    from gramian.selection.ranking import Ranking

By = Annotated[
    str,
    typer.Option(
        metavar="forecast|potential|data",
        help="data: the loss to expect on your labelled --data, and the surest. "
        "forecast: a score of the structure alone. potential: how much the units must overlap.",
    ),
]
MaxParameters = Annotated[
    str | None, typer.Option(metavar="COUNT", help="Leave out larger networks: 250000, 250k or 1M.")
]
MaxMacs = Annotated[str | None, typer.Option(metavar="COUNT", help="The most multiply-adds for one input.")]
Known = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Accuracies that you have measured, to learn from: a table of name and accuracy, or JSON or YAML.",
    ),
]
Effort = Annotated[
    float,
    typer.Option(metavar="FACTOR", help="Scales the work on each potential, or the rows that judge by data."),
]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
]
Sweep = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Keep each finished row here, and resume from it.")
]
Csv = Annotated[Path | None, common.output_file("--csv", "Write every candidate's row as CSV.")]
Data = Annotated[Path | None, typer.Option(metavar="FILE", help=common.DATA_HELP)]
Loss = Annotated[
    str, typer.Option(metavar="NAME", help="By data: auto, cross_entropy, binary_cross_entropy or mse.")
]
Optimizer = Annotated[str, typer.Option(metavar="NAME", help="By data: sgd, momentum, adam or adamw.")]
BatchSize = Annotated[int, typer.Option(min=1, metavar="N", help="By data: rows in a training batch.")]
Steps = Annotated[int, typer.Option(min=1, metavar="N", help="By data: the length of the run that you plan.")]
TrialSteps = Annotated[
    int,
    typer.Option(min=0, metavar="N", help="By data: the most training steps to spend over all candidates."),
]
Output = Annotated[
    Path | None, common.output_file("--output", "Write the winner as PyTorch code (.py), or as a graph file.")
]


def optional_data(path: Path | None, **reading: Any) -> "Dataset | None":
    """The data, if any was named."""
    if path is not None:
        return common.load_data(path, **reading)
    for key, value in reading.items():
        common.refuse(
            value not in (None, []), f"--{key} says how to read the data. Name its file with --data."
        )
    return None


def write_files(ranking: "Ranking", output: Path | None, csv: Path | None) -> None:
    """Write the winner and the rows, where asked."""
    common.write(csv, ranking.to_csv)
    if output is not None:
        if not ranking.rows or ranking.rows[0].broken:
            raise DataError(f"There is no winner to write to {output}. {ranking.summary().verdict}")
        if ranking.network is None:
            raise DataError(
                f"The winner, {ranking.names[0]}, is your own module: use it, and leave --output out."
            )
        common.write(output, ranking.network.save)
