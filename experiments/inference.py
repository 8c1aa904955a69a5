"""Claim 8: iterative inference matches the forward pass on clean images, resists noise and gradient-sign
perturbations better, and can meet a constraint on its output. Run `python -m experiments.inference`.
"""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import gramian as gm
from experiments.common import fashion_mnist, panels, remembered, save_figure

METHODS = {"feed-forward": (0, "joint"), "layered": (5, "layered"), "joint": (5, "joint")}
SEEDS = range(3)
NOISES = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5)
PERTURBATIONS = (0.0, 0.01, 0.02, 0.04, 0.06, 0.1)
SHARE_KNOWN = 0.2


def images(split, rows):
    x, labels = fashion_mnist(split, rows)
    return torch.tensor(x).flatten(1), torch.tensor(labels)


def fit(model, loss, rows, epochs):
    """Adam on batches of 128, with a step that falls to zero."""
    batches = [batch for _ in range(epochs) for batch in torch.randperm(rows).split(128)]
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, len(batches))
    for batch in batches:
        optimiser.zero_grad()
        loss(batch).backward()
        optimiser.step()
        schedule.step()
    model.eval().requires_grad_(False)


def classify(name, seed):
    torch.manual_seed(seed)
    iterations, method = METHODS[name]
    chain = gm.architecture("chain:784-256-128").to_module(seed=seed)
    model = gm.Unrolled(chain, 784, iterations, method=method)
    x, labels = images("train", 15_000)
    fit(model, lambda batch: functional.cross_entropy(model(x[batch]), labels[batch]), len(x), epochs=4)

    test, answers = images("test", 3000)
    (slope,) = torch.autograd.grad(functional.cross_entropy(model(test.requires_grad_()), answers), test)
    noise = torch.randn(test.shape, generator=torch.Generator().manual_seed(0))

    def accuracy(change):
        return float((model((test.detach() + change).clamp(0, 1)).argmax(1) == answers).float().mean())

    return {
        "noise": [accuracy(size * noise) for size in NOISES],
        "sign": [accuracy(size * slope.sign()) for size in PERTURBATIONS],
    }


def complete(iterations, seed):
    """Fill in an image from a fifth of its pixels, which the output should keep."""
    torch.manual_seed(seed)
    plain = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 784))
    model = gm.Unrolled(plain, 784, iterations, form="analysis", constraint="known")

    def fill(x, seen):
        return model(x * seen, x.where(seen, torch.nan))

    def loss(batch):
        return functional.mse_loss(fill(x[batch], torch.rand(len(batch), 784) < SHARE_KNOWN), x[batch])

    x, _ = images("train", 10_000)
    fit(model, loss, len(x), epochs=4)
    test, _ = images("test", 3000)
    seen = torch.rand(test.shape, generator=torch.Generator().manual_seed(0)) < SHARE_KNOWN
    squares = (fill(test, seen) - test).square()
    return {"known": float(squares[seen].mean().sqrt()), "missing": float(squares[~seen].mean().sqrt())}


def runs(name, compute):
    """Each measure over the seeds."""
    found = [remembered("inference", f"{name}-{seed}", lambda seed=seed: compute(seed)) for seed in SEEDS]
    return {key: np.array([run[key] for run in found]) for key in found[0]}


def spread(values, digits):
    return f"{values.mean():.{digits}f} ({values.min():.{digits}f} to {values.max():.{digits}f})"


def main():
    figure, (noisy, signed, filled) = panels(3)
    print("| inference | clean | noise 0.3 | gradient sign 0.04 |\n|---|--:|--:|--:|")
    for name in METHODS:
        found = runs(name, lambda seed, name=name: classify(name, seed))
        for panel, sizes, key in ((noisy, NOISES, "noise"), (signed, PERTURBATIONS, "sign")):
            panel.plot(sizes, 100 * found[key].mean(0), marker=".", label=name)
            panel.fill_between(sizes, 100 * found[key].min(0), 100 * found[key].max(0), alpha=0.2)
        cells = (
            found["noise"][:, 0],
            found["noise"][:, NOISES.index(0.3)],
            found["sign"][:, PERTURBATIONS.index(0.04)],
        )
        print(f"| {name} | {' | '.join(spread(100 * cell, 1) for cell in cells)} |")
    noisy.set(title="Gaussian noise", xlabel="standard deviation", ylabel="test accuracy, %")
    signed.set(title="Gradient-sign perturbation", xlabel="change to each pixel", ylabel="test accuracy, %")
    noisy.legend(frameon=False)

    print("\n| network | error on known pixels | on missing pixels |\n|---|--:|--:|")
    for offset, name, iterations, colour in ((-0.2, "plain", 0, "C0"), (0.2, "unrolled", 3, "C2")):
        found = runs(f"complete-{name}", lambda seed, iterations=iterations: complete(iterations, seed))
        errors = [found[key].mean() for key in ("known", "missing")]
        filled.bar_label(filled.bar(np.arange(2) + offset, errors, 0.4, label=name, color=colour), fmt="%.3f")
        print(f"| {name} | {spread(found['known'], 3)} | {spread(found['missing'], 3)} |")
    filled.set(title="Completing an image", ylabel="root mean square error", xticks=[0, 1])
    filled.set_xticklabels(["known pixels", "missing pixels"])
    filled.margins(y=0.3)
    filled.legend(frameon=False, ncols=2, loc="upper center")
    save_figure(figure, "inference")


if __name__ == "__main__":
    main()
