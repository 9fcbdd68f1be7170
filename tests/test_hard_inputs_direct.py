"""Inputs that break other libraries, given to the methods that solve for a basis's coefficients."""

import dense
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.interpolate
from numpy.polynomial import legendre
from numpy.testing import assert_allclose, assert_array_equal
from test_hard_inputs import undetermined

import gpbasis as gb
from gpbasis import bases, kernels, ops

U, Y, GRID, _ = dense.wiggle()
PLANE, QUERIES = np.split(np.random.default_rng(1).uniform(size=(69, 2)), [60])
SOLVERS = {
    "least_squares": gb.least_squares,
    "collocate": gb.collocate,
    "LinearModel": lambda basis, data: gb.LinearModel(basis, "flat").condition(data),
}
slow = pytest.mark.slow
every_solver = pytest.mark.parametrize("name", SOLVERS)
every_method = pytest.mark.parametrize("name", [*SOLVERS, "project"])
either_flag = pytest.mark.parametrize("flag", [False, True])


def approximate(name, basis, f, x, noise=0.05):
    """The function by its values at x, or at the quadrature nodes for a projection."""
    if name == "project":
        return gb.project(basis, f, noise=noise)
    return SOLVERS[name](basis, gb.Obs(x, f(x), noise=noise))


def moments(posterior, x):
    prediction = posterior.predict(x)
    return np.array([prediction.mean, prediction.std])


def terms(x, ends):
    """Orthonormal Legendre polynomials up to degree 8, on the range of `ends`."""
    standard = 2 * (x - np.min(ends)) / np.ptp(ends) - 1
    return legendre.legvander(standard, 8) * np.sqrt(2 * np.arange(9) + 1)


def by_the_svd(name, F, y, at, noise=0.05):
    weights = 1 / np.linalg.norm(F, axis=1) if name == "collocate" else np.ones(len(F))
    gain = at @ np.linalg.pinv(F * weights[:, None]) * weights
    return np.array([gain @ y, noise * np.linalg.norm(gain, axis=1)])


@slow
@every_solver
@either_flag
def test_dates_and_extreme_units_of_y(name, flag):
    def as_dates(hours):
        return np.datetime64("2024-01-01") + (hours * 3.6e12).astype("timedelta64[ns]")

    expected = by_the_svd(name, terms(U, U), Y, terms(GRID, U))
    with jax.enable_x64(flag):
        for convert in (as_dates, lambda u: 1.7e9 + 3600 * u):
            posterior = SOLVERS[name](bases.Legendre(8), gb.Obs(convert(U), Y, noise=0.05))
            assert_allclose(moments(posterior, convert(GRID)), expected, atol=1e-8)
        for scale, shift in [(1e8, 0), (1e-8, 0), (1, 1e6)]:
            data = gb.Obs(U, scale * Y + shift, noise=0.05 * scale)
            found = moments(SOLVERS[name](bases.Legendre(8), data), GRID)
            assert_allclose((found - [[shift], [0]]) / scale, expected, atol=1e-8)


@slow
@either_flag
@pytest.mark.parametrize(
    ("origin", "scale", "shift"),
    [(1.7e9, 1, 0), (0, 1e8, 0), (0, 1e-8, 0), (0, 1, 1e6), (1.7e9, 1, 1e6)],
)
def test_projection_on_unix_time_and_in_extreme_units(flag, origin, scale, shift):
    def f(t):
        return scale * jnp.sin((t - origin) / 1800) + shift

    nodes, weights = legendre.leggauss(20)
    gain = terms(GRID, (0, 5)) @ terms(nodes, (-1, 1)).T * weights / 2
    expected = [gain @ np.sin(5 * (nodes + 1)), 0.05 * np.linalg.norm(gain, axis=1)]
    with jax.enable_x64(flag):
        basis = bases.Legendre(8, (origin, origin + 5 * 3600))
        found = moments(gb.project(basis, f, nodes=20, noise=0.05 * scale), origin + 3600 * GRID)
    assert_allclose((found - [[shift], [0]]) / scale, expected, atol=1e-8)


