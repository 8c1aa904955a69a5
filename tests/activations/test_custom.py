"""Activations that the user supplies."""

import math
import pickle

import numpy as np
import pytest
import torch

import gramian as gm


def elu(x):
    return np.where(x > 0, x, np.expm1(np.minimum(x, 0)))


@pytest.mark.parametrize(
    ("function", "name", "kinks"),
    [
        (np.tanh, "tanh", ()),
        (math.atan, "arctan", ()),
        (lambda x: np.log1p(np.exp(x)), "softplus", ()),
        (lambda x: np.maximum(x, 0), "relu", (0,)),
        (lambda x: np.clip(x, 0, 6), "relu6", (0, 6)),
        (elu, "elu", (0,)),
        (torch.nn.Softplus(), "softplus", ()),
        (torch.nn.ReLU(inplace=True), "relu", (0,)),
        (lambda t: t * torch.sigmoid(t), "silu", ()),
    ],
)
def test_a_copy_of_a_known_activation_gives_its_kernel(function, name, kinks):
    activation = gm.custom_activation(function)
    assert activation.kinks == kinks
    x = np.array([[1.0, 0.0], [1.2, 0.9], [-0.3, 0.5]])
    found, expected = (gm.data_gram(gm.du_network(2, 2, activation=s), x).matrix for s in (activation, name))
    np.testing.assert_allclose(found, expected, rtol=1e-10)


def test_a_name_from_the_catalogue_does_not_borrow_its_closed_form():
    x = np.array([[9.0, 0.0], [9.0, 0.5]])
    nets = (gm.du_network(2, 1, activation=s) for s in (gm.custom_activation(np.tanh, name="erf"), "tanh"))
    np.testing.assert_allclose(*(gm.data_gram(net, x).matrix for net in nets), rtol=1e-10)


def test_properties_are_found():
    assert gm.custom_activation(lambda x: x**3 - x).polynomial
    assert not gm.custom_activation(np.sin).polynomial
    assert gm.custom_activation(lambda x: np.maximum(x, 0.2 * x)).slopes == (0.2, 1.0)
    assert gm.custom_activation(lambda x: np.abs(x - math.pi)).kinks == pytest.approx([math.pi], abs=1e-9)
    assert gm.custom_activation(elu, kinks=[0, 1]).kinks == (0, 1)


def test_a_numpy_function_pickles_and_trains():
    activation = pickle.loads(pickle.dumps(gm.custom_activation(np.tanh)))
    x = torch.linspace(-3, 3, 7, dtype=torch.float64)
    slopes = torch.func.vmap(torch.func.grad(activation.on_tensor))(x)
    np.testing.assert_allclose(slopes, 1 - x.tanh() ** 2, atol=1e-13)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: x - x.mean(), {}, "not elementwise"),
        (lambda t: torch.softmax(t, -1), {}, "not elementwise"),
        (np.log, {}, "not finite"),
        (np.sign, {}, "jumps"),
        (lambda x: np.tanh(x.astype(np.float32)), {}, "float64"),
        (lambda x: "text", {}, "neither"),
        (np.tanh, {"derivative": np.cos}, "derivative"),
        (3, {}, "must be a function"),
    ],
)
def test_refusals(function, options, message):
    with pytest.raises(gm.GramianError, match=message):
        gm.custom_activation(function, **options)
