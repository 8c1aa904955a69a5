"""The best of the lower bounds that apply to a layout.

Each treats a convolution, a pooling or a shared weight as if its entries were all free. That can only lower
the minimum, as can leaving units out, so each bound holds for the frame as it is.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gramian.frames.bounds.chain import as_chain, least_excess
from gramian.frames.bounds.cuts import cut_bound, densest_levels
from gramian.frames.bounds.relaxation import joins_rows, relaxed_bound
from gramian.frames.layout import Layout
from gramian.frames.layout.pairs import live_columns
from gramian.frames.pattern import Pattern, frame_pattern
from gramian.frames.peeling import peel


@dataclass(frozen=True)
class LowerBound:
    """A proved lower bound on E. `shares[row, code]` is the part of a code's squared norm that the relaxed
    problem puts in a row block; it sums to 1 over the rows of each code, and makes a good start for descent.
    """

    excess: float
    method: str
    shares: Mapping[tuple[int, int], float]


def lower_bound(layout: Layout, boundary: str = "zero", pattern: Pattern | None = None) -> LowerBound:
    """The greatest of the bounds from minimum cuts, from fixed identities and, for a chain, from ranks."""
    pattern = pattern or frame_pattern(layout)
    live, peeled = live_columns(layout, boundary), peel(pattern)
    units = {at: count for at, count in _live_units(pattern, live).items() if at not in peeled}
    reach = {column: pattern.touched(column) for column in units}
    levels, loads = densest_levels(units, reach, dict(enumerate(band.size for band in pattern.bands)))
    excess, method = cut_bound(levels, _orthonormal(pattern, units)), "minimum cuts"

    crowded = {at: units[at] for level in levels if level.units >= level.rows for at in level.columns}
    later = {at: count for at, count in crowded.items() if pattern.fixed[at].keys() - pattern.free[at]}
    later = {at: count for at, count in later.items() if pattern.bands[at].axis[1] > 0}
    for group in (crowded, later)[: 1 + (later != crowded)]:
        if any(joins_rows(pattern, column) for column in group):
            value, spread = relaxed_bound(pattern, group)
            if group is crowded:
                loads = {edge: load for edge, load in loads.items() if edge[0] not in group} | spread
            if value > excess:
                excess, method = value, "a convex relaxation with the identities fixed"
    if layout.is_chain and layout.codes and (value := least_excess(as_chain(layout, live))[0]) > excess:
        excess, method = value, "ranks along the chain"

    for column, refuge in peeled.items():
        parts = pattern.fixed[column] if refuge is None else {refuge.band: 1.0}
        norm = sum(value**2 for value in parts.values())
        loads |= {(column, row): pattern.bands[column].size * value**2 / norm for row, value in parts.items()}
    return LowerBound(excess, method, _shares(pattern, loads))


def _live_units(pattern: Pattern, live: Sequence[int]) -> dict[int, int]:
    """For each column band, a number of its columns that are certainly not zero by structure."""
    dead = [-count for count in live]
    for column in pattern.columns:
        dead[pattern.bands[column].axis[1]] += pattern.bands[column].size
    counts = {
        at: pattern.bands[at].size - (0 if pattern.fixed[at] else max(0, dead[pattern.bands[at].axis[1]]))
        for at in pattern.columns
    }
    return {column: count for column, count in counts.items() if count > 0}


def _orthonormal(pattern: Pattern, units: Mapping[int, int]) -> dict[int, int]:
    """Bands that hold nothing but identities, and no two of which share a row."""
    chosen, taken = {}, set[int]()
    for column in reversed(list(units)):
        if not pattern.free[column] and taken.isdisjoint(pattern.fixed[column]):
            chosen[column] = units[column]
            taken.update(pattern.fixed[column])
    return chosen


def _shares(pattern: Pattern, loads: Mapping[tuple[int, int], float]) -> dict[tuple[int, int], float]:
    blocks: defaultdict[tuple[int, int], float] = defaultdict(float)
    totals: defaultdict[int, float] = defaultdict(float)
    for (column, row), load in loads.items():
        code = pattern.bands[column].axis[1]
        blocks[pattern.bands[row].axis[1], code] += load
        totals[code] += load
    return {(row, code): float(load / totals[code]) for (row, code), load in blocks.items() if load > 0}
