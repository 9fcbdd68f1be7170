"""The jobs that are timed, and their data. Every library's environment imports this file."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

# A kernel is a sum of products of ARD kernels. The first factor of a term carries its amplitude.
MATERN = (("Matern52",),)
RBF = (("RBF",),)
SUM_OF_PRODUCTS = (("RBF", "Matern52"), ("RBF", "Matern32"))


@dataclass(frozen=True)
class Case:
    """`job` names the function, in each file of `libraries/`, that sets this case up."""

    job: str
    label: str
    # The ratio to reach. Without one, the peers are not run.
    target: float | None
    n: int = 0
    d: int = 8
    terms: tuple[tuple[str, ...], ...] = MATERN
    queries: int = 0
    # The number of terms of a basis, or of pseudo-inputs.
    size: int = 0
    # A UCI set to read, in place of synthetic data.
    source: str | None = None
    # The ratio to reach on the first call of a process, if there is one.
    first_call_target: float | None = None

    amplitude = 1.2
    noise = 0.15

    def lengthscale(self, term: int, factor: int) -> np.ndarray:
        return np.linspace(0.3, 0.5, self.d) * np.sqrt(self.d) * (1 + term + factor / 2)

    @cached_property
    def xy(self) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng(self.n + self.d)
        x = random.uniform(size=(self.n, self.d))
        return x, np.sin(4 * x.sum(axis=1) / np.sqrt(self.d)) + 0.1 * random.normal(size=self.n)

    @cached_property
    def curve(self) -> tuple[np.ndarray, np.ndarray]:
        """One input, sorted as SciPy's splines need it."""
        x, y = self.xy
        order = np.argsort(x[:, 0])
        return x[order, 0], y[order]

    @cached_property
    def with_gradients(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        x, y = self.xy
        slope = 4 / np.sqrt(self.d) * np.cos(4 * x.sum(axis=1) / np.sqrt(self.d))
        return x, y, slope[:, None] + 0.1 * np.random.default_rng(2).normal(size=x.shape)

    @cached_property
    def inducing(self) -> np.ndarray:
        return np.random.default_rng(3).uniform(size=(self.size, self.d))

    @cached_property
    def query_points(self) -> np.ndarray:
        return np.random.default_rng(1).uniform(size=(self.queries, self.d))

    def read(self, folder: Path) -> tuple[np.ndarray, np.ndarray]:
        """The training rows of split 0."""
        table = np.loadtxt(folder / f"uci_{self.source}.csv", delimiter=",", skiprows=1)
        table = np.delete(table, np.load(folder / "uci_test_indices.npz")[self.source][0], axis=0)
        return table[:, :-1], table[:, -1]


def standardised(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """What peers need in order to fit, and the term that returns their evidence to y's units."""
    return (x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std(), -len(y) * np.log(y.std())


def _evidence(n: int, d: int, target: float | None, terms: tuple = MATERN) -> Case:
    kernel = ", sum of products" if terms is SUM_OF_PRODUCTS else ""
    return Case("evidence", f"Evidence + gradient, n = {n:,}, d = {d}{kernel}", target, n, d, terms)


def _predict(n: int, d: int, terms: tuple = MATERN) -> Case:
    kernel = ", sum of products" if terms is SUM_OF_PRODUCTS else ""
    label = f"Predict 10⁵ points, n = {n:,}, d = {d}{kernel}"
    return Case("predict", label, 2, n, d, terms, queries=100_000)


CASES = [
    _evidence(200, 8, 2),
    _evidence(173, 1, 2),
    _evidence(211, 30, 2),
    _evidence(2000, 8, 3),
    _evidence(2111, 1, 3),
    _evidence(1873, 30, 3),
    _evidence(1951, 8, 3, SUM_OF_PRODUCTS),
    _evidence(4000, 8, 3),
    _evidence(8000, 8, None),
    Case("fit", "Whole fit, concrete (927 × 8)", 4, source="concrete", first_call_target=1.5),
    Case("fit", "Whole fit, yacht (277 × 6)", 2, source="yacht"),
    _predict(200, 8),
    _predict(1013, 1),
    _predict(1000, 8),
    _predict(777, 30),
    _predict(777, 8, SUM_OF_PRODUCTS),
    _predict(2000, 8),
    Case("gradients", "Values + gradients, RBF, n = 500, d = 3", 4, 500, 3, RBF),
    Case("gradients", "Values + gradients, RBF, n = 200, d = 10", 4, 200, 10, RBF),
    Case("gradients", "Values + gradients, Matérn-5/2, n = 500, d = 3", None, 500, 3),
    Case("gradients", "Values + gradients, Matérn-5/2, n = 200, d = 10", None, 200, 10),
    *(
        Case(name.lower(), f"{name} evidence + gradient, n = {n:,}, m = {m}", target, n, size=m)
        for name in ("FITC", "VFE")
        for n, m, target in [(500, 20, 2), (10_000, 200, 4), (40_000, 500, 4)]
    ),
    Case("fitc", "FITC evidence + gradient, n = 10⁵, m = 500", None, 10**5, size=500),
    Case("fitc", "FITC evidence + gradient, n = 10⁶, m = 500", None, 10**6, size=500),
    Case("series_fit", "Legendre least squares, n = 10⁶, 64 terms", 8, 10**6, 1, size=64),
    Case("series_fit", "Legendre least squares, n = 50, 6 terms", 2, 50, 1, size=6),
    Case("spline_fit", "Spline least squares, n = 10⁶, 1,003 terms", 2, 10**6, 1, size=1003),
    Case("spline_fit", "Spline least squares, n = 50, 7 terms", 2, 50, 1, size=7),
    Case("series_mean", "Legendre series at 10⁶ points, 64 terms", 2, 10**6, 1, size=64),
    Case("spline_mean", "Spline at 10⁶ sorted points, 1,003 terms", 2, 10**6, 1, size=1003),
    Case("spline_mean", "Spline at 10⁶ unsorted points", 2, 10**6, 1, size=1003, queries=10**6),
]
