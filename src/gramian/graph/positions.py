"""Pooling and padding as fixed linear maps on positions, one small matrix per axis."""

from typing import TypeAlias

import numpy as np

from gramian.graph.nodes import AdaptiveAvgPool, AvgPool, GlobalAvgPool, Pad, Pool, Shape, grid
from gramian.runtime.arguments import Array

PositionMap: TypeAlias = Pool | AdaptiveAvgPool | GlobalAvgPool | Pad


def axis_maps(node: PositionMap, shape: Shape) -> tuple[Array, Array]:
    """Matrices (rows, columns) such that each channel x of the input becomes `rows @ x @ columns.T`.

    Max pooling is not linear; it gets the average over the same windows.
    """
    sides, counts = grid(shape)[1:], grid(node.output_shape([shape]))[1:]
    return _axis_map(node, 0, sides[0], counts[0]), _axis_map(node, 1, sides[1], counts[1])


def _axis_map(node: PositionMap, axis: int, side: int, count: int) -> Array:
    if isinstance(node, Pad):
        return np.eye(count, side, k=-node.sizes[2 if axis == 0 else 0])
    index = np.arange(count)[:, None]
    if isinstance(node, Pool):
        start = index * node.step[axis] - node.padding[axis]
        stop = np.minimum(start + node.kernel[axis], side + node.padding[axis])
    else:
        start, stop = index * side // count, -(-(index + 1) * side // count)
    inside = (np.arange(side) >= start) & (np.arange(side) < stop)
    if isinstance(node, AvgPool) and node.count_padding:
        return inside / (stop - start)
    return inside / inside.sum(axis=1, keepdims=True)
