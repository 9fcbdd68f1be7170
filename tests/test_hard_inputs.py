"""Inputs that break other libraries, given to the sparse and nested models as well as the GP."""

import itertools

import dense
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from test_conformance import MODELS

import gpbasis as gb
from gpbasis import bases, kernels, nested, ops

U, Y, GRID, TRUTH = dense.wiggle()
PROCESSES = ["GP", "basis mean", "FITC", "VFE", "Embedded", "Gibbs"]
EXACT = ["GP with a basis mean", "nested Embedded", "nested Gibbs"]
NETWORKS = ["nested NeuralBasis", "nested Network"]
slow = pytest.mark.slow


def each(names, *but):
    return pytest.mark.parametrize("name", [name for name in names if name not in but])


def rbf_process(name, x, lengthscale=1.0, amplitude=1.0):
    """Each model in the form that equals a GP with an RBF kernel and mean 0, for data at x.

    A basis mean adds a constant of variance amplitude². An embedding standardises x.
    """
    kernel = kernels.RBF(lengthscale, amplitude)
    if name == "basis mean":
        return gb.GP(kernel, gb.LinearModel(bases.Monomial(0), amplitude**2))
    if name == "Embedded":
        model, _ = gb.initialize(gb.GP(kernels.Embedded(kernel)), gb.Obs(x, x))
        inner = kernels.RBF(lengthscale / float(model.kernel.fn.standardizer.scale[0]), amplitude)
        return gb.GP(kernels.Embedded(inner), 0.0)
    if name == "Gibbs":
        return gb.GP(kernels.Gibbs(lengthscale, amplitude), 0.0)
    return gb.GP(kernel, 0.0) if name == "GP" else getattr(gb, name)(kernel, x, 0.0)


def around(name, kernel, mean=None):
    """Each model that takes any kernel."""
    if name == "basis mean":
        return gb.GP(kernel, bases.Legendre(0))
    if name == "Embedded":
        return gb.GP(kernels.Embedded(kernel), mean)
    if name == "DeepGP":
        return nested.DeepGP([kernels.RBF(), kernel], 12)
    return gb.GP(kernel, mean) if name == "GP" else getattr(gb, name)(kernel, 20, mean)


@slow
@each(EXACT)
@pytest.mark.parametrize(("dtype", "limit"), [(np.float64, 1e-7), (np.float32, 1e-2)])
def test_noise_free_data(name, dtype, limit):
    u, y, grid, truth = dense.wiggle(150, noise=0)
    fit = gb.fit(MODELS[name], gb.Obs(u.astype(dtype), y.astype(dtype)))
    assert dense.rmse(fit.predict(grid).mean, truth) < limit


@slow
@each(NETWORKS)
def test_a_network_fits_beside_a_constant_column(name):
    fit = gb.fit(MODELS[name], gb.Obs(np.c_[U, np.full(60, 0.1)], Y))
    prediction = fit.predict(np.c_[GRID, np.full(50, 0.1)])
    assert np.isfinite(prediction.std).all()
    assert dense.rmse(prediction.mean, TRUTH) < 0.05


@pytest.mark.parametrize(
    "make",
    [
        kernels.Gibbs,
        nested.LatentField,
        lambda length: kernels.Embedded(kernels.RBF(length)),
        lambda length: nested.DeepGP([kernels.RBF(length)], 5),
    ],
    ids=["Gibbs", "LatentField", "Embedded", "DeepGP"],
)
def test_a_negative_lengthscale_is_named(make):
    with pytest.raises(ValueError, match="lengthscale must be positive"):
        make(-1.0)


@slow
@each(PROCESSES, "GP")
@pytest.mark.parametrize(
    ("n", "amplitude", "dtype", "limit"),
    [(20, 1.0, np.float64, 1e-6), (20, 1e6, np.float64, 1e-6), (200, 1.0, np.float32, 1e-2)],
)
def test_interpolates_through_a_singular_matrix(name, n, amplitude, dtype, limit):
    x = np.linspace(0, 1, n, dtype=dtype)
    y = dtype(amplitude) * np.sin(3 * x)
    posterior = rbf_process(name, x, 1.0, amplitude).condition(gb.Obs(x, y, noise=0.0))
    assert np.abs(posterior(x) - y).max() < limit * amplitude


