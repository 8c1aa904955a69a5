"""The finite NTK against the torch.func tutorial's Jacobian contraction and neural-tangents, in float64."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

import gramian as gm
from benchmarks.harness import Row, best_times, faster, peer

ROWS = 256


def fully_connected() -> tuple[nn.Module, torch.Tensor]:
    layers = [layer for size in (784, 512, 512) for layer in (nn.Linear(size, 512), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(512, 1)).double(), torch.randn(ROWS, 784).double()


def convolutional() -> tuple[nn.Module, torch.Tensor]:
    """The tutorial's own network: three unpadded convolutions and a linear layer, here with one output."""
    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3)]
    module = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 26 * 26, 1))
    return module.double(), torch.randn(ROWS, 3, 32, 32).double()


def contraction(module: nn.Module, x: torch.Tensor) -> torch.Tensor:
    """As the tutorial has it: each side's Jacobians by vmap and jacrev, then their contraction."""
    weights = {name: held.detach() for name, held in module.named_parameters()}

    def one_row(weights: dict[str, torch.Tensor], row: torch.Tensor) -> torch.Tensor:
        return torch.func.functional_call(module, weights, (row[None],))[0]

    first, second = (torch.func.vmap(torch.func.jacrev(one_row), (None, 0))(weights, x) for _ in range(2))
    return sum(torch.einsum("iop,jop->ij", first[name].flatten(2), second[name].flatten(2)) for name in first)


def timed(module: nn.Module, x: torch.Tensor, repeats: int) -> tuple[float, float]:
    np.testing.assert_allclose(gm.finite_gram(module, x[:8]).matrix, contraction(module, x[:8]), rtol=1e-10)
    (ours,) = best_times(lambda: gm.finite_gram(module, x), repeats=repeats)
    (theirs,) = best_times(lambda: contraction(module, x), repeats=2, warm=False)
    return ours, theirs


def run() -> Iterator[Row]:
    torch.manual_seed(0)
    job = f"finite NTK, 784-512-512-512-1, n = {ROWS}"
    ours, theirs = timed(*fully_connected(), repeats=10)
    yield faster(job, ours, theirs, "torch.func", 100)
    yield faster(job, ours, peer("nt-finite", "finite_ntk.py"), "neural-tangents", 1)
    job = f"finite NTK, three convolutions of 32, 3x32x32, n = {ROWS}"
    yield faster(job, *timed(*convolutional(), repeats=3), "torch.func", 3)
