"""Error bars on hyperparameters, against dense Hessians, quadrature and repeated trials."""

import dense
import equinox as eqx
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from numpy.testing import assert_allclose

import gpbasis as gb
from gpbasis import bases, kernels, ops, priors

U, Y, GRID, _ = dense.wiggle(noise=0.2)
SLOPES = (
    2 * np.cos(2 * U[::3]) - np.sin(U[::3]) / 2 + 0.3 * np.random.default_rng(1).normal(size=20)
)


def test_noise_alone_has_the_textbook_error():
    nothing = gb.GP(kernels.Constant(gb.Fixed(1e-9)), mean=0.0)
    fit = gb.fit(nothing, gb.Obs([0, 1, 2, 3], [1, -1, 1, -1]))
    errors = gb.laplace(fit)
    assert errors.names == ["noise"]
    assert_allclose([fit.params["noise"], errors.hessian[0, 0]], [1, 8], rtol=1e-4)
    assert_allclose(errors.std["noise"], 0.35355, rtol=1e-4)


def dense_loss(kind, with_slopes, inducing):
    """The negative log evidence in the logs of lengthscale, amplitude and noises."""
    x = np.r_[U, U[::3]] if with_slopes else U
    y, slope = np.r_[Y, SLOPES][: len(x)], np.arange(len(x)) >= len(U)

    def loss(raw):
        length, amplitude, *noises = jnp.exp(raw)

        def k(a, da, b, db):
            u, da, db = (a[:, None] - b[None]) / length, da[:, None], db[None]
            factor = jnp.where(da & db, (1 - u**2) / length**2, jnp.where(da | db, u / length, 1))
            return amplitude**2 * jnp.exp(-(u**2) / 2) * jnp.where(da & ~db, -factor, factor)

        K, noise, penalty = k(x, slope, x, slope), jnp.where(slope, noises[-1], noises[0]) ** 2, 0
        if kind != "GP":
            plain = np.zeros(len(inducing), bool)
            cross = k(inducing, plain, x, slope)
            Q = cross.T @ jnp.linalg.solve(k(inducing, plain, inducing, plain), cross)
            missed = jnp.diag(K - Q)
            K = Q + jnp.diag(missed) * (kind == "FITC")
            penalty = jnp.sum(missed / noise) / 2 * (kind == "VFE")
        if kind == "LinearModel":
            rows = k(inducing, plain, x, slope) / amplitude**2
            K = amplitude * rows.T @ rows
        K += jnp.diag(noise)
        return (jnp.linalg.slogdet(K)[1] + y @ jnp.linalg.solve(K, y)) / 2 + penalty

    return loss


@pytest.mark.parametrize("with_slopes", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["GP", "FITC", "VFE", "LinearModel"])
def test_the_hessian_is_that_of_the_dense_formula(kind, with_slopes, x64):
    kernel, points = kernels.RBF(1.0, 1.0), np.linspace(0, 5, 7)
    model = {
        "GP": gb.GP(kernel, mean=0.0),
        "FITC": gb.FITC(kernel, gb.Fixed(points), mean=0.0),
        "VFE": gb.VFE(kernel, points, mean=0.0),
        "LinearModel": gb.LinearModel(
            bases.Radial(points, kernels.RBF(1.0, gb.Fixed(1.0))), gb.Positive(1.0)
        ),
    }[kind]
    data = [gb.Obs(U, Y, noise=gb.Positive(0.2))]
    data += [gb.Obs(U[::3], SLOPES, op=ops.partial(0), noise=gb.Positive(0.3))] * with_slopes
    fit = gb.fit(model, data)
    errors = gb.laplace(fit)
    values = np.array([fit.params[name] for name in errors.names])
    loss = dense_loss(kind, with_slopes, np.ravel(fit.params.get("inducing", points)))
    expected = np.asarray(jax.jit(jax.hessian(loss))(np.log(values)))
    assert_allclose(errors.hessian, expected, atol=1e-6 * np.abs(expected).max())
    assert_allclose(errors.cov, np.linalg.inv(expected), rtol=1e-3, atol=1e-7)
    assert_allclose(list(errors.std.values()), values * np.diag(errors.cov) ** 0.5)


