"""Ten times the usual rows, in a process that cannot take more than 3 GB."""

import subprocess
import sys

import pytest

JOB = """
import resource, warnings
resource.setrlimit(resource.RLIMIT_DATA, (3 * 10**9,) * 2)
import jax, numpy as np, gpbasis as gb
from gpbasis import bases, kernels, nested
warnings.simplefilter("ignore", gb.ConvergenceWarning)
random = np.random.default_rng(0)
x = random.uniform(size=({rows}, {inputs}))
y = np.sin(3 * x[:, 0])
data = gb.Obs(x, y + 0.1 * random.normal(size=len(x)))
try:
    posterior = {solve}
except MemoryError as error:
    print("refused:", error)
else:
    errors = posterior.predict(x[-5000:]).mean - y[-5000:]
    print("right" if errors.std() < 0.02 and np.isfinite(posterior.loo().std).all() else "wrong")
"""


def fitted(model):
    return f"gb.fit({model}, data, steps=5).posterior"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
@pytest.mark.parametrize(
    ("solve", "rows", "inputs", "outcome"),
    [
        ("gb.GP(kernels.RBF()).condition(data)", 9000, 4, "right"),
        (fitted("gb.GP(kernels.RBF())"), 20_000, 4, "refused: An exact GP on 20,000 rows"),
        (fitted("gb.FITC(kernels.RBF(), 200)"), 400_000, 4, "right"),
        (fitted("gb.VFE(kernels.RBF(), 200)"), 400_000, 4, "right"),
        (fitted("gb.LinearModel(bases.Legendre(6))"), 10**6, 4, "right"),
        ("gb.least_squares(bases.BSpline(1000), data)", 10**7, 1, "right"),
        ("gb.collocate(bases.Legendre(63), data)", 10**7, 1, "right"),
        (fitted("nested.Network([20], key=jax.random.key(0))"), 30_000, 4, "right"),
        (fitted("nested.DeepGP(2, 50)"), 70_000, 4, "right"),
        ("nested.kernel_pca(kernels.RBF(), x, 3)", 50_000, 4, "refused: Kernel PCA of 50,000"),
    ],
)
def test_the_answer_is_right_or_refused(solve, rows, inputs, outcome):
    job = JOB.format(solve=solve, rows=rows, inputs=inputs)
    if "collocate" in solve:
        job = job.replace(" and np.isfinite(posterior.loo().std).all()", "")
    result = subprocess.run(
        [sys.executable, "-c", job], capture_output=True, text=True, check=False
    )
    assert result.stdout.startswith(outcome), result.stdout + result.stderr[-2000:]
