"""What a stage does to positions. Every such map is separable, so one axis is described at a time."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from gramian.frames.layout.model import Stage
from gramian.graph import nodes as ops
from gramian.graph.model import Graph
from gramian.graph.positions import PositionMap, axis_maps
from gramian.runtime.arguments import Array

BOUNDARIES = ("zero", "periodic")
Index: TypeAlias = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class AxisMap:
    """One sparse matrix of `shape` for each tap of a filter, as parallel arrays of positive entries.

    Equal maps compare equal, so whatever is derived from one can be cached.
    """

    taps: int
    shape: tuple[int, int]
    tap: Index
    row: Index
    column: Index
    value: Array

    @cached_property
    def _content(self) -> tuple[object, ...]:
        order = np.lexsort((self.column, self.row, self.tap))
        entries = np.array([self.tap, self.row, self.column, self.value], dtype=np.float64)
        return self.taps, self.shape, entries[:, order].tobytes()

    def __hash__(self) -> int:
        return hash(self._content)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AxisMap) and self._content == other._content

    @cached_property
    def transposed(self) -> "AxisMap":
        return AxisMap(self.taps, self.shape[::-1], self.tap, self.column, self.row, self.value)

    @cached_property
    def by_row(self) -> sparse.csr_array:
        """The taps' matrices interleaved: entry (row, column * taps + tap)."""
        places = (self.row, self.column * self.taps + self.tap)
        return sparse.csr_array((self.value, places), shape=(self.shape[0], self.shape[1] * self.taps))

    @cached_property
    def summed(self) -> sparse.csr_array:
        """The sum of the taps' matrices."""
        return sparse.csr_array((self.value, (self.row, self.column)), shape=self.shape)


@dataclass(frozen=True)
class _Window:
    """Tap a of output o reads position o * stride - padding + a * dilation."""

    side: int
    count: int
    kernel: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    def map(self, periodic: bool) -> AxisMap:
        tap, row = np.divmod(np.arange(self.kernel * self.count), self.count)
        column = row * self.stride - self.padding + tap * self.dilation
        inside = periodic | ((column >= 0) & (column < self.side))
        entries = tap[inside], row[inside], column[inside] % self.side
        return AxisMap(self.kernel, (self.count, self.side), *entries, np.ones(len(entries[0])))


_Fixed: TypeAlias = tuple[tuple[PositionMap, ops.Shape], ...]


@lru_cache(maxsize=256)
def identity_map(side: int) -> AxisMap:
    return _Window(side, side).map(False)


def fixed_maps(graph: Graph, name: str, boundary: str) -> list[sparse.csr_array]:
    """The matrices by which a pooling or padding node acts on the rows and on the columns of an image."""
    ((node, shape),) = _anonymous(graph, (name,))
    return [_fixed_map(node, shape, axis, boundary == "periodic") for axis in (0, 1)]


def stage_maps(graph: Graph, stage: Stage, boundary: str) -> tuple[AxisMap, AxisMap]:
    """A stage's maps along height and width: tap (a, b) of its kernel acts as the product of tap a and tap b."""
    before, after = _anonymous(graph, stage.before), _anonymous(graph, stage.after)
    sides = graph.grid(stage.before[-1])[1:] if stage.before else stage.source[1:]
    layer = None if stage.layer is None else graph[stage.layer]

    def window(axis: int) -> _Window:
        if isinstance(layer, ops.Conv):
            settings = (layer.kernel, layer.stride, layer.padding, layer.dilation)
            return _Window(sides[axis], graph.grid(layer.id)[1 + axis], *(pair[axis] for pair in settings))
        return _Window(sides[axis], sides[axis]) if layer is None else _Window(sides[axis], 1, sides[axis])

    periodic = boundary == "periodic"
    return _composed(before, window(0), after, 0, periodic), _composed(before, window(1), after, 1, periodic)


def _anonymous(graph: Graph, names: tuple[str, ...]) -> _Fixed:
    """Nodes without their place in the graph, so that equal ones share cached work."""
    return tuple(
        (graph[name].model_copy(update={"id": "", "inputs": ()}), (1, *graph.grid(graph[name].inputs[0])[1:]))  # type: ignore[misc]
        for name in names
    )


@lru_cache(maxsize=256)
def _fixed_map(node: PositionMap, shape: ops.Shape, axis: int, periodic: bool) -> sparse.csr_array:
    sides = (
        shape[1 + axis],
        node.output_shape([shape])[1 + axis] if isinstance(node, ops.Pad | ops.Pool) else 0,
    )
    if isinstance(node, ops.Pad):
        return _Window(*sides, padding=node.sizes[2 if axis == 0 else 0]).map(periodic).summed
    if isinstance(node, ops.Pool) and periodic:
        window = _Window(*sides, node.kernel[axis], node.step[axis], node.padding[axis])
        return window.map(periodic).summed / node.kernel[axis]
    return sparse.csr_array(axis_maps(node, shape)[axis])


@lru_cache(maxsize=1024)
def _composed(before: _Fixed, window: _Window, after: _Fixed, axis: int, periodic: bool) -> AxisMap:
    result = window.map(periodic)
    for node, shape in after:
        result = _followed(result, _fixed_map(node, shape, axis, periodic))
    for node, shape in reversed(before):
        result = _followed(result.transposed, _fixed_map(node, shape, axis, periodic).T).transposed
    return result


def _followed(first: AxisMap, matrix: sparse.csr_array) -> AxisMap:
    entries = (matrix @ first.by_row).tocoo()
    column, tap = np.divmod(entries.col.astype(np.intp), first.taps)
    shape = (matrix.shape[0], first.shape[1])
    return AxisMap(first.taps, shape, tap, entries.row.astype(np.intp), column, entries.data)
