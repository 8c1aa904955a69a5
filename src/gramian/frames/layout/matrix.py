"""The global frame as an explicit sparse matrix, for small networks."""

import math
from collections.abc import Callable
from functools import reduce
from itertools import accumulate

import numpy as np
from scipy import sparse

from gramian.frames.layout.axes import stage_maps
from gramian.frames.layout.model import Layout, Piece, Stage
from gramian.runtime.arguments import Array
from gramian.runtime.memory import require_memory

_BYTES_PER_ENTRY = 64


def kernel_shape(stage: Stage) -> tuple[int, int, int, int]:
    return len(stage.outputs), len(stage.inputs) // stage.groups, *stage.window


def piece_matrix(
    layout: Layout, piece: Piece, boundary: str, kernel: Callable[[Stage], Array]
) -> sparse.csr_array:
    """A piece without its sign and factor, given each stage's kernel."""
    if piece.term is None:
        return sparse.eye_array(layout.codes[piece.code].size, format="csr")
    stages = layout.terms[piece.term].stages
    matrix = reduce(
        lambda first, then: then @ first,
        (_stage_matrix(layout, stage, boundary, kernel(stage)) for stage in stages),
    )
    return matrix.T if piece.transposed else matrix


def assemble(layout: Layout, matrix_of: Callable[[Piece], sparse.csr_array]) -> sparse.csr_array:
    """The sum of the pieces' matrices, each at its block."""
    if not layout.codes:
        return sparse.csr_array((0, 0))
    tops, lefts = [0, *accumulate(layout.row_sizes)], layout.column_starts
    rows, columns, values = [np.zeros(0, np.intp)], [np.zeros(0, np.intp)], [np.zeros(0)]
    for piece in layout.pieces:
        entries = matrix_of(piece).tocoo()
        rows.append(entries.row.astype(np.intp) + tops[piece.row])
        columns.append(entries.col.astype(np.intp) + lefts[piece.code])
        values.append(entries.data)
    places = (np.concatenate(rows), np.concatenate(columns))
    return sparse.csr_array((np.concatenate(values), places), shape=layout.shape)


def structure(layout: Layout, boundary: str) -> sparse.csr_array:
    """A matrix that is positive exactly where some weights make B non-zero."""
    return assemble(
        layout,
        lambda piece: piece_matrix(layout, piece, boundary, lambda stage: np.ones(kernel_shape(stage))),
    )


def _stage_matrix(layout: Layout, stage: Stage, boundary: str, kernel: Array) -> sparse.csr_array:
    down, across = stage_maps(layout.graph, stage, boundary, stage.gathers)
    outputs, reads = kernel.shape[:2]
    kernel = kernel.reshape(outputs, reads, down.taps, across.taps)
    require_memory(
        _BYTES_PER_ENTRY * outputs * reads * len(down.tap) * len(across.tap),
        "The explicit matrix of a layer",
        "Use a smaller input or fewer channels.",
    )
    values = kernel[:, :, down.tap[:, None], across.tap] * np.outer(down.value, across.value)
    output = np.arange(outputs)[:, None, None, None]
    read = output // (outputs // stage.groups) * reads + np.arange(reads)[:, None, None]
    (height, tall), (width, wide) = down.shape, across.shape
    rows = ((stage.outputs.start + output) * height + down.row[:, None]) * width + across.row
    columns = ((stage.inputs.start + read) * tall + down.column[:, None]) * wide + across.column
    places = tuple(np.broadcast_to(index, values.shape).ravel() for index in (rows, columns))
    return sparse.csr_array(
        (values.ravel(), places), shape=(math.prod(stage.target), math.prod(stage.source))
    )
