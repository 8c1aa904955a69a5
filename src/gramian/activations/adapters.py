"""A user's function in the forms that an activation needs: on arrays, on tensors, and differentiated."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.polynomial.chebyshev import chebder, chebvander

from gramian.activations.moments.chebyshev import chebyshev_rule
from gramian.errors import DataError
from gramian.runtime.arguments import Array


def _checked(result: Any, x: Array) -> Array:
    values = np.asarray(result)
    if values.shape != x.shape or values.dtype.kind not in "biuf":
        raise DataError(f"it turned the shape {x.shape} into {values.shape} of type {values.dtype}")
    return values.astype(np.float64, copy=False)


@dataclass(frozen=True)
class NumPyFunction:
    """A function of arrays. It gets a copy, so it may work in place."""

    function: Callable[[Any], Any]

    def __call__(self, x: Array) -> Array:
        x = np.array(x, dtype=np.float64)
        result = self.function(x)
        if hasattr(result, "detach"):
            raise TypeError("it returned a tensor")
        return _checked(result, x)


@dataclass(frozen=True)
class TorchFunction:
    """A function of tensors, applied to arrays."""

    function: Callable[[Any], Any]

    def __call__(self, x: Array) -> Array:
        import torch

        return _checked(self.function(torch.tensor(np.array(x, dtype=np.float64))).detach(), np.asarray(x))

    def derivative(self, x: Array) -> Array:
        import torch

        with torch.inference_mode(False), torch.enable_grad():
            tensor = torch.tensor(np.array(x, dtype=np.float64), requires_grad=True)
            values = self.function(tensor.clone())
            if not values.requires_grad:
                return np.zeros(tensor.shape)
            return torch.autograd.grad(values.sum(), tensor)[0].numpy()


@dataclass(frozen=True, eq=False)
class Differences:
    """The derivative of an interpolant through 13 nearby points, none of them beyond a kink.

    `edges` bound panels on which the function is a polynomial to rounding; they set the stencil's width.
    """

    function: Callable[[Array], Array]
    kinks: tuple[float, ...]
    edges: Array

    def __call__(self, x: Array) -> Array:
        x = np.asarray(x, dtype=np.float64)
        points, to_coefficients = chebyshev_rule(13)
        walls = np.array([-np.inf, *self.kinks, np.inf])
        piece = np.searchsorted(walls, x).clip(1, len(walls) - 1)
        left, right = walls[piece - 1], walls[piece]
        half = np.minimum(np.maximum(self._widths(x) / 16, 1e-5 * np.abs(x)), (right - left) / 2)
        middle = np.clip(x, left + half, right - half)
        values = self.function(middle[..., None] + half[..., None] * points)
        slopes = (values - values[..., 6:7]) @ chebder(to_coefficients).T
        return (slopes * chebvander((x - middle) / half, 11).reshape(slopes.shape)).sum(axis=-1) / half

    def _widths(self, x: Array) -> Array:
        """The width of the panel around each x. Panels that only closed in on a kink do not count."""
        widths = np.diff(self.edges)
        own = widths[(np.searchsorted(self.edges, x) - 1).clip(0, len(widths) - 1)]
        for kink in self.kinks:
            own = np.where(np.abs(x - kink) < 1, np.maximum(own, 0.5), own)
        return np.minimum(own, 4.0)


@dataclass(frozen=True)
class WithGradient:
    """A function of arrays, applied to tensors so that autograd and `torch.func` can differentiate it."""

    function: Callable[[Array], Array]
    derivative: Callable[[Array], Array] | None

    def __call__(self, tensor: Any) -> Any:
        return _bridge().apply(tensor, self)


@cache
def _bridge() -> Any:
    import torch

    class Bridge(torch.autograd.Function):
        @staticmethod
        def forward(tensor: Any, pair: WithGradient) -> Any:
            return torch.as_tensor(pair.function(tensor.detach().cpu().double().numpy())).to(tensor)

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            ctx.save_for_backward(inputs[0])
            ctx.save_for_forward(inputs[0])
            ctx.slope = WithGradient(inputs[1].derivative, None)

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> Any:
            if ctx.slope.function is None:
                raise DataError("A NumPy activation has no second derivative. Write it in PyTorch.")
            return gradients[0] * ctx.slope(ctx.saved_tensors[0]), None

        @staticmethod
        def jvp(ctx: Any, *tangents: Any) -> Any:
            return Bridge.backward(ctx, *tangents)[0]

        @staticmethod
        def vmap(info: Any, axes: Any, tensor: Any, pair: WithGradient) -> Any:
            return pair(tensor), axes[0]

    return Bridge
