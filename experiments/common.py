"""What the experiments share: real data, results that survive an interruption, intervals and figures."""

import gzip
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

ROOT = Path(__file__).resolve().parents[1]


def fashion_mnist(split: str = "train", rows: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The first `rows` images of "train" or "test" as (n, 1, 28, 28) float32 in [0, 1], and their labels.

    Fashion-MNIST is by Xiao, Rasul and Vollgraf (Zalando Research, MIT licence).
    """
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    if not folder.is_dir():
        sys.exit(
            "Install Debian's dataset-fashion-mnist, or set FASHION_MNIST to a folder with its four files."
        )
    stem = {"train": "train", "test": "t10k"}[split]
    images, labels = (
        np.frombuffer(
            gzip.decompress((folder / f"{stem}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header
        )
        for name, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 1, 28, 28)[:rows] / np.float32(255), labels[:rows].astype(np.int64)


def remembered(experiment: str, step: str, compute: Callable[[], Any]) -> Any:
    """The JSON result of one step, computed only if `out/<experiment>/` does not hold it yet."""
    file = ROOT / "out" / experiment / f"{step}.json"
    if not file.exists():
        print(f"{experiment}: {step}", file=sys.stderr, flush=True)
        text = json.dumps(compute(), default=lambda value: value.tolist())
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_suffix(".part")
        draft.write_text(text)
        draft.replace(file)
    return json.loads(file.read_text())


def spearman_interval(a: Any, b: Any, resamples: int = 1000) -> tuple[float, float, float]:
    """Spearman's correlation, and the ends of its seeded 95% bootstrap interval."""
    a, b = np.asarray(a, float), np.asarray(b, float)
    draws = np.random.default_rng(0).integers(len(a), size=(resamples, len(a)))
    spread = stats.pearsonr(
        stats.rankdata(a[draws], axis=1), stats.rankdata(b[draws], axis=1), axis=1
    ).statistic
    low, high = np.nanpercentile(spread, [2.5, 97.5])
    return float(stats.spearmanr(a, b).statistic), float(low), float(high)


def panels(columns: int = 1, rows: int = 1) -> tuple[Figure, list[Any]]:
    """A figure in the size that the docs use, and its axes row by row."""
    figure = Figure(figsize=(4.4 * columns, 3.3 * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def save_figure(figure: Figure, name: str) -> None:
    """Write `docs/figures/<name>.png`."""
    figure.savefig(ROOT / "docs" / "figures" / f"{name}.png", dpi=100, metadata={"Software": None})
