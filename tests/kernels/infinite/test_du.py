"""Du's two networks against quadrature and mpmath, and the fitted scalar function against the plain program."""

import pickle

import numpy as np
import pytest
from scipy.special import ndtr

import gramian as gm
from gramian.activations import catalog
from gramian.kernels.gram import KINDS
from gramian.kernels.infinite.kernel import Kernel
from gramian.kernels.infinite.tiling import BlendedTiling
from tests.kernels.infinite import oracles
from tests.kernels.infinite.graphs import act, graph, head, linear


def unit(count, size, seed=0):
    x = np.random.default_rng(seed).normal(size=(count, size))
    return x / np.linalg.norm(x, axis=1, keepdims=True)


@pytest.mark.parametrize("name", [name for name in catalog.NAMES if name != "prelu"])
def test_entries_match_quadrature(name):
    close = np.array([[1.0, 0.0], [np.cos(0.2), np.sin(0.2)]])
    for x, residual in ((close, False), (unit(2, 2), True), (close * [[0.7], [1.9]], True)):
        expected = oracles.du_kernels(name, x, 3, residual=residual)
        net = gm.du_network(2, 3, activation=name, residual=residual)
        for kind in KINDS:
            gram = gm.data_gram(net, x, kind=kind)
            np.testing.assert_allclose(gram.matrix, expected[kind], rtol=1e-10)
            assert gram.notes == ()


def test_at_depth_one_the_networks_coincide():
    chain, skips = (gm.du_network(3, 1, residual=residual) for residual in (False, True))
    np.testing.assert_allclose(*(gm.data_gram(net, unit(4, 3), kind="du").matrix for net in (chain, skips)))


@pytest.mark.parametrize(
    ("name", "depth", "residual"),
    [
        ("softplus", 10, False),
        ("tanh", 300, False),
        ("relu", 100, False),
        ("hardswish", 4, True),
        ("tanh", 50, True),
    ],
)
def test_the_fit_matches_direct_evaluation(name, depth, residual):
    x = unit(40, 3)
    x[1], x[2], x[3], x[4] = (
        [1, 0, 0],
        [1e-13, 1, 0],
        [np.cos(1e-3), np.sin(1e-3), 0],
        [np.cos(1e-7), 0, 1e-7],
    )
    x[5], x[6], x[7] = -x[0], x[0], [0, 0, 1]
    net = gm.du_network(3, depth, activation=name, residual=residual)
    for kind in KINDS:
        fitted = gm.data_gram(net, x, kind=kind, normalize=True).matrix
        np.testing.assert_array_equal(fitted, fitted.T)
        np.testing.assert_allclose(fitted[:16, :16], gm.data_gram(net, x[:16], kind=kind).matrix, rtol=1e-10)


def test_chaotic_entries_keep_their_relative_accuracy():
    x = unit(30, 3)
    x[1] = x[0] + 1e-5 * x[1]
    expected = oracles.exact_chain(oracles.erf_moments, x[:3], 400, normalize=True)
    for kind in KINDS:
        matrix = gm.data_gram(gm.du_network(3, 400, activation="erf"), x, kind=kind, normalize=True).matrix
        np.testing.assert_allclose(matrix[:3, :3], np.array(expected[kind][0].tolist(), float), rtol=1e-9)


@pytest.mark.parametrize(
    ("activation", "moments", "normalize", "digits"),
    [
        ("softplus", oracles.series_moments("softplus"), True, 9),
        (ndtr, oracles.probit_moments, True, 8),
        (ndtr, oracles.probit_moments, False, 8),
        ("relu", oracles.relu_moments, False, 9),
        ("gelu", oracles.gelu_moments, True, 9),
        ("gelu", oracles.gelu_moments, False, 6),
    ],
)
def test_least_eigenvalue_at_depth_100(activation, moments, normalize, digits):
    x = 3 * unit(4, 5) if normalize else unit(4, 5)
    net = gm.du_network(5, 100, activation=activation)
    for kind, (_, expected) in oracles.exact_chain(moments, x, 100, normalize=normalize).items():
        least = pickle.loads(
            pickle.dumps(gm.data_gram(net, x, kind=kind, normalize=normalize))
        ).least_eigenvalue()
        assert abs(least.value - expected) <= least.error <= 10.0**-digits * expected, kind


