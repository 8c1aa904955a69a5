"""`learning_rate` and torch-lr-finder against full grids of runs, on tasks that played no part in the method.

The grids take some minutes on the first run, and are kept in out/rate. `python -m benchmarks.learning_rate` scores the
tasks that the constants were fitted to.
"""

import contextlib
import copy
import io
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch.utils.data import DataLoader, TensorDataset
from torch_lr_finder import LRFinder

import gramian as gm
from benchmarks.harness import Row, measured, within
from experiments.rate_tasks import FITTED, FRESH, SMALL_BATCHES, Task
from experiments.rate_truth import (
    LONG,
    LOSSES,
    OPTIMIZERS,
    SHORT,
    Built,
    final_loss,
    losses,
    optimizers,
    truth,
)

SEEDS = (0, 1, 2)
DEFAULTS = {"adam": 1e-3, "momentum": 1e-2, "sgd": 1e-1}
TARGETS = {"adam": 85, "momentum": 75}


def range_test(task: Task, built: Built, optimizer: str) -> dict[str, float]:
    """The peer's own suggestion, and the usual rule of a tenth of the rate at the least loss. NaN is no advice."""
    model, x, y = copy.deepcopy(built[0]), *built[1:]
    torch.manual_seed(0)
    finder = LRFinder(model, OPTIMIZERS[optimizer](model.parameters(), 1e-7), LOSSES[task.loss], device="cpu")
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        finder.range_test(DataLoader(TensorDataset(x, y), task.batch_size, True, drop_last=True), end_lr=10)
        try:
            steepest = finder.plot(ax=Figure().subplots())[1]
        except (RuntimeError, TypeError, ValueError):
            steepest = np.nan
    least = finder.history["lr"][np.nanargmin(finder.history["loss"])]
    return {
        "torch-lr-finder, steepest slope": steepest,
        "torch-lr-finder, a tenth of the least loss's rate": least / 10,
    }


def score(tasks: Mapping[str, Task], peers: bool) -> pd.DataFrame:
    """A run fails if, at a rate above the best, it makes less than half of the best run's progress.

    The advice from the first seed is really run. That from the other seeds counts only toward `close` and `spread`.
    """
    found = []
    for name, task in tasks.items():
        built = task.build()
        for optimizer in optimizers(task):
            grid = truth(name, optimizer)
            for steps in (length for length in (SHORT, LONG) if str(length) in grid):
                ends = grid[str(steps)]
                best, halfway = grid["rates"][int(np.argmin(ends))], (grid["first"][0] + min(ends)) / 2
                options = {
                    "loss": task.loss,
                    "optimizer": optimizer,
                    "batch_size": task.batch_size,
                    "steps": steps,
                }
                ours = [
                    gm.learning_rate(*built, seed=seed, **options)
                    for seed in SEEDS[: 1 if steps == LONG else None]
                ]
                advice = {"gramian": [rate.value for rate in ours]}
                if peers and steps == SHORT:
                    others = range_test(task, built, optimizer) | {"the usual default": DEFAULTS[optimizer]}
                    advice |= {method: [rate] for method, rate in others.items()}
                for method, rates in advice.items():
                    high = rates[0] > best
                    fails = (
                        high
                        and not final_loss(losses(task, built, optimizer, rates[0], steps), steps) < halfway
                    )
                    row = {
                        "task": name,
                        "optimizer": optimizer,
                        "steps": steps,
                        "method": method,
                        "fails": fails,
                    }
                    row |= {
                        "ratio": rates[0] / best,
                        "close": np.mean([1 / 3 <= rate / best <= 3 for rate in rates]),
                    }
                    row |= {"spread": max(rates) / min(rates), "cost": np.mean([rate.cost for rate in ours])}
                    found.append(row)
    return pd.DataFrame(found)


def rows(table: pd.DataFrame) -> Iterator[Row]:
    for (steps, optimizer, method), part in table.groupby(["steps", "optimizer", "method"]):
        job = f"{method}, {optimizer}, {steps} steps, {len(part)} tasks: within a factor 3; runs that fail"
        figures = f"{part.close.mean():.0%}; {part.fails.sum()}"
        if method == "gramian" and steps == SHORT and optimizer in TARGETS:
            met = 100 * part.close.mean() >= TARGETS[optimizer] and part.fails.mean() <= 0.03
            yield Row(job, figures, "", "", f">= {TARGETS[optimizer]}%; <= 3%", bool(met))
        else:
            yield measured(job, figures)
    ours = table[(table.method == "gramian") & (table.steps == SHORT)]
    yield within("mean cost", ours.cost.mean(), 60, "training steps")
    yield measured(
        "highest advice over lowest of three seeds: median; worst",
        f"{ours.spread.median():.2f}; {ours.spread.max():.2f}",
    )
    for miss in table[(table.method == "gramian") & ((table.close < 0.5) | table.fails)].itertuples():
        yield measured(
            f"missed: {miss.task}, {miss.optimizer}, {miss.steps} steps",
            f"{miss.ratio:.2g} times the best" + ", and fails" * miss.fails,
        )


def run() -> Iterator[Row]:
    torch.set_flush_denormal(True)
    yield from rows(score(FRESH, peers=True))
    for row in rows(score(SMALL_BATCHES, peers=True)):
        yield measured(f"batches of 4 and 8: {row.job}", row.ours)


if __name__ == "__main__":
    for line in rows(score(FITTED, peers=False)):
        print(f"{line.job}: {line.ours}")
