"""What every model must do, whatever the units, types and shapes of its data."""

import dense
import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpbasis as gb
from gpbasis import bases, kernels, nested

MODELS = {
    "GP": gb.GP(kernels.RBF()),
    "GP with a basis mean": gb.GP(kernels.RBF(), mean=bases.Legendre(0)),
    "FITC": gb.FITC(kernels.RBF(), 20),
    "VFE": gb.VFE(kernels.RBF(), 20),
    "LinearModel": gb.LinearModel(bases.Legendre(8)),
    "nested NeuralBasis": gb.LinearModel(nested.NeuralBasis([16], key=jax.random.key(0))),
    "nested Network": nested.Network([8], key=jax.random.key(0)),
    "nested Embedded": gb.GP(kernels.Embedded(kernels.RBF(), rank=1)),
    "nested Gibbs": gb.GP(kernels.Gibbs(nested.LatentField(), nested.LatentField())),
    "nested DeepGP": nested.DeepGP(2, 12),
}

U, Y, GRID, TRUTH = dense.wiggle()


ROUNDING = "many steps amplify rounding beyond this check's tolerance"
CHAOTIC = "FITC stops while its pseudo-inputs still creep, where rounding shows"
KNOWN_MISSES = {
    ("base_fit", "nested Network"): "eight units reach 3.5% of the signal's sd, not 3%",
    ("masking", "nested Network"): ROUNDING,
    ("masking", "nested DeepGP"): ROUNDING,
    ("traced_masks", "nested DeepGP"): ROUNDING,
    ("float32", "FITC"): CHAOTIC,
}


@pytest.fixture(params=MODELS)
def model(request):
    for (check, name), reason in KNOWN_MISSES.items():
        if name == request.param and check in request.node.name:
            request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))
    return MODELS[request.param]


def assert_same(prediction, base, scale=1.0, shift=0.0, tolerance=1e-4):
    assert_allclose((prediction.mean - shift) / scale, base.mean, atol=tolerance * TRUTH.std())
    assert_allclose(prediction.std / scale, base.std, rtol=10 * tolerance)


def test_the_base_fit_is_good(model):
    fit = gb.fit(model, gb.Obs(U, Y))
    assert fit.converged
    assert dense.rmse(fit.predict(GRID).mean, TRUTH) < 0.03 * TRUTH.std()
    assert 0.035 < fit.params["noise"] < 0.065


@pytest.mark.parametrize("flag", [False, True])
def test_units_never_matter(model, flag):
    def as_dates(hours):
        return np.datetime64("2024-01-01") + (hours * 3.6e12).astype("timedelta64[ns]")

    with jax.enable_x64(flag):
        base = gb.fit(model, gb.Obs(U, Y))
        expected = base.predict(GRID)
        for convert in (lambda u: 1.7e9 + 3600 * u, as_dates, lambda u: 1e-12 * u):
            assert_same(gb.fit(model, gb.Obs(convert(U), Y)).predict(convert(GRID)), expected)
        for scale, shift in [(1e8, 0), (1e-8, 0), (1, 1e6)]:
            fit = gb.fit(model, gb.Obs(U, scale * Y + shift))
            assert_same(fit.predict(GRID), expected, scale, shift)
            assert fit.predict(GRID).mean.dtype == np.float64


def test_columns_in_different_units(model):
    random = np.random.default_rng(1)
    X, queries, units = random.uniform(size=(60, 2)), random.uniform(size=(9, 2)), [1e-6, 1e6]
    y = np.sin(3 * X[:, 0]) * X[:, 1] + 0.02 * random.normal(size=60)
    expected = gb.fit(model, gb.Obs(X, y)).predict(queries)
    assert_same(gb.fit(model, gb.Obs(X * units, y)).predict(queries * units), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["FITC", "nested Network", "nested DeepGP"])
def test_where_rounding_steers_a_fit_it_moves_predictions_well_within_their_sd(name):
    random = np.random.default_rng(1)
    X, queries, units = random.uniform(size=(60, 2)), random.uniform(size=(9, 2)), [1e-6, 1e6]
    y, keep = np.sin(3 * X[:, 0]) * X[:, 1] + 0.02 * random.normal(size=60), np.arange(60) > 5
    expected = gb.fit(MODELS[name], gb.Obs(X[keep], y[keep])).predict(queries, noise=True)
    found = gb.fit(MODELS[name], gb.Obs(X * units, y, mask=keep)).predict(
        queries * units, noise=True
    )
    assert np.abs((found.mean - expected.mean) / expected.std).max() < 0.1
    assert_allclose(found.std, expected.std, rtol=0.1)


@pytest.mark.parametrize("constant", [0.0, 0.1, -3e7])
def test_constant_y(model, constant):
    prediction = gb.fit(model, gb.Obs(U, np.full(60, constant))).predict(GRID)
    assert_allclose(prediction.mean, constant, rtol=1e-12)
    assert np.isfinite(prediction.std).all()


