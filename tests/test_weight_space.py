"""Least squares, collocation and Bayesian regression."""

import json

import dense
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.interpolate
import scipy.optimize
from numpy.testing import assert_allclose

import gpbasis as gb
from gpbasis import bases, kernels

U, Y, GRID, TRUTH = dense.wiggle()
LEGENDRE = bases.Legendre(8, (0, 5))
F, AT_GRID = LEGENDRE.matrix(U), LEGENDRE.matrix(GRID)


def reference(F, y, sd=None):
    """Coefficients and covariance by the SVD."""
    inverse = np.linalg.pinv(F if sd is None else F / sd[:, None])
    coef = inverse @ (y if sd is None else y / sd)
    variance = np.sum(np.abs(y - F @ coef) ** 2) / (len(y) - len(coef)) if sd is None else 1
    return coef, variance * inverse @ inverse.conj().T


NIST = ["norris", "pontius", "noint1", "noint2", "filip", "longley"]


@pytest.mark.parametrize("name", NIST + [f"wampler{k}" for k in range(1, 6)])
def test_nist(reference_data, name):
    certified = json.loads(reference_data("nist_certified.json"))[name]
    table, powers = reference_data(certified["file"]), certified["powers"]
    if powers is None:
        basis = bases.Linear()
    else:
        basis = bases.Function(lambda x: x) if powers == [1] else bases.Monomial(max(powers))
    posterior = gb.least_squares(basis, gb.Obs(table[:, 1:], table[:, 0]))
    digits = {"filip": 6.5, "wampler5": 5}.get(name, 7)
    assert_allclose(posterior.coef, certified["coefficients"], rtol=10**-digits)
    sd, expected = np.sqrt(np.diag(posterior.coef_cov)), certified["standard_deviations"]
    assert_allclose(sd, expected, rtol=1e-6, atol=0 if any(expected) else 1e-8)


@pytest.mark.parametrize("n", [60, 30_011])
@pytest.mark.parametrize(
    "basis", [LEGENDRE, bases.Monomial(9), bases.BSpline(6, domain=(0, 5))], ids=repr
)
def test_least_squares_against_the_svd(n, basis):
    u, y, grid, _ = dense.wiggle(n)
    F, at_grid, sd = basis.matrix(u), basis.matrix(grid), 0.05 + u / 20
    scale = np.linalg.norm(F, axis=0)
    for noise in (None, sd):
        coef, covariance = reference(F / scale, y, noise)
        posterior = gb.least_squares(basis, gb.Obs(u, y, noise=noise))
        assert_allclose(posterior.coef * scale, coef, atol=1e-9 * np.abs(coef).max())
        assert_allclose(
            posterior.coef_cov * np.outer(scale, scale), covariance, atol=1e-8 * covariance.max()
        )
        rows = at_grid / scale
        assert_allclose(posterior.predict(grid).mean, rows @ coef, atol=1e-9)
        assert_allclose(posterior.predict(grid).var, np.diag(rows @ covariance @ rows.T), rtol=1e-3)


def test_tensor_splines_in_local_form():
    random = np.random.default_rng(0)
    X, y = random.uniform(size=(3000, 2)), random.normal(size=3000)
    posterior = gb.least_squares(
        bases.TensorProduct(bases.BSpline(4, 2), bases.BSpline(5, 1)), gb.Obs(X, y)
    )
    F = posterior.model.basis.matrix(X)
    coef, covariance = reference(F, y)
    assert_allclose(posterior.coef, coef, atol=1e-12)
    assert_allclose(posterior.predict(X[:5]).var, np.diag(F[:5] @ covariance @ F[:5].T), rtol=1e-10)


def test_complex_fourier():
    y = np.exp(2j * U) + Y * (0.5 - 1j)
    basis = bases.Fourier(3, complex=True)
    coef, covariance = reference(basis.matrix(U), y)
    posterior = gb.least_squares(basis, gb.Obs(U, y))
    assert_allclose(posterior.coef, coef, atol=1e-12)
    assert_allclose(posterior.coef_cov, covariance, atol=1e-12)
    G = basis.matrix(GRID)
    assert_allclose(
        posterior.predict(GRID).var, np.diag(G @ covariance @ G.conj().T).real, rtol=1e-9
    )
    K = 2 * basis.matrix(U) @ basis.matrix(U).conj().T + 0.09 * np.eye(60)
    expected = -(y.conj() @ np.linalg.solve(K, y)).real - np.linalg.slogdet(np.pi * K)[1]
    assert_allclose(gb.LinearModel(basis, 2.0).log_evidence(gb.Obs(U, y, noise=0.3)), expected)


