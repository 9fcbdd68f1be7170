"""Settings for the tests and the docstring examples."""

import os

# Test processes run side by side, and BLAS threads that share a core spin against each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import matplotlib
from hypothesis import HealthCheck, settings

jax.config.update("jax_numpy_rank_promotion", "raise")
if jax.__version_info__ < (0, 11):
    # The tests' time is nearly all compilation, which this halves.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
matplotlib.use("Agg")

common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("brief", max_examples=8, derandomize=True, **common)
settings.register_profile("long", max_examples=300, **common)
settings.load_profile("brief")
