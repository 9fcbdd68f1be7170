"""Time some cases in one library. `run.py` starts this in a new process, in that library's
environment."""

import dataclasses
import functools
import importlib
import pickle
import resource
import statistics
import sys
import time
import timeit
from pathlib import Path
from types import ModuleType

import numpy as np
from cases import CASES, DEVICE, DTYPE, Case

SECONDS_OF_REPEATS = 1.0
# Thousands of small calls say no more than this many.
MOST_REPEATS = 200


@functools.cache
def best_rates() -> tuple[float, float]:
    """This CPU's flops a second in a matrix product, and its bytes a second in a copy."""
    a = np.ones((1500, 1500), DTYPE)
    product, copy = (min(timeit.repeat(job, number=1, repeat=5)) for job in (lambda: a @ a, a.copy))
    return 2 * len(a) ** 3 / product, a.nbytes / copy


def floor(case: Case) -> float:
    if not (case.flops or case.bytes) or DEVICE != "cpu":
        return 0
    return case.flops / best_rates()[0] + case.bytes / best_rates()[1]


def measure(library: ModuleType, case: Case, data: Path) -> dict:
    set_up = getattr(library, case.job)
    call = set_up(*case.read(data)) if case.source else set_up(case)

    def timed() -> tuple[float, tuple]:
        began = time.perf_counter()
        result = call()
        return time.perf_counter() - began, result

    first, result = timed()
    later = [first if case.job == "held_out" else timed()[0]]
    while sum(later) < SECONDS_OF_REPEATS and len(later) < MOST_REPEATS:
        later.append(timed()[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    # Plain lists load under any version of NumPy.
    result = [np.ravel(part).tolist() for part in result]
    return {"first": first, "later": statistics.median(later), "peak": peak, "result": result}


def measure_fully(library: ModuleType, case: Case, data: Path) -> dict:
    """For gpbasis, with the floor, and in float64 with the other mode too."""
    found = measure(library, case, data)
    if not hasattr(library, "BOTH_MODES"):
        return found
    if case.job in library.BOTH_MODES and np.float64 == DTYPE:
        other = dataclasses.replace(case, under_jit=not case.under_jit)
        found["other mode"] = measure(library, other, data)
    return found | {"floor": floor(case)}


if __name__ == "__main__":
    module, data, output, *indices = sys.argv[1:]
    library = importlib.import_module(f"libraries.{module}")
    results = [measure_fully(library, CASES[int(index)], Path(data)) for index in indices]
    Path(output).write_bytes(pickle.dumps(results))