def test_the_closed_form_covers_outputs_means_masks_and_priors(x64):
    random = np.random.default_rng(3)
    X = random.uniform(size=(150, 2))
    y = np.c_[np.sin(4 * X[:, 0]) * X[:, 1], 50 * np.cos(3 * X.sum(axis=1))]
    y += [0.1, 4] * random.normal(size=y.shape)
    amplitude = gb.Bounded(1.0, 0.1, 9.0, prior=priors.Gamma(2.0))
    model = gb.GP(kernels.Matern32(None, amplitude), mean=gb.Real(np.array([0.1, 2.0])))
    fit = gb.fit(model, gb.Obs(X, y, mask=random.uniform(size=y.shape) > 0.1))
    free, rest = gb.partition((fit.model, fit.data))
    raw, unflatten = jax.flatten_util.ravel_pytree(free)

    def loss(raw):
        model, data = eqx.combine(unflatten(raw), rest)
        return -model.log_evidence(data) - gb.log_prior(model)

    assert_allclose(gb.laplace(fit).hessian, jax.jit(jax.hessian(loss))(raw), atol=1e-7)


@pytest.fixture(scope="module")
def two_parameters():
    lengthscale = gb.Positive(1.0, prior=priors.LogNormal(0.0, 1.0))
    noise = gb.Positive(0.3, prior=priors.HalfNormal(1.0))
    model = gb.GP(kernels.RBF(lengthscale, gb.Fixed(1.0)), mean=0.0)
    errors = gb.laplace(gb.fit(model, gb.Obs(U, Y, noise=noise)))

    grid = np.meshgrid(np.linspace(0.2, 1.8, 50), np.linspace(0.1, 0.4, 40))
    points, queries = np.stack(grid, axis=-1).reshape(-1, 2), np.array([[2.5], [5.6]])
    log_weights, moments = [], []
    for length, sd in points:
        K = dense.kernel_matrix("RBF", U[:, None], U[:, None], 1, length) + sd**2 * np.eye(60)
        prior = scipy.stats.lognorm(1).logpdf(length) + scipy.stats.halfnorm.logpdf(sd)
        log_weights.append(dense.log_evidence(K, Y) + prior + np.log(1.6 / 49 * 0.3 / 39))
        cross = dense.kernel_matrix("RBF", queries, U[:, None], 1, length)
        mean, covariance = dense.posterior(K, cross, np.eye(2), Y)
        moments.append([mean, np.diag(covariance) + mean**2])
    return errors, points, np.array(log_weights), np.array(moments), queries


def test_evidence_and_errors_agree_with_quadrature(two_parameters):
    errors, points, log_weights, *_ = two_parameters
    assert abs(errors.log_evidence - scipy.special.logsumexp(log_weights)) < 0.1
    sd = np.diag(np.cov(points.T, aweights=scipy.special.softmax(log_weights), ddof=0)) ** 0.5
    assert_allclose([errors.std["kernel.lengthscale"], errors.std["noise"]], sd, rtol=0.1)


def test_predictions_include_the_hyperparameters(two_parameters):
    errors, _, log_weights, moments, queries = two_parameters
    mean, square = np.einsum("k,kij->ij", scipy.special.softmax(log_weights), moments)
    prediction, plain = errors.predict(queries), errors.fit.predict(queries)
    assert_allclose(prediction.std, np.sqrt(square - mean**2), rtol=0.06)
    assert np.all(np.abs(prediction.mean - mean) < 0.15 * prediction.std)
    assert np.all(prediction.std > plain.std)


