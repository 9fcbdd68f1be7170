"""Refusing at once what cannot fit in memory."""

import functools
import gc
import math
import os
from pathlib import Path

import jax

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache
def capacity() -> float:
    """The bytes that the default device has in all."""
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics.get("bytes_limit", math.inf)
    if os.name != "posix":
        return math.inf
    import resource

    limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    limits += [str(resource.getrlimit(k)[0]) for k in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def require_memory(size: float, request: str, alternative: str) -> None:
    if size > capacity():
        raise MemoryError(
            f"{request} needs {size / 1e9:,.1f} GB, and there are {capacity() / 1e9:,.1f} GB. "
            f"{alternative}"
        )


def shed_compiled_code() -> None:
    """Drop JAX's compiled programs before they exhaust the process's memory mappings.

    On Linux each program holds hundreds of mappings, and running out crashes the compiler. Fits of
    about a hundred different shapes are enough, as in a loop whose data grow.
    """
    limit = Path("/proc/sys/vm/max_map_count")
    if (
        limit.exists()
        and Path("/proc/self/maps").read_bytes().count(b"\n") > int(limit.read_text()) / 2
    ):
        jax.clear_caches()
        gc.collect()
