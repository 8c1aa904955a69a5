"""A lower bound that counts what fixed identities cost, from a convex relaxation and its dual.

A unit's column lies in a subspace V: the line of its fixed entries, plus the row bands in which it is free.
For any symmetric Y, with F = B B^T,

    FP = |F|^2 >= 2 <Y, F> - |Y|^2 >= 2 sum over units of (least eigenvalue of Y on V) - |Y|^2.

Y is taken to be a multiple of I on each row band, and on each pair of bands that some fixed entries join. The
best such Y is F itself when every unit may split among directions in its V, a convex problem. The bound is
evaluated from Y alone, so it holds however roughly that problem is solved.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import combinations, combinations_with_replacement
from typing import TypeAlias

import numpy as np
from scipy import sparse

from gramian.frames.lbfgs import descend
from gramian.frames.pattern import Pattern
from gramian.runtime.arguments import Array

Direction: TypeAlias = dict[int, float]  # a unit vector over row bands

_ROUNDS = 6


def joins_rows(pattern: Pattern, column: int) -> bool:
    """Whether a column band has fixed entries in several row bands. If none has, the cuts' bound is as good."""
    return len(pattern.fixed[column].keys() - pattern.free[column]) > 1


def relaxed_bound(pattern: Pattern, units: Mapping[int, int]) -> tuple[float, dict[tuple[int, int], float]]:
    """A bound on the excess among `units` of each column band, and how they spread over the row bands."""
    relaxation = _Relaxation(pattern, units)
    bases = {column: _basis(pattern, column) for column in units}
    coupled = [column for column in units if relaxation.couples(column)]
    directions = [(column, direction) for column in units for direction in bases[column]]
    best, amounts = 0.0, np.ones(0)
    for _ in range(_ROUNDS):
        amounts, dual, costs = relaxation.solve(directions, amounts)
        least = dict.fromkeys(units, math.inf)
        for (column, _), cost in zip(directions, costs, strict=True):
            least[column] = min(least[column], cost)
        fresh = []
        for column in coupled:
            value, direction = relaxation.least_direction(bases[column], dual)
            if value < least[column] - 1e-4:
                fresh.append((column, direction))
            least[column] = min(least[column], value)
        best = max(best, sum(count * (2 * least[at] - 1) for at, count in units.items()) - float(dual @ dual))
        if not fresh:
            break
        directions += fresh
    loads: defaultdict[tuple[int, int], float] = defaultdict(float)
    for (column, direction), amount in zip(directions, amounts, strict=False):
        for row, value in direction.items():
            loads[column, row] += amount * value**2
    return max(0.0, best - 1e-12 * sum(units.values())), dict(loads)


def _basis(pattern: Pattern, column: int) -> list[Direction]:
    """An orthonormal basis of the band's V, with each row band as one coordinate."""
    free = pattern.free[column]
    line = {row: value for row, value in pattern.fixed[column].items() if row not in free}
    length = math.hypot(*line.values())
    return [{row: 1.0} for row in sorted(free)] + [{row: line[row] / length for row in line}] * bool(line)


class _Relaxation:
    """Y is held as a vector whose plain norm is |Y|: one entry per row band, and one per joined pair."""

    def __init__(self, pattern: Pattern, units: Mapping[int, int]) -> None:
        self.pattern, self.units = pattern, units
        self.partners: defaultdict[int, set[int]] = defaultdict(set)
        pairs = {(row, row) for column in units for row in pattern.touched(column)}
        for column in units:
            for one, other in combinations(sorted(pattern.fixed[column].keys() - pattern.free[column]), 2):
                pairs.add((one, other))
                self.partners[one].add(other)
                self.partners[other].add(one)
        self.places = {pair: at for at, pair in enumerate(sorted(pairs))}
        self.lengths = np.sqrt([pattern.bands[a].size * (1.0 if a == b else 2.0) for a, b in self.places])

    def couples(self, column: int) -> bool:
        """Whether Y on the band's V can have entries off the diagonal of `_basis`."""
        touched = self.pattern.touched(column)
        return any(self.partners[row] & touched for row in self.pattern.free[column])

    def solve(self, directions: list[tuple[int, Direction]], earlier: Array) -> tuple[Array, Array, Array]:
        """The units along each direction that minimise |F|^2, then Y = F, then v^T Y v for each direction v."""
        cells = [
            (self.places[a, b], at, direction[a] * direction[b] * (1 if a == b else 2))
            for at, (_, direction) in enumerate(directions)
            for a, b in combinations_with_replacement(sorted(direction), 2)
            if (a, b) in self.places
        ]
        places, numbers, values = map(np.array, zip(*cells, strict=True))
        spread = sparse.csr_array((values / self.lengths[places], (places, numbers)))
        spread.resize(len(self.places), len(directions))
        gather = spread.T.tocsr()
        columns, band = np.unique([column for column, _ in directions], return_inverse=True)
        counts = np.array([self.units[column] for column in columns], float)
        total = counts.sum()

        def amounts_at(roots: Array) -> tuple[Array, Array]:
            scale = (counts / np.bincount(band, roots**2))[band]
            return scale * roots**2, scale

        def objective(points: Array) -> tuple[Array, Array]:
            amounts, scale = amounts_at(points[0])
            dual = spread @ amounts
            costs = gather @ dual
            costs -= (np.bincount(band, amounts * costs) / counts)[band]
            return np.array([dual @ dual / total]), (4 / total * scale * points[0] * costs)[None]

        known = np.pad(earlier, (0, len(directions) - len(earlier))) + 0.01 * counts[band]
        start = np.sqrt(known * (counts / np.bincount(band, known))[band] / counts.mean())
        amounts, _ = amounts_at(descend(objective, start[None], steps=480, tolerance=1e-12).points[0])
        dual = spread @ amounts
        return amounts, dual, gather @ dual

    def least_direction(self, basis: list[Direction], dual: Array) -> tuple[float, Direction]:
        """The least eigenvalue of Y on the span of `basis`, and its eigenvector."""
        rows = sorted({row for direction in basis for row in direction})
        vectors = np.array([[direction.get(row, 0.0) for direction in basis] for row in rows])
        matrix = np.zeros((len(rows), len(rows)))
        for a, b in combinations_with_replacement(range(len(rows)), 2):
            if (place := self.places.get((rows[a], rows[b]))) is not None:
                matrix[a, b] = matrix[b, a] = dual[place] / self.lengths[place]
        values, found = np.linalg.eigh(vectors.T @ matrix @ vectors)
        return float(values[0]), dict(zip(rows, (vectors @ found[:, 0]).tolist(), strict=True))