def test_samples_have_the_covariance(two_parameters):
    errors = two_parameters[0]
    draws = errors.sample(jax.random.key(0), 40_000)
    assert_allclose(np.cov(np.log(list(draws.values()))), errors.cov, atol=4e-4)


def test_intervals_cover_the_truth():
    truth = {"kernel.lengthscale": 0.6, "kernel.amplitude": 1.5, "noise": 0.2}
    covered = []
    for seed in range(200):
        random = np.random.default_rng(seed)
        x = random.uniform(0, 12, (90, 1))
        K = dense.kernel_matrix("Matern52", x, x, 1.5, 0.6) + 0.2**2 * np.eye(90)
        y = np.linalg.cholesky(K) @ random.normal(size=90)
        intervals = gb.laplace(gb.fit(gb.GP(kernels.Matern52(), 0.0), gb.Obs(x, y))).interval()
        covered.append([np.all(intervals[k][0] < v < intervals[k][1]) for k, v in truth.items()])
    print(np.mean(covered, axis=0))
    assert np.all(np.mean(covered, axis=0) >= 0.88)


def test_an_irrelevant_input_is_undetermined_and_spoils_nothing():
    X = np.c_[U, np.random.default_rng(0).uniform(size=60)]
    fit = gb.fit(gb.GP(kernels.RBF()), gb.Obs(X, Y))
    errors, alone = gb.laplace(fit), gb.laplace(gb.fit(gb.GP(kernels.RBF()), gb.Obs(U, Y)))
    assert fit.converged
    assert errors.undetermined == ["kernel.lengthscale[1]"]
    assert errors.std["kernel.lengthscale"][1] == np.inf
    for key, expected in alone.std.items():
        assert_allclose(np.ravel(errors.std[key])[0], expected, rtol=0.01)
    assert "undetermined" in repr(errors)
    assert np.isfinite(errors.predict(X[:3]).std).all()
    assert np.isfinite(errors.sample(jax.random.key(0), 9)["kernel.lengthscale"]).all()


def test_a_product_of_two_amplitudes_leaves_both_undetermined():
    kernel = kernels.RBF(1.0, gb.Positive(1.0, name="<b>a</b>")) * kernels.Constant(2.0)
    errors = gb.laplace(gb.fit(gb.GP(kernel), gb.Obs(U, Y)))
    assert errors.undetermined == ["<b>a</b>", "kernel.factors[1].amplitude"]
    assert np.isfinite(errors.std["noise"])
    assert "&lt;b&gt;a" in errors._repr_html_()
    assert "<b>" not in errors._repr_html_() + errors.fit._repr_html_()
    with pytest.raises(ValueError, match=r"prior.*lengthscale.*noise"):
        _ = errors.log_evidence


@pytest.mark.parametrize("scale", [1.0, 1e-9])
def test_a_real_parameter_near_zero_is_determined(scale):
    y = scale * (Y - Y.mean() + 1e-7)
    model = gb.GP(kernels.Constant(gb.Fixed(1e-9 * scale)), mean=gb.Real())
    errors = gb.laplace(gb.fit(model, gb.Obs(U, y, noise=scale)))
    assert_allclose(errors.std["mean"], scale / 60**0.5, rtol=1e-6)


def test_a_point_that_is_no_minimum_is_an_error():
    with pytest.warns(gb.ConvergenceWarning):
        fit = gb.fit(gb.GP(kernels.RBF(5.0, 0.1)), gb.Obs(U, Y), steps=2)
    with pytest.raises(ValueError, match="not at a minimum"):
        gb.laplace(fit)


def test_default_fitc_has_errors_in_the_log_of_its_noise():
    errors = gb.laplace(gb.fit(gb.FITC(kernels.RBF(), 20), gb.Obs(U, Y)))
    assert list(errors.std) == ["kernel.lengthscale", "kernel.amplitude", "noise"]
    assert 0.01 < errors.std["noise"] < 0.05
