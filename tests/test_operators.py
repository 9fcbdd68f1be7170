"""Operators on their own, and the blocks that they make of kernels and bases."""

import dense
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.interpolate
import scipy.special
from numpy.testing import assert_allclose

import gpbasis as gb
from gpbasis import bases, kernels, ops
from gpbasis.core import bessel
from gpbasis.core.trees import resolve
from gpbasis.kernels import functionals
from gpbasis.operators.sites import Sites

pytestmark = pytest.mark.usefixtures("x64")

POINT = np.array([0.5, 2.0])
J = np.array([[0, 1], [-1, 0]])
X = np.array([[0.1, 0.2], [0.1, 0.2], [0.4, 0.1], [0.3, 0.6]])
SLOPE = ops.Operator(lambda f: lambda x: jax.grad(f)(x)[0], order=1)


def cubic(x):
    return x[0] ** 3 * x[1] + x[1] ** 2


@pytest.mark.parametrize(
    ("op", "x", "expected"),
    [
        (ops.grad, POINT, [1.5, 4.125]),
        (ops.partial(0, 0, 1), POINT, 3),
        (ops.hessian, POINT, [[6, 0.75], [0.75, 2]]),
        (-ops.laplacian + gb.Positive(4.0) * ops.identity, POINT, -8 + 17),
        ((lambda x: x[0]) * ops.partial(1) - ops.identity / 2, POINT, 4.125 / 2 - 2.125),
        (ops.partial(1) @ (ops.identity * (lambda x: x[1])), POINT, 4.25 + 2 * 4.125),
        (J @ ops.grad, POINT, [4.125, -1.5]),
        (jnp.array([2.0, 0.0]) @ ops.grad, POINT, 3),
        (ops.stack(ops.identity, ops.grad), POINT, [4.25, 1.5, 4.125]),
        (SLOPE @ ops.grad, POINT, [6, 0.75]),
        (ops.integral, [0.0, 0.0, 1.0, 2.0], 0.5 + 8 / 3),
        (ops.integral @ ops.partial(1), [0.0, 0.0, 1.0, 2.0], 4.5),
        (ops.weighted_sum([1, -1]), [[1.0, 1.0], [0.0, 2.0]], -2),
    ],
    ids=lambda value: type(value).__name__,
)
def test_on_a_polynomial(op, x, expected):
    assert_allclose(op(cubic)(np.array(x)), expected, rtol=1e-13)


def blocks(function, kernel, *sites):
    return jax.jit(lambda *parts: function(*resolve(parts, np.dtype(float))))(kernel, *sites)


def differences(matrix, step):
    """Values, slopes and the Laplacian at X, from `matrix(points)`, a row for each point."""
    rows = []
    for x in X:
        stencil = x[None, None] + step * np.arange(-2, 3)[None, :, None] * np.eye(2)[:, None]
        values = matrix(stencil.reshape(-1, 2)).reshape(2, 5, -1)
        slopes = np.array([1, -8, 0, 8, -1]) @ values / (12 * step)
        curvature = np.array([-1, 16, -30, 16, -1]) @ values / (12 * step**2)
        rows += [values[0, 2], *slopes, curvature.sum(axis=0)]
    return np.array(rows)


JET = ops.stack(ops.identity, ops.grad, ops.laplacian)
KERNELS = [
    kernels.RBF([0.7, 1.2], 1.3),
    kernels.Matern32([0.7, 1.2]),
    kernels.Matern52([0.7, 1.2]),
    kernels.Matern72(0.8),
    kernels.RationalQuadratic(0.8, alpha=0.7),
    kernels.Periodic(1.1, period=2.0, dims=0) * kernels.RBF(dims=1),
    kernels.Polynomial(3) + kernels.Linear() + kernels.Constant(),
    kernels.Mercer(bases.Legendre(3)),
    kernels.Harmonic(1.5),
    kernels.Helmholtz(9.0),
    kernels.Heat(0.3),
]


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: type(kernel).__name__)
def test_kernel_blocks_match_finite_differences(kernel):
    # Where a kernel is only just smooth enough, differences at r = 0 converge at first order.
    order, tolerance = {1: (1, 1e-3), 2: (2, 3e-2), 3: (2, 1e-4)}.get(kernel.smoothness, (2, 2e-5))
    op, step = (
        (JET, 4e-3 if kernel.smoothness < 4 else 1e-2)
        if order == 2
        else (ops.stack(ops.identity, ops.grad), 1e-4)
    )
    expected = differences(lambda A: differences(lambda B: kernel.matrix(B, A), step).T, step)
    rows = np.flatnonzero(np.arange(16) % 4 < 2 + order)
    matrix = blocks(functionals.cross_covariance, kernel, Sites(X, op), Sites(X, op))
    scale = np.sqrt(np.abs(np.outer(np.diag(matrix), np.diag(matrix)))) + 1
    assert_allclose(matrix / scale, expected[np.ix_(rows, rows)] / scale, atol=tolerance)
    assert np.linalg.eigvalsh(matrix / scale.max()).min() > -1e-13
    assert_allclose(
        blocks(functionals.variances, kernel, Sites(X, op)), np.diag(matrix), atol=1e-12
    )


