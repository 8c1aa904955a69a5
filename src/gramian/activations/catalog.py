"""The activations that a graph may name. To add one, add an entry here."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.special import erf, expit, ndtr

from gramian.activations.base import Activation
from gramian.runtime.arguments import Array

_SELU_SCALE = 1.0507009873554805
_SELU_ALPHA = 1.6732632423543772
_GELU_CUBIC = 0.044715
_GELU_RATE = 2 * np.sqrt(2 / np.pi)


class _Named(Activation):
    """An entry of the catalogue, which pickles as its name."""

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (self.name, self.parameter)


def _torch(name: str, *arguments: float, **options: str) -> Callable[[Any], Any]:
    def apply(tensor: Any) -> Any:
        import torch

        return getattr(torch.nn.functional, name)(tensor, *arguments, **options)

    return apply


def _bell(x: Array) -> Array:
    """exp(-x^2 / 2), with no overflow in the square."""
    return np.exp(-0.5 * np.clip(x, -40, 40) ** 2)


def _logistic_slope(x: Array) -> Array:
    return expit(x) * expit(-x)


def _softplus(x: Array) -> Array:
    return np.logaddexp(0.0, x)


def _within(x: Array, low: float, high: float) -> Array:
    return ((x > low) & (x < high)).astype(np.float64)


def _two_slopes(
    name: str, left: float, on_tensor: Callable[[Any], Any], parameter: float | None = None
) -> Activation:
    return _Named(
        name,
        lambda x: np.where(x > 0, x, left * x),
        lambda x: np.where(x > 0, 1.0, np.where((x == 0) & (name == "abs"), 0.0, left)),
        on_tensor,
        kinks=() if left == 1 else (0.0,),
        slopes=(left, 1.0),
        polynomial=left == 1,
        parameter=parameter,
    )


def _exponential(name: str, alpha: float, scale: float, parameter: float | None = None) -> Activation:
    return _Named(
        name,
        lambda x: scale * np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0))),
        lambda x: scale * np.where(x > 0, 1.0, alpha * np.exp(np.minimum(x, 0))),
        lambda t: scale * _torch("elu", alpha)(t),
        kinks=(0.0,),
        parameter=parameter,
    )


def _clamp(name: str, low: float, high: float) -> Activation:
    return _Named(
        name,
        lambda x: np.clip(x, low, high),
        lambda x: _within(x, low, high),
        _torch(name),
        kinks=(low, high),
    )


def _isru(alpha: float) -> Activation:
    return _Named(
        "isru",
        lambda x: x / np.hypot(1.0, np.sqrt(alpha) * x),
        lambda x: np.hypot(1.0, np.sqrt(alpha) * x) ** -3,
        lambda t: t * (1 + alpha * t * t).rsqrt(),
        parameter=alpha,
    )


def _gelu_tanh(x: Array) -> Array:
    z = np.clip(x, -40, 40)
    return x * expit(_GELU_RATE * (z + _GELU_CUBIC * z**3))


def _gelu_tanh_slope(x: Array) -> Array:
    z = np.clip(x, -40, 40)
    inner = _GELU_RATE * (z + _GELU_CUBIC * z**3)
    return expit(inner) + z * _logistic_slope(inner) * _GELU_RATE * (1 + 3 * _GELU_CUBIC * z * z)


def _mish_slope(x: Array) -> Array:
    return np.tanh(_softplus(x)) + x * 4 * _logistic_slope(2 * _softplus(x)) * expit(x)


_FIXED = {
    activation.name: activation
    for activation in (
        _two_slopes("relu", 0.0, _torch("relu")),
        _two_slopes("abs", -1.0, lambda t: t.abs()),
        _two_slopes("identity", 1.0, lambda t: t),
        _clamp("relu6", 0.0, 6.0),
        _clamp("hardtanh", -1.0, 1.0),
        _exponential("selu", _SELU_ALPHA, _SELU_SCALE),
        _Named("softplus", _softplus, expit, _torch("softplus", 1.0, 40.0)),
        _Named(
            "gelu",
            lambda x: x * ndtr(x),
            lambda x: ndtr(x) + x * _bell(x) / np.sqrt(2 * np.pi),
            _torch("gelu"),
        ),
        _Named("gelu_tanh", _gelu_tanh, _gelu_tanh_slope, _torch("gelu", approximate="tanh")),
        _Named("silu", lambda x: x * expit(x), lambda x: expit(x) + x * _logistic_slope(x), _torch("silu")),
        _Named("mish", lambda x: x * np.tanh(_softplus(x)), _mish_slope, _torch("mish")),
        _Named("tanh", np.tanh, lambda x: 4 * _logistic_slope(2 * x), lambda t: t.tanh()),
        _Named("sigmoid", expit, _logistic_slope, lambda t: t.sigmoid()),
        _Named("erf", erf, lambda x: 2 / np.sqrt(np.pi) * _bell(x) ** 2, lambda t: t.erf()),
        _Named("arctan", np.arctan, lambda x: np.hypot(1.0, x) ** -2, lambda t: t.atan()),
        _Named("sin", np.sin, np.cos, lambda t: t.sin()),
        _Named(
            "hardsigmoid",
            lambda x: np.clip(x / 6 + 0.5, 0, 1),
            lambda x: _within(x, -3, 3) / 6,
            _torch("hardsigmoid"),
            kinks=(-3.0, 3.0),
        ),
        _Named(
            "hardswish",
            lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
            lambda x: np.where(x >= 3, 1.0, _within(x, -3, 3) * (x / 3 + 0.5)),
            _torch("hardswish"),
            kinks=(-3.0, 3.0),
        ),
    )
}

# name: (the graph key of its setting, that setting's default, the builder)
_ADJUSTABLE: dict[str, tuple[str, float, Callable[[float], Activation]]] = {
    "leaky_relu": (
        "slope",
        0.01,
        lambda slope: _two_slopes("leaky_relu", slope, _torch("leaky_relu", slope), slope),
    ),
    "prelu": ("slope", 0.25, lambda slope: _two_slopes("prelu", slope, _torch("leaky_relu", slope), slope)),
    "elu": ("alpha", 1.0, lambda alpha: _exponential("elu", alpha, 1.0, alpha)),
    "isru": ("alpha", 1.0, _isru),
}

NAMES = tuple(sorted([*_FIXED, *_ADJUSTABLE]))


def setting_key(name: str) -> str | None:
    """The graph key that adjusts this activation, if any does."""
    return _ADJUSTABLE[name][0] if name in _ADJUSTABLE else None


@lru_cache(maxsize=256)
def named(name: str, setting: float | None = None) -> Activation:
    """The activation called `name`, one of `NAMES`. Equal arguments give the same object."""
    if name in _FIXED:
        return _FIXED[name]
    _, default, build = _ADJUSTABLE[name]
    return named(name, default) if setting is None else build(setting)
