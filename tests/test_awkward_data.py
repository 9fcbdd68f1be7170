"""Data that break other libraries give every model a right answer, or a clear error."""

import dense
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from test_conformance import MODELS

import gpbasis as gb
from gpbasis import bases, kernels, ops

U, Y, GRID, TRUTH = dense.wiggle()
RANDOM = np.random.default_rng(7)
NOISE = 0.05 * RANDOM.normal(size=60)


def each(names):
    return [pytest.param(name, marks=[] if name == "GP" else pytest.mark.slow) for name in names]


def truth(u):
    return np.sin(2 * u) + np.cos(u) / 2


PROCESSES = {
    "GP": gb.GP,
    "FITC": lambda kernel, **options: gb.FITC(kernel, 20, **options),
    "VFE": lambda kernel, **options: gb.VFE(kernel, 20, **options),
}
every_model = pytest.mark.parametrize("name", each(MODELS))
every_process = pytest.mark.parametrize("name", each(PROCESSES))


@every_model
@pytest.mark.parametrize("spread", [0, 1e-9])
def test_duplicated_and_clustered_points(name, spread):
    u = np.repeat(np.linspace(0, 5, 15), 4) + spread * RANDOM.normal(size=60)
    fit = gb.fit(MODELS[name], gb.Obs(u, truth(u) + NOISE))
    assert dense.rmse(fit.predict(GRID).mean, TRUTH) < 0.08
    assert 0.03 < fit.predict(2.5, noise=True).std < 0.1


@every_model
def test_collinear_columns(name):
    fit = gb.fit(MODELS[name], gb.Obs(np.c_[U, 3 - 2 * U], Y))
    assert dense.rmse(fit.predict(np.c_[GRID, 3 - 2 * GRID]).mean, TRUTH) < 0.05


@every_model
def test_an_outlier_widens_the_error_bars(name):
    prediction = gb.fit(MODELS[name], gb.Obs(U, Y + 1e3 * (np.arange(60) == 30))).predict(
        GRID, noise=True
    )
    assert np.mean(np.abs(prediction.mean - TRUTH) < 3 * prediction.std) > 0.9


@every_model
@pytest.mark.filterwarnings("ignore::gpbasis.ConvergenceWarning")
def test_more_columns_than_rows(name):
    X = np.random.default_rng(0).normal(size=(28, 40))
    if name == "LinearModel":
        with pytest.raises(MemoryError, match="Lower the degree"):
            gb.fit(MODELS[name], gb.Obs(X, X[:, 0]))
        return
    prediction = gb.fit(MODELS[name], gb.Obs(X[:20], X[:20, 0])).predict(X[20:], noise=True)
    assert np.isfinite(prediction.std).all()
    assert dense.rmse(prediction.mean, X[20:, 0]) < 3


@every_model
def test_a_million_queries(name):
    posterior, count = MODELS[name].condition(gb.Obs(U[::6], Y[::6], noise=0.1)), 10**6
    many, few = (posterior.predict(x) for x in (np.resize(GRID, count), GRID))
    assert_allclose(many.std[-50:], few.std, rtol=1e-8)


@every_process
def test_a_slope_keeps_its_units(name):
    x = np.arange(0, 51, 10)
    fit = gb.fit(PROCESSES[name](kernels.RBF()), gb.Obs(x, 500 + 40 * x, noise=0.01))
    assert_allclose(fit.predict([5, 25], op=ops.grad).mean, 40, rtol=1e-3)


@every_process
@pytest.mark.filterwarnings("ignore::gpbasis.ConvergenceWarning")
def test_knowledge_survives_weight_decay(name):
    model = PROCESSES[name](kernels.Periodic(period=gb.Fixed(2 * np.pi)), mean=0.0)
    optimizer = optax.adamw(0.1, weight_decay=0.5)
    fit = gb.fit(model, gb.Obs(U, 20 + np.sin(U), noise=0.1), optimizer=optimizer, steps=50)
    assert_array_equal(
        [fit.model.mean, fit.params["kernel.period"], fit.data.noise], [0, 2 * np.pi, 0.1]
    )


@pytest.mark.parametrize("name", [*PROCESSES, "LinearModel"])
def test_rough_functions_and_contradictions_are_refused(name):
    make = PROCESSES.get(name, lambda kernel: gb.LinearModel(bases.Radial([0.0, 1.0], kernel)))
    with pytest.raises(ValueError, match=r"Matern12.*Matern52"):
        make(kernels.Matern12()).condition(gb.Obs(U, Y, op=ops.grad))
    with pytest.raises(ValueError, match="rows 0 and 1"):
        make(kernels.RBF()).condition(gb.Obs([0, 0, 1], [1, 3, 0], noise=0.0))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["FITC", "VFE"])
def test_a_sparse_model_sets_an_irrelevant_input_aside(name):
    X = np.c_[U, np.random.default_rng(0).uniform(size=60)]
    errors = gb.laplace(gb.fit(PROCESSES[name](kernels.RBF()), gb.Obs(X, truth(U) + 4 * NOISE)))
    assert set(errors.undetermined) <= {"kernel.lengthscale[1]"}
    assert errors.fit.params["kernel.lengthscale"][1] > 5
