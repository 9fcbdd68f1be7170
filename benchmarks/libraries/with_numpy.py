import numpy as np
from cases import Case
from numpy.polynomial import legendre

from libraries import Call


def series_fit(case: Case) -> Call:
    x, y = case.curve
    t = 2 * x - 1
    return lambda: (legendre.legfit(t, y, case.size - 1),)


def series_mean(case: Case) -> Call:
    (coef,), t = series_fit(case)(), 2 * case.curve[0] - 1
    return lambda: (legendre.legval(t, coef),)


def projection(case: Case) -> Call:
    def call() -> tuple:
        nodes, weights = np.polynomial.legendre.leggauss(case.n)
        terms = np.polynomial.legendre.legvander(nodes, case.size - 1)
        return ((weights * np.exp(nodes)) @ terms * (np.arange(case.size) + 0.5),)

    return call