def test_exact_rows_are_constraints():
    C, c = LEGENDRE.matrix([0.0, 5.0]), np.array([1.0, -1.0])
    inverse = np.linalg.inv(np.block([[F.T @ F, C.T], [C, np.zeros((2, 2))]]))
    coef = (inverse @ np.r_[F.T @ Y, c])[:9]
    variance = np.sum((Y - F @ coef) ** 2) / (60 - 9 + 2)
    posterior = gb.least_squares(LEGENDRE, [gb.Obs(U, Y), gb.Obs([0, 5, 5], [1, -1, -1], noise=0)])
    assert_allclose(posterior.coef, coef, atol=1e-12)
    assert_allclose(posterior.coef_cov, variance * inverse[:9, :9], atol=1e-14)
    with pytest.raises(ValueError, match=r"contradict.*collocate"):
        gb.least_squares(bases.Linear(), gb.Obs([0, 1, 2], [0, 1, 3], noise=0))
    assert_allclose(
        gb.least_squares(bases.Linear(), gb.Obs([0, 1, 2], [1, 3, 5], noise=0)).coef, [1, 2]
    )


def two_noises(y):
    return [gb.Obs(U[::2], y[::2]), gb.Obs(U[1::2], y[1::2])]


def test_two_noises_by_restricted_maximum_likelihood(x64):
    y = Y + np.arange(60) % 2 * np.random.default_rng(1).normal(size=60) / 3

    def restricted(logs):
        sd = np.exp(logs)[np.arange(60) % 2]
        coef, covariance = reference(F, y, sd)
        return (
            np.sum(((y - F @ coef) / sd) ** 2)
            + 2 * np.log(sd).sum()
            - np.linalg.slogdet(covariance)[1]
        )

    expected = np.exp(scipy.optimize.minimize(restricted, [-2.0, -2.0]).x)
    posterior = gb.least_squares(LEGENDRE, two_noises(y))
    assert_allclose([block.noise.value for block in posterior.data], expected, rtol=1e-4)

    def at_one(t):
        return gb.least_squares(LEGENDRE, two_noises(y + t[0] * np.cos(9 * U))).predict(1.0).mean

    assert_allclose(
        jax.jit(jax.grad(at_one))(np.zeros(1)), dense.gradient(at_one, np.zeros(1), 0.01), rtol=5e-3
    )


@pytest.mark.parametrize(
    ("basis", "x", "cause"),
    [
        (bases.Legendre(5), np.repeat([0, 1, 2], 9), "more terms than the 3 distinct"),
        (bases.Linear() + bases.Function(lambda x: 2 * x), U, "duplicate"),
        (bases.Linear() + bases.Legendre(2), np.linspace(0, 1, 50_000), "duplicate"),
        (bases.BSpline([0, 1, 2, 3, 4, 5], 1), U[np.abs(U - 2) > 1], r"term\(s\) 2 .*knot span"),
        (bases.BSpline(40), np.r_[np.linspace(0, 1, 9000), np.linspace(2, 3, 9000)], "knot span"),
    ],
)
def test_undetermined_coefficients_are_an_error(basis, x, cause):
    data = gb.Obs(x, np.sin(x))
    for method in (gb.least_squares, gb.collocate):
        with pytest.raises(ValueError, match=f"{cause}.*LinearModel"):
            method(basis, data)
    prediction = gb.LinearModel(basis).condition(data).predict(x)
    assert dense.rmse(prediction.mean, np.sin(x)) <= np.sin(x).std()


def test_noise_needs_a_degree_of_freedom():
    with pytest.raises(ValueError, match="degrees of freedom"):
        gb.least_squares(bases.Linear(), gb.Obs([0, 1], [0, 1]))


@pytest.mark.parametrize("method", [gb.least_squares, gb.collocate])
def test_units_never_matter(method):
    def predict(x, y, at, noise=0.05):
        prediction = method(bases.Legendre(8), gb.Obs(x, y, noise=noise)).predict(at)
        return np.array([prediction.mean, prediction.std])

    base = predict(U, Y, GRID)
    assert_allclose(predict(1.7e9 + 3600 * U, Y, 1.7e9 + 3600 * GRID), base, atol=1e-8)
    assert_allclose(predict(U, 1e-8 * Y, GRID, 0.05e-8) * 1e8, base, atol=1e-12)
    assert_allclose(predict(U, Y + 1e6, GRID) - [[1e6], [0]], base, atol=1e-8)
    both = predict(U, np.c_[Y, 1e6 * Y], GRID, [0.05, 0.05e6])
    assert_allclose(both / [1, 1e6], np.stack([base] * 2, axis=-1), atol=1e-12)
    assert_allclose(predict(U.astype("f"), Y.astype("f"), GRID), base, atol=1e-4)
    assert_allclose(predict(U, 0 * Y + 3, GRID, None), [[3] * 50, [0] * 50], atol=1e-12)


