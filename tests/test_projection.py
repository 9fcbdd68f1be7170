import math

import dense
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.special
from numpy.testing import assert_allclose

import gpbasis as gb
from gpbasis import bases

GRID = np.linspace(-1, 1, 2001)


def smooth(x):
    return jnp.exp(jnp.sin(3 * x))


def error(posterior):
    return dense.rmse(posterior(GRID), np.exp(np.sin(3 * GRID)))


def test_polynomials_converge_spectrally_and_know_their_error():
    results = [gb.project(bases.Legendre(degree), smooth) for degree in (8, 16, 32, 48)]
    errors = np.array([error(result) for result in results])
    assert np.all(errors < [2e-2, 1e-4, 1e-9, 1e-13])
    assert_allclose([result.truncation_error for result in results[:3]], errors[:3], rtol=0.1)


@pytest.mark.parametrize("degree", [1, 2, 3])
def test_splines_converge_at_order_degree_plus_one(degree):
    coarse, fine = (error(gb.project(bases.BSpline(n, degree, (-1, 1)), smooth)) for n in (41, 81))
    assert abs(math.log2(coarse / fine) - (degree + 1)) < 0.15


def test_the_quadrature_error_is_not_understated():
    exact = gb.project(bases.Legendre(4), smooth, nodes=60)
    for nodes in (5, 7, 10):
        rough = gb.project(bases.Legendre(4), smooth, nodes=nodes)
        assert rough.quadrature_error > 0.8 * np.linalg.norm(rough.coef - exact.coef) > 0
    assert exact.quadrature_error < 1e-13


def test_a_narrow_normal_weight():
    mean, variance = gb.project(bases.Hermite(6, center=50, scale=0.2), lambda x: x).moments()
    assert_allclose([mean, variance**0.5], [50, 0.2], rtol=1e-11)


def test_black_boxes_and_values_agree_with_jax():
    basis = bases.Chebyshev(6, (0, 2))
    expected = gb.project(basis, jnp.exp, nodes=20).coef
    nodes, weights = basis.quadrature(20)
    for f in (np.exp, lambda x: math.exp(x[0]), np.exp(nodes), gb.Obs(nodes, np.exp(nodes))):
        assert_allclose(gb.project(basis, f, nodes=20).coef, expected, atol=1e-14)
    noisy, solver = (
        gb.project(basis, np.exp(nodes), noise=nodes / 10),
        basis.matrix(nodes).T * weights,
    )
    assert_allclose(noisy.coef_cov, (solver * (nodes / 10) ** 2) @ solver.T, atol=1e-16)
    with pytest.raises(ValueError, match="every node"):
        gb.project(basis, gb.Obs(nodes + 0.01, nodes))


def test_complex_projection_conjugates():
    result = gb.project(bases.Fourier(2, complex=True), lambda x: (2 + 1j) * jnp.exp(1j * x))
    assert_allclose(result.coef, [0, 0, 0, 2 + 1j, 0], atol=1e-14)


def test_a_full_mass_matrix_under_a_users_weight():
    def inner(f, g):
        return scipy.integrate.quad(lambda x: (1 + x**2) * f(x) * g(x), 0, 2)[0]

    terms = [lambda x: 1, np.sin, np.square]
    expected = np.linalg.solve(
        [[inner(a, b) for b in terms] for a in terms], [inner(a, np.exp) for a in terms]
    )
    result = gb.project(
        lambda x: [1, jnp.sin(x), x**2], np.exp, weight=lambda x: 1 + x**2, domain=(0, 2)
    )
    assert_allclose(result.coef, expected, rtol=1e-10)


def test_ishigami():
    def ishigami(x):
        return np.sin(x[..., 0]) * (1 + 0.1 * x[..., 2] ** 4) + 7 * np.sin(x[..., 1]) ** 2

    first = np.array([(1 + 0.1 * np.pi**4 / 5) ** 2 / 2, 49 / 8, 0])
    joint = 0.01 * np.pi**8 * (1 / 18 - 1 / 50)
    variance = first.sum() + joint
    basis = bases.Legendre(14, [(-np.pi, np.pi)] * 3)
    X = np.random.default_rng(0).uniform(-np.pi, np.pi, (3000, 3))
    for result in (
        gb.project(basis, ishigami, nodes=18),
        gb.least_squares(basis, gb.Obs(X, ishigami(X))),
    ):
        assert_allclose(result.moments(), [3.5, variance], rtol=1e-5)
        assert_allclose(result.sobol().first, first / variance, atol=1e-5)
        assert_allclose(
            result.sobol().total, (first + joint * np.array([1, 0, 1])) / variance, atol=1e-5
        )
    with pytest.raises(TypeError, match="orthonormal"):
        gb.project(bases.Monomial(2), smooth).moments()


def test_gradients_in_the_function_and_the_basis(x64):
    def mean(t):
        return gb.project(bases.Hermite(3, t[0], t[1]), lambda x: jnp.exp(t[2] * x)).moments()[0]

    t = np.array([0.3, 0.5, 0.7])
    expected = dense.gradient(lambda t: np.exp(t[2] * t[0] + (t[2] * t[1]) ** 2 / 2), t)
    assert_allclose(jax.jit(jax.grad(mean))(t), expected, rtol=1e-9)
