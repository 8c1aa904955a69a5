"""Train fully connected networks on Fashion-MNIST, as a fifth table for the forecast's fit.

    python -m experiments.forecast_train

The public tables hold only convolutional networks with batch norm, so they cannot say what depth is worth
without either. Each network here gets the same short run: Adam on a one-cycle schedule, 640 steps of 128
images pooled to 14 x 14. The test accuracies go to `experiments/fully_connected.csv`.
"""

from functools import partial

import numpy as np
import pandas as pd
import torch

import gramian as gm
from experiments.common import ROOT, fashion_mnist, remembered

NETWORKS = 110
STEPS = 640
BATCH = 128


def random_spec(seed: int) -> str:
    rng = np.random.default_rng(seed)
    family = rng.choice(["chain", "residual", "dense"], p=[0.55, 0.3, 0.15])
    depths = {"chain": [1, 2, 3, 4, 6, 8, 12, 18, 28], "residual": [3, 5, 9, 15, 25], "dense": [3, 5, 8]}
    widths = [int(rng.choice([8, 16, 32, 64, 128, 256]))] * rng.choice(depths[family])
    if family == "chain" and rng.random() < 0.4:
        widths = [max(int(width * rng.choice([0.25, 0.5, 1, 2])), 4) for width in widths]
    activation = rng.choice(["relu", "gelu", "tanh", "softplus", "sigmoid"], p=[0.6, 0.1, 0.1, 0.1, 0.1])
    norm = ",batch_norm" if rng.random() < 0.4 else ""
    return f"{family}:196-{'-'.join(map(str, widths))},activation={activation}{norm}"


def pooled(split: str) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = map(torch.from_numpy, fashion_mnist(split))
    return (torch.nn.functional.avg_pool2d(images, 2).flatten(1) - 0.286) / 0.33, labels


def accuracy(spec: str, seed: int, train: tuple, test: tuple) -> float:
    module = gm.architecture(spec).to_module(seed=seed)
    optimiser = torch.optim.Adam(module.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=STEPS)
    for rows in torch.randint(len(train[0]), (STEPS, BATCH), generator=torch.Generator().manual_seed(seed)):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(module(train[0][rows]), train[1][rows]).backward()
        optimiser.step()
        schedule.step()
    with torch.no_grad():
        return 100 * (module.eval()(test[0]).argmax(1) == test[1]).double().mean().item()


def main() -> None:
    train, test = pooled("train"), pooled("test")
    rows = []
    for seed in range(NETWORKS):
        spec = random_spec(seed)
        net = gm.architecture(spec)
        result = remembered("forecast_train", str(seed), partial(accuracy, spec, seed, train, test))
        rows.append((spec, net.parameters, net.macs, round(result, 2)))
    table = pd.DataFrame(rows, columns=["arch", "parameters", "macs", "fashion_mnist"])
    table.to_csv(ROOT / "experiments" / "fully_connected.csv", index=False)


if __name__ == "__main__":
    main()