@slow
@every_method
@either_flag
def test_columns_twelve_decades_apart(name, flag):
    def solve(units):
        basis = bases.Legendre(2, [(0, u) for u in units] if name == "project" else None)
        posterior = approximate(name, basis, lambda x: (x / units).prod(axis=-1), PLANE * units)
        return moments(posterior, QUERIES * units)

    with jax.enable_x64(flag):
        scaled, plain = solve(np.array([1e-6, 1e6])), solve(np.ones(2))
    assert_allclose(scaled[0], QUERIES.prod(axis=1), atol=1e-12)
    assert_allclose(scaled[1], plain[1], rtol=1e-10)


@slow
@every_method
@pytest.mark.parametrize("constant", [0.0, -3e7])
def test_a_constant_function(name, constant):
    basis = bases.Legendre(8, (0, 5))
    mean, std = moments(approximate(name, basis, lambda x: 0 * x + constant, U, None), GRID)
    assert_allclose(mean, constant, rtol=1e-12)
    assert np.isfinite(std).all()


@slow
@every_solver
def test_a_constant_column_or_a_single_point_cannot_fix_a_slope(name):
    with pytest.raises(ValueError, match="LinearModel"):
        SOLVERS[name](bases.Linear(), gb.Obs(np.c_[U, np.full(60, 0.1)], Y, noise=0.05))
    point = gb.Obs([2.0], [7.0], noise=0.5)
    with pytest.raises(ValueError, match=r"more terms.*LinearModel"):
        SOLVERS[name](bases.Linear(), point)
    assert_allclose(moments(SOLVERS[name](bases.Legendre(0), point), 3.0), [7, 0.5])


@slow
@every_method
def test_a_column_of_y_is_a_vector(name):
    basis = bases.Legendre(1, (0, 3))
    x, y = basis.quadrature(3)[0].ravel(), np.array([1.0, 2, 4])
    method = SOLVERS.get(name, gb.project)
    vector, column = (method(basis, gb.Obs(x, v, noise=0.5)) for v in (y, y[:, None]))
    assert column.coef.shape == (2,)
    assert_array_equal(column.log_evidence, vector.log_evidence)
    assert_array_equal(moments(column, GRID), moments(vector, GRID))


@slow
@every_method
def test_query_shapes_and_mistakes(name):
    basis = bases.Legendre(2, [(0, 1)] * 2)
    posterior = approximate(name, basis, lambda x: x.prod(axis=-1), PLANE)
    point = posterior.predict([0.5, 0.2])
    assert point.mean.shape == point.std.shape == ()
    assert_allclose(point.mean, 0.1)
    with pytest.raises(ValueError, match=r"\(4, 3\).*2 inputs"):
        posterior.predict(np.ones((4, 3)))
    with pytest.raises(TypeError, match="text in row 1"):
        posterior.predict([[0, 0], [0, "one"]])


@pytest.mark.parametrize(
    ("f", "options", "message"),
    [
        (np.array([1, np.nan, 4]), {}, "NaN"),
        (np.ones(3), {"noise": -0.1}, "noise.*negative"),
        (np.ones(3), {"nodes": 4}, "3 values"),
        (np.ones(0), {}, "0 values"),
    ],
)
def test_bad_values_to_project_are_named(f, options, message):
    with pytest.raises(ValueError, match=message):
        gb.project(bases.Legendre(1), f, **options)


@slow
def test_least_squares_estimates_the_noise_of_each_output_in_its_units():
    y = np.c_[Y, 1e6 * (np.cos(2 * U) + 0.15 * np.random.default_rng(5).normal(size=60))]
    found, F = moments(gb.least_squares(bases.Legendre(8), gb.Obs(U, y)), GRID), terms(U, U)
    for k, noise in enumerate(np.sqrt(np.linalg.lstsq(F, y)[1] / (60 - 9))):
        expected = by_the_svd("least_squares", F, y[:, k], terms(GRID, U), noise)
        assert_allclose(found[..., k], expected, rtol=1e-9)