def test_collocation_equilibrates_rows_and_passes_on_stated_noise():
    norms, sd = np.linalg.norm(F, axis=1), 0.05 + U / 20
    solver = np.linalg.pinv(F / norms[:, None]) / norms
    posterior = gb.collocate(LEGENDRE, gb.Obs(U, Y, noise=sd))
    assert_allclose(posterior.coef, solver @ Y, atol=1e-12)
    assert_allclose(posterior.coef_cov, (solver * sd**2) @ solver.T, atol=1e-14)
    draws = posterior.sample(jax.random.key(0), GRID, 20_000)
    assert_allclose(draws.std(axis=0), posterior.predict(GRID).std, rtol=0.03)
    assert_allclose(gb.collocate(bases.Monomial(0), gb.Obs([1, 1], [2, 4], noise=0)).coef, [3])


def test_radial_collocation_is_the_noise_free_gp():
    x, kernel = np.linspace(0, 5, 15), kernels.Matern52(1.0, 1.0)
    data = gb.Obs(x, np.sin(x), noise=0.0)
    expected = gb.GP(kernel, mean=0.0).condition(data)(GRID)
    assert_allclose(gb.collocate(bases.Radial(x, kernel), data)(GRID), expected, atol=1e-11)


ROOT = np.random.default_rng(0).normal(size=(9, 9))


@pytest.mark.parametrize("prior_cov", [0.7, 1 / (1 + np.arange(9.0)), ROOT @ ROOT.T], ids=np.ndim)
def test_a_linear_model_is_the_gp_of_its_mercer_kernel(prior_cov):
    noise = np.where(np.arange(60) % 25, 0.1, 0.0)
    data = gb.Obs(U, Y, noise=noise)
    S = prior_cov if np.ndim(prior_cov) == 2 else prior_cov * np.eye(9)
    K = F @ S @ F.T + np.diag(noise**2)
    mean, covariance = dense.posterior(K, AT_GRID @ S @ F.T, AT_GRID @ S @ AT_GRID.T, Y)
    for model in (
        gb.LinearModel(LEGENDRE, prior_cov),
        gb.GP(kernels.Mercer(LEGENDRE, prior_cov), 0),
    ):
        posterior = model.condition(data)
        assert_allclose(model.log_evidence(data), dense.log_evidence(K, Y), rtol=1e-9)
        assert_allclose(posterior(GRID), mean, atol=1e-9)
        assert_allclose(posterior.covariance(GRID), covariance, atol=1e-9)


def test_a_vague_prior_gives_least_squares():
    data = gb.Obs(U, Y, noise=0.1)
    vague, flat = gb.LinearModel(LEGENDRE, 1e12).condition(data), gb.least_squares(LEGENDRE, data)
    assert_allclose(vague.coef, flat.coef, atol=1e-12)
    assert_allclose(vague.coef_cov, flat.coef_cov, atol=1e-14)
    assert_allclose(vague.log_evidence + 4.5 * np.log(2 * np.pi * 1e12), flat.log_evidence)


def test_a_bayesian_line_is_most_certain_among_its_data():
    x, grid = np.arange(100, 105), np.linspace(0, 110, 1101)
    fit = gb.fit(gb.LinearModel(bases.Linear()), gb.Obs(x, [0.1, 0.9, 2.2, 2.8, 4.1]))
    assert abs(grid[np.argmin(fit.predict(grid).std)] - 102) < 0.15
    assert_allclose(fit.posterior.coef[1], 0.99, atol=0.01)


def test_the_evidence_ranks_degrees():
    y = U**3 - 6 * U**2 + 0.5 * np.random.default_rng(0).normal(size=60)
    fits = [gb.fit(gb.LinearModel(bases.Legendre(degree)), gb.Obs(U, y)) for degree in (2, 3, 6)]
    assert np.argmax([fit.log_evidence for fit in fits]) == 1


def test_intervals_cover_the_truth(x64):
    random = np.random.default_rng(0)
    coef = random.normal(size=(2000, 9))
    ys = coef @ F.T + 0.3 * random.normal(size=(2000, 60))
    methods = [
        lambda y: gb.least_squares(LEGENDRE, gb.Obs(U, y)),
        lambda y: gb.collocate(LEGENDRE, gb.Obs(U, y, noise=0.3)),
        lambda y: gb.LinearModel(LEGENDRE, 1.0).condition(gb.Obs(U, y, noise=0.3)),
    ]
    for method in methods:
        low, high = jax.vmap(lambda y, method=method: method(y).predict(GRID).interval(0.95))(ys)
        assert 0.935 < np.mean((low < coef @ AT_GRID.T) & (coef @ AT_GRID.T < high)) < 0.96


