"""The exact GP where its covariance is singular, or too large."""

import dense
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpbasis as gb
from gpbasis import kernels


@pytest.mark.parametrize(("dtype", "limit"), [(np.float64, 1e-7), (np.float32, 1e-2)])
@pytest.mark.parametrize("noise", [None, 0.0])
def test_noise_free_data(dtype, limit, noise):
    u, y, grid, truth = dense.wiggle(150, noise=0)
    fit = gb.fit(gb.GP(kernels.RBF()), gb.Obs(u.astype(dtype), y.astype(dtype), noise=noise))
    assert dense.rmse(fit.predict(grid).mean, truth) < limit


@pytest.mark.parametrize(
    ("n", "amplitude", "dtype", "limit"),
    [(20, 1.0, np.float64, 1e-6), (20, 1e6, np.float64, 1e-6), (200, 1.0, np.float32, 1e-2)],
)
def test_interpolates_through_a_singular_matrix(n, amplitude, dtype, limit):
    x = np.linspace(0, 1, n, dtype=dtype)
    y = dtype(amplitude) * np.sin(3 * x)
    posterior = gb.GP(kernels.RBF(1.0, amplitude)).condition(gb.Obs(x, y, noise=0.0))
    assert np.abs(posterior(x) - y).max() < limit * amplitude
    assert 0 < posterior.jitter <= 1000 * np.finfo(dtype).eps


def test_variance_and_its_gradient_at_exact_points(x64):
    x = np.linspace(0, 1, 10)
    posterior = gb.GP(kernels.RBF(0.3, 1.0)).condition(gb.Obs(x, np.sin(x), noise=0.0))
    assert np.all((posterior.predict(x).var >= 0) & (posterior.predict(x).var < 1e-12))
    assert np.isfinite(jax.vmap(jax.grad(lambda t: posterior.predict(t).std))(x)).all()
    assert_allclose(posterior.sample(jax.random.key(0), x, 2), [np.sin(x)] * 2, atol=1e-6)


def test_repeated_points():
    model = gb.GP(kernels.RBF(1.0, 1.0), mean=0.0)
    assert_allclose(
        model.condition(gb.Obs([0, 0, 1], [1, 3, 0], noise=0.1))(0), 1.9843936, atol=1e-7
    )
    with pytest.raises(ValueError, match="rows 0 and 1"):
        model.condition(gb.Obs([0, 0, 1], [1, 3, 0], noise=0.0))
    with pytest.raises(ValueError, match="row 1 of block 0 and row 0 of block 1"):
        model.log_evidence([gb.Obs([0, 1], [1, 0], noise=0), gb.Obs([1], [2], noise=0)])
    repeats, once = gb.Obs([0, 0, 1], [3, 3, 0], noise=0.0), gb.Obs([0, 1], [3, 0], noise=0.0)
    assert_allclose(model.log_evidence(repeats), model.log_evidence(once), rtol=1e-13)


def test_exact_data_that_the_kernel_cannot_meet():
    with pytest.raises(ValueError, match="rows 0 and 1"):
        gb.GP(kernels.RBF(1.0, 1.0)).condition(gb.Obs([0, 1e-12, 1], [1, 3, 0], noise=0.0))


def test_nearly_singular_evidence_is_lapacks():
    x = np.linspace(0, 1, 2000)[:, None]
    y = np.sin(6 * x[:, 0])
    covariance = dense.kernel_matrix("RBF", x, x, lengthscale=0.2) + 1e-10 * np.eye(2000)
    model, data = gb.GP(kernels.RBF(0.2, 1.0), mean=0.0), gb.Obs(x, y, noise=1e-5)
    assert_allclose(model.log_evidence(data), dense.log_evidence(covariance, y), rtol=1e-6)
    assert model.condition(data).jitter == 0


def test_a_million_queries(x64):
    x = np.linspace(0, 1, 10)
    posterior = gb.GP(kernels.Matern52()).condition(gb.Obs(x, np.sin(x), noise=0.1))
    queries = np.linspace(0, 1, 10**6)
    for predict in (posterior.predict, jax.jit(posterior.predict)):
        some = posterior.predict(queries[::111_111])
        assert_allclose(predict(queries).std[::111_111], some.std, rtol=1e-12)
    with pytest.raises(MemoryError, match=r"1,000,000 points.*predict"):
        posterior.covariance(queries)


