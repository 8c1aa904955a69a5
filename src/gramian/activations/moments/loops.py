"""Compiled inner loops for Gaussian moments.

A field is (I, P, M). Its left statistics are (I, P), and its right ones (I or 1, P or 1, M).
"""

import math

import numpy as np
from numpy.typing import NDArray

from gramian.runtime.arguments import Array
from gramian.runtime.compiled import compiled

SNAP = 1 - 4e-15  # a correlation beyond this is 1 but for rounding
TOLERANCE = 1e-13  # on a cut series, as a share of the root of the two second moments
_CHUNK = 256
_FUSED = {"contract"}


def _arcsine_terms(count: int) -> tuple[float, ...]:
    """A polynomial p, highest power first, with asin(s) = s + s^3 p(s^2) to rounding for s^2 <= 1/4."""
    taylor = [math.comb(2 * k, k) / 4**k / (2 * k + 1) for k in range(1, 40)]
    polynomial = np.polynomial.Polynomial
    economized = polynomial(taylor).convert(domain=[0, 0.25], kind=np.polynomial.Chebyshev).truncate(count)
    return tuple(float(term) for term in economized.convert(kind=polynomial).coef[::-1])


_ARCSINE = _arcsine_terms(12)


@compiled(inline="always")
def _correlation(covariance: float, inverse_left: float, inverse_right: float) -> float:
    rho = covariance * inverse_left * inverse_right
    return 1.0 if rho > SNAP else (-1.0 if rho < -SNAP else rho)


@compiled(inline="always")
def supplement(rho: float) -> float:
    """pi - acos(rho), with no branch and no library call, so that loops over it vectorise."""
    size = abs(rho)
    outer = size > 0.5
    square = 0.5 - 0.5 * size if outer else size * size
    root = math.sqrt(square)
    terms = _ARCSINE
    fourth = square * square
    even = (
        (((terms[1] * fourth + terms[3]) * fourth + terms[5]) * fourth + terms[7]) * fourth + terms[9]
    ) * fourth
    odd = (
        (((terms[0] * fourth + terms[2]) * fourth + terms[4]) * fourth + terms[6]) * fourth + terms[8]
    ) * fourth
    arc = root + root * square * (even + terms[11] + square * (odd + terms[10]))
    angle = 2 * arc if outer else math.pi / 2 - arc
    return math.pi - angle if rho > 0 else angle


@compiled(fastmath=_FUSED)
def two_slope_moments(
    field: Array,
    scale: float,
    shift: float,
    left: Array,
    right: Array,
    inverse_right: Array,
    linear: float,
    jump: float,
    values: Array,
    slopes: Array,
) -> None:
    """The arc-cosine kernels, for the covariances `scale * field + shift` and the deviations given."""
    jump /= 2 * math.pi
    for i in range(field.shape[0]):
        for p in range(field.shape[1]):
            deviation = left[i, p]
            inverse = 1 / deviation if deviation > 0 else 0.0
            side = (i if right.shape[0] > 1 else 0, p if right.shape[1] > 1 else 0)
            others, inverses = right[side], inverse_right[side]
            row, value, slope = field[i, p], values[i, p], slopes[i, p]
            for m in range(len(row)):
                rho = _correlation(scale * row[m] + shift, inverse, inverses[m])
                overlap = linear + jump * supplement(rho)
                slope[m] = overlap
                value[m] = deviation * others[m] * (rho * overlap + jump * math.sqrt((1 - rho) * (1 + rho)))


