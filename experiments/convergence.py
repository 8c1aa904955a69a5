"""Claim 2: the loss falls linearly, as the spectrum predicts and within Du's envelope.

Run it with `python -m experiments.convergence`.
"""

from functools import partial

import numpy as np

import gramian as gm
from experiments.common import fashion_mnist, panels, remembered, save_figure

ROWS, DEPTH, STEPS = 16, 2, 3000
WIDTHS = (64, 512)
NETWORKS = {"fully connected": False, "residual": True}


def curves(residual: bool, width: int) -> dict[str, object]:
    images, classes = fashion_mnist(rows=ROWS)
    net = gm.du_network(784, DEPTH, width=width, residual=residual)
    return gm.train(net, images, np.where(classes < 5, 1.0, -1.0), STEPS, normalize=True).to_dict()


def main() -> None:
    figure, axes = panels(2)
    for panel, (name, residual) in zip(axes, NETWORKS.items(), strict=True):
        for colour, width in zip(("C1", "C0"), WIDTHS, strict=True):
            run = remembered(
                "convergence", f"{name.replace(' ', '_')}_{width}", partial(curves, residual, width)
            )
            losses, predicted, bound = (
                np.array(run[key]) / run["losses"][0] for key in ("losses", "predicted", "bound")
            )
            panel.semilogy(losses, color=colour, label=f"width {width}")
            panel.semilogy(predicted, "--", color=colour, label="its prediction")
            rates = [
                np.log(curve[STEPS // 2] / curve[-1]) / (STEPS / 2) for curve in (losses, predicted, bound)
            ]
            print(
                f"{name}, width {width}: last loss {losses[-1]:.2g}, predicted {predicted[-1]:.2g}, envelope "
                f"{bound[-1]:.3f}; decay per step in the second half {rates[0]:.3g}, {rates[1]:.3g}, "
                f"{rates[2]:.2g}; "
                f"within the envelope: {run['within_bound']}; rises: {np.count_nonzero(np.diff(losses) > 0)}"
            )
        panel.semilogy(bound, ":", color="grey", label="Du's envelope")
        panel.set(title=name.capitalize(), xlabel="step", ylabel="loss / first loss")
        panel.legend(frameon=False, loc="lower left")
    save_figure(figure, "convergence")


if __name__ == "__main__":
    main()