@slow
def test_projection_of_outputs_in_different_units():
    basis, units = bases.Legendre(8, (0, 5)), np.array([1, 1e6])
    posterior = gb.project(basis, lambda x: units * x[0] ** 2, nodes=20, noise=0.05 * units)
    nodes, weights = legendre.leggauss(20)
    gain = terms(GRID, (0, 5)) @ terms(nodes, (-1, 1)).T * weights / 2
    expected = np.array([GRID**2, 0.05 * np.linalg.norm(gain, axis=1)])
    assert_allclose(moments(posterior, GRID), expected[..., None] * units, rtol=1e-10)


@slow
@pytest.mark.parametrize("amplitude", [1.0, 1e6])
def test_a_prior_interpolates_through_a_singular_radial_basis(amplitude):
    x = np.linspace(0, 1, 20)
    y, basis = amplitude * np.sin(3 * x), bases.Radial(x, kernels.RBF(1.0, amplitude))
    posterior = gb.LinearModel(basis).condition(gb.Obs(x, y, noise=0.0))
    assert np.abs(posterior(x) - y).max() < 1e-6 * amplitude


@slow
def test_exact_rows_beyond_a_basis_in_float32_are_refused():
    x = np.linspace(0, 1, 200, dtype=np.float32)
    model = gb.LinearModel(bases.Radial(x, kernels.RBF(1.0, 1.0)))
    with pytest.raises(ValueError, match=r"a noise above 0.*better-conditioned"):
        model.condition(gb.Obs(x, np.sin(3 * x), noise=0.0))


@slow
@every_method
def test_variance_and_its_gradient_at_exact_points(x64, name):
    x = np.linspace(0, 1, 10)
    posterior = approximate(name, bases.Legendre(9, (0, 1)), np.sin, x, noise=0.0)
    variance = posterior.predict(x).var
    assert np.all((variance >= 0) & (variance < 1e-12))
    assert np.isfinite(jax.vmap(jax.grad(lambda t: posterior.predict(t).std))(x)).all()


@slow
@every_solver
def test_repeated_points(name):
    def solve(y, noise):
        return SOLVERS[name](bases.Linear(), gb.Obs([0, 0, 1], y, noise=noise))

    assert_allclose(moments(solve([1, 3, 0], 0.1), 0), [2, 0.1 / 2**0.5])
    assert_allclose(solve([3, 3, 0], 0.0).coef, [3, -3])
    if name == "collocate":
        assert_allclose(solve([1, 3, 0], 0.0).coef, [2, -2])
    else:
        with pytest.raises(ValueError, match="rows 0 and 1"):
            solve([1, 3, 0], 0.0)


@slow
@every_method
def test_a_million_queries(name):
    posterior = approximate(name, bases.Legendre(8, (0, 5)), np.square, U)
    queries = np.linspace(0, 5, 10**6)
    mean, std = moments(posterior, queries)
    assert_allclose(mean, queries**2, atol=1e-11)
    assert_allclose(std[::111_111], posterior.predict(queries[::111_111]).std, rtol=1e-10)
    with pytest.raises(MemoryError, match="1,000,000 points"):
        posterior.covariance(queries)


@every_solver
@pytest.mark.parametrize(
    ("rough", "op"), [("Matern12", ops.grad), ("Matern32", ops.partial(0, 0, 0))]
)
def test_derivatives_of_a_rough_radial_basis_are_refused(name, rough, op):
    basis = bases.Radial([0.0, 1.0], getattr(kernels, rough)())
    with pytest.raises(ValueError, match=f"{rough}.*Matern52"):
        SOLVERS[name](basis, gb.Obs(U, Y, op=op))


@slow
@every_solver
def test_a_matern_basis_has_twice_the_derivatives_of_its_process(name):
    x, centers = np.linspace(0, 1, 5), np.array([0.0, 1.0])
    r = 3**0.5 * np.abs(x[:, None] - centers[None])
    data = gb.Obs(x, 3 * (r - 1) * np.exp(-r) @ [2, -1], op=ops.laplacian, noise=0.1)
    assert_allclose(
        SOLVERS[name](bases.Radial(centers, kernels.Matern32(1, 1)), data).coef, [2, -1]
    )


