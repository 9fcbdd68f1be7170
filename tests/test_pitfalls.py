"""Slips that would change a result without a word get the right answer, or a clear error."""

import dataclasses
import pickle

import dense
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpbasis as gb
from gpbasis import bases, kernels, nested, ops
from gpbasis.core import memory

U, Y, GRID, TRUTH = dense.wiggle()
FIXED = kernels.RBF(1.0, 1.0)


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e6, 1), (1e-9, 1), (1, 1e9)])
def test_starts_in_the_wrong_units_end_at_the_default_fit(x_unit, y_unit):
    data = gb.Obs(U * x_unit, Y * y_unit)
    lengthscale = gb.Positive(1.0, name="kernel.lengthscale") if x_unit < 1 else 1.0
    fit = gb.fit(gb.GP(kernels.RBF(lengthscale, 1.0)), data)
    assert_allclose(fit.log_evidence, gb.fit(gb.GP(kernels.RBF()), data).log_evidence, atol=1e-2)
    assert fit.params["kernel.lengthscale"].shape == ()


@pytest.mark.slow
def test_a_batch_gives_such_starts_a_second_try_too():
    model, members = gb.GP(kernels.RBF(1.0, 1.0)), [gb.Obs(U * unit, Y) for unit in (1, 1e6, 2)]
    fits = gb.fit_batch(model, members)
    assert_allclose(fits.log_evidence, gb.fit(model, members[0]).log_evidence, atol=1e-2)
    assert_allclose(fits.predict([[1.0, 2.0], [1e6, 2e6], [2.0, 4.0]]).mean.std(0), 0, atol=1e-3)
    assert_allclose(fits[1].log_evidence, fits.log_evidence[1])


@pytest.mark.slow
def test_an_operators_start_does_not_trap_a_fit():
    x, noise = np.linspace(0, 6, 30), 0.01 * np.random.default_rng(0).normal(size=(2, 30))
    equation = ops.identity - gb.Positive(1.0, name="kappa") * ops.laplacian
    data = [
        gb.Obs(x, np.sin(2 * x) + noise[0], noise=0.01),
        gb.Obs(x, 3 * np.sin(2 * x) + noise[1], op=equation, noise=0.01),
    ]
    assert_allclose(gb.fit(gb.GP(kernels.RBF()), data).params["kappa"], 0.5, rtol=0.01)


def test_a_query_does_not_take_a_start_for_the_fitted_value():
    kappa = gb.Positive(0.6)
    posterior = gb.GP(FIXED).condition(gb.Obs(U, Y, op=kappa * ops.identity, noise=0.1))
    for factor in (kappa, gb.Positive(name="misspelt")):
        with pytest.raises(ValueError, match="same name="):
            posterior.predict(1.0, op=factor * ops.grad)


def test_a_fitted_model_finds_its_columns_by_name():
    table = pd.DataFrame({"u": U, "v": 1e3 * np.cos(7 * U)})
    model, _ = gb.initialize(gb.GP(kernels.RBF()), gb.Obs(table, Y))
    expected = model.log_evidence(gb.Obs(table.to_numpy(), Y, noise=0.1))
    assert model.log_evidence(gb.Obs(table[["v", "u"]], Y, noise=0.1)) == expected
    with pytest.raises(ValueError, match=r"Expected the columns \('u', 'v'\)"):
        model.condition(gb.Obs(table.rename(columns={"v": "w"}), Y))


def test_rows_that_pandas_would_pair_otherwise_are_refused():
    table = pd.DataFrame({"u": U, "y": Y})[::-1]
    assert_allclose(gb.Obs(table.u, table.y).y, Y[::-1])
    assert_allclose(gb.Obs(pd.Series(U, np.arange(60) % 30), pd.Series(Y)).y, Y)
    with pytest.raises(ValueError, match="x and y have the same row labels in different orders"):
        gb.Obs(table.u.sort_values(), table.y)


def test_dates_meet_only_seconds():
    date, seconds = np.datetime64("2001-07-01"), 993945600 + 3600 * U
    by_seconds = gb.GP(kernels.RBF()).condition(gb.Obs(seconds, Y))
    assert by_seconds(date) == by_seconds(993945600)
    for x, query in [(2001 + U, date), (seconds.astype("datetime64[s]"), 2001.5)]:
        with pytest.raises(ValueError, match="dates in only one"):
            gb.GP(kernels.RBF()).condition(gb.Obs(x, Y)).predict(query)


@dataclasses.dataclass(frozen=True)
class Line:
    slope: np.ndarray

    def __call__(self, x):
        return x @ self.slope


def test_a_new_model_sees_what_its_function_reads_now():
    def mean(x):
        return slope * x[0]

    for slope in (1.0, 5.0):
        for function in (mean, Line(np.array([slope]))):
            model = gb.GP(FIXED, mean=function)
            assert_allclose(model.condition(gb.Obs(U, Y, noise=0.1))(100.0), 100 * slope)
    assert pickle.loads(pickle.dumps(model)).mean(np.ones(1)) == 5


def test_an_old_model_does_not_mix_two_values_of_a_global():
    settings = {"slope": 1.0}

    def mean(x):
        return settings["slope"] * x[0]

    old, data = gb.GP(FIXED, mean=mean), gb.Obs(U, Y, noise=0.1)
    settings["slope"] = 5.0
    with pytest.raises(ValueError, match="has changed since"):
        old.condition(data)
    assert_allclose(gb.GP(FIXED, mean=mean).condition(data)(100.0), 500)


def test_a_function_that_has_not_changed_compiles_once(compilations):
    calls, weights = [], np.ones(1)

    def mean(x):
        calls.append(1)
        return x @ weights

    gb.GP(FIXED, mean=mean).log_evidence(gb.Obs(U, Y))
    with compilations() as names:
        gb.GP(FIXED, mean=mean).log_evidence(gb.Obs(U, Y))
    assert names == []


