"""Training of small fully connected networks on Fashion-MNIST, shared by the two experiments on the regulariser.

Images are averaged down to 7 x 7. Every first layer is then wider than the input, which is where D is not 0.
"""

from functools import cache

import numpy as np
import torch

import gramian as gm
from experiments.common import fashion_mnist, remembered

INPUTS, TRAINING_ROWS, BATCH, EPOCHS = 49, 5000, 200, 24
PILOT = f"residual:{INPUTS}-96x5"
STRENGTHS = {
    "weight decay": (1e-5, 1e-4, 1e-3, 1e-2),
    "Parseval": (1e-4, 1e-3, 1e-2, 1e-1),
    "frame potential": (1.0, 10.0, 100.0, 1000.0),
}


@cache
def splits() -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """5,000 images to train on, 10,000 more to choose strengths on, and the 10,000 test images to report on."""
    (x, y), (test_x, test_y) = fashion_mnist("train", TRAINING_ROWS + 10_000), fashion_mnist("test")
    x, test_x = (
        images.reshape(-1, 7, 4, 7, 4).mean(axis=(2, 4)).reshape(-1, INPUTS) for images in (x, test_x)
    )
    mean, spread = x[:TRAINING_ROWS].mean(axis=0), x[:TRAINING_ROWS].std()
    parts = {
        "train": (x[:TRAINING_ROWS], y[:TRAINING_ROWS]),
        "tuning": (x[TRAINING_ROWS:], y[TRAINING_ROWS:]),
        "test": (test_x, test_y),
    }
    return {name: (torch.tensor((x - mean) / spread), torch.tensor(y)) for name, (x, y) in parts.items()}


def trained(spec: str, regulariser: str | None, strength: float, seed: int) -> torch.nn.Module:
    """Adam with a cosine schedule on the cross-entropy, plus `strength` times the regulariser."""
    module = gm.architecture(spec).to_module(seed=seed)
    weights = [weight for weight in module.parameters() if weight.ndim == 2]
    penalty = {
        None: lambda: 0.0,
        "weight decay": lambda: sum(weight.square().sum() for weight in weights) / 2,
        "Parseval": lambda: sum(_distance_from_tight(weight) for weight in weights[:-1]) / 2,
    }.get(regulariser) or gm.PotentialPenalty(module, (INPUTS,), form="analysis")
    x, y = splits()["train"]
    optimiser = torch.optim.Adam(module.parameters(), lr=3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, EPOCHS * TRAINING_ROWS // BATCH)
    order = torch.Generator().manual_seed(seed)
    for _ in range(EPOCHS):
        for rows in torch.randperm(TRAINING_ROWS, generator=order).split(BATCH):
            optimiser.zero_grad()
            (torch.nn.functional.cross_entropy(module(x[rows]), y[rows]) + strength * penalty()).backward()
            optimiser.step()
            schedule.step()
    return module


def error(module: torch.nn.Module, split: str = "test") -> float:
    """The percentage of images that the module gets wrong."""
    x, y = splits()[split]
    with torch.no_grad():
        return 100 * float((module(x).argmax(dim=1) != y).double().mean())


def tuned_strength(regulariser: str) -> float:
    """The strength with the least error on the tuning images, for one network and a seed used nowhere else."""
    errors = [
        remembered(
            "regularisers",
            f"pilot {regulariser} {strength:g}",
            lambda strength=strength: error(trained(PILOT, regulariser, strength, seed=99), "tuning"),
        )
        for strength in STRENGTHS[regulariser]
    ]
    return STRENGTHS[regulariser][np.argmin(errors)]


def _distance_from_tight(weight: torch.Tensor) -> torch.Tensor:
    gram = weight @ weight.T if len(weight) <= weight.shape[1] else weight.T @ weight
    return (gram - torch.eye(len(gram))).square().sum()