@slow
@each([*PROCESSES, "nested NeuralBasis", "nested DeepGP"], "GP")
def test_variance_and_its_gradient_at_exact_points(x64, name):
    x = np.linspace(0, 1, 10)
    model = rbf_process(name, x, 0.3) if name in PROCESSES else MODELS[name]
    posterior = model.condition(gb.Obs(x, np.sin(x), noise=0.0))
    assert np.all(posterior.predict(x).var >= 0)
    assert np.isfinite(jax.jit(jax.vmap(jax.grad(lambda t: posterior.predict(t).std)))(x)).all()


@slow
@each(PROCESSES, "GP")
def test_repeated_points(name):
    x, y = np.array([0.0, 0, 1]), np.array([1.0, 3, 0])
    model = rbf_process(name, x)
    K = dense.kernel_matrix("RBF", x[:, None], x[:, None]) + (name == "basis mean")
    expected = K[0] @ np.linalg.solve(K + 0.01 * np.eye(3), y)
    assert_allclose(model.condition(gb.Obs(x, y, noise=0.1))(0), expected, atol=1e-7)
    assert_allclose(model.condition(gb.Obs(x, [3, 3, 0], noise=0.0))(x), [3, 3, 0], atol=1e-7)


@slow
@each([*NETWORKS, "nested DeepGP"])
def test_repeated_points_are_averaged(name):
    repeats = gb.Obs([0, 0, 1], [1, 3, 0], noise=0.1)
    model, _ = gb.initialize(MODELS[name], repeats)
    averaged = gb.Obs([0, 1], [2, 0], noise=[0.1 / 2**0.5, 0.1])
    found, expected = (model.condition(data).predict(0) for data in (repeats, averaged))
    assert abs(found.mean - 2) < found.std
    assert_allclose([found.mean, found.std], [expected.mean, expected.std], rtol=1e-3)


@each(MODELS)
def test_contradictory_exact_rows_are_named(name):
    message = "noise above 0" if name == "nested Network" else "rows 0 and 1"
    with pytest.raises(ValueError, match=message):
        gb.fit(MODELS[name], gb.Obs([0, 0, 1], [1, 3, 0], noise=0.0))


@slow
@each(["basis mean", "Embedded", "Gibbs"])
def test_nearly_singular_evidence_is_lapacks(name):
    x = np.linspace(0, 1, 2000)
    K = dense.kernel_matrix("RBF", x[:, None], x[:, None], lengthscale=0.2) + (name == "basis mean")
    expected = dense.log_evidence(K + 1e-10 * np.eye(2000), np.sin(6 * x))
    found = rbf_process(name, x, 0.2).log_evidence(gb.Obs(x, np.sin(6 * x), noise=1e-5))
    assert_allclose(found, expected, rtol=1e-6)


@slow
@each(MODELS)
def test_marginals_need_no_matrix_of_all_queries(x64, name):
    posterior = MODELS[name].condition(gb.Obs(U[::6], Y[::6], noise=0.1))

    def workspace(count):
        program = jax.jit(lambda x: posterior.predict(x).std)
        lowered = program.lower(jax.ShapeDtypeStruct((count,), float))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    # The covariances with the training points alone would take ten numbers for each query.
    assert (workspace(2 * 10**6) - workspace(10**6)) / 8e6 < 10


@slow
@each(["basis mean", "FITC", "VFE"])
def test_matern_derivatives_far_from_the_data_have_their_prior_covariance(name):
    data, point = gb.Obs([[0, 0], [1, 0]], [0, 1], noise=0.1), np.array([[99.0, 99.0]])
    rough, smooth = (
        around(name, kernel(1.0, 1.0)).condition(data)
        for kernel in (kernels.Matern32, kernels.Matern52)
    )
    assert_allclose(rough.covariance(point, ops.grad), 3 * np.eye(2), atol=1e-12)
    assert_allclose(smooth.covariance(point, ops.grad), 5 / 3 * np.eye(2), atol=1e-12)
    assert_allclose(smooth.predict(point, op=ops.partial(0, 0)).var, 25)


