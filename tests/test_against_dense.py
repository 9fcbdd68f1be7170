"""Evidence, gradient, mean and covariance against dense formulas."""

import functools
import operator

import dense
import equinox as eqx
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import gpbasis as gb
from gpbasis import kernels

FIELDS = dict.fromkeys(["RBF", "Linear", *dense.MATERN_NU], ("lengthscale", "amplitude")) | {
    "RationalQuadratic": ("lengthscale", "amplitude", "alpha"),
    "Periodic": ("lengthscale", "amplitude", "period"),
    "Polynomial": ("lengthscale", "amplitude", "offset"),
    "Constant": ("amplitude",),
}


def compare(terms, n, d, x_unit=1.0, y_unit=1.0, seed=0):
    """`terms` is a sum of products of (name, dims, whether lengthscales are per input)."""
    random = np.random.default_rng(seed)
    X, queries = (x_unit * random.uniform(-1, 1, (count, d)) for count in (n, 5))
    X[-1] = X[0]
    y = y_unit * random.normal(size=n)

    values = {"noise": np.array(0.3 * y_unit)}
    for i, term in enumerate(terms):
        for j, (name, dims, per_input) in enumerate(term):
            length = "period" if name == "Periodic" else "lengthscale"
            for field in FIELDS[name]:
                many = per_input and field in ("lengthscale", "period")
                unit = (
                    x_unit if field == length else y_unit if (field, j) == ("amplitude", 0) else 1
                )
                shape = (len(dims or range(d)),) if many else ()
                values[f"{i} {j} {field}"] = unit * random.uniform(0.7, 1.5, shape)

    def combine(make, values):
        def factor(i, j, name, dims):
            return make(name, dims, {field: values[f"{i} {j} {field}"] for field in FIELDS[name]})

        products = (
            functools.reduce(operator.mul, (factor(i, j, *f[:2]) for j, f in enumerate(term)))
            for i, term in enumerate(terms)
        )
        return functools.reduce(operator.add, products)

    def matrix(A, B, values=values):
        def make(name, dims, fields):
            columns = list(dims or range(d))
            return dense.kernel_matrix(name, A[:, columns], B[:, columns], **fields)

        return combine(make, values)

    def covariance(values):
        return matrix(X, X, values) + values["noise"] ** 2 * np.eye(n)

    def problem(values):
        kernel = combine(lambda name, dims, f: getattr(kernels, name)(dims=dims, **f), values)
        return gb.GP(kernel, mean=0.0), gb.Obs(X, y, noise=gb.Positive(values["noise"]))

    model, data = problem(values)
    posterior = model.condition(data)
    mean, joint = dense.posterior(
        covariance(values), matrix(queries, X), matrix(queries, queries), y
    )
    assert_allclose(posterior.log_evidence, dense.log_evidence(covariance(values), y), rtol=1e-9)
    assert_allclose(posterior.covariance(queries), joint, atol=1e-9 * y_unit**2)
    prediction = posterior.predict(queries)
    assert_allclose(prediction.mean, mean, atol=1e-8 * y_unit)
    assert_allclose(prediction.var, np.diag(joint), atol=1e-9 * y_unit**2)

    sizes = np.cumsum([np.size(value) for value in values.values()])

    def scaled(logs):
        parts = zip(values.items(), np.split(logs, sizes[:-1]), strict=True)
        return {key: v * np.e ** part.reshape(np.shape(v)) for (key, v), part in parts}

    def evidence(logs):
        model, data = problem(scaled(logs))
        return model.log_evidence(data)

    origin = np.zeros(sizes[-1])
    with jax.enable_x64(True):
        value, gradient = map(np.asarray, jax.jit(jax.value_and_grad(evidence))(origin))
    expected = dense.gradient(lambda t: dense.log_evidence(covariance(scaled(t)), y), origin, 2e-4)
    assert_allclose(value, posterior.log_evidence, rtol=1e-11)
    assert_allclose(gradient, expected, atol=1e-6 * max(1, np.abs(expected).max()))


