"""Published and best-known evidences on public data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpbasis as gb
from gpbasis import kernels


def test_snelson(reference_data):
    fit = gb.fit(gb.GP(kernels.RBF()), gb.Obs(*reference_data("snelson_train.csv").T))
    assert_allclose(fit.log_evidence, -55.5647, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "least"), [("concrete", -2895.1), ("energy", -593.4), ("yacht", -220.5)]
)
def test_uci(reference_data, name, least):
    test_rows = reference_data("uci_test_indices.npz")[name][0]
    table = np.delete(reference_data(f"uci_{name}.csv"), test_rows, axis=0)
    fit = gb.fit(gb.GP(kernels.Matern52()), gb.Obs(table[:, :-1], table[:, -1]))
    assert fit.log_evidence >= least


def test_mauna_loa(reference_data):
    """Rasmussen and Williams, 5.4.3."""
    t, co2 = reference_data("mauna_loa_1958_2003.csv")[:, 2:].T
    model = gb.GP(
        kernels.RBF(67, 66)
        + kernels.RBF(90, 2.4) * kernels.Periodic(1.3, period=gb.Fixed(1))
        + kernels.RationalQuadratic(1.2, 0.66, alpha=0.78)
        + kernels.RBF(1.6 / 12, 0.18)
    )
    data = gb.Obs(t, co2, noise=gb.Positive(0.19))
    assert_allclose(model.log_evidence(data), -108.633, atol=1e-3)
    assert gb.fit(model, data).log_evidence >= -108.5