@slow
@pytest.mark.parametrize("gap", [0, 1e-9])
def test_gradient_covariance_of_nested_kernels_at_coincident_points(x64, gap):
    point, turn = np.array([0.3, -0.2]), np.array([[0.6, 0.8], [-0.8, 0.6]])
    for kernel, variance in [
        (kernels.Mapped(kernels.Matern32(1.0, 1.0), lambda x: turn @ x), 3),
        (kernels.Mapped(kernels.Matern52(1.0, 1.0), lambda x: turn @ x), 5 / 3),
        (kernels.Gibbs(1.0, 1.0), 1),
    ]:
        mixed = jax.jit(jax.jacfwd(jax.grad(kernel), argnums=1))
        assert_allclose(mixed(point, point + gap), variance * np.eye(2), atol=1e-7)


@slow
@pytest.mark.parametrize(
    "kernel",
    [
        kernels.Gibbs(lambda x: 0.2 + 3 * x**2, lambda x: 1 + x[0]),
        kernels.Embedded(kernels.Matern32(), 2),
        kernels.Embedded(kernels.Periodic(), 2),
    ],
    ids=["Gibbs", "Matern", "Periodic"],
)
def test_nested_kernels_have_no_negative_eigenvalue_on_a_grid(kernel):
    grid = np.array(list(itertools.product([0, 0.5, 1], repeat=2)))
    model, _ = gb.initialize(gb.GP(kernel), gb.Obs(grid, grid.sum(axis=1)))
    assert np.linalg.eigvalsh(model.kernel.matrix(grid)).min() > -1e-14


@each(PROCESSES, "Gibbs")
@pytest.mark.parametrize(("rough", "op"), [("Matern12", ops.grad), ("Matern32", ops.laplacian)])
def test_derivatives_of_a_rough_kernel_are_refused(name, rough, op):
    with pytest.raises(ValueError, match=f"{rough}.*Matern52"):
        gb.fit(around(name, getattr(kernels, rough)()), gb.Obs(U, Y, op=op))


CORNERS = np.array([[0.0, 0], [1, 0], [0, 1]])
JET = ops.stack(ops.identity, ops.grad)
VALUE_AND_SLOPES = [
    gb.Obs(CORNERS[:1], [0], noise=1e-4),
    gb.Obs(CORNERS[1:2], [2], op=ops.partial(0), noise=1e-4),
    gb.Obs(CORNERS[2:], [3], op=ops.partial(1), noise=1e-4),
]


@slow
@each([*EXACT, *NETWORKS])
def test_a_value_and_two_partial_derivatives_need_no_other_rows(name):
    model = MODELS[name]
    # One direction can meet both slopes only once it is fitted.
    if name == "nested Embedded":
        posterior = gb.fit(model, VALUE_AND_SLOPES).posterior
    else:
        posterior = model.condition(VALUE_AND_SLOPES)
    assert_allclose(np.diag(posterior(CORNERS, op=JET)), [0, 2, 3], atol=1e-3)


@slow
@each(["FITC", "VFE", "Gibbs"])
def test_a_value_and_two_partial_derivatives_make_a_three_by_three_problem(name):
    inducing = np.array(list(itertools.product(np.linspace(-1, 2, 9), repeat=2)))
    posterior, e = rbf_process(name, inducing).condition(VALUE_AND_SLOPES), np.exp(-0.5)
    K = np.array([[1, -e, -e], [-e, 1, e**2], [-e, e**2, 1]])
    expected = np.exp(-0.25) * np.array([1, -0.5, -0.5]) @ np.linalg.solve(K, [0, 2, 3])
    assert_allclose(posterior([0.5, 0.5]), expected, atol=1e-3)
    assert_allclose(np.diag(posterior(CORNERS, op=JET)), [0, 2, 3], atol=1e-3)