@slow
def test_a_value_and_two_partial_derivatives_under_a_prior():
    data = [
        gb.Obs([[0, 0]], [0], noise=0),
        gb.Obs([[1, 0]], [2], op=ops.partial(0), noise=0),
        gb.Obs([[0, 1]], [3], op=ops.partial(1), noise=0),
    ]
    posterior = gb.LinearModel(bases.Linear(), 1.0).condition(data)
    assert_allclose(posterior.coef, [0, 2, 3], atol=1e-14)
    assert_allclose(posterior.log_evidence, dense.log_evidence(np.eye(3), [0, 2, 3]))


@slow
@pytest.mark.parametrize(
    ("name", "noise"), [*((name, 0.05) for name in SOLVERS), ("least_squares", None)]
)
def test_masked_rows_have_no_effect(name, noise):
    keep = np.arange(60) % 7 > 0
    data = gb.Obs(np.where(keep, U, 1e9), np.where(keep, Y, np.nan), noise=noise, mask=keep)
    masked, F = SOLVERS[name](bases.Legendre(8), data), terms(U[keep], U[keep])
    sd = noise or np.sqrt(np.linalg.lstsq(F, Y[keep])[1][0] / (keep.sum() - 9))
    expected = by_the_svd(name, F, Y[keep], terms(GRID, U[keep]), sd)
    assert_allclose(moments(masked, GRID), expected, atol=1e-11)
    deleted = SOLVERS[name](bases.Legendre(8), gb.Obs(U[keep], Y[keep], noise=noise))
    assert_allclose(masked.log_evidence, deleted.log_evidence, rtol=1e-11)


def test_projection_refuses_a_masked_node():
    basis = bases.Legendre(1)
    data = gb.Obs(basis.quadrature(3)[0], [1, 2, 4], mask=[True, False, True])
    with pytest.raises(ValueError, match=r"every node.*least_squares"):
        gb.project(basis, data)


@slow
def test_projection_does_not_use_what_a_masked_array_hides():
    with pytest.raises(ValueError, match=r"node"):
        gb.project(bases.Legendre(1), np.ma.array([1.0, 1e9, 4], mask=[False, True, False]))


@slow
@every_method
def test_a_slope_keeps_its_units(name):
    basis, x = bases.Legendre(2, (0, 50)), np.arange(0, 51, 10)
    posterior = approximate(name, basis, lambda x: 500 + 40 * x, x)
    assert_allclose(posterior([5, 25], op=ops.grad), 40, rtol=1e-12)


@slow
@every_solver
def test_moments_under_a_narrow_normal_weight(name):
    basis = bases.Hermite(6, center=50, scale=0.2)
    mean, variance = approximate(name, basis, lambda x: x, 49.5 + U / 5).moments()
    assert_allclose([mean, variance**0.5], [50, 0.2], rtol=1e-10)


@slow
@pytest.mark.parametrize(("n", "dtype", "limit"), [(40, np.float32, 1e-4), (150, float, 1e-11)])
def test_projection_with_far_laguerre_nodes(n, dtype, limit):
    basis = bases.Laguerre(n - 1)
    values = np.exp(-basis.quadrature(n)[0].ravel()).astype(dtype)
    assert_allclose(gb.project(basis, values).coef, 0.5 ** np.arange(1, n + 1), atol=limit)


@slow
def test_projection_on_hermite_functions_reaches_a_far_bump():
    posterior = gb.project(bases.HermiteFunction(300), lambda x: jnp.exp(-((x - 20) ** 2) / 2))
    assert_allclose(posterior([0.0, 19.0, 20.0]), [0, np.exp(-0.5), 1], atol=1e-5)


@slow
@every_method
def test_a_spline_at_its_right_end_and_beyond(name):
    knots, at = np.arange(6.0), np.array([5.0, 5.5])
    spline = scipy.interpolate.BSpline(np.pad(knots, 3, mode="edge"), np.cos(np.arange(8)), 3)
    basis = bases.BSpline(knots)
    x = basis.quadrature(4)[0].ravel() if name == "project" else np.linspace(0, 5, 60)
    posterior = SOLVERS.get(name, gb.project)(basis, gb.Obs(x, spline(x), noise=0.05))
    assert_allclose(posterior(at), spline(at), rtol=1e-10)
    assert_allclose(posterior(at, op=ops.partial(0)), spline(at, nu=1), rtol=1e-10)


