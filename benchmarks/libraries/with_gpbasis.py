import dataclasses
import functools
import operator
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from cases import DEEP_STEPS, DTYPE, FIT_STEPS, Case, optimise

import gpbasis as gb
from libraries import Call

jax.config.update("jax_enable_x64", True)
warnings.simplefilter("ignore", gb.ConvergenceWarning)


# The jobs that can run both eagerly and under `jit`.
BOTH_MODES = {
    *("evidence", "fitc", "vfe", "gradients", "hessian", "fit_steps", "ridge_fit", "projection"),
    *("condition", "predict", "covariance", "sample", "loo", "update", "point_by_point"),
    *("sparse_predict", "series_fit", "spline_fit", "series_mean", "spline_mean", "transform"),
}


def _call(case: Case, function: Callable, *arguments: Any) -> Call:
    function = jax.jit(function) if case.under_jit else function
    return lambda: tuple(map(np.asarray, function(*arguments)))


def _problem(case: Case) -> tuple[gb.GP, gb.Obs]:
    def factor(name: str, i: int, j: int) -> gb.kernels.Kernel:
        return getattr(gb.kernels, name)(case.lengthscale(i, j), None if j else case.amplitude)

    terms = [
        functools.reduce(operator.mul, (factor(name, i, j) for j, name in enumerate(term)))
        for i, term in enumerate(case.terms)
    ]
    return gb.GP(sum(terms), mean=0.0), gb.Obs(*case.xy, noise=gb.Positive(case.noise))


def evidence(case: Case) -> Call:
    return _evidence(case, *_problem(case))


def fitc(case: Case) -> Call:
    model, data = _problem(case)
    return _evidence(case, gb.FITC(model.kernel, case.inducing, mean=0.0), data)


def vfe(case: Case) -> Call:
    model, data = _problem(case)
    return _evidence(case, gb.VFE(model.kernel, case.inducing, mean=0.0), data)


def gradients(case: Case) -> Call:
    x, y, slopes = case.with_gradients
    noise = gb.Positive(case.noise, name="noise")
    data = [gb.Obs(x, y, noise=noise), gb.Obs(x, slopes, op=gb.ops.grad, noise=noise)]
    return _evidence(case, _problem(case)[0], data)


def _evidence(case: Case, model: gb.Model, data: gb.Obs | list[gb.Obs]) -> Call:
    free, rest = jax.device_put(gb.partition(gb.initialize(model, data)))
    # Plain arrays go in and out, as they do for the JAX peers.
    (leaves, structure), (others, other_structure) = map(jax.tree.flatten, (free, rest))

    @(jax.jit if case.under_jit else lambda function: function)
    @jax.value_and_grad
    def value_and_gradient(leaves: list, others: list) -> jax.Array:
        halves = structure.unflatten(leaves), other_structure.unflatten(others)
        model, data = eqx.combine(*halves)
        return model.log_evidence(data)

    def call() -> tuple:
        value, gradient = value_and_gradient(leaves, others)
        return float(value), np.sort(np.concatenate(gradient, axis=None))

    return call


def _started(case: Case) -> tuple[gb.Model, gb.Obs]:
    model, data = _problem(case)
    others = {
        "FITC": lambda: gb.FITC(model.kernel, case.inducing, mean=0.0),
        "VFE": lambda: gb.VFE(model.kernel, case.inducing, mean=0.0),
        "LinearModel": lambda: gb.LinearModel(gb.bases.Legendre(case.size)),
        "Network": lambda: gb.nested.Network([case.size], key=jax.random.key(0)),
        "DeepGP": lambda: gb.nested.DeepGP(2, case.size),
    }
    return (model, data) if case.model == "GP" else gb.initialize(others[case.model](), data)


def _posterior(case: Case) -> gb.Posterior:
    model, data = _started(case)
    return model.condition(data)


def condition(case: Case) -> Call:
    return _call(case, lambda model, data: (model.condition(data).log_evidence,), *_started(case))


def covariance(case: Case) -> Call:
    call = _call(case, lambda p, x: (p.covariance(x),), _posterior(case), case.query_points)
    return lambda: (call()[0][0],)


def sample(case: Case) -> Call:
    arguments = _posterior(case), jax.random.key(0), case.query_points
    call = _call(case, lambda posterior, key, x: (posterior.sample(key, x, 100),), *arguments)
    return lambda: (call()[0].shape,)


def loo(case: Case) -> Call:
    return _call(case, lambda p, y: (p.loo().log_prob(y),), _posterior(case), case.xy[1])


def _marginals(posterior: gb.Posterior, x: Any) -> tuple:
    prediction = posterior.predict(x)
    return prediction.mean, prediction.var


def update(case: Case) -> Call:
    def updated(posterior: gb.Posterior, x: Any) -> tuple:
        return _marginals(posterior.update(gb.Obs(x, x[:, 0])), x)

    return _call(case, updated, _posterior(case), case.query_points)


def point_by_point(case: Case) -> Call:
    predict = _posterior(case).predict
    predict = jax.jit(predict) if case.under_jit else predict
    return lambda: tuple(np.array([(p.mean, p.var) for p in map(predict, case.query_points)]).T)


def save(case: Case) -> Call:
    posterior, folder = _posterior(case), tempfile.TemporaryDirectory()
    return lambda: (gb.save(f"{folder.name}/fit", posterior) or 1,)


def load(case: Case) -> Call:
    folder = tempfile.TemporaryDirectory()
    gb.save(f"{folder.name}/fit", _posterior(case))
    return lambda: (gb.load(f"{folder.name}/fit").log_evidence,)


