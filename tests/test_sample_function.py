"""Draws as functions have the posterior's moments, for every kernel and model."""

import dense
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose

import gpbasis as gb
from gpbasis import bases, kernels, ops

RANDOM = np.random.default_rng(0)
X, QUERIES = RANDOM.uniform(size=(12, 2)), np.array([[0.5, 0.5], [0.6, 0.4], [1.1, 0.9], [0, 1]])
Y = np.sin(3 * X[:, 0]) + X[:, 1]
DATA = gb.Obs(X, Y, noise=0.2)


class Cauchy(kernels.Kernel):
    def __call__(self, x, x2):
        return 1 / (1 + 9 * jnp.sum((x - x2) ** 2))


EVERY_KERNEL = (
    kernels.Matern32([0.3, 0.6], 1.0) * kernels.Periodic(0.8, 1.0, 0.7, dims=0)
    + kernels.RationalQuadratic(0.4, 0.7, 0.6)
    + kernels.Linear(0.5, dims=1) * kernels.Matern12(0.5, 1.0)
    + kernels.Polynomial(2, 0.5, 0.5)
    + kernels.Constant(0.5)
    + kernels.Mercer(bases.Monomial(2), 0.2)
)
PDES = kernels.Harmonic(2.0, 1.0) + kernels.Helmholtz(5.0, 1.0) + kernels.Heat(0.05, 0.3, 1.0)
TWO_OUTPUTS = [
    gb.Obs(X, np.c_[Y, 9 * Y], noise=[0.1, 3], mask=RANDOM.uniform(size=(12, 2)) > 0.2),
    gb.Obs(X[:2], np.ones((2, 2, 2)), op=ops.grad, noise=1.0),
]
slow = pytest.mark.slow
POSTERIORS = [
    pytest.param(lambda: gb.GP(EVERY_KERNEL).condition(DATA), id="every kernel"),
    pytest.param(lambda: gb.GP(PDES).condition(DATA).component(0), id="component", marks=slow),
    pytest.param(lambda: gb.GP(PDES).condition(DATA), id="PDEs", marks=slow),
    pytest.param(lambda: gb.GP(Cauchy()).condition(DATA), id="own kernel"),
    pytest.param(
        lambda: gb.GP(kernels.RBF(0.4), bases.Linear()).condition(TWO_OUTPUTS), id="basis mean"
    ),
    pytest.param(lambda: gb.VFE(kernels.RBF(0.3), 4, bases.Linear()).condition(DATA), id="VFE"),
    pytest.param(lambda: gb.least_squares(bases.Legendre(2), DATA), id="least squares"),
]


@pytest.mark.parametrize("make", POSTERIORS)
def test_draws_have_the_posterior_moments(make, x64):
    posterior, count = make(), 6000
    keys = jax.random.split(jax.random.key(1), count)
    draws = jax.lax.map(
        lambda key: posterior.sample_function(key, features=48)(QUERIES), keys, batch_size=200
    )
    draws, covariance = np.reshape(draws, (count, -1)), posterior.covariance(QUERIES)
    sd = np.diag(covariance) ** 0.5
    assert np.abs((draws.mean(axis=0) - posterior(QUERIES).ravel()) / sd).max() < 0.06
    assert np.abs((np.cov(draws.T) - covariance) / np.outer(sd, sd)).max() < 0.1


def test_a_draw_is_one_smooth_function_that_meets_exact_data(x64):
    t = 1.7e9 + np.linspace(0, 4, 9)
    posterior = gb.GP(kernels.Matern52(1.0)).condition(gb.Obs(t, 1 + (t - t[0]) / 8, noise=0.0))
    f = posterior.sample_function(jax.random.key(0))
    assert_allclose(f(t), posterior.data.y, atol=1e-9)
    assert_allclose(f(t[3] + 0.25), f(t + 0.25)[3], rtol=1e-12)
    slope = dense.gradient(lambda point: f(point[0]), t[2:3] + 0.125, step=2**-10)
    assert_allclose(jax.grad(f)(t[2] + 0.125), slope[0], rtol=1e-4)
    assert_allclose(f(t[2] + 0.125, op=ops.grad), slope, rtol=1e-4)

    path = odeint(lambda y, time: f(t[0] + time) + 0 * y, 0.0, jnp.array([0.0, 4.0]), rtol=1e-9)
    assert_allclose(path[1], f([t[0], t[-1]], op=ops.integral), rtol=1e-4)
    wide = t[0] + np.linspace(0, 2000, 50_001)
    assert_allclose(f(wide[[0, -1]], op=ops.integral), np.trapezoid(f(wide), wide), rtol=1e-5)
