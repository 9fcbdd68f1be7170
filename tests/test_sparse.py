"""FITC and VFE."""

import dense
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpbasis as gb
from gpbasis import bases, kernels, ops

U, Y, GRID, TRUTH = dense.wiggle()
KERNEL = kernels.Matern52(1.0, 1.0)
both = pytest.mark.parametrize("Sparse", [gb.FITC, gb.VFE])


def formulas(Sparse, k, X, y, Z, noise, queries, jitter=0.0):
    """Evidence, mean and covariance, from matrices of n × n."""
    factor = np.linalg.cholesky(k(Z, Z) * (1 + jitter * np.eye(len(Z))))
    V, at_queries = (np.linalg.solve(factor, k(Z, points)) for points in (X, queries))
    missed = np.diag(k(X, X)) - np.sum(V**2, axis=0)
    covariance = V.T @ V + np.diag(noise**2 + missed * (Sparse is gb.FITC))
    evidence = (
        dense.log_evidence(covariance, y) - (Sparse is gb.VFE) * np.sum(missed / noise**2) / 2
    )
    return evidence, *dense.posterior(covariance, at_queries.T @ V, k(queries, queries), y)


@both
@pytest.mark.parametrize(("n", "m"), [(50, 4), (1031, 130)])
def test_against_dense_formulas(x64, Sparse, n, m):
    random = np.random.default_rng(m)
    X, Z, queries, moves = (random.uniform(size=(count, 3)) for count in (n, m, 6, m))
    y, sd = np.sin(X.sum(axis=1)) + 0.2 * random.normal(size=n), random.uniform(0.1, 0.3, n)

    def reference(t):
        def k(A, B):
            return dense.kernel_matrix(
                "RationalQuadratic", A, B, np.exp(t[0]), 0.2 * np.exp(t[1]), alpha=1
            )

        return formulas(Sparse, k, X, y - t[4], Z + t[2] * moves / 10, sd * np.exp(t[3]), queries)

    def ours(t):
        kernel = kernels.RationalQuadratic(jnp.full(3, 0.2 * jnp.exp(t[1])), jnp.exp(t[0]), 1.0)
        return Sparse(kernel, Z + t[2] * moves / 10, t[4]), gb.Obs(X, y, noise=sd * jnp.exp(t[3]))

    t = np.zeros(5)
    evidence, mean, covariance = reference(t)
    posterior = Sparse.condition(*ours(t))
    assert_allclose(posterior.log_evidence, evidence, rtol=1e-9)
    assert_allclose(posterior.predict(queries).mean, mean, atol=1e-9)
    assert_allclose(posterior.predict(queries).var, np.diag(covariance), atol=1e-10)
    assert_allclose(posterior.covariance(queries), covariance, atol=1e-10)

    gradient = jax.jit(jax.grad(lambda t: Sparse.log_evidence(*ours(t))))
    assert_allclose(gradient(t), dense.gradient(lambda t: reference(t)[0], t), rtol=1e-6)
    if n < 100:
        hessian = jax.jit(jax.jacfwd(gradient))(t)
        assert_allclose(hessian, dense.gradient(gradient, t), rtol=1e-6, atol=1e-6)


@both
def test_a_nearly_singular_inducing_covariance(x64, Sparse):
    Z, data = np.linspace(0, 5, 40), gb.Obs(U, Y, noise=0.05)

    def evidence(Model, t, *inducing):
        return Model(kernels.RBF(jnp.exp(t), 1.0), *inducing, mean=0.0).log_evidence(data)

    def k(A, B):
        return dense.kernel_matrix("RBF", A, B)

    posterior = Sparse(kernels.RBF(1.0, 1.0), Z, mean=0.0).condition(data)
    columns = U[:, None], Y, Z[:, None], 0.05, GRID[:, None]
    value, mean, covariance = formulas(Sparse, k, *columns, posterior.jitter)
    assert np.linalg.cond(k(Z[:, None], Z[:, None])) > 1e15
    assert_allclose(posterior.log_evidence, value, atol=1e-5)
    assert_allclose(posterior.predict(GRID).mean, mean, atol=1e-7)
    assert_allclose(posterior.predict(GRID).var, np.diag(covariance), rtol=1e-4)
    # So many pseudo-inputs leave nothing out, and the exact GP gives the gradient.
    expected = jax.grad(evidence, 1)(gb.GP, 0.0)
    assert_allclose(jax.jit(jax.grad(lambda t: evidence(Sparse, t, Z)))(0.0), expected, rtol=1e-6)


