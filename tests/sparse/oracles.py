"""The lasso written the obvious way."""

from itertools import product

import numpy as np


def objective(x, b, codes, penalty):
    return ((x - codes @ b.T) ** 2).sum(axis=-1) / 2 + penalty * np.abs(codes).sum(axis=-1)


def textbook_gap(x, b, codes, penalty, nonnegative=False):
    """Primal less dual, with the residual shrunk into the dual's feasible set."""
    residual = x - codes @ b.T
    reach = (residual @ b if nonnegative else np.abs(residual @ b)).max(axis=-1, keepdims=True)
    dual = residual * (penalty / np.maximum(reach, penalty))
    return objective(x, b, codes, penalty) - (dual * (x - dual / 2)).sum(axis=-1)


def least_by_enumeration(x, b, penalty, nonnegative=False):
    """The least objective of each signal, from the stationary point of every pattern of signs."""
    least = (x**2).sum(axis=1) / 2
    for signs in map(np.array, product((0, 1) if nonnegative else (-1, 0, 1), repeat=b.shape[1])):
        part = b[:, signs != 0]
        if part.size and np.linalg.matrix_rank(part) == part.shape[1]:
            values = np.linalg.solve(part.T @ part, (x @ part - penalty * signs[signs != 0]).T).T
            least = np.minimum(least, objective(x, part, values.clip(0) if nonnegative else values, penalty))
    return least


def convolution_matrix(filters, height, width, boundary):
    """Column (m, i, j) is filter m laid with its centre on pixel (i, j)."""
    count, channels, tall, wide = filters.shape
    matrix = np.zeros((channels, height, width, count, height, width))
    for i, j, down, across in product(range(height), range(width), range(tall), range(wide)):
        row, column = i + down - tall // 2, j + across - wide // 2
        if boundary == "periodic" or (0 <= row < height and 0 <= column < width):
            matrix[:, row % height, column % width, :, i, j] += filters[:, :, down, across].T
    return matrix.reshape(channels * height * width, -1)
