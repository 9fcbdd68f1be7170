"""Models × kernels × operators × masks × units × precisions, against one dense formula.

The oracle knows each operator only as a weighted sum of the function's values.
"""

import dense
import numpy as np
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import gpbasis as gb
from gpbasis import bases, kernels, ops

KERNELS = {
    "RBF": {},
    "Matern72": {},
    "RationalQuadratic": {"alpha": 1.5},
    "Periodic": {"period": 2.7},
}
OPERATORS = ["value", "grad", "mixed", "difference", "integral"]


def measurement(name, random, count, units):
    """An operator, its x, and for each row the points `(k, d)` and weights `(k,)` that it sums."""
    d = len(units)
    x = random.uniform(-1, 1, (count, d)) * units

    def slope(point, axis):
        step = 0.01 * units[axis]
        return point + np.outer([-2, -1, 1, 2], np.eye(d)[axis]) * step, np.array(
            [1, -8, 8, -1]
        ) / (12 * step)

    if name == "value":
        return None, x, [(p[None], np.ones(1)) for p in x]
    if name == "grad":
        return ops.grad, x, [slope(p, axis) for p in x for axis in range(d)]
    if name == "mixed":
        rows = [(np.r_[[p], slope(p, 0)[0]], np.r_[2, -units[0] * slope(p, 0)[1]]) for p in x]
        return 2 * ops.identity - units[0] * ops.partial(0), x, rows
    other = x + random.uniform(0.1, 0.8, x.shape) * units
    if name == "difference":
        sets, weights = np.stack([x, other], axis=1), random.normal(size=(count, 2))
        return ops.weighted_sum(weights), sets, list(zip(sets, weights, strict=True))
    nodes, weights = scipy.special.roots_legendre(12)
    grid = np.indices([12] * d).reshape(d, -1).T
    rows = [
        (a + (b - a) * (nodes[grid] + 1) / 2, weights[grid].prod(axis=1) * np.prod((b - a) / 2))
        for a, b in zip(x, other, strict=True)
    ]
    return ops.integral, np.c_[x, other], rows


@settings(max_examples=max(5, settings().max_examples // 2))
@given(
    model=st.sampled_from(["GP", "FITC", "VFE", "LinearModel"]),
    kernel=st.sampled_from(list(KERNELS)),
    operators=st.lists(st.sampled_from(OPERATORS), min_size=1, max_size=2),
    query=st.sampled_from(OPERATORS),
    d=st.integers(1, 2),
    masked=st.sampled_from([0, 0.2, 0.7]),
    x_decades=st.integers(-3, 3),
    y_decades=st.integers(-4, 4),
    dtype=st.sampled_from([np.float64, np.float32]),
    seed=st.integers(0, 2**16),
)
def test_a_posterior_is_the_dense_one(
    model, kernel, operators, query, d, masked, x_decades, y_decades, dtype, seed
):
    random = np.random.default_rng(seed)
    units, amplitude = 10.0 ** (x_decades * np.array([1, -1][:d])), 10.0**y_decades
    options = KERNELS[kernel] | {"lengthscale": 0.9 * units, "amplitude": amplitude}
    if kernel == "Periodic":
        options |= {"lengthscale": np.full(d, 1.2), "period": options["period"] * units}
    z = np.linspace(-0.9, 0.9, 4)[:, None] * units * np.array([1, -0.5][:d])
    anchors = [(point[None], np.ones(1)) for point in z]

    def k(first, second):
        return np.array(
            [
                [w @ dense.kernel_matrix(kernel, p, q, **options) @ v for q, v in second]
                for p, w in first
            ]
        )

    def explained(first, second):
        if model == "LinearModel":
            return k(first, anchors) @ k(anchors, second) / amplitude**2
        return k(first, anchors) @ np.linalg.solve(k(anchors, anchors), k(anchors, second))

    data, rows, y, sd = [], [], [], []
    for name in operators:
        op, x, own = measurement(name, random, 5, units)
        size = np.diag(k(own, own)).reshape((5, d) if name == "grad" else 5) ** 0.5
        values, seen = (
            size * random.normal(size=size.shape),
            random.uniform(size=size.shape) >= masked,
        )
        seen.flat[0] = True
        given_y = np.where(seen, values, np.nan).astype(dtype)
        data.append(gb.Obs(x.astype(dtype), given_y, op=op, noise=0.3 * size, mask=seen))
        rows += [row for row, flag in zip(own, seen.ravel(), strict=True) if flag]
        y, sd = np.r_[y, values[seen]], np.r_[sd, 0.3 * size[seen]]

    op, x, asked = measurement(query, random, 2, units)
    through = k if model == "GP" else explained
    missed = np.diag(k(rows, rows) - through(rows, rows))
    covariance = through(rows, rows) + np.diag(sd**2 + missed * (model == "FITC"))
    prior = (explained if model == "LinearModel" else k)(asked, asked)
    # Rows differ in units, which a plain solve would take for ill-conditioning.
    mean, joint = dense.posterior(
        covariance / np.outer(sd, sd), through(asked, rows) / sd, prior, y / sd
    )
    evidence = dense.log_evidence(covariance, y) - np.sum(missed / sd**2) / 2 * (model == "VFE")

    built = getattr(kernels, kernel)(**options)
    posterior = {
        "GP": lambda: gb.GP(built, mean=0.0),
        "FITC": lambda: gb.FITC(built, z, mean=0.0),
        "VFE": lambda: gb.VFE(built, z, mean=0.0),
        "LinearModel": lambda: gb.LinearModel(bases.Radial(z, built), amplitude**-2),
    }[model]().condition(data)
    prediction, size = posterior.predict(x, op=op), np.diag(prior) ** 0.5
    tolerance = 2e-5 if dtype is np.float64 else 2e-3
    assert prediction.mean.dtype == dtype
    assert_allclose(posterior.log_evidence, evidence, atol=10 * tolerance * len(y))
    assert_allclose(prediction.mean.ravel() / size, mean / size, atol=tolerance)
    assert_allclose(prediction.var.ravel() / size**2, np.diag(joint) / size**2, atol=tolerance)
