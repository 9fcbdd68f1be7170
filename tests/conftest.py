import contextlib
import os
from pathlib import Path

import jax
import numpy as np
import pytest

DATA = Path(os.environ.get("GPBASIS_DATA", Path(__file__).parents[2] / "shared" / "data"))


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