@pytest.mark.parametrize(
    ("name", "moments"), [("gelu", oracles.gelu_moments), (ndtr, oracles.probit_moments)]
)
def test_the_error_covers_rows_scaled_in_float32(name, moments):
    x = unit(4, 5).astype(np.float32).astype(float)
    expected = oracles.exact_chain(moments, x, 100, normalize=False)["ntk"][1]
    least = gm.data_gram(gm.du_network(5, 100, activation=name), x).least_eigenvalue()
    assert abs(least.value - expected) <= least.error <= 1e-4 * expected


def test_deficits_below_the_smallest_float_keep_their_logarithm():
    x = unit(30, 5)
    nets = {depth: gm.du_network(5, depth) for depth in (100, 101, 1000)}
    logs = {depth: gm.data_gram(net, x, kind="nngp").least_eigenvalue().log10 for depth, net in nets.items()}
    assert logs[1000] < -400
    assert logs[1000] == pytest.approx(logs[100] + 900 * (logs[101] - logs[100]), abs=1e-5)


def test_unit_variance_is_held_at_an_unstable_fixed_point():
    net = gm.du_network(3, 1000, activation="silu")
    np.testing.assert_allclose(
        gm.data_gram(net, unit(3, 3), kind="nngp", normalize=True).matrix.diagonal(), 1
    )
    off = gm.data_gram(gm.du_network(1, 100, activation="silu"), [[1 + 6e-8]], kind="nngp")
    assert off.matrix[0, 0] > 2


def test_du_counts_only_layers_with_no_other_weights_before_the_output():
    x = unit(3, 2)
    one = gm.data_gram(graph(2, linear(), act("relu"), head()), x, kind="du").matrix
    cosines = np.clip(x @ x.T, -1, 1)
    np.testing.assert_allclose(one, cosines / 2 * np.arccos(-cosines) / (2 * np.pi), rtol=1e-7)
    with pytest.raises(gm.UnsupportedError, match="needs a weighted layer before"):
        gm.data_gram(graph(2, act("relu"), head()), x, kind="du")


def test_the_error_does_not_depend_on_earlier_calls():
    x = unit(30, 5)
    fresh, used = (gm.du_network(5, 30, activation="tanh") for _ in range(2))
    gm.data_gram(used, np.vstack([x, x + 1e-9 * x[::-1]]), normalize=True)
    grams = [gm.data_gram(net, x, normalize=True) for net in (fresh, used)]
    grams.append(pickle.loads(pickle.dumps(gm.data_gram(fresh, x, normalize=True))))
    assert len({gram.least_eigenvalue().error for gram in grams}) == 1


def test_the_error_admits_what_an_unstable_fixed_point_does_to_rounding():
    net, x = gm.du_network(5, 1000, activation="silu"), unit(4, 5)
    assert gm.data_gram(net, x, kind="nngp", normalize=True).least_eigenvalue().resolved
    assert not gm.data_gram(net, x, kind="nngp").least_eigenvalue().resolved


@pytest.mark.parametrize(
    ("name", "depth", "spread", "blended"),
    [("tanh", 30, 0, True), ("softplus", 8, 0, True), ("silu", 100, 0, False), ("tanh", 30, 1e-4, False)],
)
def test_rows_scaled_in_float32_blend_two_fits_where_that_is_exact(name, depth, spread, blended):
    net, x = gm.du_network(9, depth, activation=name), unit(400, 9).astype(np.float32).astype(float)
    x[0] *= 1 + spread
    assert isinstance(Kernel(net.graph, "ntk", x).tiling(x, None), BlendedTiling) == blended
    if blended:
        expected = gm.data_gram(net, x[:20]).matrix
        for others in (None, x[:350]):
            found = gm.data_gram(net, x, others).matrix[:20, :20]
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12 * expected.max())
