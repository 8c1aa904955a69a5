"""Sigmoids and smooth ramps as sums of Gaussian blurs of a step or of ReLU, whose moments are closed forms.

Blurring by a Gaussian of width w adds w^2 to a variance and nothing to a covariance. So a fit
s(x) = offset + sum c_j E[g(x + w_j Z)] gives the moments of s, at any variance, as a double sum of those of g.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import erf, ndtr

from gramian.activations.base import Activation
from gramian.activations.moments.loops import blurred_sums
from gramian.runtime.arguments import Array

_RANGES = ((0.2, 8.0, 1.14), (0.1, 30.0, 1.15), (0.1, 1e8, 1.14), (0.1, 1e15, 1.14))  # least, greatest, ratio


@dataclass(frozen=True)
class Mixture:
    """g is ReLU if `ramp`, and otherwise the step from -1/2 to 1/2."""

    ramp: bool
    offset: float
    widths: Array
    weights: Array

    def moments(self, left: Array, right: Array, cosine: Array, sine: Array) -> tuple[Array, Array]:
        """E[s(U) s(V)] and E[s'(U) s'(V)], as `direct.direct_moments` gives them."""
        left, right, cosine, sine = np.array([left, right, cosine, sine])
        angles, roots, densities = blurred_sums(left, right, cosine, sine, self.widths**2, self.weights) / (
            2 * math.pi
        )
        if not self.ramp:
            return self.offset**2 + angles, densities
        both = angles + self.weights.sum() ** 2 / 4
        return roots + left * right * cosine * both, both


@lru_cache(maxsize=256)
def mixture(activation: Activation) -> Mixture | None:
    """A mixture that equals the activation to 1e-13 of its size, if least squares finds one."""
    if activation.kinks:
        return None
    for least, greatest, ratio in _RANGES:
        widths = np.exp(np.arange(math.log(least), math.log(greatest), math.log(ratio)))
        half = 0.1 * np.sinh(np.linspace(0, math.asinh(1000 * greatest), 5 * len(widths)))
        x = np.concatenate([-half, half + np.diff(half, append=half[-1]) / 2])
        z = x[:, None] / widths
        bell = np.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
        with np.errstate(all="ignore"):
            values, slopes = activation.function(x), activation.derivative(x)
        if not np.isfinite([values, slopes]).all():
            return None
        ramp = bool(abs(slopes[-1]) > 1e-3)
        offset, size = (0.0, 1 + np.abs(x)) if ramp else (float(values[0]), np.ones(len(x)))
        blurs = (
            [x[:, None] * ndtr(z) + widths * bell, ndtr(z)] if ramp else [erf(z / 2**0.5) / 2, bell / widths]
        )
        basis = np.concatenate([blurs[0] / size[:, None], blurs[1]])
        target = np.concatenate([(values - offset) / size, slopes])
        weights = np.linalg.lstsq(basis, target, rcond=3e-15)[0]
        error, largest = np.abs(basis @ weights - target).max(), np.abs(target).max()
        if error <= 1e-13 * largest and np.abs(weights).sum() < 30 * largest:
            return Mixture(ramp, offset, widths, weights)
    return None