def test_a_constant_column_changes_nothing(model):
    if hasattr(getattr(model, "basis", None), "widths"):
        pytest.skip("a network with another input has other random weights")
    fit = gb.fit(model, gb.Obs(np.c_[U, np.full(60, 0.1)], Y))
    prediction = fit.predict(np.c_[GRID, np.full(50, 0.1)])
    assert_same(prediction, gb.fit(model, gb.Obs(U, Y)).predict(GRID), tolerance=1e-2)


def test_a_single_point(model):
    prediction = gb.fit(model, gb.Obs([2.0], [7.0])).predict([2.0, 3.0])
    assert_allclose(prediction.mean[0], 7.0)
    assert np.isfinite([prediction.mean, prediction.std]).all()


def test_data_as_users_hold_it(model):
    x, y = np.array([0.0, 1, 3]), np.array([1.0, 2, 4])
    expected = model.log_evidence(gb.Obs(x, y, noise=0.5))
    days = pd.Series(pd.to_datetime(x, unit="D", utc=True)).dt.tz_convert("Asia/Tokyo")
    forms = [
        gb.Obs(x[:, None], y[:, None], noise=np.full((3, 1), 0.5)),
        gb.Obs([0, 1, 3], (1, 2, 4), noise=[0.5] * 3),
        gb.Obs(pd.DataFrame({"t": [0, 1, 3]}), pd.Series(y, dtype="Int64"), noise=0.5),
        gb.Obs(days, y.astype(np.uint8), noise=0.5),
        [gb.Obs(x[:1], y[:1], noise=0.5), gb.Obs(x[1:], y[1:], noise=0.5)],
    ]
    for data in forms:
        assert_allclose(model.log_evidence(data), expected, rtol=1e-10)


def test_query_shapes(model):
    X = np.random.default_rng(0).uniform(size=(30, 2))
    posterior = model.condition(gb.Obs(X, X.sum(axis=1), noise=0.1))
    assert posterior.predict([0.5, 0.5]).mean.shape == ()
    assert posterior.predict(X[:1]).std.shape == (1,)
    assert posterior.predict(X[:0]).std.shape == (0,)
    assert posterior.sample(jax.random.key(0), X[0], 4).shape == (4,)
    assert_allclose(posterior(X), posterior.predict(X).mean, atol=1e-12)
    with pytest.raises(ValueError, match=r"\(4, 3\).*2 inputs"):
        posterior.predict(np.ones((4, 3)))
    with pytest.raises(ValueError, match="row 1"):
        posterior.predict([[0, 0], [0, np.nan]])


def test_outputs_in_different_units(model):
    other = np.cos(2 * U) + 0.15 * np.random.default_rng(5).normal(size=60)
    base = gb.fit(model, gb.Obs(U, np.c_[Y, other]))
    fit = gb.fit(model, gb.Obs(U, np.c_[Y, 1e6 * other]))
    prediction = fit.predict(GRID)
    assert_same(prediction, base.predict(GRID), scale=np.array([1, 1e6]))
    assert_allclose(fit.params["noise"], [0.05, 0.15e6], rtol=0.25)
    errors = (prediction.mean - np.c_[TRUTH, 1e6 * np.cos(2 * GRID)]) / prediction.std
    assert np.all(np.abs(np.log(np.sqrt(np.mean(errors**2, axis=0)))) < 0.7)


@pytest.mark.parametrize("fraction", [0.1, 0.6])
def test_masking_equals_deleting(model, fraction):
    keep = np.random.default_rng(2).uniform(size=60) > fraction
    keep[0] = False
    x, y, sd = (np.where(keep, a, np.nan) for a in (U, Y, 0.05 + U / 50))
    expected = gb.fit(model, gb.Obs(U[keep], Y[keep], noise=sd[keep]))
    for data in (gb.Obs(x, y, noise=sd, mask=keep), gb.Obs(U, np.ma.masked_invalid(y), noise=sd)):
        fit = gb.fit(model, data)
        assert_allclose(fit.log_evidence, expected.log_evidence, rtol=1e-8)
        assert_same(fit.predict(GRID), expected.predict(GRID), tolerance=1e-6)
    left_out = fit.posterior.loo()
    assert_allclose(left_out.std[keep], expected.posterior.loo().std, rtol=1e-5)
    assert np.isnan(left_out.mean[~keep]).all()


