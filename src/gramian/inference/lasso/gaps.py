"""The lasso's duality gap, for unit signals and unit atoms that each carry their own weight.

Any t with |b_j . t| <= weight_j for all j (b_j . t <= weight_j for non-negative codes) proves that the
objective of codes w with residual r exceeds the least by at most

    1/2 |r - t|^2 + sum_j (weight_j |w_j| - w_j b_j . t).

No term is negative, so nothing cancels. A solver proposes t, which is shrunk here until it is feasible.
"""

import math
from typing import Any

import numpy as np

from gramian.inference.lasso.loops import add, assign, dot, entry, inner, subtract_rows
from gramian.inference.lasso.problem import Batch
from gramian.runtime.arguments import Array

# A bound counts as kept if b_j . t passes it by less than this times |t|, since no smaller product can be
# told from 0. Without the allowance nothing could be proved for a weight that is itself below rounding.
ROUNDING = 1e-13


@inner
def fill_weights(weights: Array, level: float, norms: Array) -> None:
    """Each unit atom's weight for one unit signal. Any weight above 1 keeps an atom out."""
    for j in range(len(norms)):
        weights[j] = level / norms[j]


def certify(batch: Batch, codes: Array, duals: Array, correlations: Array, shares: Array) -> None:
    """Fill each row of `shares` with the gap, objective and squared error, over the objective at w = 0.

    `codes` are as the caller gets them; `correlations` is duals @ atoms.T.
    """
    room = np.empty((3, max(batch.atoms.shape)))
    _certify(batch, codes, duals, correlations, shares, room, np.empty(len(batch.atoms), np.uintp))


@entry
def _certify(
    batch: Batch, codes: Array, duals: Array, correlations: Array, shares: Array, room: Array, used: Any
) -> None:
    total, length = batch.atoms.shape
    residual, weights, values = room[0], room[1], room[2]
    mirror = 1.0 if batch.nonnegative else -1.0
    for row in range(len(codes)):
        dual, products = duals[row], correlations[row]
        allowance = ROUNDING * math.sqrt(dot(dual, dual, length))
        fill_weights(weights, batch.levels[row], batch.norms)
        broken, count, shrinkage = 0, np.intp(0), 1.0
        for j in range(total):
            broken += max(products[j], mirror * products[j]) - allowance > weights[j]
        for j in range(total if broken else 0):
            reach = max(products[j], mirror * products[j])
            if shrinkage * reach - allowance > weights[j]:
                shrinkage = weights[j] / reach
        for j in range(total):
            if codes[row, j] != 0:
                used[count] = j
                count += 1
        cost = slack = 0.0
        for i in range(count):
            atom = used[i]
            values[i] = codes[row, atom] / (batch.sizes[row] / batch.norms[atom])
            cost += weights[atom] * abs(values[i])
            slack += abs(weights[atom] * abs(values[i]) - shrinkage * values[i] * products[atom])
        assign(residual, batch.signals[row], 1.0, length)
        subtract_rows(residual, length, values, count, batch.atoms, used)
        error = dot(residual, residual, length)
        add(residual, dual, -shrinkage, length)
        shares[row, 0] = dot(residual, residual, length) + 2 * slack
        shares[row, 1] = error + 2 * cost
        shares[row, 2] = error
