"""The truth about each task's learning rate: plain PyTorch runs over a grid, with nothing of gramian in them.

    python -m experiments.rate_truth

A run's result is its mean training loss over its last tenth. The grid has three rates to a decade, and grows at each
end until the best rate has three worse ones below it and two above.
"""

import copy
import math
import sys
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from experiments.common import remembered
from experiments.rate_tasks import FITTED, FRESH, SMALL_BATCHES, Task

SHORT, LONG = 200, 1000
OPTIMIZERS = {
    "adam": partial(torch.optim.Adam, fused=True),
    "momentum": partial(torch.optim.SGD, momentum=0.9),
    "sgd": torch.optim.SGD,
}
LOSSES = {
    "cross_entropy": lambda outputs, y: functional.cross_entropy(outputs.flatten(0, -2), y.flatten()),
    "binary_cross_entropy": functional.binary_cross_entropy_with_logits,
    "mse": functional.mse_loss,
}
_FIRST = {"adam": -6, "momentum": -3, "sgd": -1}  # in thirds of a decade
_TASKS = FITTED | FRESH | SMALL_BATCHES
Built = tuple[nn.Module, Tensor, Tensor]


def losses(task: Task, built: Built, optimizer: str, rate: float, steps: int) -> np.ndarray:
    """The loss at each step, which is infinite from where the run diverges."""
    (model, x, y), found = built, np.full(steps, np.inf)
    model = copy.deepcopy(model).train()
    stepper = OPTIMIZERS[optimizer](model.parameters(), rate)
    torch.manual_seed(1)
    whole = len(x) // task.batch_size * task.batch_size
    epochs = [torch.randperm(len(x))[:whole] for _ in range(steps * task.batch_size // whole + 1)]
    for step, rows in enumerate(torch.cat(epochs).view(-1, task.batch_size)[:steps]):
        stepper.zero_grad()
        loss = LOSSES[task.loss](model(x[rows]), y[rows])
        if not math.isfinite(value := loss.item()):
            break
        found[step] = value
        loss.backward()
        stepper.step()
    return found


def final_loss(curve: np.ndarray, steps: int) -> float:
    return float(curve[steps - steps // 10 : steps].mean())


def _grid(task: Task, optimizer: str) -> dict[str, list[float]]:
    lengths = (SHORT, LONG) if task.long and optimizer != "sgd" else (SHORT,)
    built, runs, wanted = task.build(), {}, {_FIRST[optimizer]}
    while wanted:
        runs |= {place: losses(task, built, optimizer, 10 ** (place / 3), lengths[-1]) for place in wanted}
        bests = [min(sorted(runs), key=lambda place: final_loss(runs[place], steps)) for steps in lengths]
        if min(final_loss(run, SHORT) for run in runs.values()) > 0.8 * runs[bests[0]][0] and len(runs) < 20:
            bests += [min(runs) + 2, max(runs) - 1]  # little has been learned, so look further both ways
        wanted = set(range(min(bests) - 3, max(bests) + 3)) - set(runs)
    places = sorted(runs)
    return {
        "rates": [10 ** (place / 3) for place in places],
        "first": [runs[places[0]][0]],
        **{str(steps): [final_loss(runs[place], steps) for place in places] for steps in lengths},
    }


def optimizers(task: Task) -> list[str]:
    return list(OPTIMIZERS)[: 2 + task.long]


def truth(name: str, optimizer: str) -> dict[str, list[float]]:
    """The grid's `rates`, the `first` loss, and under each length of run the final losses."""
    return remembered("rate", f"{name}, {optimizer}", partial(_grid, _TASKS[name], optimizer))


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    for name, task in _TASKS.items():
        for optimizer in optimizers(task):
            truth(name, optimizer)
    print("The grids are in out/rate.", file=sys.stderr)
