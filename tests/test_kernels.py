import itertools

import dense
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpbasis as gb
from gpbasis import kernels

X = np.random.default_rng(0).normal(size=(6, 3))


class Cauchy(kernels.Kernel):
    lengthscale: gb.Positive
    amplitude: gb.Positive
    power: int = 2
    weight: float = 1.0

    def __call__(self, x, x2):
        base = 1 / (1 + self.weight * jnp.sum(((x - x2) / self.lengthscale) ** 2))
        return self.amplitude**2 * jnp.prod(jnp.stack([base] * self.power))


@pytest.mark.parametrize("name", [*dense.MATERN_NU, "Periodic"])
def test_no_negative_eigenvalue_on_a_grid(name):
    grid = np.array(list(itertools.product([0, 0.5, 1], repeat=2)))
    assert np.linalg.eigvalsh(getattr(kernels, name)().matrix(grid)).min() > -1e-14


def test_pairs_agree_with_the_matrix():
    kernel = kernels.Periodic(0.8, period=[1, 2], dims=[2, 0]) * kernels.Polynomial(3, 0.5, 0.7)
    kernel += kernels.Matern72([1, 2, 3], 2) + kernels.Constant(0.3)
    pairs = [[kernel(a, b) for b in X[:2]] for a in X[:3]]
    assert_allclose(kernel.matrix(X[:3], X[:2]), pairs, rtol=1e-13)


def test_a_far_origin_costs_no_digits():
    x = np.arange(5.0)
    for kernel in (kernels.RBF(1.3), kernels.Periodic(period=2.7)):
        assert_allclose(kernel.matrix(x + 2**40), kernel.matrix(x), rtol=1e-14)


@pytest.mark.parametrize(("name", "variance"), [("Matern32", 3), ("Matern52", 5 / 3), ("RBF", 1)])
def test_gradient_covariance_at_coincident_points(x64, name, variance):
    mixed = jax.jacfwd(jax.grad(getattr(kernels, name)()), argnums=1)
    assert_allclose(mixed(X[0], X[0]), variance * np.eye(3), atol=1e-14)
    assert_allclose(mixed(X[0], X[0] + 1e-9), variance * np.eye(3), atol=1e-7)


def test_a_users_kernel_trains_its_parameters_alone():
    u, y, grid, _ = dense.wiggle()
    own = gb.fit(gb.GP(Cauchy(gb.Positive(), gb.Positive(), weight=0.25)), gb.Obs(u, y))
    built_in = gb.fit(gb.GP(kernels.RationalQuadratic(alpha=gb.Fixed(2.0))), gb.Obs(u, y))
    assert set(own.params) == {"kernel.lengthscale", "kernel.amplitude", "noise"}
    assert (own.model.kernel.power, own.model.kernel.weight) == (2, 0.25)
    assert_allclose(own.log_evidence, built_in.log_evidence, atol=1e-6)
    with jax.enable_x64(True):
        compiled = jax.jit(lambda fit: fit.predict(grid).mean)(own)
        assert_allclose(compiled, built_in.predict(grid).mean, atol=1e-4)


def test_a_subclass_of_a_built_in_uses_its_own_formula():
    class Squared(kernels.RBF):
        def __call__(self, x, x2):
            return super().__call__(x, x2) ** 2

    expected = dense.kernel_matrix("RBF", X[:, [2]], X[:, [2]]) ** 2
    assert_allclose(Squared(dims=2).matrix(X), expected, rtol=1e-13)


def test_a_product_learns_one_amplitude():
    def amplitudes(kernel):
        model, _ = gb.initialize(gb.GP(kernel), gb.Obs(X, X[:, 0]))
        paths = jax.tree.leaves_with_path(gb.partition(model.kernel)[0])
        return [key for path, _ in paths if "amplitude" in (key := jax.tree_util.keystr(path))]

    rbf = kernels.RBF
    assert amplitudes(rbf() * kernels.Linear() * rbf()) == [".factors[0].amplitude.raw"]
    assert amplitudes(rbf() * rbf(amplitude=2.0)) == [".factors[1].amplitude.raw"]
    assert amplitudes(rbf(amplitude=gb.Fixed(2.0)) * rbf()) == [".factors[1].amplitude.raw"]
    assert all("terms" in key for key in amplitudes(rbf() * (rbf() + rbf())))


def test_a_default_linear_kernel_ignores_the_origin():
    x = np.arange(20.0)
    y = 3 * x + np.random.default_rng(0).normal(size=20)
    model = gb.GP(kernels.Linear())
    near, far = (gb.fit(model, gb.Obs(x + shift, y)).predict(30 + shift) for shift in (0, 1e9))
    assert_allclose([far.mean, far.std], [near.mean, near.std], rtol=1e-7)
    assert_allclose(near.mean, np.polyval(np.polyfit(x, y, 1), 30), rtol=1e-3)