def test_too_many_rows_are_refused_before_any_work(compilations):
    data = gb.Obs(np.arange(500_000), np.zeros(500_000))
    with compilations() as names, pytest.raises(MemoryError, match=r"500,000 rows.*GB.*FITC"):
        gb.fit(gb.GP(kernels.RBF()), data)
    assert names == []


def test_components_add_up():
    u, y, grid, _ = dense.wiggle()
    slow, fast = kernels.RBF(3.0, 1.0), kernels.Matern32(0.5, 0.7)
    posterior = gb.GP(slow + fast, mean=2.0).condition(gb.Obs(u, y, noise=0.1))
    X, Q = u[:, None], grid[:, None]
    K = (slow + fast).matrix(X) + 0.01 * np.eye(60)
    mean, covariance = dense.posterior(K, fast.matrix(Q, X), fast.matrix(Q), y - 2)
    assert_allclose(posterior.component(1).predict(grid).mean, mean, atol=1e-10)
    assert_allclose(posterior.component(1).covariance(grid), covariance, atol=1e-10)
    assert_allclose(2 + posterior.component(0)(grid) + mean, posterior(grid), atol=1e-10)
    with pytest.raises(ValueError, match="2 term"):
        posterior.component(2)


def test_outputs_are_independent_with_masks_of_their_own():
    u, y, grid, _ = dense.wiggle()
    Y, mask = np.c_[y, y[::-1]], np.random.default_rng(0).uniform(size=(60, 2)) > 0.3
    model = gb.GP(kernels.Matern32(1.0, 1.0))
    both = model.condition(gb.Obs(u, np.where(mask, Y, np.nan), noise=[0.1, 0.2], mask=mask))
    alone = [
        model.condition(gb.Obs(u[m], Y[m, j], noise=0.1 * (j + 1))) for j, m in enumerate(mask.T)
    ]
    assert_allclose(both.log_evidence, sum(p.log_evidence for p in alone), rtol=1e-12)
    for j, single in enumerate(alone):
        assert_allclose(both.covariance(grid)[j::2, j::2], single.covariance(grid), atol=1e-12)
        assert_allclose(
            both.predict(grid, noise=True).std[:, j], single.predict(grid, noise=True).std
        )
        assert_allclose(both(grid)[:, j], single(grid), atol=1e-12)


def test_a_mean_function_is_subtracted_and_added_back():
    u, y, grid, _ = dense.wiggle()
    kernel = kernels.RBF(1.0, 1.0)
    with_mean = gb.GP(kernel, mean=lambda x: 3 * jnp.cos(x)).condition(gb.Obs(u, y, noise=0.1))
    without = gb.GP(kernel, mean=0).condition(gb.Obs(u, y - 3 * np.cos(u), noise=0.1))
    assert_allclose(with_mean(grid), without(grid) + 3 * np.cos(grid), atol=1e-10)
    with pytest.raises(TypeError, match=r"jax\.numpy"):
        gb.GP(kernel, mean=np.cos).condition(gb.Obs(u, y))


def test_functions_may_close_over_traced_values(x64):
    class Warped(kernels.Kernel):
        warp: object

        def __call__(self, x, x2):
            return jnp.exp(-jnp.sum((self.warp(x) - self.warp(x2)) ** 2) / 2)

    u, y, _, _ = dense.wiggle()
    data = gb.Obs(u, y, noise=0.1)

    def closed(t):
        return gb.GP(Warped(lambda x: x / t), mean=lambda x: t).log_evidence(data)

    def plain(t):
        return gb.GP(kernels.RBF(t, 1.0), mean=t).log_evidence(data)

    assert_allclose(jax.grad(jax.jit(closed))(0.7), jax.grad(plain)(0.7), rtol=1e-9)


def test_a_kernel_that_is_not_positive_definite():
    class Box(kernels.Kernel):
        def __call__(self, x, x2):
            return jnp.abs(x - x2) < 1

    u, y, _, _ = dense.wiggle()
    for verb in (gb.GP.condition, gb.GP.log_evidence, gb.fit):
        with pytest.raises(ValueError, match="not positive definite"):
            verb(gb.GP(Box()), gb.Obs(u, y, noise=0.01))


def test_loo_of_a_row_that_alone_fixes_a_coefficient():
    model = gb.GP(kernels.RBF(1.0, 1.0), mean=gb.bases.Linear())
    left_out = model.condition(gb.Obs([0, 0, 0, 1], [1, 1.1, 0.9, 2], noise=0.1)).loo()
    assert_allclose(left_out.var, [0.015, 0.015, 0.015, np.nan])
