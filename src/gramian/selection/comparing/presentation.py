"""The verdict, tables, notes and charts of a ranking. The measure supplies what is particular to it."""

from collections import defaultdict
from collections.abc import Sequence

from gramian.display import Bars, Chart, Lines, Series, Table
from gramian.errors import listing
from gramian.runtime.arguments import shape_text
from gramian.selection.comparing.budget import Budget
from gramian.selection.comparing.fit import fit_charts, fit_columns, fit_verdict
from gramian.selection.comparing.rows import Row
from gramian.selection.measures.base import Columns, Measure

_WHOLE_TABLE = 40
_HEAD = 15
_BARS = 9  # so that each label has room for two lines
_MOST_NOTES = 8
_MOST_POINTS = 4000


def verdict(
    ranked: Sequence[Row], left_out: Sequence[Row], measure: Measure, budget: Budget, labelled: bool
) -> str:
    """Which candidate to prefer, how sure that is, and what training it will be like."""
    if not ranked:
        near = next((row for row in left_out if row.error is None), None)
        if near is None:
            return "There is no candidate to prefer: none could be built."
        return (
            f"No candidate is within the budget. The nearest is {near.name}, with {budget.complaint(near)}."
        )
    if not ranked[0].connected:
        return "There is no candidate to prefer: the output of each ignores its input."
    best, fit = ranked[0], ranked[0].fit
    if fit and not fit["fits"] and len(ranked) > 1:
        choice = f"Of {len(ranked):,} candidates {best.name} has {measure.reason(best)}."
    else:
        choice = measure.verdict(ranked)
    advice = ""
    if labelled:
        advice = 'Your labels did not decide this order: for that, rank with by="data" (--by data).'
    elif measure.needs_graph and len(ranked) > 1 and best.accuracy is None and 'by="data"' not in choice:
        advice = 'If you have labelled rows, by="data" (--by data) is the surer guide.'
    return " ".join(filter(None, (choice, advice, fit_verdict(ranked))))


def table(title: str, rows: Sequence[Row], measure: Measure, leads: bool) -> Table:
    """Rows under the columns that apply to them. A long table shows its head."""
    shown = rows if len(rows) <= _WHOLE_TABLE else rows[:_HEAD]
    columns: Columns = {
        "rank": lambda row: f"={row.rank:,}" if row.tied else row.rank,
        "name": lambda row: row.name,
        **measure.columns(shown),
        "parameters": lambda row: row.parameters,
        "macs": lambda row: row.macs,
        **fit_columns(shown),
    }
    cells = [[cell(row) for cell in columns.values()] for row in shown]
    return Table(
        _counted(title, shown, rows), list(columns), cells, measure.meaning() if leads else "", leads
    )


def left_out_table(rows: Sequence[Row], budget: Budget) -> Table:
    """Each candidate that was not ranked, and why."""
    shown = rows if len(rows) <= _WHOLE_TABLE else rows[: _HEAD // 3]
    cells = [(row.name, row.error or budget.complaint(row)) for row in shown]
    return Table(_counted("Left out", shown, rows), ("name", "why"), cells)


def problems_table(rows: Sequence[Row]) -> Table:
    """The worst problem of each row, with the candidates that share it."""
    holders = defaultdict(list)
    for row in rows:
        holders[row.problems[0]].append(row.name)
    cells = [(listing(names, 3), problem) for problem, names in holders.items()]
    return Table("Problems found", ("name", "problem and fix"), cells[:_HEAD])


def _counted(title: str, shown: Sequence[Row], rows: Sequence[Row]) -> str:
    return title if len(shown) == len(rows) else f"{title} (the first {len(shown)} of {len(rows):,})"


def row_notes(ranked: Sequence[Row]) -> list[str]:
    """Each approximation once, with the candidates that it concerns."""
    notes = []
    if len(shapes := sorted({row.input_shape for row in ranked})) > 1:
        found = listing(map(shape_text, shapes))
        notes.append(f"The candidates read inputs of different shapes ({found}). Scores compare best on one.")
    holders = defaultdict(list)
    for row in ranked:
        for note in row.notes:
            holders[note].append(row.name)
    for note, names in list(holders.items())[:_MOST_NOTES]:
        notes.append(note if len(names) == len(ranked) else f"{listing(names, 3)}: {note}")
    if (more := len(holders) - _MOST_NOTES) > 0:
        notes.append(f"{more:,} more notes are in the rows themselves, and in the JSON.")
    return notes


def charts(ranked: Sequence[Row], front: Sequence[Row], measure: Measure, cost: str) -> list[Chart]:
    """The leaders, each candidate's merit against its cost with the front, and the predicted losses."""
    rows = [row for row in ranked if row.connected and not row.broken]
    if not rows:
        return []

    def points(some: Sequence[Row]) -> tuple[list[int], list[float | None]]:
        return [getattr(row, cost) for row in some], [measure.merit(row)[1] for row in some]

    label, better = measure.merit(rows[0])[0], f"{measure.better} is better."
    leaders, cloud, costs = rows[:_BARS], rows[:: -(-len(rows) // _MOST_POINTS)], points(rows)[0]
    series = [
        Series("candidates", *points(cloud), "points", [row.name for row in cloud]),
        Series("front", *points(front), "steps"),
    ]
    sampled = f" {len(cloud):,} of {len(rows):,} are drawn." * (len(cloud) < len(rows))
    caption = f"{better} Nothing as cheap ranks ahead of a candidate on the front.{sampled}"
    return [
        Bars("The leading candidates", label, [row.name for row in leaders], points(leaders)[1], better),
        Lines("The trade-off front", cost, label, series, max(costs) > 10 * min(costs), caption=caption),
        *fit_charts(rows),
    ]
