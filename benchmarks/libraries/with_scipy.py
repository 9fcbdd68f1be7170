import numpy as np
from cases import Case
from scipy.interpolate import BSpline, make_lsq_spline

from libraries import Call


def _spline(case: Case) -> BSpline:
    knots = np.pad(np.linspace(0, 1, case.size - 2), 3, mode="edge")
    # The normal equations are the faster of SciPy's two methods.
    return make_lsq_spline(*case.curve, knots, method="norm-eq")


def spline_fit(case: Case) -> Call:
    _spline(case)
    return lambda: (_spline(case).c,)


def spline_mean(case: Case) -> Call:
    spline, queries = _spline(case), case.query_points[:, 0] if case.queries else case.curve[0]
    return lambda: (spline(queries),)
