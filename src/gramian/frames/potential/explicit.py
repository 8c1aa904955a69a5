"""E from the explicit matrix, for the rare frame that is not separable by axis. Differentiable by autograd."""

import torch
from torch import Tensor

from gramian.frames.layout.model import Layout
from gramian.frames.layout.operator import GlobalFrame
from gramian.frames.potential.tensors import TorchArrays
from gramian.runtime.memory import require_memory


def require_explicit_room(layout: Layout) -> None:
    rows, columns = layout.shape
    require_memory(
        48 * columns * (rows + columns),
        "This network reshapes positions into channels, or back, so its Gram is formed in full, which",
        "Pool before reshaping, or use a smaller input.",
    )


def off_diagonal_gram(frame: GlobalFrame, like: Tensor) -> Tensor:
    """The Gram of the unit columns, with zeros on its diagonal, in the precision and on the device of `like`."""
    require_explicit_room(frame.layout)
    with torch.autocast(like.device.type, enabled=False):
        unit = _unit_columns(frame, like)
        gram = unit @ unit.T
    return gram - torch.diag(gram.diagonal())


def _unit_columns(frame: GlobalFrame, like: Tensor) -> Tensor:
    layout = frame.layout
    blocks = []
    for at, code in enumerate(layout.codes):
        rows = frame.apply_code(at, torch.eye(code.size, dtype=like.dtype, device=like.device))
        parts = [
            rows[row].flatten(1) if row in rows else like.new_zeros(code.size, size)
            for row, size in enumerate(layout.row_sizes)
        ]
        blocks.append(torch.cat(parts, dim=1))
    columns = torch.cat(blocks)
    norms, least = columns.square().sum(dim=1, keepdim=True), TorchArrays(like.dtype, like.device).least_norm
    return columns * (norms > least) * norms.clamp(min=least).rsqrt()