@pytest.mark.parametrize("name", FIELDS)
def test_every_kernel(name):
    compare([[(name, None, True)]], n=131, d=3)


@st.composite
def problems(draw):
    d = draw(st.integers(1, 5))
    dims = st.none() | st.lists(st.integers(0, d - 1), min_size=1, unique=True).map(tuple)
    factor = st.tuples(st.sampled_from(list(FIELDS)), dims, st.booleans())
    return {
        "terms": draw(st.lists(st.lists(factor, min_size=1, max_size=2), min_size=1, max_size=3)),
        "n": draw(st.sampled_from([1, 2, 17, 99, 100, 129, 263])),
        "d": d,
        "x_unit": 10.0 ** draw(st.integers(-8, 8)),
        "y_unit": 10.0 ** draw(st.integers(-8, 8)),
        "seed": draw(st.integers(0, 2**16)),
    }


@given(problems())
def test_expressions_shapes_and_scales(problem):
    compare(**problem)


@pytest.mark.parametrize("n", [12, 140])
def test_derivatives_of_every_mode_in_parameters_and_data(x64, n):
    random = np.random.default_rng(n)
    X, y, query = random.uniform(size=(n, 3)), random.normal(size=n), random.uniform(size=(2, 3))
    shift_x, shift_y = random.normal(size=X.shape), random.normal(size=n)

    def moved(t):
        return (
            np.e ** t[:3],
            np.e ** t[3],
            0.3 * np.e ** t[4],
            X + t[5] * shift_x / 30,
            y + t[6] * shift_y,
        )

    def ours(t):
        lengthscale, amplitude, noise, X, y = moved(t)
        return gb.GP(kernels.Matern52(lengthscale, amplitude), mean=0.0), gb.Obs(X, y, noise=noise)

    def evidence(t):
        model, data = ours(t)
        return model.log_evidence(data)

    def prediction(t):
        model, data = ours(t)
        result = model.condition(data).predict(query)
        return result.mean[0] + result.std[1]

    def reference(t):
        lengthscale, amplitude, noise, X, y = moved(t)
        k = functools.partial(
            dense.kernel_matrix, "Matern52", amplitude=amplitude, lengthscale=lengthscale
        )
        K = k(X, X) + noise**2 * np.eye(n)
        mean, covariance = dense.posterior(K, k(query, X), k(query, query), y)
        return np.array([dense.log_evidence(K, y), mean[0] + np.sqrt(covariance[1, 1])])

    t = np.zeros(7)
    expected = dense.gradient(reference, t)
    gradient = jax.jit(jax.grad(evidence))
    assert_allclose(gradient(t), expected[:, 0], rtol=1e-6)
    assert_allclose(jax.jacfwd(evidence)(t), expected[:, 0], rtol=1e-6)
    assert_allclose(jax.jit(jax.grad(prediction))(t), expected[:, 1], rtol=1e-6, atol=1e-9)
    hessian = dense.gradient(lambda t: np.asarray(gradient(t)), t)
    assert_allclose(jax.jit(jax.hessian(evidence))(t), hessian, rtol=1e-6, atol=1e-6)


def test_rough_kernel_gradient_with_nearly_coincident_points(x64):
    random = np.random.default_rng(0)
    X = random.uniform(0, 50, (20, 3))
    X, y = np.concatenate([X, X + 1e-13, X + 1e-7]), random.normal(size=60)
    data = gb.Obs(X, y, noise=0.2)
    free, rest = gb.partition(gb.GP(kernels.Matern12(np.full(3, 9.0), gb.Fixed(1.0)), mean=0.0))
    gradient = jax.grad(lambda p: eqx.combine(p, rest).log_evidence(data))(free)

    def reference(logs):
        K = dense.kernel_matrix("Matern12", X, X, lengthscale=np.exp(logs))
        return dense.log_evidence(K + 0.04 * np.eye(60), y)

    expected = dense.gradient(reference, np.log(np.full(3, 9.0)))
    assert_allclose(jax.tree.leaves(gradient)[0], expected, rtol=1e-5)
