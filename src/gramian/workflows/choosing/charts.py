"""A ranking in charts."""

from collections.abc import Sequence

import numpy as np

from gramian.display import Bars, Chart, Lines, Series
from gramian.workflows.choosing.rows import Row

_BARS = 15
_CURVES = 5
_MOST_POINTS = 4000


def ranking_charts(ranked: Sequence[Row], front: Sequence[Row], by: str, cost: str) -> list[Chart]:
    """The leaders, each candidate's merit against its cost with the front, and the predicted losses."""
    rows = [row for row in ranked if row.connected]
    if not rows:
        return []
    learned = rows[0].accuracy is not None
    label = "accuracy, known or expected" if learned else by
    better = f"{'Lower' if by == 'potential' else 'Higher'} is better."

    def merits(some: Sequence[Row]) -> list[float | None]:
        return [row.accuracy if learned else row.score for row in some]

    def costs(some: Sequence[Row]) -> list[int]:
        return [getattr(row, cost) for row in some]

    cloud = rows[:: -(-len(rows) // _MOST_POINTS)]
    series = [
        Series("candidates", costs(cloud), merits(cloud), "points", [row.name for row in cloud]),
        Series("front", costs(front), merits(front), "steps"),
    ]
    wide = max(costs(rows)) > 10 * min(costs(rows))
    sampled = f" {len(cloud):,} of {len(rows):,} are drawn." * (len(cloud) < len(rows))
    caption = f"{better} Nothing as cheap ranks ahead of a candidate on the front.{sampled}"
    charts: list[Chart] = [
        Bars(
            "The leading candidates", label, [row.name for row in rows[:_BARS]], merits(rows[:_BARS]), better
        ),
        Lines("The trade-off front", cost, label, series, log_x=wide, caption=caption),
    ]
    curves = [
        Series(row.name, row.fit["curve"]["steps"], row.fit["curve"]["losses"])
        for row in rows[:_CURVES]
        if row.fit and "curve" in row.fit
    ]
    if curves:
        positive = all(np.max(curve.y) > 0 for curve in curves)
        charts.append(
            Lines("Predicted loss", "step", "loss", curves, True, positive, "Each at its safe step size.")
        )
    return charts
