"""One page for any result: the verdict first, then its tables, its pictures and each approximation made."""

from dataclasses import replace

from gramian import __version__
from gramian.display import Result
from gramian.display.html import templates
from gramian.errors import DataError
from gramian.io.dataset import Dataset
from gramian.io.files import PathLike, write_text
from gramian.network import Architecture
from gramian.report.diagram import diagram


def write_report(result: Result, path: PathLike, *, data: Dataset | None = None) -> None:
    """Write a result as one HTML file that needs no network and no scripts. `data` is what it was run on."""
    if not isinstance(result, Result):
        raise DataError(f"A report needs a result of gramian, not a {type(result).__name__}.")
    network = result if isinstance(result, Architecture) else getattr(result, "network", None)
    summary = result.summary()
    if data is not None:
        summary = replace(summary, facts={"data": data.describe(), **summary.facts})
    page = templates("gramian.report").get_template("page.html")
    drawing = network and diagram(network.graph)
    write_text(
        path,
        page.render(
            summary=summary, charts=result.charts(), network=network, diagram=drawing, version=__version__
        ),
    )
