"""The channel side of two pieces that share rows: the parts of their kernels that meet, in matching groups."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from gramian.frames.layout.footprints import Footprint, Support
from gramian.frames.layout.paths import overlap, shifted


class Cut(NamedTuple):
    """Of a piece's groups those in `kept`, joined `merge` at a time into block-diagonal ones, cropped to `rows`."""

    kept: range
    merge: int
    rows: range
    columns: range

    @property
    def shape(self) -> tuple[int, int, int]:
        """The new groups, and the rows and columns of each."""
        groups = len(self.kept) // self.merge
        return groups, len(self.rows), len(self.columns) // groups


class Operand(NamedTuple):
    """A cut of a term's kernel as an array (taps, groups, rows, columns); if `flipped`, (..., columns, rows)."""

    term: int
    transposed: bool
    support: Support
    cut: Cut
    flipped: bool

    @property
    def taps(self) -> int:
        return self.support.axes[0].taps * self.support.axes[1].taps

    @property
    def shape(self) -> tuple[int, int, int]:
        groups, rows, columns = self.cut.shape
        return (groups, columns, rows) if self.flipped else (groups, rows, columns)

    def of(self, kernel: Any, eye: Callable[[int], Any]) -> Any:
        """The operand from a kernel (outputs, inputs per group, height, width), an array or a tensor."""
        groups, cut = self.support.groups, self.cut
        value = kernel.reshape(groups, len(kernel) // groups, -1, self.taps)
        value = value.swapaxes(1, 2) if self.transposed else value
        if len(cut.kept) < groups:
            value = value[cut.kept.start : cut.kept.stop]
        if cut.merge > 1:
            rows, columns = self.support.block
            spread = value.reshape(-1, cut.merge, rows, 1, columns, self.taps)
            value = spread * eye(cut.merge)[:, None, :, None, None]
            value = value.reshape(-1, cut.merge * rows, cut.merge * columns, self.taps)
        if len(cut.rows) < value.shape[1]:
            value = value[:, cut.rows.start : cut.rows.stop]
        value = value.swapaxes(1, 2) if self.flipped else value
        return value.reshape(-1, self.taps).T.reshape(self.taps, *self.shape)


class Product(NamedTuple):
    """left^T right on the channels `columns` of the two codes, in `groups` blocks. A fixed side has no operand."""

    supports: tuple[Support, Support]
    operands: tuple[Operand | None, Operand | None]
    columns: tuple[range, range]
    groups: int
    scale: float


def product(left: Footprint, right: Footprint) -> Product:
    cuts = _cuts(left.support, right.support)
    operands = [
        Operand(side.piece.term, side.piece.transposed, side.support, cut, flipped)
        if side.learned and side.piece.term is not None
        else None
        for side, cut, flipped in ((left, cuts[0], not right.learned), (right, cuts[1], False))
    ]
    return Product(
        (left.support, right.support),
        (operands[0], operands[1]),
        (cuts[0].columns, cuts[1].columns),
        cuts[0].shape[0],
        left.scale * right.scale,
    )


@lru_cache(maxsize=4096)
def _cuts(left: Support, right: Support) -> tuple[Cut, Cut]:
    """The smallest blocks in which both are block-diagonal on their shared rows."""
    shared = overlap(left.rows, right.rows)
    size = math.lcm(left.block[0], right.block[0])
    if len(shared) % size or any((shared.start - side.rows.start) % side.block[0] for side in (left, right)):
        size = len(shared)
    return _cut(left, shared, size), _cut(right, shared, size)


def _cut(support: Support, shared: range, size: int) -> Cut:
    rows, columns = support.block
    own = shifted(shared, -support.rows.start)
    kept = range(own.start // rows, -(-own.stop // rows))
    merge = len(kept) // (len(shared) // size)
    top = own.start - kept.start * rows
    return Cut(
        kept, merge, range(top, top + size), support.columns[kept.start * columns : kept.stop * columns]
    )