@compiled(fastmath=_FUSED)
def series_moments(
    field: Array,
    scale: float,
    shift: float,
    left: Array,
    right: Array,
    values: Array,
    slopes: Array,
    unsettled: NDArray[np.bool_],
) -> int:
    """Mehler's series, from `left` (I, P, record) and `right` (I or 1, P or 1, record, M).

    Marks, and counts, the entries whose series has not converged; their tails are lumped at the power 256.
    """
    count = min(left.shape[2], right.shape[2]) - 5
    rhos, plain, divided = np.empty(_CHUNK), np.empty(_CHUNK), np.empty(_CHUNK)
    marked = 0
    for i in range(field.shape[0]):
        for p in range(field.shape[1]):
            own = left[i, p]
            inverse = 1 / own[0] if own[0] > 0 else 0.0
            other = right[i if right.shape[0] > 1 else 0, p if right.shape[1] > 1 else 0]
            for start in range(0, field.shape[2], _CHUNK):
                stop = min(start + _CHUNK, field.shape[2])
                size, row, deviations = stop - start, field[i, p, start:stop], other[0, start:stop]
                for m in range(size):
                    rhos[m] = _correlation(
                        scale * row[m] + shift, inverse, 1 / deviations[m] if deviations[m] > 0 else 0.0
                    )
                    plain[m] = divided[m] = 0.0
                terms = count
                if count > 48:
                    terms = min(count, 4 * int(10 / max(-math.log(np.abs(rhos[:size]).max()), 1e-9)) + 4)
                for k in range(terms - 4, -1, -4):
                    a0, a1, a2, a3 = own[k + 5], own[k + 6], own[k + 7], own[k + 8]
                    b0, b1 = other[k + 5, start:stop], other[k + 6, start:stop]
                    b2, b3 = other[k + 7, start:stop], other[k + 8, start:stop]
                    w0, w1, w2, w3 = 1 / (k + 1), 1 / (k + 2), 1 / (k + 3), 1 / (k + 4)
                    for m in range(size):
                        rho, c0, c1, c2, c3 = rhos[m], a0 * b0[m], a1 * b1[m], a2 * b2[m], a3 * b3[m]
                        plain[m] = (((plain[m] * rho + c3) * rho + c2) * rho + c1) * rho + c0
                        upper = (divided[m] * rho + c3 * w3) * rho + c2 * w2
                        divided[m] = (upper * rho + c1 * w1) * rho + c0 * w0
                value, slope, means = values[i, p, start:stop], slopes[i, p, start:stop], other[1, start:stop]
                for m in range(size):
                    value[m] = own[1] * means[m] + own[0] * deviations[m] * rhos[m] * divided[m]
                    slope[m] = plain[m]
                if own[2] > 0 or own[3] > 0:
                    marks = unsettled[i, p, start:stop]
                    marked += _lump_tails(own, other, start, rhos, count, value, slope, marks)
    return marked


@compiled()
def _lump_tails(
    own: Array,
    other: Array,
    start: int,
    rhos: Array,
    count: int,
    value: Array,
    slope: Array,
    unsettled: NDArray[np.bool_],
) -> int:
    marked = 0
    for m in range(len(value)):
        size = abs(rhos[m])
        if size * count > count - 32:  # otherwise |rho|^count < exp(-32)
            column = start + m
            lump = size
            for _ in range(8):
                lump *= lump
            value[m] += own[2] * other[2, column] * lump * rhos[m]
            slope[m] += own[3] * other[3, column] * lump
            same = rhos[m] == 1 and abs(own[0] - other[0, column]) <= 4e-15 * own[0]
            same = same and abs(own[3] - other[3, column]) <= 1e-7 * own[3]
            cut = own[3] * other[3, column] * math.exp((size - 1) * min(count, 256 * 64))
            if not same and cut > TOLERANCE * own[4] * other[4, column]:
                unsettled[m] = True
                marked += 1
    return marked


@compiled(fastmath={"contract", "reassoc"})
def project(row: NDArray[np.intp], z: Array, weighted: Array, coefficients: Array) -> None:
    """Add sum(weighted * h_k(z)) over each panel to its row, h_k the orthonormal Hermite polynomials."""
    roots = np.sqrt(np.arange(coefficients.shape[1] + 1.0))
    points, terms = z.ravel(), weighted.ravel()
    start = 0
    while start < len(row):
        stop = start
        while stop < len(row) and row[stop] == row[start]:
            stop += 1
        x = points[start * z.shape[1] : stop * z.shape[1]]
        now, before = terms[start * z.shape[1] : stop * z.shape[1]].copy(), np.zeros(len(x))
        for k in range(coefficients.shape[1]):
            total, back, inverse = 0.0, roots[k], 1 / roots[k + 1]
            for m in range(len(x)):
                total += now[m]
                before[m] = (x[m] * now[m] - back * before[m]) * inverse
            now, before = before, now
            coefficients[row[start], k] += total
        start = stop
