"""Time one case in one library. `run.py` starts this in a new process, in that library's
environment."""

import importlib
import pickle
import resource
import statistics
import sys
import time
import timeit
from pathlib import Path

import numpy as np
from cases import CASES, DEVICE, DTYPE, Case

SECONDS_OF_REPEATS = 1.5


def floor(case: Case) -> float:
    """The seconds that the case's flops and bytes take, at this CPU's best rates."""
    if not (case.flops or case.bytes) or DEVICE != "cpu":
        return 0
    a = np.ones((1500, 1500), DTYPE)
    product, copy = (min(timeit.repeat(job, number=1, repeat=5)) for job in (lambda: a @ a, a.copy))
    return case.flops * product / (2 * len(a) ** 3) + case.bytes * copy / a.nbytes


def measure(module: str, index: int, data: Path) -> dict:
    case = CASES[index]
    set_up = getattr(importlib.import_module(f"libraries.{module}"), case.job)
    call = set_up(*case.read(data)) if case.source else set_up(case)

    def timed() -> tuple[float, tuple]:
        began = time.perf_counter()
        result = call()
        return time.perf_counter() - began, result

    first, result = timed()
    later = [first if case.job == "held_out" else timed()[0]]
    while sum(later) < SECONDS_OF_REPEATS:
        later.append(timed()[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    # Plain lists load under any version of NumPy.
    result = [np.ravel(part).tolist() for part in result]
    return {
        "first": first,
        "later": statistics.median(later),
        "floor": floor(case) if module == "with_gpbasis" else 0,
        "peak": peak,
        "result": result,
    }


if __name__ == "__main__":
    module, index, data, output = sys.argv[1:]
    Path(output).write_bytes(pickle.dumps(measure(module, int(index), Path(data))))