@pytest.mark.parametrize(
    "basis",
    [
        bases.Monomial(4) + bases.Linear() + bases.Function(jnp.sin),
        bases.Legendre(4) + bases.Chebyshev(4) + bases.Laguerre(4),
        bases.Hermite(4, 0.2, 0.5) + bases.HermiteFunction(4),
        bases.TensorProduct(bases.Fourier(2, complex=True), bases.BSpline([-1, 0.45, 1])),
        bases.Radial(X[2:], kernels.RBF()),
        bases.HarmonicSources([[1, 1]]) + bases.HelmholtzSources([[1, 1], [5, 5]], 2.0),
    ],
    ids=lambda basis: repr(basis)[:9],
)
def test_basis_blocks_match_finite_differences(basis):
    assert_allclose(basis.matrix(X, JET), differences(basis.matrix, 1e-3), atol=1e-6)


@pytest.mark.parametrize(
    "kernel", [kernels.Matern32([0.7, 1.2], 2), kernels.RBF(0.6, dims=1)], ids=repr
)
def test_the_fast_path_equals_autodiff(kernel):
    mixed = ops.stack(J @ ops.grad, (lambda x: x[0]) * ops.partial(1) + 3 * ops.identity)
    choices = [Sites(X), Sites(X, ops.grad), Sites(X[:3], mixed)]

    def all_pairs(function):
        return blocks(
            lambda k, *s: jnp.block([[function(k, a, b) for b in s] for a in s]), kernel, *choices
        )

    assert_allclose(
        all_pairs(functionals.cross_covariance), all_pairs(functionals.by_autodiff), atol=1e-13
    )


def prior_covariance(kernel, x, op):
    far = gb.Obs(np.full((1, np.shape(x)[1]), 1e6), [0.0], noise=1.0)
    return gb.GP(kernel).condition(far).covariance(x, op)


@pytest.mark.parametrize("gap", [0, 1e-9])
def test_matern_derivatives_at_coincident_points(gap):
    pair = np.array([[0.3, 0.1, 0.5], [0.3 + gap, 0.1, 0.5]])
    for kernel, variance in [(kernels.Matern32(1, 1), 3), (kernels.Matern52(1, 1), 5 / 3)]:
        assert_allclose(
            prior_covariance(kernel, pair, ops.grad),
            variance * np.tile(np.eye(3), (2, 2)),
            atol=1e-7,
        )
    assert_allclose(
        prior_covariance(kernels.Matern52(1, 1), pair, ops.partial(0, 0)), 25, rtol=1e-7
    )


@pytest.mark.parametrize("name", ["RBF", "Matern12", "Matern52", "RationalQuadratic"])
def test_integrals_over_wide_and_narrow_boxes(name):
    kernel = getattr(kernels, name)(0.5, 1.0)
    boxes = np.array([[0, 200], [150, 203], [0.3, 0.3 + 1e-6], [2, 1]])

    def k(u):
        return dense.kernel_matrix(name, np.array([[u]]), np.zeros((1, 1)), 1, 0.5, alpha=1).item()

    def integral(f, low, high, *kinks):
        points = [p for p in (0, -10, 10, *kinks) if low < p < high]
        return scipy.integrate.quad(f, low, high, points=points, epsabs=0, epsrel=1e-10, limit=200)[
            0
        ]

    def double(box, box2):
        (a, b), (c, d) = sorted(box), sorted(box2)
        value = integral(
            lambda u: k(u) * (min(b, d + u) - max(a, c + u)), a - d, b - c, a - c, b - d
        )
        return value * np.sign(box[1] - box[0]) * np.sign(box2[1] - box2[0])

    sites = Sites(boxes, ops.integral)
    matrix = blocks(functionals.cross_covariance, kernel, sites, sites)
    scale = np.sqrt(np.outer(np.diag(matrix), np.diag(matrix)))
    assert_allclose(
        matrix / scale, [[double(a, b) for b in boxes] for a in boxes] / scale, atol=1e-8
    )
    values = blocks(functionals.cross_covariance, kernel, Sites(np.array([[1.5]])), sites)
    assert_allclose(values[0, 0], integral(k, -1.5, 198.5), rtol=1e-9)


def test_integrals_in_two_dimensions_and_with_slopes():
    kernel, box = kernels.RBF([0.5, 2.0], 1.5), Sites(np.array([[0.1, 0, 2, 1.0]]), ops.integral)
    for other in (box, Sites(X, ops.grad)):
        expected = blocks(functionals.by_autodiff, kernel, box, other)
        assert_allclose(
            blocks(functionals.cross_covariance, kernel, box, other), expected, atol=1e-10
        )


