"""Claim 5: a lower minimum potential goes with a lower error, for networks trained with and without the regulariser.

python -m experiments.potential_error
"""

from functools import partial
from itertools import product

import numpy as np

import gramian as gm
from experiments.common import panels, remembered, save_figure, spearman_interval
from experiments.small_networks import INPUTS, error, trained, tuned_strength

FAMILIES = ("chain", "residual", "dense")
NETWORKS = list(product(FAMILIES, (56, 72, 96, 128), (3, 5, 7)))


def measure(spec: str, strength: float) -> dict[str, float]:
    return {
        "potential": gm.min_potential(spec, form="analysis").value,
        "plain": error(trained(spec, None, 0.0, seed=0)),
        "regularised": error(trained(spec, "frame potential", strength, seed=0)),
    }


def main() -> None:
    strength = tuned_strength("frame potential")
    specs = [f"{family}:{INPUTS}-{width}x{depth}" for family, width, depth in NETWORKS]
    runs = [
        remembered("potential_error", spec.replace(":", " "), partial(measure, spec, strength))
        for spec in specs
    ]
    column = {key: np.array([run[key] for run in runs]) for key in runs[0]}
    # Each score is signed so that a positive correlation with the error means that it is right.
    scores = {
        "minimum potential": column["potential"],
        "parameters": [-gm.architecture(spec).parameters for spec in specs],
        "forecast": [-gm.forecast(spec).value for spec in specs],
    }
    figure, axes = panels(2)
    axes[1].sharey(axes[0])
    for panel, training in zip(axes, ("plain", "regularised"), strict=True):
        errors = column[training]
        print(f"{training}: mean error {errors.mean():.2f}%, from {errors.min():.2f} to {errors.max():.2f}")
        for name, score in scores.items():
            value, low, high = spearman_interval(score, errors)
            pick = int(np.argmin(score))
            print(
                f"  {name}: {value:.2f} ({low:.2f} to {high:.2f}); picks {specs[pick]}, {errors[pick]:.2f}%"
            )
        for family in FAMILIES:
            members = np.array([network[0] == family for network in NETWORKS])
            panel.plot(column["potential"][members], errors[members], "o", label=family)
        title = "with the regulariser" if training == "regularised" else "without the regulariser"
        panel.set(xlabel="minimum potential D", ylabel="test error (%)", title=f"Trained {title}")
    print(
        f"The regulariser helps {(column['regularised'] < column['plain']).sum()} of {len(specs)} networks."
    )
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    save_figure(figure, "potential_error")


if __name__ == "__main__":
    main()
