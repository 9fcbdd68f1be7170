import contextlib
import os
import re
from pathlib import Path

import jax
import numpy as np
import pytest

DATA = Path(os.environ.get("GPBASIS_DATA", Path(__file__).parents[2] / "shared" / "data"))

# Long tests, and close variants of others, left to `-m slow` so that the default run stays short.
SLOW = re.compile(
    r"""conformance.*\[(FITC|GP\ with|nested)
    | conformance.*(vmap|masking|float32|outputs|columns|constant_column).*\[VFE
    | conformance.*\[(LinearModel|VFE)-(True|0\.6)
    | vmap\[LinearModel
    | dense_formulas\[(1031-130-VFE|50-4-FITC)
    | exact_gp\[prior | basis_mean\[40 | every_mode.*\[12 | error\[basis2
    | equation\[Helmholtz\ 2
    | the_basis\[(collocate|LinearModel) | cost_no_rows\[(GP\ with|LinearModel)
    | one_device\[VFE-1 | symmetry\[GP | dense_formula\[(FITC|LinearModel)-True
    | closed_form_covers | moments\[(every|basis) | differences\[Helmholtz | constrained-9000
    | a_basis_mean\[150 | single_fits\[FITC | numpyro_prior | far_from_the_data\[NeuralBasis
    | is_learned\[linear | papers_first | default_fitc_has
    """,
    re.VERBOSE,
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW.search(item.nodeid):
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def reference_data():
    """Reads a file of public data, which is not distributed with gpbasis."""

    def read(name):
        if not (DATA / name).exists():
            pytest.skip(f"{name} is not in GPBASIS_DATA")
        if name.endswith(".csv"):
            return np.loadtxt(DATA / name, delimiter=",", skiprows=1)
        if name.endswith(".npz"):
            with np.load(DATA / name) as arrays:
                return dict(arrays)
        return (DATA / name).read_text()

    return read


@pytest.fixture
def compilations():
    """A context that lists what is compiled inside it."""

    @contextlib.contextmanager
    def record():
        names = []

        def listen(event, duration, **details):
            if event.endswith("backend_compile_duration"):
                names.append(details.get("fun_name"))

        jax.monitoring.register_event_duration_secs_listener(listen)
        yield names
        jax.monitoring.unregister_event_duration_listener(listen)

    return record