def optimisation(case: Case) -> Call:
    def predict(x: np.ndarray, y: np.ndarray, queries: np.ndarray) -> tuple:
        prediction = gb.fit(gb.GP(gb.kernels.Matern52()), gb.Obs(x, y)).predict(queries)
        return prediction.mean, prediction.std

    return lambda: (optimise(case, predict),)


def hessian(case: Case) -> Call:
    call = _call(
        case, lambda fit: (gb.laplace(fit).hessian,), gb.fit(*_started(case), progress=False)
    )
    # The peer's parameters are not at this optimum, so only the sizes can agree.
    return lambda: (call()[0].shape,)


def fit_steps(case: Case) -> Call:
    def steps(model: gb.Model, data: gb.Obs) -> tuple:
        # Fits that are cut short end at different places.
        return (gb.fit(model, data, steps=FIT_STEPS, progress=False).log_evidence > -np.inf,)

    return _call(case, steps, *_started(case))


def batch_evidence(case: Case) -> Call:
    model, data = _problem(case)
    free, rest = gb.partition((model, data.noise))

    def of_member(free: tuple, x: jax.Array, y: jax.Array) -> jax.Array:
        model, noise = eqx.combine(free, rest)
        return model.log_evidence(gb.Obs(x, y, noise=noise))

    each = jax.tree.map(lambda leaf: np.stack([leaf] * case.members), free)
    arguments = jax.device_put((each, *case.stacked))

    function = jax.jit(jax.vmap(jax.value_and_grad(of_member)))

    def call() -> tuple:
        values, gradients = function(*arguments)
        return np.asarray(values), np.sort(np.concatenate(jax.tree.leaves(gradients), axis=None))

    return call


def batch_fit(case: Case) -> Call:
    model = gb.GP(gb.kernels.Matern52())
    return lambda: (
        gb.fit_batch(
            model, [gb.Obs(*xy) for xy in case.ragged], progress=False
        ).log_evidence.mean(),
    )


def kernel_pca(case: Case) -> Call:
    kernel = gb.kernels.RBF(1.0, 1.0)
    return lambda: (np.abs(gb.nested.kernel_pca(kernel, case.xy[0], case.size).scores),)


def transform(case: Case) -> Call:
    analysis = gb.nested.kernel_pca(gb.kernels.RBF(1.0, 1.0), case.xy[0], case.size)
    return _call(case, lambda pca, x: (abs(pca.transform(x)),), analysis, case.query_points)


def encode(case: Case) -> Call:
    coder = gb.nested.autoencoder(case.xy[0], case.size, key=jax.random.key(0), steps=100)
    return lambda: (coder.transform(case.query_points).shape,)


def deep_step(case: Case) -> Call:
    model, data = gb.initialize(gb.nested.DeepGP(2, case.size), gb.Obs(*case.xy))
    return lambda: (gb.fit(model, data, steps=DEEP_STEPS, progress=False).steps,)


def ridge_fit(case: Case) -> Call:
    model = gb.LinearModel(gb.bases.Linear())
    return _call(case, lambda *xy: (gb.fit(model, gb.Obs(*xy)).params["noise"].round(3),), *case.xy)


def projection(case: Case) -> Call:
    basis, norms = gb.bases.Legendre(case.size - 1), np.sqrt(2 * np.arange(case.size) + 1)

    def coefficients(rate: Any) -> tuple:
        nodes = basis.quadrature(case.n)[0].astype(rate.dtype)
        return (gb.project(basis, rate**nodes).coef * norms,)

    return _call(case, coefficients, np.array(np.e, DTYPE))


def sparse_predict(case: Case) -> Call:
    return predict(dataclasses.replace(case, model="VFE"))


def predict(case: Case) -> Call:
    return _call(case, _marginals, _posterior(case), case.query_points)


def fit(x: np.ndarray, y: np.ndarray) -> Call:
    return lambda: (
        gb.fit(gb.GP(gb.kernels.Matern52()), gb.Obs(x, y), progress=False).log_evidence,
    )


def _series(case: Case) -> gb.bases.Basis:
    return gb.bases.Legendre(case.size - 1, (0, 1))


def _spline(case: Case) -> gb.bases.Basis:
    return gb.bases.BSpline(np.linspace(0, 1, case.size - 2))


def series_fit(case: Case) -> Call:
    basis, norms = _series(case), np.sqrt(2 * np.arange(case.size) + 1)
    return _call(
        case, lambda *xy: (gb.least_squares(basis, gb.Obs(*xy)).coef * norms,), *case.curve
    )


def spline_fit(case: Case) -> Call:
    return _call(
        case, lambda *xy: (gb.least_squares(_spline(case), gb.Obs(*xy)).coef,), *case.curve
    )


def series_mean(case: Case) -> Call:
    posterior = gb.least_squares(_series(case), gb.Obs(*case.curve))
    return _call(case, lambda posterior, x: (posterior(x),), posterior, case.curve[0])


def spline_mean(case: Case) -> Call:
    posterior = gb.least_squares(_spline(case), gb.Obs(*case.curve))
    queries = case.query_points[:, 0] if case.queries else case.curve[0]
    return _call(case, lambda posterior, x: (posterior(x),), posterior, queries)


def held_out(splits: list) -> Call:
    def density(x: np.ndarray, y: np.ndarray, queries: np.ndarray, targets: np.ndarray) -> float:
        fit = gb.fit(gb.GP(gb.kernels.Matern52()), gb.Obs(x, y), progress=False)
        assert fit.converged
        return fit.predict(queries, noise=True).log_prob(targets).mean()

    return lambda: (np.mean([density(*split) for split in splits]),)