@pytest.mark.parametrize("n", [40, 150])
def test_a_basis_mean(x64, n):
    u, y, grid, _ = dense.wiggle(n)
    basis, X, Q = bases.Monomial(2), u[:, None], grid[:, None]
    H, at_grid, data = basis.matrix(u), basis.matrix(grid), gb.Obs(u, y, noise=0.1)

    def flat_limit(t):
        """Rasmussen and Williams, 2.42 and 2.45."""
        H = np.c_[u**0, u, u ** (2 + t[1])]
        K = dense.kernel_matrix("RBF", X, X, lengthscale=np.exp(t[0])) + 0.01 * np.eye(n)
        covariance = np.linalg.inv(H.T @ np.linalg.solve(K, H))
        coef = covariance @ H.T @ np.linalg.solve(K, y)
        return (
            K,
            coef,
            covariance,
            dense.log_evidence(K, y - H @ coef) + np.linalg.slogdet(2 * np.pi * covariance)[1] / 2,
        )

    K, coef, covariance, evidence = flat_limit(np.zeros(2))
    cross = dense.kernel_matrix("RBF", Q, X)
    mean, joint = dense.posterior(K, cross, dense.kernel_matrix("RBF", Q, Q), y - H @ coef)
    R = at_grid - cross @ np.linalg.solve(K, H)
    posterior = gb.GP(kernels.RBF(1.0, 1.0), mean=basis).condition(data)
    assert_allclose(posterior.log_evidence, evidence, rtol=1e-10)
    assert_allclose(posterior.coef, coef, rtol=1e-8)
    assert_allclose(posterior.coef_cov, covariance, rtol=1e-8)
    assert_allclose(posterior.predict(grid).mean, mean + at_grid @ coef, atol=1e-10)
    assert_allclose(posterior.covariance(grid), joint + R @ covariance @ R.T, atol=1e-10)

    def ours(t):
        powers = bases.Function(lambda x: [1, x, x ** (2 + t[1])])
        return gb.GP(kernels.RBF(jnp.exp(t[0]), 1.0), mean=powers).log_evidence(data)

    gradient = jax.jit(jax.grad(ours))
    assert_allclose(
        gradient(np.zeros(2)), dense.gradient(lambda t: flat_limit(t)[3], np.zeros(2)), rtol=1e-6
    )
    assert_allclose(
        jax.jit(jax.hessian(ours))(np.zeros(2)), dense.gradient(gradient, np.zeros(2)), rtol=1e-6
    )

    proper = gb.GP(kernels.RBF(1.0, 1.0), mean=gb.LinearModel(basis, [3, 2, 1]))
    summed = gb.GP(kernels.RBF(1.0, 1.0) + kernels.Mercer(basis, [3, 2, 1]), mean=0)
    assert_allclose(proper.log_evidence(data), summed.log_evidence(data), rtol=1e-9)
    assert_allclose(
        proper.condition(data).covariance(grid), summed.condition(data).covariance(grid), atol=1e-9
    )


METHODS = {
    "collocate": lambda basis, x, y: gb.collocate(basis, gb.Obs(x, y, noise=0.1)),
    "least_squares": lambda basis, x, y: gb.least_squares(basis, gb.Obs(x, y)),
    "constrained": lambda basis, x, y: gb.least_squares(
        basis, [gb.Obs(x[2:], y[2:]), gb.Obs(x[:2] + np.array([0, 2]), y[:2], noise=0)]
    ),
    "LinearModel": lambda basis, x, y: gb.LinearModel(basis).condition(gb.Obs(x, y)),
}


@pytest.mark.parametrize(("name", "n"), [*((name, 60) for name in METHODS), ("constrained", 9000)])
def test_gradients_in_y_x_and_the_basis(x64, name, n):
    u, y, _, _ = dense.wiggle(n)

    def summary(t):
        basis = (
            bases.Fourier(3, period=7 + t[0])
            if n == 60
            else bases.BSpline(np.arange(6) + t[0] * np.eye(6)[2])
        )
        posterior = METHODS[name](basis, u + t[1] * np.sin(u), y + t[2] * np.cos(3 * u))
        prediction = posterior.predict(1.3)
        return (
            prediction.mean + jnp.log(prediction.std) + jnp.nan_to_num(posterior.log_evidence) / n
        )

    expected = dense.gradient(jax.jit(summary), np.zeros(3), 1e-5)
    assert_allclose(jax.jit(jax.grad(summary))(np.zeros(3)), expected, rtol=1e-5, atol=1e-8)
