"""Claim 7: optimised codes explain away what a thresholding layer reports many times over.

Filters are learned on one photograph and used on another. The claim holds if, at every penalty, the optimised
codes have fewer non-zeros than the layer's and a lower error, and a lower error at equal sparsity too. A layer's
output overshoots, so its reconstruction is first given the one gain that suits it best.
"""

import numpy as np
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_sample_image

import gramian as gm
from experiments.common import panels, remembered, save_figure

NAME = "explaining_away"
PENALTIES = (0.4, 0.2, 0.1, 0.05)
SHOWN = 0.2


def detail(name: str, top: int, left: int, side: int) -> np.ndarray:
    """A square of one of scikit-learn's photographs, in grey, less its local mean."""
    grey = load_sample_image(name).mean(axis=2) / 255
    return (grey - gaussian_filter(grey, 4))[top : top + side, left : left + side]


def code(image: np.ndarray, filters: np.ndarray, penalty: float, **options: str) -> gm.SparseCodes:
    return gm.conv_sparse_code(image, filters, penalty=penalty, nonnegative=True, **options)


def error_at_best_gain(image: np.ndarray, fit: gm.SparseCodes) -> float:
    rebuilt = fit.reconstruct()
    return float(
        np.sqrt(1 - np.vdot(image, rebuilt) ** 2 / np.vdot(rebuilt, rebuilt) / np.vdot(image, image))
    )


def compare(image: np.ndarray, filters: np.ndarray, penalty: float) -> dict[str, object]:
    best, layer = code(image, filters, penalty), code(image, filters, penalty, method="threshold")
    level = penalty + np.sort(layer.codes, axis=None)[-best.nonzeros - 1]
    matched = code(image, filters, level, method="threshold")
    return {
        "optimised": [best.nonzeros, best.relative_error],
        "layer": [layer.nonzeros, error_at_best_gain(image, layer)],
        "matched": [matched.nonzeros, error_at_best_gain(image, matched)],
        "explained_away": np.mean(best.codes[layer.codes > 0] == 0),
        "gap": best.relative_gap,
        "maps": [(fit.codes > 0).sum(axis=0) for fit in (layer, best)] if penalty == SHOWN else None,
    }


def draw(image: np.ndarray, results: dict[float, dict]) -> None:
    figure, (photo, curve, layer, best) = panels(2, 2)
    photo.imshow(image, cmap="gray", interpolation="nearest")
    photo.set_title("The photograph, less its local mean")
    for panel, counts, key, title in zip(
        (layer, best),
        results[SHOWN]["maps"],
        ("layer", "optimised"),
        ("Thresholding", "Optimised"),
        strict=True,
    ):
        shown = panel.imshow(counts, cmap="Blues", vmin=0, vmax=4, interpolation="nearest")
        panel.set_title(f"{title}: {results[SHOWN][key][0]:,} non-zeros")
        figure.colorbar(shown, label="active filters", ticks=range(5), extend="max")
    for panel in (photo, layer, best):
        panel.set_axis_off()
    for keys, label in (
        (("matched", "layer"), "thresholding, at its best gain"),
        (("optimised",), "optimised"),
    ):
        counts, errors = np.array(sorted(result[key] for result in results.values() for key in keys)).T
        curve.semilogx(counts / image.size, errors, "o-", label=label)
    curve.set(xlabel="non-zeros per pixel", ylabel="error / norm of the image", ylim=(0, 1))
    curve.legend(frameon=False, loc="lower right")
    save_figure(figure, NAME)


def main() -> None:
    training, image = detail("flower.jpg", 100, 200, 192), detail("china.jpg", 60, 110, 128)
    filters = np.array(
        remembered(
            NAME, "filters", lambda: gm.learn_conv_dictionary(training, 32, 8, nonnegative=True).dictionary
        )
    )
    results = {
        penalty: remembered(
            NAME, f"penalty-{penalty}", lambda penalty=penalty: compare(image, filters, penalty)
        )
        for penalty in PENALTIES
    }
    print(
        "| penalty | optimised | thresholding | thresholding, equal sparsity | explained away |\n|---|---|---|---|---|"
    )
    for penalty, result in results.items():
        cells = (
            f"{count:,}; {error:.2f}" for count, error in map(result.get, ("optimised", "layer", "matched"))
        )
        print(f"| {penalty} | {' | '.join(cells)} | {result['explained_away']:.1%} |")
    holds = all(
        result["optimised"][0] < result["layer"][0]
        and result["optimised"][1] < min(result["layer"][1], result["matched"][1])
        for result in results.values()
    )
    print(
        f"Cells give non-zeros; relative error. Largest gap: {max(result['gap'] for result in results.values()):.1e}."
    )
    print(f"The claim {'holds' if holds else 'fails'}.")
    draw(image, results)


if __name__ == "__main__":
    main()