@both
@pytest.mark.parametrize("inducing", [U, np.r_[U[:1], U], 90], ids=["data", "coincident", "more"])
def test_pseudo_inputs_that_cover_the_data_give_the_exact_gp(Sparse, inducing):
    data = gb.Obs(U, Y, noise=0.1)
    sparse, exact = Sparse(KERNEL, inducing).condition(data), gb.GP(KERNEL).condition(data)
    assert_allclose(sparse.log_evidence, exact.log_evidence, atol=1e-6)
    assert_allclose(sparse(GRID), exact(GRID), atol=1e-7)
    assert_allclose(sparse.covariance(GRID), exact.covariance(GRID), atol=1e-8)


def test_exact_rows_are_floored_at_the_jitter():
    x = np.linspace(0, 5, 12)
    posterior = gb.FITC(KERNEL, x).condition(gb.Obs(x, np.sin(x), noise=0.0))
    assert_allclose(posterior(x), np.sin(x), atol=1e-10)
    assert 0 < posterior.jitter < 1e-13


@pytest.mark.parametrize(
    "mean", [bases.Linear(), gb.LinearModel(bases.Linear())], ids=["flat", "prior"]
)
def test_means_outputs_operators_and_components_agree_with_the_exact_gp(mean):
    kernel = kernels.RBF(0.8, 1.0) + kernels.RBF(3.0, 1.0)
    data = [
        gb.Obs(U, np.c_[Y, 9 + Y**2], noise=0.1, mask=np.c_[U > 1, U > 0]),
        gb.Obs(U[:9], np.ones((9, 2, 1)), op=ops.grad, noise=0.5),
    ]
    models = gb.VFE(kernel, np.linspace(-1, 6, 35), mean), gb.GP(kernel, mean)

    def results(model):
        posterior = model.condition(data)
        slope, part = posterior.predict(GRID, op=ops.grad), posterior.component(0).predict(2.0)
        return (
            posterior.log_evidence,
            posterior.coef,
            posterior.coef_cov,
            slope,
            part,
            posterior.loo(),
        )

    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), *map(results, models))


def test_the_bound_is_below_the_exact_evidence():
    random = np.random.default_rng(0)
    for _ in range(200):
        kernel = kernels.RBF(*np.exp(random.normal(size=2)))
        data = gb.Obs(U, Y, noise=np.exp(random.uniform(-5, 0)))
        exact = gb.GP(kernel).log_evidence(data)
        assert gb.VFE(kernel, random.uniform(0, 5, 15)).log_evidence(data) <= exact + 1e-8 * abs(
            exact
        )


def test_noise_and_calibration_with_few_pseudo_inputs():
    random = np.random.default_rng(0)
    x = np.linspace(0, 6, 40)
    new = random.uniform(0, 6, 2000)
    noises, covered = [], []
    for _ in range(20):
        data = gb.Obs(x, np.sin(2 * x) + 0.3 * random.normal(size=40))
        noises.append(gb.fit(gb.VFE(kernels.RBF(), 8), data).params["noise"])
        low, high = gb.fit(gb.FITC(kernels.RBF(), 8), data).predict(new, noise=True).interval(0.95)
        observed = np.sin(2 * new) + 0.3 * random.normal(size=2000)
        covered.append(np.mean((low < observed) & (observed < high)))
    assert_allclose(np.mean(noises), 0.3, rtol=0.1)
    assert 0.92 < np.mean(covered) < 0.98


def test_fixed_pseudo_inputs_stay_and_are_plotted():
    Z = np.linspace(0, 5, 9)
    fit = gb.fit(gb.FITC(kernels.RBF(), gb.Fixed(Z)), gb.Obs(U, Y))
    assert_array_equal(fit.params["inducing"], Z)
    assert_array_equal(fit.plot().lines[1].get_xdata(), Z)
    plt.close("all")


def test_the_papers_first_figure(reference_data):
    data, grid = gb.Obs(*reference_data("snelson_train.csv").T), np.linspace(0, 6, 100)
    exact = gb.fit(gb.GP(kernels.RBF()), data).predict(grid, noise=True)
    fit = gb.fit(gb.FITC(kernels.RBF(), np.linspace(0, 1, 15)), data)
    ours = fit.predict(grid, noise=True)
    assert np.histogram(fit.params["inducing"], np.arange(7))[0].min() >= 1
    assert dense.rmse(ours.mean, exact.mean) < 0.1 * exact.mean.std()
    assert_allclose(ours.std.mean(), exact.std.mean(), rtol=0.1)
