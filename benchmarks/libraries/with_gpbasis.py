import dataclasses
import functools
import operator
import tempfile
import warnings

import equinox as eqx
import jax
import numpy as np
from cases import DEEP_STEPS, Case, optimise

import gpbasis as gb
from libraries import Call

jax.config.update("jax_enable_x64", True)


def _problem(case: Case) -> tuple[gb.GP, gb.Obs]:
    def factor(name: str, i: int, j: int) -> gb.kernels.Kernel:
        return getattr(gb.kernels, name)(case.lengthscale(i, j), None if j else case.amplitude)

    terms = [
        functools.reduce(operator.mul, (factor(name, i, j) for j, name in enumerate(term)))
        for i, term in enumerate(case.terms)
    ]
    return gb.GP(sum(terms), mean=0.0), gb.Obs(*case.xy, noise=gb.Positive(case.noise))


def evidence(case: Case) -> Call:
    return _evidence(*_problem(case))


def fitc(case: Case) -> Call:
    model, data = _problem(case)
    return _evidence(gb.FITC(model.kernel, case.inducing, mean=0.0), data)


def vfe(case: Case) -> Call:
    model, data = _problem(case)
    return _evidence(gb.VFE(model.kernel, case.inducing, mean=0.0), data)


def gradients(case: Case) -> Call:
    x, y, slopes = case.with_gradients
    noise = gb.Positive(case.noise, name="noise")
    data = [gb.Obs(x, y, noise=noise), gb.Obs(x, slopes, op=gb.ops.grad, noise=noise)]
    return _evidence(_problem(case)[0], data)


def _evidence(model: gb.Model, data: gb.Obs | list[gb.Obs]) -> Call:
    free, rest = jax.device_put(gb.partition(gb.initialize(model, data)))
    # Plain arrays go in and out, as they do for the JAX peers.
    (leaves, structure), (others, other_structure) = map(jax.tree.flatten, (free, rest))

    @jax.jit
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
    model, data = _started(case)
    return lambda: (model.condition(data).log_evidence,)


def covariance(case: Case) -> Call:
    posterior = _posterior(case)
    return lambda: (posterior.covariance(case.query_points)[0],)


def sample(case: Case) -> Call:
    posterior, key = _posterior(case), jax.random.key(0)
    return lambda: (posterior.sample(key, case.query_points, 100).shape,)


def loo(case: Case) -> Call:
    posterior = _posterior(case)
    return lambda: (posterior.loo().log_prob(case.xy[1]),)


def update(case: Case) -> Call:
    posterior, x = _posterior(case), case.query_points

    def call() -> tuple:
        prediction = posterior.update(gb.Obs(x, x[:, 0])).predict(x)
        return prediction.mean, prediction.var

    return call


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
    fit = gb.fit(*_problem(case), progress=False)
    # The peer's parameters are not at this optimum, so only the sizes can agree.
    return lambda: (gb.laplace(fit).hessian.shape,)


def batch_evidence(case: Case) -> Call:
    model, data = _problem(case)
    free, rest = gb.partition((model, data.noise))

    def of_member(free: tuple, x: jax.Array, y: jax.Array) -> jax.Array:
        model, noise = eqx.combine(free, rest)
        return model.log_evidence(gb.Obs(x, y, noise=noise))

    each = jax.tree.map(lambda leaf: np.stack([leaf] * case.members), free)
    arguments = jax.device_put((each, *case.stacked))

    @jax.jit
    def function(*stacked: tuple) -> tuple:
        return jax.lax.map(
            lambda own: jax.value_and_grad(of_member)(*own), stacked, batch_size=case.size
        )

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
    return lambda: (np.abs(analysis.transform(case.query_points)),)


def deep_step(case: Case) -> Call:
    model, data = gb.initialize(gb.nested.DeepGP(2, case.size), gb.Obs(*case.xy))
    warnings.simplefilter("ignore", gb.ConvergenceWarning)
    return lambda: (gb.fit(model, data, steps=DEEP_STEPS, progress=False).steps,)


def ridge_fit(case: Case) -> Call:
    model = gb.LinearModel(gb.bases.Linear())
    return lambda: (gb.fit(model, gb.Obs(*case.xy)).params["noise"].round(3),)


def projection(case: Case) -> Call:
    basis, norms = gb.bases.Legendre(case.size - 1), np.sqrt(2 * np.arange(case.size) + 1)
    return lambda: (gb.project(basis, np.exp(basis.quadrature(case.n)[0])).coef * norms,)


def sparse_predict(case: Case) -> Call:
    return predict(dataclasses.replace(case, model="VFE"))


def predict(case: Case) -> Call:
    posterior, queries = _posterior(case), case.query_points

    def call() -> tuple:
        prediction = posterior.predict(queries)
        return prediction.mean, prediction.var

    return call


def fit(x: np.ndarray, y: np.ndarray) -> Call:
    return lambda: (
        gb.fit(gb.GP(gb.kernels.Matern52()), gb.Obs(x, y), progress=False).log_evidence,
    )


def series_fit(case: Case) -> Call:
    x, y = case.curve
    norms = np.sqrt(2 * np.arange(case.size) + 1)
    basis = gb.bases.Legendre(case.size - 1, (0, 1))
    return lambda: (gb.least_squares(basis, gb.Obs(x, y)).coef * norms,)


def spline_fit(case: Case) -> Call:
    x, y = case.curve
    knots = np.linspace(0, 1, case.size - 2)
    return lambda: (gb.least_squares(gb.bases.BSpline(knots), gb.Obs(x, y)).coef,)


def series_mean(case: Case) -> Call:
    x, y = case.curve
    posterior = gb.least_squares(gb.bases.Legendre(case.size - 1, (0, 1)), gb.Obs(x, y))
    return lambda: (posterior(x),)


def spline_mean(case: Case) -> Call:
    x, y = case.curve
    posterior = gb.least_squares(gb.bases.BSpline(np.linspace(0, 1, case.size - 2)), gb.Obs(x, y))
    queries = case.query_points[:, 0] if case.queries else x
    return lambda: (posterior(queries),)


def held_out(splits: list) -> Call:
    def density(x: np.ndarray, y: np.ndarray, queries: np.ndarray, targets: np.ndarray) -> float:
        fit = gb.fit(gb.GP(gb.kernels.Matern52()), gb.Obs(x, y), progress=False)
        assert fit.converged
        return fit.predict(queries, noise=True).log_prob(targets).mean()

    return lambda: (np.mean([density(*split) for split in splits]),)