def test_a_rule_that_is_too_coarse_is_an_error():
    model = gb.GP(kernels.RBF(0.01, 1.0) * kernels.Periodic(1.0, period=1.0))
    with pytest.raises(ValueError, match="with_nodes"):
        model.condition(gb.Obs([[0, 3]], [1.0], op=ops.integral, noise=0.1))
    model.condition(gb.Obs([[0, 3]], [1.0], op=ops.integral.with_nodes(900), noise=0.1))


def test_integrals_of_splines_are_exact():
    knots = np.linspace(0, 1, 300) ** 2
    spline = scipy.interpolate.BSpline(np.pad(knots, 3, mode="edge"), np.eye(302), 3)
    boxes = [[0, 1], [0.123, 0.77], [0.9, 0.2]]
    expected = [spline.integrate(*box) for box in boxes]
    assert_allclose(bases.BSpline(knots).matrix(boxes, ops.integral), expected, atol=1e-15)


def test_bessel_functions():
    s = np.geomspace(1e-3, 500, 400)
    assert_allclose(bessel.j0(s**2), scipy.special.j0(s), atol=1e-14)
    assert_allclose(bessel.y0(s**2), scipy.special.y0(s), atol=1e-14)
    assert_allclose(bessel.sinc(s**2), np.sin(s) / s, atol=1e-15)


@pytest.mark.parametrize(
    ("kernel", "sources", "equation"),
    [
        (kernels.Harmonic(), bases.HarmonicSources([[1, 1]]), ops.laplacian),
        (
            kernels.Helmholtz(7.0),
            bases.HelmholtzSources([[1, 1]], 7.0),
            ops.laplacian + 49 * ops.identity,
        ),
        (
            kernels.Helmholtz(7.0),
            bases.HelmholtzSources([[1, 1, 1]], 7.0),
            ops.laplacian + 49 * ops.identity,
        ),
        (
            kernels.Heat(0.1),
            bases.HeatSources([[0, -1]], 0.1),
            ops.partial(1) - 0.1 * ops.partial(0, 0),
        ),
    ],
    ids=["Laplace", "Helmholtz 2-D", "Helmholtz 3-D", "heat"],
)
def test_posteriors_solve_their_equation(kernel, sources, equation):
    random = np.random.default_rng(0)
    points = random.uniform(0, 0.8, (25, sources.positions.shape[1]))
    data = gb.Obs(points[:15], 3 + random.normal(size=15), noise=0.1)
    for mean in (None, sources):
        residual = gb.GP(kernel, mean).condition(data).predict(points[15:], op=equation)
        assert np.abs([residual.mean, residual.var]).max() < 1e-9


def test_sources_have_unit_strength():
    """The flux out of a small circle or sphere, and the heat on the line."""
    for d, area in [(2, 2 * np.pi * 1e-5), (3, 4 * np.pi * 1e-10)]:
        sources = bases.HarmonicSources(np.zeros((1, d))) + bases.HelmholtzSources(
            np.zeros((1, d)), 3.0
        )
        assert_allclose(-area * sources.matrix(1e-5 * np.eye(1, d), ops.partial(0)), 1, rtol=1e-6)
    x = np.linspace(-9, 9, 200)
    assert_allclose(
        np.trapezoid(bases.HeatSources([[0, 0]], 0.5).matrix(np.c_[x, x**0])[:, 0], x), 1
    )


def test_outside_the_disc_is_an_error():
    posterior = gb.GP(kernels.Harmonic(1.0)).condition(gb.Obs(X, X[:, 0], noise=0.1))
    with pytest.raises(ValueError, match="row 1"):
        posterior.predict([[0, 0], [1, 1]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: gb.fit(gb.GP(kernels.Matern12()), gb.Obs(X, X, op=ops.grad)),
            "Matern12.*Use Matern32",
        ),
        (
            lambda: gb.fit(
                gb.GP(kernels.RBF() * kernels.Matern32()), gb.Obs(X, X[:, 0], op=ops.laplacian)
            ),
            "Matern32.*Use Matern52",
        ),
        (
            lambda: gb.GP(kernels.Matern12()).condition(gb.Obs(X, X)).predict(X, op=ops.grad),
            "Matern12",
        ),
        (lambda: gb.Obs(X, X[:, 0], op=ops.grad), r"y must be \(n, 2\)"),
        (lambda: gb.Obs(X, X[:, 0], op=ops.partial(2)), r"partial\(2\)"),
        (lambda: gb.Obs(X, X, op=ops.grad + ops.identity), "cannot be added"),
        (lambda: gb.Obs(X[:, 0], X[:, 0], op=ops.integral), "lower corners"),
        (lambda: gb.Obs(X, X[:, 0], op=ops.weighted_sum(X[:3])), "weights have 3"),
        (lambda: ops.integral + ops.identity, "box and point"),
        (
            lambda: (
                gb.GP(kernels.RBF()).condition(gb.Obs(X, X)).predict(X, op=ops.grad, noise=True)
            ),
            "this operator",
        ),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ValueError, match=message):
        call()