class ClampedMatern(kernels.Stationary):
    __init__ = kernels.Stationary.__init__

    def profile(self, r2):
        s = jnp.sqrt(5 * jnp.maximum(r2, 1e-30))
        return (1 + s + s**2 / 3) * jnp.exp(-s)


def test_a_kernel_with_a_clamped_root_serves_for_values_alone():
    data = gb.Obs(U, Y, noise=0.1)
    own, built_in = (gb.GP(k(1e-3, 1.0)).condition(data) for k in (ClampedMatern, kernels.Matern52))
    assert_allclose(own.predict(U).std, built_in.predict(U).std, rtol=1e-8)
    with pytest.raises(ValueError, match=r"ClampedMatern.*no covariance where x = x2"):
        own.predict(3.0, op=ops.grad)


class HarmonicOnADisc(kernels.Kernel):
    def __call__(self, x, x2):
        return (1 / (1 - (x[0] + 1j * x[1]) * (x2[0] - 1j * x2[1]))).real


@pytest.mark.slow
def test_a_smooth_kernel_may_be_bounded_and_annihilated():
    X = np.random.default_rng(0).uniform(-0.5, 0.5, (20, 2))
    posterior = gb.GP(HarmonicOnADisc(), mean=0.0).condition(gb.Obs(X, X[:, 0], noise=1e-4))
    for x in X[:5]:
        assert_allclose(posterior(x, op=ops.grad), [1, 0], atol=1e-2)
        assert_allclose(posterior(x, op=ops.laplacian), 0, atol=1e-8)


def test_a_basis_refuses_an_integral_that_it_cannot_resolve():
    basis, box = bases.Fourier(150), [[0.0, 5.0]]
    with pytest.raises(ValueError, match="with_nodes"):
        basis.matrix(box, ops.integral)
    with pytest.raises(ValueError, match="with_nodes"):
        gb.LinearModel(basis, 1.0).condition(gb.Obs(box, [1.0], op=ops.integral, noise=0.1))
    highest = basis.matrix(box, ops.integral.with_nodes(512))[0, -2]
    assert_allclose(highest, 2**0.5 * np.sin(750) / 150)
    waves = bases.Function(lambda x: jnp.sin(x))
    assert_allclose(waves.matrix([[0, 2 * np.pi]], ops.integral), 0, atol=1e-12)


@pytest.mark.slow
def test_a_traced_fit_of_contradictory_rows_has_not_converged(x64):
    def converged(y):
        return gb.fit(gb.GP(kernels.RBF()), gb.Obs([0, 0, 1, 2, 3], y, noise=0.0)).converged

    assert not jax.jit(converged)(np.array([1.0, 3, 0, 1, 2]))


@pytest.mark.slow
def test_one_members_function_does_not_stop_a_batch():
    members = [gb.Obs(U, Y, noise=lambda x: 0.1), gb.Obs(U, Y, noise=lambda x: np.exp(x))]
    with pytest.warns(gb.ConvergenceWarning, match="member 1"):
        fits = gb.fit_batch(gb.GP(kernels.RBF()), members)
    assert fits.converged.tolist() == [True, False]
    assert "jax.numpy" in fits.errors[1]


@pytest.mark.slow
def test_a_checkpoint_knows_every_members_function(tmp_path):
    def run(level):
        noises = [lambda x: 0.1, lambda x: level]
        members = [gb.Obs(U, Y, noise=noise) for noise in noises]
        return gb.fit_batch(gb.GP(kernels.RBF()), members, checkpoint=tmp_path)

    assert_allclose(run(0.2).log_evidence, run(0.2).log_evidence)
    with pytest.raises(ValueError, match="a function of your own differs"):
        run(0.3)


@pytest.mark.slow
def test_jax_may_run_without_jit():
    data = gb.Obs(U[:5], Y[:5], noise=0.1)
    with jax.disable_jit():
        evidence = gb.GP(FIXED, mean=0.0).log_evidence(data)
    covariance = dense.kernel_matrix("RBF", U[:5, None], U[:5, None]) + 0.01 * np.eye(5)
    assert_allclose(evidence, dense.log_evidence(covariance, Y[:5]))


@pytest.mark.slow
def test_optaxs_own_line_search_keeps_float32(x64):
    data = gb.Obs(U.astype(np.float32), Y.astype(np.float32))
    fit = gb.fit(gb.GP(kernels.RBF()), data, optimizer=optax.lbfgs())
    assert_allclose(fit.log_evidence, gb.fit(gb.GP(kernels.RBF()), data).log_evidence, atol=1e-2)


def test_keys_of_any_generator(tmp_path):
    key = jax.random.key(3, impl="rbg")
    gb.save(tmp_path / "key", key)
    assert gb.load(tmp_path / "key") == key
    basis = gb.initialize(gb.LinearModel(nested.NeuralBasis([3], key=key)), gb.Obs(U, Y))[0].basis
    assert basis.matrix(U).std(axis=0)[1:].all()


@pytest.mark.parametrize(("mappings", "clears"), [(400, 0), (600, 1)])
def test_compiled_code_is_shed_before_mappings_run_out(tmp_path, monkeypatch, mappings, clears):
    calls = []
    (tmp_path / "max_map_count").write_text("1000\n")
    (tmp_path / "maps").write_text("mapping\n" * mappings)
    monkeypatch.setattr(memory, "Path", lambda name: tmp_path / name.rpartition("/")[2])
    monkeypatch.setattr(jax, "clear_caches", lambda: calls.append(1))
    memory.shed_compiled_code()
    assert len(calls) == clears