def test_traced_masks_and_whole_fits_under_vmap(model, x64):
    masks = np.arange(60) < np.array([[35], [60]])

    def summary(mask):
        fit = gb.fit(model, gb.Obs(U, jax.numpy.where(mask, Y, np.inf), mask=mask))
        return fit.log_evidence, fit.converged, fit.predict(1.0).std

    evidence, converged, std = jax.jit(jax.vmap(summary))(masks)
    singles = [gb.fit(model, gb.Obs(U[mask], Y[mask])) for mask in masks]
    assert converged.all()
    assert_allclose(evidence, [fit.log_evidence for fit in singles], atol=1e-5)
    assert_allclose(std, [fit.predict(1.0).std for fit in singles], rtol=1e-3)


def test_loo_equals_conditioning_on_the_rest(model):
    model, data = gb.initialize(model, gb.Obs(U, Y, noise=0.1))
    posterior = model.condition(data)
    for row in (0, 31):
        rest = model.condition(gb.Obs(U, Y, noise=0.1, mask=np.arange(60) != row))
        for noise in (True, False):
            left_out, expected = posterior.loo(noise=noise), rest.predict(U[row], noise=noise)
            assert_allclose(left_out.mean[row], expected.mean, rtol=1e-8)
            assert_allclose(left_out.std[row], expected.std, rtol=1e-8)


def test_update_equals_conditioning_on_everything(model):
    fit = gb.fit(model, gb.Obs(U, Y))
    updated = fit.posterior.update(gb.Obs([5.2], [0.0])).update(gb.Obs([5.5], [-0.5]))
    everything = gb.Obs([*U, 5.2, 5.5], [*Y, 0.0, -0.5], noise=fit.params["noise"])
    expected = fit.model.condition(everything).predict(GRID, noise=True)
    assert_same(updated.predict(GRID, noise=True), expected, tolerance=1e-8)


def test_samples_have_the_posterior_moments(model):
    posterior = model.condition(gb.Obs(U, np.c_[Y, 5 * Y[::-1]], noise=0.3))
    x = np.array([0.0, 0.0, 0.3, 5.0])
    draws = posterior.sample(jax.random.key(0), x, 20_000)
    prediction, covariance = posterior.predict(x), posterior.covariance(x)
    sd = prediction.std.ravel()
    assert draws.shape == (20_000, 4, 2)
    assert_allclose(np.diag(covariance), sd**2, rtol=1e-8)
    assert np.abs((draws.mean(axis=0) - prediction.mean) / prediction.std).max() < 0.03
    assert np.abs((np.cov(draws.reshape(-1, 8).T) - covariance) / np.outer(sd, sd)).max() < 0.04


@pytest.mark.parametrize("flag", [False, True])
def test_float32_data_are_solved_in_float32(model, flag):
    with jax.enable_x64(flag):
        fit = gb.fit(model, gb.Obs(U.astype(np.float32), Y.astype(np.float32)))
        prediction = fit.predict(GRID, noise=True)
        compiled = jax.jit(fit.posterior.predict)(GRID)
    assert fit.update(gb.Obs([1.0], [1.0])).dtype == np.float32
    assert prediction.mean.dtype == prediction.std.dtype == compiled.std.dtype == np.float32
    assert_same(prediction, gb.fit(model, gb.Obs(U, Y)).predict(GRID, noise=True), tolerance=3e-3)


def test_fits_of_one_shape_compile_once(model, compilations):
    def run(seed):
        # A schedule of another length is another optimiser.
        steps = None if isinstance(model, nested.DeepGP) else 900 + seed
        u, y, grid, _ = dense.wiggle(seed=seed)
        return gb.fit(model, gb.Obs(u * (seed + 1), y), steps=steps).predict(grid[seed % 9 :])

    run(0)
    arrays = len(jax.live_arrays())
    with compilations() as names:
        for seed in range(1, 100 if type(model).__module__.startswith("gpbasis.models") else 5):
            run(seed)
    assert names == []
    assert len(jax.live_arrays()) <= arrays


def test_lowers_for_cuda(model, x64):
    u, y, _, _ = dense.wiggle(300)
    model, data = gb.initialize(model, gb.Obs(u, y))

    def work(model, y):
        observed = gb.Obs(u, y, noise=data.noise)
        evidence = jax.value_and_grad(lambda m: m.log_evidence(observed))(model)
        return (
            evidence[0],
            jax.tree.leaves(evidence[1]),
            model.condition(observed).predict(GRID).std,
        )

    structure = jax.tree.structure(model)
    flat = jax.jit(lambda leaves, y: work(jax.tree.unflatten(structure, leaves), y))
    text = jax.export.export(flat, platforms=["cuda"])(jax.tree.leaves(model), y).mlir_module()
    assert "callback" not in text
    assert "lapack" not in text.replace("lapack.py", "")

    if jax.default_backend() == "gpu":
        on_gpu = flat(jax.tree.leaves(model), y)
        with jax.default_device(jax.devices("cpu")[0]):
            on_cpu = flat(jax.tree.leaves(model), y)
        jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-7), on_gpu, on_cpu)
