import dense
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpbasis as gb
from gpbasis import kernels
from gpbasis.inference.descent import Descent, advance
from gpbasis.inference.lbfgs import LBFGS

U, Y, GRID, TRUTH = dense.wiggle()
MODEL, DATA = gb.GP(kernels.RBF()), gb.Obs(U, Y)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.filterwarnings("ignore::gpbasis.ConvergenceWarning")
def test_knowledge_is_bit_identical_after_adamw(dtype):
    model = gb.GP(kernels.Periodic(period=gb.Fixed(2 * np.pi)), mean=0.0)
    data = gb.Obs(U.astype(dtype), (20 + np.sin(U)).astype(dtype), noise=0.1)
    fit = gb.fit(model, data, optimizer=optax.adamw(0.05, weight_decay=0.1), steps=50)
    assert (fit.model.mean, fit.params["kernel.period"], fit.data.noise) == (0, 2 * np.pi, 0.1)
    assert_array_equal([fit.data.x, fit.data.y], [data.x, data.y])
    assert fit.history[-1] < fit.history[0]


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.lbfgs()])
def test_other_optimisers_reach_the_optimum(optimizer):
    fit = gb.fit(MODEL, DATA, optimizer=optimizer)
    assert fit.converged
    assert_allclose(fit.log_evidence, gb.fit(MODEL, DATA).log_evidence, atol=2e-3)


def test_noise_alone():
    fit = gb.fit(gb.GP(kernels.Constant(gb.Fixed(1e-9)), mean=0), gb.Obs(range(4), [1, -1, 1, -1]))
    assert_allclose(fit.params["noise"], 1, rtol=2e-5)


def test_an_unfinished_fit_warns_and_says_so():
    with pytest.warns(gb.ConvergenceWarning, match="3 steps"):
        fit = gb.fit(MODEL, DATA, steps=3)
    assert (fit.converged, fit.steps, len(fit.history)) == (False, 3, 3)
    assert "NOT converged" in repr(fit)


def test_a_diverging_optimiser_leaves_the_best_finite_iterate():
    with pytest.warns(gb.ConvergenceWarning):
        fit = gb.fit(MODEL, DATA, optimizer=optax.sgd(np.nan))
    assert_allclose(fit.log_evidence, -fit.history[0])


def test_failure_under_vmap_is_data(x64):
    fits = jax.vmap(lambda y: gb.fit(MODEL, gb.Obs(U, y)))(np.stack([Y, 1e200 * Y]))
    assert fits.converged.tolist() == [True, False]
    assert_allclose(fits.log_evidence[0], gb.fit(MODEL, DATA).log_evidence)


def test_the_summary_and_history():
    fit = gb.fit(MODEL, [gb.Obs(U[::2], Y[::2]), gb.Obs(U[1::2], Y[1::2])])
    assert list(fit.params) == ["kernel.lengthscale", "kernel.amplitude", "noise[0]", "noise[1]"]
    assert all(name in repr(fit) for name in [*fit.params, f"{fit.log_evidence:.4f}", "60 rows"])
    assert np.all(np.diff(fit.history) <= 0)
    assert_allclose(fit.history[-1], -fit.model.log_evidence(fit.data))


def test_a_key_of_either_kind_seeds_the_restarts():
    data = gb.Obs(*dense.wiggle()[:2])
    keys = jax.random.key(3), jax.random.PRNGKey(3)
    first, second = (gb.fit(gb.GP(kernels.RBF()), data, restarts=1, key=key) for key in keys)
    assert first.log_evidence == second.log_evidence


def test_nothing_to_train():
    model, data = gb.GP(kernels.RBF(gb.Fixed(1), gb.Fixed(1))), gb.Obs(U, Y, noise=0.1)
    assert_allclose(gb.fit(model, data).log_evidence, model.log_evidence(data))


def test_progress_bar(capsys):
    gb.fit(MODEL, DATA, progress=False)
    assert capsys.readouterr().err == ""
    gb.fit(MODEL, DATA, progress=True)
    assert "steps" in capsys.readouterr().err


def test_restarts_escape_a_bad_start_and_repeat():
    model, data = (
        gb.GP(kernels.RBF(gb.Bounded(3.0, 0.01, 100.0))),
        gb.Obs(U, np.sin(5 * U) + Y / 20, noise=gb.Positive(1.0)),
    )
    first, second = (gb.fit(model, data, restarts=20) for _ in range(2))
    assert first.log_evidence > gb.fit(model, data).log_evidence + 20
    assert_array_equal(first.history, second.history)


def test_the_scan_finds_a_fast_wiggle():
    random = np.random.default_rng(0)
    x = random.uniform(0, 100, 400)
    fit = gb.fit(MODEL, gb.Obs(x, np.sin(3 * x) + 0.2 * random.normal(size=400)))
    assert 0.15 < fit.params["noise"] < 0.25


