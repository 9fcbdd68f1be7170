"""Each mistake gets an error that names it."""

import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest

import gpbasis as gb
from gpbasis import kernels

X, Y = [0.0, 1.0, 2.0], [1.0, 2.0, 4.0]
DATA, MODEL = gb.Obs(X, Y), gb.GP(kernels.RBF())
SHARED = gb.Positive(1.0)


def two_noises():
    return MODEL.condition([gb.Obs(X, Y, noise=0.1), gb.Obs(X, Y, noise=0.2)])


MISTAKES = [
    (lambda: gb.Obs(X, Y[:2]), ValueError, r"\(3,\) and \(2,\)"),
    (lambda: gb.Obs([], []), ValueError, r"no rows.*\(0,\)"),
    (lambda: gb.Obs(X, [1, np.nan, 2]), ValueError, "y is NaN.* row 1.*mask"),
    (lambda: gb.Obs([[0, 1], [1, 1], [2, np.inf]], Y), ValueError, "x is NaN.* row 2.*mask"),
    (lambda: gb.Obs(X, pd.Series([1, None, 2], dtype="Int64")), ValueError, "row 1"),
    (lambda: gb.Obs(pd.to_datetime(["2020", None, "2021"]), Y), ValueError, "row 1"),
    (lambda: gb.Obs([0, "one", 2], Y), TypeError, "x .*text in row 1: 'one'"),
    (lambda: gb.Obs([[0, 1], [1], [2, 3]], Y), ValueError, "ragged"),
    (lambda: gb.Obs(np.array(X) * 1j, Y), TypeError, "complex"),
    (lambda: gb.Obs(X, Y, noise=-0.1), ValueError, "noise.*negative"),
    (lambda: gb.Obs(X, Y, noise=gb.Noise([1, 1, np.nan])), ValueError, "noise.*row 2"),
    (lambda: gb.Obs(X, Y, noise=[0.1, 0.1]), ValueError, r"noise has shape \(2,\)"),
    (lambda: gb.Obs(X, Y, mask=[0, 1, 2]), ValueError, "not row numbers"),
    (lambda: gb.Obs(X, Y, mask=[True]), ValueError, r"mask has shape \(1,\)"),
    (lambda: gb.fit(MODEL, gb.Obs(X, Y, mask=[False] * 3)), ValueError, "no rows"),
    (lambda: gb.fit(MODEL, (X, Y)), TypeError, "gb.Obs"),
    (lambda: gb.fit(kernels.RBF(), DATA), TypeError, "gb.GP"),
    (lambda: gb.fit(MODEL, [DATA, gb.Obs([[0, 1]], [1])]), ValueError, "blocks differ"),
    (lambda: gb.fit(MODEL, DATA, steps=-1), ValueError, "steps"),
    (lambda: gb.fit(MODEL, DATA, optimizer="adam"), TypeError, "optax"),
    (lambda: gb.GP(kernels.RBF), TypeError, r"RBF\(\)"),
    (lambda: gb.GP(kernels.RBF(), mean=Y).condition(DATA), ValueError, "mean has shape"),
    (lambda: kernels.Matern52(-1.0), ValueError, "Matern52's lengthscale must be positive"),
    (lambda: kernels.RBF(gb.Fixed(0.0)), ValueError, "lengthscale must be positive"),
    (lambda: kernels.RBF(amplitude=[1, 2]), ValueError, "amplitude must be one number"),
    (lambda: 2.0 * kernels.RBF(), TypeError, "Constant"),
    (lambda: kernels.RBF()(np.ones((3, 2)), np.ones((3, 2))), ValueError, "matrix"),
    (lambda: gb.fit(gb.GP(kernels.RBF([1, 2])), DATA), ValueError, r"lengthscale has shape \(2,\)"),
    (lambda: gb.fit(gb.GP(kernels.RBF() + kernels.RBF(dims=1)), DATA), ValueError, "dims"),
    (lambda: gb.Bounded(3, 0, 1), ValueError, "between"),
    (lambda: gb.GP(kernels.RBF(SHARED, SHARED)), ValueError, "lengthscale and kernel.amplitude"),
    (lambda: gb.fit(gb.GP(kernels.RBF(SHARED)), gb.Obs(X, Y, noise=SHARED)), ValueError, "name="),
    (
        lambda: gb.GP(kernels.RBF(gb.Positive(1, name="a"), gb.Positive(2, name="a"))),
        ValueError,
        "'a' are one, but disagree",
    ),
    (lambda: gb.partition(MODEL), ValueError, "initialize"),
    (lambda: two_noises().predict(X, noise=True), ValueError, "ambiguous"),
    (lambda: two_noises().update(DATA), ValueError, "ambiguous"),
    (lambda: two_noises().predict(X, noise=-1), ValueError, "negative"),
    (lambda: two_noises().predict(X).interval(95), ValueError, "0.95"),
    (lambda: MODEL.condition(gb.Obs(X, Y, noise=Y)).predict(X, noise=True), ValueError, "per row"),
    (lambda: jax.jit(MODEL.log_evidence)(DATA), TypeError, "jax_enable_x64"),
    (lambda: jax.jit(lambda: MODEL.log_evidence(DATA))(), TypeError, "jax_enable_x64"),
    (lambda: jax.grad(two_noises())(0.5), TypeError, "jax_enable_x64"),
    (
        lambda: jax.grad(lambda t: gb.GP(kernels.RBF(), lambda x: t).log_evidence(DATA))(0.5),
        TypeError,
        "jax_enable_x64",
    ),
]


@pytest.mark.parametrize(("call", "kind", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_mistake(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_importing_changes_no_setting_and_starts_nothing():
    program = """
import sys, jax, equinox, optax
before = dict(jax.config.values)
import gpbasis as gb
gb.GP(gb.kernels.RBF(1.0)), gb.Obs([0, 1], [0, 1])
assert dict(jax.config.values) == before
assert not jax._src.xla_bridge.backends_are_initialized()
assert "matplotlib" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