@slow
@each(["nested Network", "nested DeepGP"])
def test_masking_equals_deleting_for_given_parameters(name):
    keep = np.random.default_rng(2).uniform(size=60) > 0.3
    deleted = gb.Obs(U[keep], Y[keep], noise=0.05)
    masked = gb.Obs(np.where(keep, U, np.nan), np.where(keep, Y, np.nan), noise=0.05, mask=keep)
    found, expected = (MODELS[name].condition(data) for data in (masked, deleted))
    assert_allclose(found.log_evidence, expected.log_evidence, rtol=1e-8)
    assert_allclose(found.predict(GRID).mean, expected.predict(GRID).mean, atol=1e-6)
    assert_allclose(found.predict(GRID).std, expected.predict(GRID).std, rtol=1e-5)


@slow
@each([*EXACT, *NETWORKS])
def test_a_slope_keeps_its_units(name):
    x = np.arange(0, 51, 10)
    fit = gb.fit(MODELS[name], gb.Obs(x, 500 + 40 * x, noise=0.01))
    slope = fit.predict([15, 25], op=ops.grad)
    if name in ("nested NeuralBasis", "nested Network"):
        # No sum of tanh units is a line, so six points leave a doubt that it has to own.
        assert np.all((np.abs(slope.mean - 40) < 3 * slope.std) & (slope.std < 1))
    else:
        assert_allclose(slope.mean, 40, rtol=1e-3)


undetermined = pytest.mark.parametrize(
    ("basis", "x", "cause"),
    [
        (bases.Legendre(5), np.repeat([0, 1, 2], 20), "more terms than the 3 distinct"),
        (bases.Linear() + bases.Function(lambda x: 2 * x), U, "duplicate"),
        (bases.BSpline(np.arange(6.0), 1), np.where(np.abs(U - 2) > 1, U, 0), "knot span"),
    ],
    ids=["too many terms", "duplicate", "empty span"],
)


@slow
@each(["GP", "FITC", "VFE"])
@undetermined
def test_an_undetermined_basis_mean_is_an_error(name, basis, x, cause):
    with pytest.raises(ValueError, match=f"{cause}.*LinearModel"):
        around(name, kernels.RBF(1.0, 1.0), basis).condition(gb.Obs(x, np.sin(x), noise=0.1))


@slow
@each(["GP", "FITC", "VFE"])
def test_a_linear_mean_is_most_certain_among_its_data(name):
    x, grid = np.arange(100, 105), np.linspace(0, 110, 1101)
    model = around(name, kernels.RBF(1.0, 1e-3), bases.Linear())
    posterior = model.condition(gb.Obs(x, [0.1, 0.9, 2.2, 2.8, 4.1], noise=0.2))
    expected = 0.2 * np.sqrt(1 / 5 + (grid - 102) ** 2 / 10)
    assert_allclose(posterior.predict(grid).std, expected, rtol=1e-3)


@slow
@pytest.mark.parametrize(
    "model",
    [gb.GP(kernels.Linear()), nested.Network([], key=jax.random.key(0))],
    ids=["Linear", "Network"],
)
def test_a_fitted_line_is_most_certain_among_its_data(model):
    fit = gb.fit(model, gb.Obs(np.arange(100, 105), [0.1, 0.9, 2.2, 2.8, 4.1]))
    grid = np.linspace(0, 110, 1101)
    assert abs(grid[np.argmin(fit.predict(grid).std)] - 102) < 0.15


@slow
@each(["basis mean", "Embedded", "Gibbs", "DeepGP", *NETWORKS])
@pytest.mark.filterwarnings("ignore::gpbasis.ConvergenceWarning")
def test_knowledge_survives_weight_decay(name):
    periodic = kernels.Periodic(period=gb.Fixed(2 * np.pi))
    if name == "Gibbs":
        model = gb.GP(kernels.Gibbs(nested.LatentField()) * periodic, 0.0)
    else:
        model = MODELS[name] if name in NETWORKS else around(name, periodic, 0.0)
    data = gb.Obs(U, 20 + np.sin(U), noise=0.1)
    fit = gb.fit(model, data, optimizer=optax.adamw(0.05, weight_decay=0.5), steps=50)
    periods = [value for key, value in fit.params.items() if key.endswith("period")]
    assert periods == ([] if name in NETWORKS else [2 * np.pi])
    assert fit.data.noise == 0.1
    assert_array_equal([fit.data.x, fit.data.y], [U, data.y])
    if name in ("Embedded", "Gibbs"):
        assert fit.model.mean == 0


