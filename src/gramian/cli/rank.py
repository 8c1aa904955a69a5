"""`gramian rank`: which of these networks to prefer."""

from typing import Annotated

import typer

from gramian.cli import choosing, common


def command(
    networks: Annotated[
        list[str],
        typer.Argument(metavar="NETWORKS", help=f"{common.NETWORK_HELP} Or a folder of graph files."),
    ],
    by: choosing.By = "forecast",
    max_parameters: choosing.MaxParameters = None,
    max_macs: choosing.MaxMacs = None,
    known: choosing.Known = None,
    input_shape: common.InputShape = None,
    data: choosing.Data = None,
    label: common.Label = None,
    task: common.Task = "auto",
    normalize: common.Normalize = True,
    ignore: common.Ignore = None,
    header: common.Header = None,
    decimal: common.Decimal = None,
    rows: common.Rows = None,
    loss: choosing.Loss = "auto",
    optimizer: choosing.Optimizer = "adamw",
    batch_size: choosing.BatchSize = 64,
    steps: choosing.Steps = 1000,
    trial_steps: choosing.TrialSteps = 0,
    form: common.Form = "auto",
    boundary: common.Boundary = "zero",
    seed: common.Seed = 0,
    effort: choosing.Effort = 1.0,
    scheduler: choosing.Scheduler = None,
    sweep: choosing.Sweep = None,
    output: choosing.Output = None,
    csv: choosing.Csv = None,
    save: common.Save = None,
    html: common.Html = None,
    as_json: common.Json = False,
) -> None:
    """Say which network to prefer, within a budget: on your data, or from the structure alone.

    \b
    Examples:
      gramian rank models.py:small models.py:deep --by data --data digits.csv --label digit
      gramian rank chain:64-128x5 residual:64-128x5 dense:64-80x5 --max-parameters 100k
    """
    from gramian.selection.ranking import rank

    dataset = choosing.optional_data(
        data, label=label, ignore=ignore, header=header, decimal=decimal, rows=rows
    )
    ranking = rank(
        networks,
        by=by,
        max_parameters=max_parameters,
        max_macs=max_macs,
        known=known,
        input_shape=common.parse_shape(input_shape),
        x=dataset and dataset.x,
        y=dataset and dataset.y,
        normalize=normalize,
        task=task,
        form=form,
        boundary=boundary,
        seed=seed,
        effort=effort,
        strict=sweep is None,
        cluster=scheduler,
        sweep=sweep,
        loss=loss,
        optimizer=optimizer,
        batch_size=batch_size,
        steps=steps,
        trial_steps=trial_steps,
    )
    choosing.write_files(ranking, output, csv)
    common.emit(ranking, as_json, html, save, dataset)
