"""Claim 6: the frame potential against weight decay and per-layer Parseval regularisation, over three seeds.

python -m experiments.regularisers
"""

from functools import partial

import numpy as np
import torch

import gramian as gm
from experiments.common import panels, remembered, save_figure
from experiments.small_networks import INPUTS, PILOT, STRENGTHS, error, splits, trained, tuned_strength

SEEDS = (0, 1, 2)
MEASURES = ("test error (%)", "coherence", "potential D", "Jacobian norm")


def measure(regulariser: str | None, strength: float, seed: int) -> list[float]:
    """The Jacobian is that of the class probabilities by the input; its Frobenius norm is averaged over images."""
    module = trained(PILOT, regulariser, strength, seed)
    present = gm.present_potential(module, (INPUTS,), form="analysis")
    x = splits()["test"][0][:2000].clone().requires_grad_()
    totals = module(x).softmax(dim=1).sum(dim=0)
    jacobians = torch.stack([torch.autograd.grad(total, x, retain_graph=True)[0] for total in totals], dim=1)
    return [error(module), present.coherence, present.value, float(jacobians.flatten(1).norm(dim=1).mean())]


def main() -> None:
    strengths = {None: 0.0} | {name: tuned_strength(name) for name in STRENGTHS}
    figure, axes = panels(2, 2)
    print(f"{PILOT}: least potential {gm.min_potential(PILOT).value:.4f}")
    for place, (name, strength) in enumerate(strengths.items()):
        runs = np.array(
            [
                remembered("regularisers", f"{name} {seed}", partial(measure, name, strength, seed))
                for seed in SEEDS
            ]
        )
        figures = (
            f"{title} {values.mean():.4g} +- {values.std(ddof=1):.2g}"
            for title, values in zip(MEASURES, runs.T, strict=True)
        )
        print(f"{name or 'none'} ({strength:g}): {'; '.join(figures)}")
        for panel, values in zip(axes, runs.T, strict=True):
            panel.plot(values, [place] * len(values), "o", alpha=0.7)
    for panel, title in zip(axes, MEASURES, strict=True):
        panel.set(xlabel=title, ylim=(len(strengths) - 0.5, -0.5))
        panel.set_yticks(range(len(strengths)), [name or "none" for name in strengths])
    figure.set_figheight(4.2)
    save_figure(figure, "regularisers")


if __name__ == "__main__":
    main()