@slow
@each(["FITC", "VFE"])
def test_noise_alone(name):
    nothing = around(name, kernels.Constant(gb.Fixed(1e-9)), 0.0)
    errors = gb.laplace(gb.fit(nothing, gb.Obs(range(4), [1, -1, 1, -1])))
    found = errors.fit.params["noise"], errors.hessian[0, 0], errors.std["noise"]
    assert_allclose(found, [1, 8, 0.35355], rtol=1e-4)


@slow
@each(["GP with a basis mean", "FITC", "VFE", "Gibbs"])
def test_an_irrelevant_input_leaves_the_other_errors_finite(name):
    X = np.c_[U, np.random.default_rng(0).uniform(size=60)]
    model = gb.GP(kernels.Gibbs()) if name == "Gibbs" else MODELS[name]
    fit = gb.fit(model, gb.Obs(X, dense.wiggle(noise=0.2)[1]))
    errors = gb.laplace(fit)
    assert fit.converged
    assert errors.undetermined == ["kernel.lengthscale[1]"]
    rest = errors.std["kernel.lengthscale"][0], errors.std["kernel.amplitude"], errors.std["noise"]
    assert np.isfinite(rest).all()


@slow
@each(["FITC", "VFE", "DeepGP"])
def test_a_fit_from_coincident_and_surplus_pseudo_inputs(name):
    inducing = np.r_[U, U[:10]]
    model = (
        nested.DeepGP(2, inducing)
        if name == "DeepGP"
        else getattr(gb, name)(kernels.RBF(), inducing)
    )
    prediction = gb.fit(model, gb.Obs(U, Y)).predict(GRID)
    assert np.isfinite(prediction.std).all()
    assert dense.rmse(prediction.mean, TRUTH) < 0.03 * TRUTH.std()


@slow
@each(MODELS)
def test_a_file_opens_only_whole_and_with_its_own_model(name, tmp_path):
    model, path = MODELS[name], tmp_path / "posterior"
    posterior = model.condition(gb.Obs(U, Y, noise=0.1))
    other = {
        "GP with a basis mean": around("basis mean", kernels.Matern52()),
        "LinearModel": gb.LinearModel(bases.Chebyshev(8)),
        "nested NeuralBasis": gb.LinearModel(nested.NeuralBasis([8], key=jax.random.key(0))),
        "nested Network": nested.Network([4], key=jax.random.key(0)),
        "nested Gibbs": gb.GP(kernels.Matern52()),
    }.get(name) or around(name.removeprefix("nested "), kernels.Matern52())
    gb.save(path, posterior)
    assert_array_equal(gb.load(path, like=model)(GRID), posterior(GRID))
    with pytest.raises(ValueError, match=r"Matern52|Chebyshev|widths"):
        gb.load(path, like=other)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="truncated"):
        gb.load(path)


@slow
@each(MODELS, "GP")
def test_a_member_that_overflows_spoils_no_other(name):
    members = [gb.Obs(*dense.wiggle(n, seed=n)[:2]) for n in (10, 15, 20)]
    members[1] = gb.Obs(members[1].x, 1e300 * members[1].y)
    with pytest.warns(gb.ConvergenceWarning):
        fits = gb.fit_batch(MODELS[name], members)
    assert fits.converged.tolist() == [True, False, True]
    for index in (0, 2):
        single = gb.fit(MODELS[name], members[index])
        assert_allclose(fits.log_evidence[index], single.log_evidence, atol=0.01)
        expected = single.predict(1.0)
        assert abs(fits.predict(1.0).mean[index] - expected.mean) < 0.05 * expected.std


@slow
def test_a_deep_gp_sets_an_irrelevant_input_aside():
    X = np.c_[U, np.random.default_rng(0).uniform(size=60)]
    errors = gb.laplace(fit := gb.fit(MODELS["nested DeepGP"], gb.Obs(X, Y)))
    assert fit.converged
    assert set(errors.undetermined) <= {"last.kernel.lengthscale[1]"}
    assert fit.params["last.kernel.lengthscale"][1] > 5
    assert np.isfinite([errors.std["noise"], errors.std["last.kernel.lengthscale"][0]]).all()
