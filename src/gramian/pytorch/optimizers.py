"""The optimizers that a user may name, with PyTorch's own updates and defaults.

These call PyTorch's functional updates, because building a `torch.optim.Optimizer` imports the compiler, which takes
longer than the whole check of a small model.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

OPTIMIZERS = {"sgd": "plain SGD", "momentum": "SGD with momentum 0.9", "adam": "Adam", "adamw": "AdamW"}
"""By the name that a user gives, the name that a message gives."""

_EPSILON = 1e-8


def optimizer_name(optimizer: object) -> str:
    """An optimizer as a message names it."""
    return OPTIMIZERS.get(optimizer, optimizer) if isinstance(optimizer, str) else "your optimizer"


class NamedOptimizer:
    """Steps as `SGD`, `SGD(momentum=0.9)`, `Adam` or `AdamW` does."""

    def __init__(self, name: str, parameters: Sequence[Tensor], rate: float) -> None:
        self.name, self.parameters, self.rate = name, parameters, rate
        self.param_groups: list[dict[str, Any]] = [
            {"params": parameters, "eps": _EPSILON if "adam" in name else None}
        ]
        self._fused = all(
            type(p) is nn.Parameter and p.is_floating_point() and p.is_contiguous() for p in parameters
        )
        self._state: dict[Tensor, tuple[Tensor, Tensor, Tensor]] = {}
        self._velocity: dict[Tensor, Tensor | None] = {}

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        """Update the parameters that have a gradient."""
        moving = [parameter for parameter in self.parameters if parameter.grad is not None]
        gradients = [parameter.grad.to_dense() for parameter in moving if parameter.grad is not None]
        update: Callable[[list[Tensor], list[Tensor]], None] = (
            self._adam if "adam" in self.name else self._sgd
        )
        if moving:
            update(moving, gradients)

    def _sgd(self, moving: list[Tensor], gradients: list[Tensor]) -> None:
        velocities = [self._velocity.get(parameter) for parameter in moving]
        plain: dict[str, Any] = {"weight_decay": 0.0, "dampening": 0.0, "nesterov": False, "maximize": False}
        sgd(moving, gradients, velocities, momentum=0.9 * (self.name == "momentum"), lr=self.rate, **plain)
        self._velocity.update(zip(moving, velocities, strict=True))

    def _adam(self, moving: list[Tensor], gradients: list[Tensor]) -> None:
        for parameter in moving:
            if parameter not in self._state:
                count = torch.zeros(
                    (), dtype=torch.float32, device=parameter.device if self._fused else "cpu"
                )
                self._state[parameter] = torch.zeros_like(parameter), torch.zeros_like(parameter), count
        means, squares, counts = map(
            list, zip(*(self._state[parameter] for parameter in moving), strict=True)
        )
        defaults: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": _EPSILON, "amsgrad": False}
        defaults |= {"maximize": False, "fused": self._fused or None, "lr": self.rate}
        defaults |= {"weight_decay": 0.01 * (self.name == "adamw"), "decoupled_weight_decay": True}
        adam(moving, gradients, means, squares, [], counts, **defaults)
