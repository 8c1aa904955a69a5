"""Claim 3: the least eigenvalue falls exponentially with depth without skips, and polynomially with them.

Run it with `python -m experiments.depth`.
"""

from functools import partial

import numpy as np

import gramian as gm
from experiments.common import fashion_mnist, panels, remembered, save_figure

ROWS = 100
DEPTHS = np.array([1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 70, 100, 140, 200])
FITTED_FROM = 50
ACTIVATIONS = ("softplus", "tanh", "relu")


def eigenvalues(activation: str, residual: bool) -> list[tuple[float, float]]:
    x = fashion_mnist(rows=ROWS)[0]
    nets = (gm.du_network(784, depth, activation=activation, residual=residual) for depth in DEPTHS)
    found = (gm.data_gram(net, x, kind="du", normalize=True).least_eigenvalue() for net in nets)
    return [(least.value, least.error) for least in found]


def main() -> None:
    figure, (plain, slow, skips) = panels(3)
    deep = DEPTHS >= FITTED_FROM
    for colour, activation in enumerate(ACTIVATIONS):
        for residual, axes in (
            (False, [plain] if activation == "softplus" else [plain, slow]),
            (True, [skips]),
        ):
            name = f"{activation}_{'residual' if residual else 'plain'}"
            values, errors = np.array(remembered("depth", name, partial(eigenvalues, activation, residual))).T
            factor = np.exp(np.polyfit(DEPTHS[deep], np.log(values[deep]), 1)[0])
            power = np.polyfit(np.log(DEPTHS[deep]), np.log(values[deep]), 1)[0]
            print(
                f"{name}: {values[0]:.3g} to {values[-1]:.3g}; from depth {FITTED_FROM}, a factor of "
                f"{factor:.4f} a "
                f"layer or depth^{power:.2f}; greatest relative error {np.max(errors / values):.0e}"
            )
            for panel in axes:
                panel.semilogy(DEPTHS, values, "o-", color=f"C{colour}", markersize=3, label=activation)
    skips.plot(DEPTHS, 0.1 / DEPTHS**2, "--", color="grey", label="slope -2")
    titles = ("Without skips", "Without skips: tanh and ReLU", "With skips")
    for panel, title in zip((plain, slow, skips), titles, strict=True):
        panel.set(
            title=title,
            xlabel="depth",
            ylabel="least eigenvalue",
            xscale="linear" if panel is plain else "log",
        )
        panel.legend(frameon=False)
    save_figure(figure, "depth")


if __name__ == "__main__":
    main()
