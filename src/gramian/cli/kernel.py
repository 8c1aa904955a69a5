"""`gramian kernel`: the data Gram of a table, and what it says about training."""

from pathlib import Path
from typing import Annotated

import typer

from gramian.cli import common
from gramian.errors import DataError


def command(
    data: Annotated[Path, typer.Argument(metavar="DATA", help=common.DATA_HELP)],
    depth: Annotated[int | None, typer.Option(help="Hidden layers of Du's network.  [default: 3]")] = None,
    residual: Annotated[bool, typer.Option("--residual", help="Use Du's residual network.")] = False,
    activation: Annotated[str | None, typer.Option(metavar="NAME", help="[default: softplus]")] = None,
    c_res: Annotated[
        float | None, typer.Option(help="Size of the residual branches.  [default: 0.5]")
    ] = None,
    network: Annotated[
        str | None, typer.Option(metavar="SOURCE", help=f"A network in place of Du's. {common.NETWORK_HELP}")
    ] = None,
    input_shape: common.InputShape = None,
    kind: Annotated[str, typer.Option(metavar="ntk|nngp|du", help="Which Gram matrix.")] = "ntk",
    normalize: common.Normalize = True,
    label: common.Label = None,
    task: common.Task = "auto",
    target_loss: Annotated[
        float | None, typer.Option(help="Predict the steps to this loss.  [default: 1% of the first]")
    ] = None,
    ignore: common.Ignore = None,
    header: common.Header = None,
    decimal: common.Decimal = None,
    rows: common.Rows = None,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="A PyTorch device, such as cuda.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler for the tiles.")
    ] = None,
    save: common.Save = None,
    html: common.Html = None,
    as_json: common.Json = False,
) -> None:
    """Say whether gradient descent will fit a data set, and how fast.

    \b
    Example:
      gramian kernel digits.csv --depth 10 --residual --kind du --label digit
    """
    from gramian.network import du_network, open_source
    from gramian.workflows.fitting import assess_fit

    settings = {"depth": depth, "residual": residual or None, "activation": activation, "c_res": c_res}
    given = {key: value for key, value in settings.items() if value is not None}
    if network is not None and given:
        flag = next(iter(given)).replace("_", "-")
        raise DataError(f"--{flag} describes Du's network, so it cannot go with --network. Drop one of them.")
    if target_loss is not None and label is None and data.suffix != ".npz" and not data.is_dir():
        raise DataError("--target-loss needs labels. Name their column with --label.")
    dataset = common.load_data(data, label, ignore, header, decimal, rows)
    if network is None:
        net = du_network(dataset.x[0].size, **{"depth": 3, **given})  # type: ignore[arg-type]
    else:
        net = open_source(network, common.parse_shape(input_shape) or dataset.x.shape[1:])
    options = {"kind": kind, "device": device, "cluster": scheduler}
    fit = assess_fit(
        net, dataset.x, dataset.y, normalize=normalize, task=task, target_loss=target_loss, **options
    )
    if save is not None:
        fit.gram.save(save)
    common.emit(fit, as_json, html, data=dataset)
