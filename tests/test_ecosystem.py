"""pandas, pickle and scikit-learn."""

import pickle
import subprocess
import sys

import dense
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import gpbasis as gb
from gpbasis import kernels
from gpbasis.sklearn import Regressor

U, Y, GRID, _ = dense.wiggle()
MODEL = gb.GP(kernels.RBF())


def test_columns_are_matched_by_name():
    table = pd.DataFrame(np.random.default_rng(0).uniform(size=(30, 2)), columns=["depth", "width"])
    y, swapped = table.depth**2, table[["width", "depth"]]
    posterior = MODEL.condition(gb.Obs(table, y, noise=0.1))
    expected = posterior(table.to_numpy())
    assert_array_equal(posterior(swapped.assign(note="spare")), expected)
    assert_allclose(posterior(swapped.iloc[3]), expected[3])
    with pytest.raises(ValueError, match=r"lacks.*width"):
        posterior(table.rename(columns={"width": "height"}))

    first, rest = gb.Obs(table[:9], y[:9], noise=0.1), gb.Obs(swapped[9:], y[9:], noise=0.1)
    assert_allclose(MODEL.condition([first, rest])(table), expected)
    assert_allclose(posterior.model.condition(first).update(rest)(table), expected)


@pytest.mark.slow
def test_a_batch_matches_columns_member_by_member():
    table = pd.DataFrame({"u": U, "v": np.cos(U) ** 3})
    fits = gb.fit_batch(MODEL, [gb.Obs(table, Y), gb.Obs(table[["v", "u"]], Y)])
    assert_allclose(*fits.predict(table).mean, atol=1e-4)
    assert_array_equal(*fits.params["kernel.lengthscale"])


def test_a_field_matches_columns_by_name():
    table = pd.DataFrame({"u": U, "v": np.cos(U)})
    field = MODEL.condition(gb.Obs(table, Y, noise=gb.nested.LatentField())).data.noise
    with pytest.raises(ValueError, match="lacks"):
        field(table.rename(columns={"v": "w"}))


def test_a_pickled_fit_keeps_its_precision():
    fit = gb.fit(MODEL, gb.Obs(1.7e9 + U, Y))
    assert_array_equal(
        pickle.loads(pickle.dumps(fit)).predict(1.7e9 + GRID).std, fit.predict(1.7e9 + GRID).std
    )


def test_the_adapter_serves_pipelines():
    pipeline = make_pipeline(StandardScaler(), Regressor(MODEL)).fit(U[:, None], Y)
    expected = gb.fit(MODEL, gb.Obs(U, Y)).predict(GRID)
    assert_allclose(
        pipeline.predict(GRID[:, None], return_std=True), [expected.mean, expected.std], atol=1e-6
    )
    order = np.random.default_rng(0).permutation(60)
    assert cross_val_score(pipeline, U[order, None], Y[order]).min() > 0.98


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_the_adapter_passes_scikit_learns_checks():
    results = check_estimator(Regressor())
    assert sum(result["status"] == "passed" for result in results) > 40


def test_importing_needs_no_extra_and_starts_nothing():
    program = """if True:
        import sys
        sys.modules.update(matplotlib=None, sklearn=None, pandas=None)
        import jax, gpbasis as gb
        assert "scipy.linalg" not in sys.modules and "scipy.special" not in sys.modules
        jax.config.update("jax_num_cpu_devices", 2)  # fails once a backend has started
        for use in (gb.plotting.canvas.new_axes, lambda: gb.sklearn):
            try:
                use()
            except ImportError as error:
                print(error)
    """
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "gpbasis[plot]" in output
    assert "gpbasis[sklearn]" in output
