"""Work that skips or regroups passes over the rows gives what the plain passes would."""

import dense
import jax
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import gpbasis as gb
from gpbasis import bases, kernels, nested, ops
from gpbasis.core.component import replace
from gpbasis.inference.objective import Objective
from gpbasis.models.base import prepare
from gpbasis.models.condensed import condensed

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(0, 5, 9000)
Y = np.c_[np.sin(2 * X), 1e3 + 50 * np.cos(X)] + [0.1, 2] * RANDOM.normal(size=(9000, 2))
SEEN = RANDOM.uniform(size=Y.shape) > 0.1
slow = pytest.mark.slow

FORMS = {
    "outputs and masks": gb.Obs(X, Y, mask=SEEN, noise=gb.Positive([0.3, 2.0])),
    "scaled error bars": gb.Obs(X, Y[:, 0], noise=gb.Noise(0.1 + X, gb.Positive(0.3))),
    "few slopes": [
        gb.Obs(X, Y[:, 0], noise=gb.Positive(0.3)),
        gb.Obs(X[:3], X[:3], op=ops.grad, noise=gb.Positive(3.0)),
        gb.Obs(X[:40], Y[:40, 0], noise=0.1 + X[:40]),
    ],
}


@pytest.mark.parametrize(
    "form", [pytest.param(name, marks=[slow] * bool(k)) for k, name in enumerate(FORMS)]
)
def test_condensed_rows_keep_the_evidence_at_other_parameters(form, x64):
    model, data = gb.initialize(gb.LinearModel(bases.Legendre(15)), FORMS[form])
    whole = Objective.around(model, prepare(model, data))
    small, stubs = condensed(whole.model, whole.dataset)
    assert stubs.size <= 3
    z = np.linspace(-0.5, 0.8, len(whole.origin))
    found, expected = (
        jax.jit(jax.value_and_grad(objective.__call__))(z)
        for objective in (replace(whole, model=small, dataset=stubs), whole)
    )
    assert_allclose(np.hstack(found), np.hstack(expected), rtol=1e-9, atol=1e-7)


def test_a_fit_of_many_rows_maximises_the_dense_evidence():
    basis, y = bases.Legendre(15, (0, 5)), Y[:, 0]
    fit = gb.fit(gb.LinearModel(basis, gb.Positive(1.0)), gb.Obs(X, y))
    left, singular, _ = np.linalg.svd(basis.matrix(X), full_matrices=False)

    def loss(logarithms):
        prior, noise = np.exp(logarithms)
        spectrum, inside = prior * singular**2 + noise**2, (left.T @ y) ** 2
        misfit = np.sum(inside / spectrum) + (y @ y - inside.sum()) / noise**2
        return (misfit + np.log(spectrum).sum() + 9000 * np.log(2 * np.pi)) / 2 + 8984 * np.log(
            noise
        )

    best = scipy.optimize.minimize(loss, [-1.0, -1.0], method="Nelder-Mead", tol=1e-8)
    assert_allclose([fit.params["prior_cov"], fit.params["noise"]], np.exp(best.x), rtol=1e-3)
    assert_allclose([fit.log_evidence, -fit.history[-1]], -best.fun, atol=1e-5)


EXTENDED = {
    "LinearModel": gb.LinearModel(bases.Legendre(8)),
    "FITC": gb.FITC(kernels.Matern52(), 9, mean=gb.LinearModel(bases.Linear())),
    "flat": gb.LinearModel(bases.Monomial(5), "flat"),
    "VFE": gb.VFE(kernels.RBF(), 9, mean=bases.Linear()),
    "Network": nested.Network([3], key=jax.random.key(0)),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[slow] * (k > 1)) for k, name in enumerate(EXTENDED)]
)
def test_updates_of_many_rows_equal_conditioning_on_everything(name):
    first = [gb.Obs(X[:500], Y[:500], noise=[0.1, 2])]
    if name == "flat":
        first.append(gb.Obs([0.0], [[0.0, 1050.0]], noise=0.0))
    posterior = EXTENDED[name].condition(first)
    assert posterior.model._can_extend(posterior._solution, 500)
    slopes = gb.Obs(X[:4], Y[:4, :, None] / 1e3, op=ops.grad, noise=5.0)
    for row in range(500, 510):
        posterior = posterior.update(gb.Obs(X[row, None], Y[row, None], noise=[0.1, 2]))
    posterior = posterior.update(slopes)
    whole = posterior.model.condition(
        [gb.Obs(X[:510], Y[:510], noise=[0.1, 2]), *first[1:], slopes]
    )
    assert_allclose(posterior.log_evidence, whole.log_evidence, rtol=1e-8)
    found, expected = (p.predict([-1.0, 2.0]) for p in (posterior, whole))
    assert_allclose([found.mean, found.std], [expected.mean, expected.std], rtol=1e-7)
    assert_allclose(posterior.loo()[0].std, whole.loo()[0].std, rtol=1e-7)


@pytest.mark.parametrize(
    ("members", "rows"), [(0, 20), (37, 100), pytest.param(3, 400, marks=slow)]
)
def test_evidences_under_vmap_are_the_dense_ones(members, rows, x64):
    x, y, lengths = X[:rows], Y[:rows, 0], np.linspace(0.5, 2, members)

    def evidence(length):
        return gb.GP(kernels.RBF(length, 1.0), mean=0.0).log_evidence(gb.Obs(x, y, noise=0.1))

    def oracle(length):
        covariance = dense.kernel_matrix("RBF", x[:, None], x[:, None], lengthscale=length)
        return dense.log_evidence(covariance + 0.01 * np.eye(rows), y)

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(evidence)))(lengths)
    assert_allclose(values, [oracle(length) for length in lengths], rtol=1e-9)
    assert_allclose(slopes, [dense.gradient(oracle, a[None], 1e-3)[0] for a in lengths], rtol=1e-5)


@slow
def test_a_traced_fit_of_many_rows_and_its_derivative(x64):
    def noise(y, mask):
        return gb.fit(gb.LinearModel(bases.Legendre(15)), gb.Obs(X, y, mask=mask)).params["noise"]

    y, mask = Y[:, 0], SEEN[:, 0] & (np.arange(9000) > 0)
    value, gradient = jax.jit(jax.value_and_grad(noise))(y, mask)
    assert_allclose(value, noise(y, mask), rtol=1e-6)
    # The noise is proportional to y's scale.
    assert_allclose(gradient @ y, value, rtol=1e-5)