@slow
@undetermined
def test_a_flat_prior_refuses_undetermined_coefficients(basis, x, cause):
    with pytest.raises(ValueError, match=f"{cause}.*LinearModel"):
        gb.LinearModel(basis, "flat").condition(gb.Obs(x, np.sin(x), noise=0.1))


@slow
@pytest.mark.parametrize(
    ("basis", "options", "cause"),
    [
        (bases.Legendre(5), {"nodes": 3}, "more terms"),
        (bases.Legendre(2) + bases.Function(lambda x: 2 * x), {"domain": (0, 1)}, "duplicate"),
        (bases.BSpline(np.arange(6.0), 1), {"domain": (0, 2)}, "knot span"),
    ],
    ids=["too many terms", "duplicate", "empty span"],
)
def test_projection_refuses_undetermined_coefficients(basis, options, cause):
    with pytest.raises(ValueError, match=cause):
        gb.project(basis, jnp.sin, **options)


@slow
@every_solver
def test_a_line_is_most_certain_among_its_data(name):
    x, y, grid = np.arange(100, 105), [0.1, 0.9, 2.2, 2.8, 4.1], np.linspace(0, 110, 1101)
    mean, std = moments(SOLVERS[name](bases.Linear(), gb.Obs(x, y, noise=0.2)), grid)
    assert abs(grid[np.argmin(std)] - 102) < 0.15
    assert_allclose(mean[1020], np.mean(y), atol=0.01)


@slow
@pytest.mark.filterwarnings("ignore::gpbasis.ConvergenceWarning")
def test_a_basis_keeps_its_period_and_known_noise_under_weight_decay():
    data, optimizer = gb.Obs(U, 20 + np.sin(U), noise=0.1), optax.adamw(0.1, weight_decay=0.5)
    fit = gb.fit(gb.LinearModel(bases.Fourier(2)), data, optimizer=optimizer, steps=50)
    assert fit.steps > 0
    assert (fit.model.basis.period, fit.data.noise) == (2 * np.pi, 0.1)
    assert_array_equal([fit.data.x, fit.data.y], [U, data.y])


@slow
def test_noise_alone():
    data = gb.Obs(range(4), [1, -1, 1, -1])
    errors = gb.laplace(gb.fit(gb.LinearModel(bases.Monomial(0), 1e-18), data))
    found = errors.fit.params["noise"], errors.hessian[0, 0], errors.std["noise"]
    assert_allclose(found, [1, 8, 0.35355], rtol=1e-4)
    # Least squares spends one of the four degrees of freedom on its constant.
    assert_allclose(float(gb.least_squares(bases.Monomial(0), data).data.noise), (4 / 3) ** 0.5)


@slow
@pytest.mark.parametrize("name", ["least_squares", "collocate", "project"])
def test_solves_of_one_shape_compile_once(name, compilations):
    def run(k):
        basis = bases.Legendre(8, (0, 5 * k))
        return approximate(name, basis, lambda x: k * jnp.sin(x / k), k * U, None).predict(GRID)

    run(1.0)
    arrays = len(jax.live_arrays())
    with compilations() as names:
        for k in np.arange(2.0, 101.0).tolist():
            run(k)
    assert names == []
    assert len(jax.live_arrays()) <= arrays


@slow
@every_method
def test_a_file_opens_only_whole_and_with_its_own_basis(name, tmp_path):
    basis, path = bases.Legendre(8, (0, 5)), tmp_path / "posterior"
    posterior = approximate(name, basis, np.sin, U)
    gb.save(path, posterior)
    assert_array_equal(moments(gb.load(path, like=basis), GRID), moments(posterior, GRID))
    with pytest.raises(ValueError, match=r"Legendre.*Chebyshev"):
        gb.load(path, like=bases.Chebyshev(8, (0, 5)))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="truncated"):
        gb.load(path)
