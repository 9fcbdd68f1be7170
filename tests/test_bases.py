import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.interpolate
import scipy.special as special
from numpy.testing import assert_allclose, assert_array_equal

import gpbasis as gb
from gpbasis import bases, kernels, ops

T = np.linspace(-0.9, 0.95, 7)
K = np.arange(13)[None]
FACTORIAL = special.factorial(K)
COLUMN = T[:, None]
HERMITE_NORM = np.sqrt(2.0**K * FACTORIAL * np.sqrt(np.pi) * 3)


@pytest.mark.parametrize(
    ("basis", "x", "expected"),
    [
        (bases.Monomial(12), T, COLUMN**K),
        (
            bases.Legendre(12, (2, 8)),
            5 + 3 * T,
            special.eval_legendre(K, COLUMN) * (2 * K + 1) ** 0.5,
        ),
        (bases.Chebyshev(12), T, special.eval_chebyt(K, COLUMN) * np.where(K, 2**0.5, 1)),
        (bases.Hermite(12, 5, 3), 5 + 3 * T, special.eval_hermitenorm(K, COLUMN) / FACTORIAL**0.5),
        (bases.Laguerre(12), T + 1, special.eval_laguerre(K, COLUMN + 1)),
        (
            bases.HermiteFunction(12, 5, 3),
            5 + 3 * T,
            special.eval_hermite(K, COLUMN) * np.exp(-(COLUMN**2) / 2) / HERMITE_NORM,
        ),
        (bases.Fourier(6, complex=True), T, np.exp(1j * (K - 6) * COLUMN)),
        (
            bases.Fourier(1, 2),
            T,
            np.c_[T**0, 2**0.5 * np.cos(np.pi * T), 2**0.5 * np.sin(np.pi * T)],
        ),
        (bases.Linear() + bases.Function(jnp.exp), T, np.c_[T**0, T, np.exp(T)]),
        (bases.Radial([0, 1], kernels.RBF()), T, np.exp(-((COLUMN - [[0, 1]]) ** 2) / 2)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_terms(basis, x, expected):
    assert_allclose(basis.matrix(x), expected, atol=1e-13)
    assert_allclose(basis(x[0]), expected[0], atol=1e-13)


@pytest.mark.parametrize(
    "basis",
    [
        bases.Legendre(60, (3, 4)),
        bases.Chebyshev(60),
        bases.Hermite(60, 50, 0.2),
        bases.HermiteFunction(60, 1, 2),
        bases.Laguerre(60),
        bases.Fourier(60, 3.0),
        bases.Fourier(60, complex=True),
        bases.Legendre(5, [(0, 1), (2, 5), (-1, 1)]),
        bases.TensorProduct(bases.Hermite(5), bases.Fourier(3), degree=4),
    ],
    ids=lambda basis: type(basis).__name__,
)
def test_mass_matrix_is_the_identity(basis):
    assert_allclose(basis.mass_matrix(), np.eye(len(basis.indices)), atol=1e-10)


def test_total_degree():
    point, basis = np.array([0.3, -0.5, 0.8]), bases.Legendre(4, [(-1, 1)] * 3)
    degrees = basis.indices
    assert len({tuple(row) for row in degrees}) == len(degrees) == math.comb(7, 3)
    assert_array_equal(degrees[:4], np.r_[np.zeros((1, 3)), np.eye(3)])
    expected = (special.eval_legendre(degrees, point[None]) * np.sqrt(2 * degrees + 1)).prod(axis=1)
    assert_allclose(basis(point), expected, atol=1e-14)


def test_far_tails():
    nodes, weights = bases.Laguerre(3).quadrature(150)
    assert_allclose((nodes, weights), special.roots_laguerre(150), rtol=1e-9)
    nodes, weights = bases.Laguerre(39).quadrature(40)
    terms = bases.Laguerre(39).matrix(nodes.astype(np.float32))
    assert terms.dtype == np.float32
    assert_allclose(terms.T @ (weights[:, None] * terms), np.eye(40), atol=1e-4)

    # H₃₀₀(20) in exact integers.
    previous, current = 1, 40
    for k in range(1, 300):
        previous, current = current, 40 * current - 2 * k * previous
    log_norm = (300 * math.log(2) + math.lgamma(301) + math.log(math.pi) / 2) / 2
    expected = (1 if current > 0 else -1) * math.exp(math.log(abs(current)) - 200 - log_norm)
    assert_allclose(bases.HermiteFunction(300)(20.0)[-1], expected, rtol=1e-10)
    assert_allclose(bases.HermiteFunction(300)(np.float32(20))[-1], expected, rtol=2e-3)


@pytest.mark.parametrize("degree", range(6))
@pytest.mark.parametrize("knots", [[0, 0.01, 1, 1.5, 4], [0, 1.2, 1.7, 3, 4]])
def test_splines_are_scipys_at_the_ends_and_outside(degree, knots):
    x = np.r_[knots, np.linspace(-0.002, 4.5, 23)]
    padded = np.pad(np.array(knots, float), degree, mode="edge")
    expected = scipy.interpolate.BSpline(padded, np.eye(4 + degree), degree)
    basis = bases.BSpline(knots, degree)
    assert_allclose(basis.matrix(x), expected(x), atol=1e-12)
    assert_allclose(basis.matrix(x, ops.grad), expected(x, nu=1), atol=1e-9)
    assert_allclose(basis(4.0).sum(), 1, rtol=1e-14)


def test_the_hat_mass_matrix():
    expected = (np.diag([2, 4, 4, 2]) + np.eye(4, k=1) + np.eye(4, k=-1)) / 12
    assert_allclose(bases.BSpline(4, 1, domain=(0, 1.5)).mass_matrix(), expected, atol=1e-15)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bases.Legendre(-1), "degree"),
        (lambda: bases.Legendre(2, (1, 0)), "low < high"),
        (lambda: bases.BSpline([0, 1, 1, 2]), "increase"),
        (lambda: bases.Fourier(2, period=0), "period must be positive"),
        (lambda: bases.Fourier(2).matrix(np.ones((3, 2))), "TensorProduct"),
        (lambda: bases.Hermite(2, [0, 0])(1.0), "2 input"),
        (lambda: gb.LinearModel(bases.Linear(), [[1, 2], [2, 1]]), "positive semi-definite"),
        (lambda: gb.LinearModel(bases.Linear(), [1, 2, 3]).condition(gb.Obs(T, T)), "2 terms"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_huge_basis_is_refused():
    x = np.ones((3, 30))
    with pytest.raises(MemoryError, match="2,311,801,440 terms"):
        gb.least_squares(bases.Legendre(11), gb.Obs(x[:, :29], x[:, 0]))


def test_a_basis_differentiates_in_float32():
    assert_allclose(jax.jacfwd(bases.Monomial(3))(2.0), [0, 1, 4, 12])