def test_the_scan_finds_a_cycle_under_a_trend():
    random = np.random.default_rng(0)
    t = random.uniform(0, 20, 250)
    y = 0.1 * t**2 + np.exp(np.sin(2 * np.pi * t)) + 0.1 * random.normal(size=250)
    fit = gb.fit(gb.GP(kernels.RBF() + kernels.Periodic()), gb.Obs(1.7e9 + 3.15e7 * t, y))
    assert_allclose(fit.params["kernel.terms[1].period"], 3.15e7, rtol=2e-3)
    assert fit.params["noise"] < 0.12


def test_equal_terms_part():
    u, y, _, _ = dense.wiggle(150, noise=0.02)
    fit = gb.fit(gb.GP(kernels.RBF() + kernels.RBF()), gb.Obs(u, 3 * y + 0.2 * np.sin(25 * u)))
    lengths = [term.lengthscale.value for term in fit.model.kernel.terms]
    assert max(lengths) > 4 * min(lengths)


def test_an_irrelevant_input_converges():
    X = np.c_[U, np.random.default_rng(4).uniform(size=60)]
    fit = gb.fit(MODEL, gb.Obs(X, Y))
    assert fit.converged
    assert fit.log_evidence > gb.fit(MODEL, DATA).log_evidence - 1e-3


def test_a_descent_resumes_where_it_paused(x64):
    @jax.tree_util.Partial
    def rosenbrock(z, key):
        return 100 * (z[1] - z[0] ** 2) ** 2 + (1 - z[0]) ** 2

    start = Descent.at(jax.numpy.array([-1.2, 1.0]), LBFGS, None, 200)
    whole = advance(rosenbrock, start, 200, LBFGS)
    resumed = advance(rosenbrock, advance(rosenbrock, start, 7, LBFGS), 200, LBFGS)
    assert_allclose(whole.best.z, 1, atol=1e-4)
    assert_array_equal(whole.history, resumed.history)


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_a_constant_output_spoils_no_other(order):
    prediction = gb.fit(MODEL, gb.Obs(U, np.c_[Y, 3 + 0 * Y][:, order])).predict(GRID)
    alone = gb.fit(MODEL, DATA).predict(GRID)
    assert_allclose(prediction.mean[:, order], np.c_[alone.mean, 3 + 0 * GRID], atol=1e-4)
    assert_allclose(prediction.std[:, order], np.c_[alone.std, 0 * GRID], atol=1e-5)


def test_an_unstated_noise_scale_follows_the_units():
    fit = gb.fit(MODEL, gb.Obs(U, 1e6 * Y, noise=gb.Noise(np.ones(60), scale=gb.Positive())))
    assert_allclose(fit.params["noise.scale"], 1e6 * gb.fit(MODEL, DATA).params["noise"], rtol=1e-4)


def test_updated_data_keep_one_noise():
    fit = gb.fit(MODEL, DATA)
    updated = fit.posterior.update(gb.Obs([1.0], [1.2]))
    assert set(gb.fit(updated.model, updated.data).params) == set(fit.params)
    named = gb.Positive(0.1, name="sd")
    posterior = gb.fit(MODEL, gb.Obs(U, Y, noise=named)).posterior
    assert_allclose(
        posterior.update(gb.Obs([1.0], [1.2], noise=named))(1.0), updated(1.0), rtol=1e-5
    )


def test_any_output_may_show_the_period():
    random = np.random.default_rng(0)
    t = random.uniform(0, 30, 80)
    y = np.sin(2 * np.pi * t / 1.7)[:, None] * [0.1, 1] + random.normal(size=(80, 2)) * [1, 0.1]
    assert_allclose(
        gb.fit(gb.GP(kernels.Periodic()), gb.Obs(t, y)).params["kernel.period"], 1.7, rtol=0.01
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        gb.GP(kernels.RBF()),
        gb.VFE(kernels.RBF(), gb.Fixed(np.linspace(0, 5, 9))),
        gb.LinearModel(gb.bases.Legendre(8)),
    ],
    ids=["GP", "VFE", "LinearModel"],
)
def test_a_gradient_passes_through_the_fit(model, x64):
    u, y, _, _ = dense.wiggle()
    direction = np.random.default_rng(1).normal(size=60)

    def sd(step):
        return gb.fit(model, gb.Obs(u, y + step[0] * direction)).predict(5.5).std

    expected = dense.gradient(sd, np.zeros(1), 2e-3)
    assert_allclose(jax.grad(sd)(np.zeros(1)), expected, rtol=0.01)


@pytest.mark.slow
def test_a_fit_that_stops_early_has_no_derivative(x64):
    u, y, _, _ = dense.wiggle()
    slope = jax.grad(lambda y: gb.fit(gb.GP(kernels.RBF()), gb.Obs(u, y), steps=2).params["noise"])
    assert np.isnan(slope(y)).all()
