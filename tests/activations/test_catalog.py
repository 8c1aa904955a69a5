import pickle

import numpy as np
import pytest
import torch
from scipy import integrate, stats

from gramian.activations import catalog


@pytest.mark.parametrize("name", catalog.NAMES)
def test_function_and_derivative_equal_pytorchs(name):
    activation = catalog.named(name)
    x = torch.linspace(-25.01, 25.02, 301, dtype=torch.float64, requires_grad=True)
    y = activation.on_tensor(x)
    (slope,) = torch.autograd.grad(y.sum(), x)
    points = x.detach().numpy()
    np.testing.assert_allclose(activation.function(points), y.detach(), atol=1e-13, rtol=1e-12)
    np.testing.assert_allclose(
        activation.derivative(points), slope, atol=1e-8 if name == "hardsigmoid" else 1e-12
    )
    extremes = np.array([-1e200, 0.0, 1e200])
    assert np.isfinite([activation.function(extremes), activation.derivative(extremes)]).all()


@pytest.mark.parametrize("name", catalog.NAMES)
def test_normalization_equals_adaptive_quadrature(name):
    activation = catalog.named(name)

    def integrand(z):
        return float(activation.function(np.array(z))) ** 2 * stats.norm.pdf(z)

    moment, _ = integrate.quad(integrand, -15, 15, points=[0, *activation.kinks], epsabs=0, epsrel=1e-13)
    assert activation.normalization == pytest.approx(1 / moment, rel=1e-12)


def test_catalogue_activations_pickle_as_themselves():
    for activation in (catalog.named("tanh"), catalog.named("elu"), catalog.named("leaky_relu", 0.3)):
        assert pickle.loads(pickle.dumps(activation)) is activation
