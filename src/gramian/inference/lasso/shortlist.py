"""The few atoms that are watched between two looks at the whole dictionary."""

import math
from typing import Any, NamedTuple

import numpy as np

from gramian.inference.lasso.loops import aligned, inner
from gramian.runtime.arguments import Array

_LONGEST = 256


class Shortlist(NamedTuple):
    """`atoms` with their present `products` with the residual, and the `limits` that those must keep.

    `links[i, j]` is the product of active atom i with listed atom j, copied from the Gram matrix.
    """

    atoms: Any
    products: Array
    limits: Array
    links: Array


def empty_shortlist(total: int, most: int) -> Shortlist:
    """Room to watch a dictionary of `total` atoms, of which `most` may be active."""
    listed = min(total, max(16, total // 64), _LONGEST)
    return Shortlist(np.empty(listed, np.uintp), np.empty(listed), np.empty(listed), aligned(most, listed))


@inner
def nominate(shortlist: Shortlist, correlations: Array, bounds: Array, mirror: float) -> None:
    """From each of some interleaved groups, list the atom furthest past its bound, or nearest to it."""
    atoms, best = shortlist.atoms, shortlist.limits
    listed, total = len(atoms), len(correlations)
    for i in range(listed):
        atoms[i], best[i] = i, -math.inf
    for first in range(0, total, listed):
        for i in range(min(listed, total - first)):
            j = np.uintp(first + i)
            excess = max(correlations[j], mirror * correlations[j]) - bounds[j]
            atoms[i] = j if excess > best[i] else atoms[i]
            best[i] = excess if excess > best[i] else best[i]
    for i in range(listed):
        shortlist.products[i], shortlist.limits[i] = correlations[atoms[i]], bounds[atoms[i]]


@inner
def worst_offender(products: Array, limits: Array, mirror: float) -> tuple[int, float]:
    """The place of the product furthest past its limit, and how far that is; at most 0 if none is past.

    Positive floats order as their bits do, so with the place in the low bits one integer maximum finds both.
    """
    key = 0
    for i in range(len(limits)):
        excess = max(products[i], mirror * products[i]) - limits[i]
        key = max(key, np.float64(excess).view(np.int64) & -_LONGEST | i)
    place = key & (_LONGEST - 1)
    return place, max(products[place], mirror * products[place]) - limits[place]
