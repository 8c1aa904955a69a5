"""The engine's array operations in PyTorch, on any device."""

from typing import Any

import torch
from torch.nn import functional

from gramian.frames.layout.moves import Index
from gramian.frames.potential.arrays import Arrays


class TorchArrays(Arrays):
    library: Any = torch

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(dtype)
        self.device = device

    def zeros(self, shape: tuple[int, ...]) -> Any:
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def empty(self, shape: tuple[int, ...]) -> Any:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def index(self, index: Index) -> Any:
        key = id(index), False
        if key not in self._held:
            self._held[key] = index, torch.tensor(index, device=self.device)
        return self._held[key][1]

    def add_at(self, vector: Any, index: Index, values: Any) -> None:
        vector.index_add_(0, self.index(index).ravel(), values.ravel())

    def _prepare(self, matrix: Any) -> Any:
        columns, starts = (
            torch.tensor(index, dtype=torch.int64, device=self.device)
            for index in (matrix.indices, matrix.indptr[:-1])
        )
        return columns, starts, torch.tensor(matrix.data, dtype=self.dtype, device=self.device)

    def _times(self, matrix: Any, stack: Any) -> Any:
        # A weighted bag of embeddings is a sparse row times a dense matrix, and runs on every device.
        columns, starts, values = matrix
        return functional.embedding_bag(columns, stack, starts, mode="sum", per_sample_weights=values)
