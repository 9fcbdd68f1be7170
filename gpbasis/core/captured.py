"""What a user's function reads from outside its arguments, which compiled code would freeze."""

import collections
import contextlib
import dataclasses
import dis
import functools
import hashlib
from collections.abc import Hashable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

_VALUES = (type(None), bool, int, float, complex, str, np.generic)
_CONTAINERS = (list, dict, np.ndarray)
_LONGEST = 1000
_LIBRARIES = ("equinox", "gpbasis", "jax", "numpy", "numpyro", "scipy")


def captured_state(obj: Any) -> Hashable:
    """A key that changes with the numbers, arrays and functions that `obj` refers to."""
    seen = {id(obj)}

    def state(part: Any) -> Hashable:
        if isinstance(part, _VALUES):
            return repr(part)
        if isinstance(part, np.ndarray):
            return part.shape, hashlib.sha1(part.tobytes()).digest()
        is_new = id(part) not in seen
        seen.add(id(part))
        return Identity(part), tuple(map(state, _references(part))) if is_new else ()

    return tuple(map(state, _references(obj)))


class Identity:
    """Keeps its object alive, so that no other can take its `id`."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.obj is other.obj

    def __hash__(self) -> int:
        return id(self.obj)


def _references(obj: Any) -> list[Any]:
    if isinstance(obj, tuple | list | dict) and len(obj) <= _LONGEST:
        return list(obj.values() if isinstance(obj, dict) else obj)
    if isinstance(obj, functools.partial):
        return [obj.func, *obj.args, *obj.keywords.values()]
    if isinstance(obj, MethodType):
        return [obj.__func__, obj.__self__]
    if dataclasses.is_dataclass(obj) and not isinstance(obj, type):
        fields = [getattr(obj, field.name, None) for field in dataclasses.fields(obj)]
        methods = (m.__code__ for m in vars(type(obj)).values() if isinstance(m, FunctionType))
        return (
            [] if any(_writes(code) for code in methods if code.co_name != "__init__") else fields
        )
    if not isinstance(obj, FunctionType) or str(obj.__module__).split(".")[0] in _LIBRARIES:
        return []
    scope = collections.ChainMap({}, obj.__globals__)
    for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
        # A cell is empty until the enclosing function binds its name.
        with contextlib.suppress(ValueError):
            scope[name] = cell.cell_contents
    read = [scope.get(name) for name in _names_read(obj.__code__)]
    return [v for v in read if not (_writes(obj.__code__) and isinstance(v, _CONTAINERS))]


@functools.lru_cache(maxsize=1024)
def _writes(code: CodeType) -> bool:
    """Whether the code may change an object, such as a log or a cache, as it runs."""
    return any(
        step.opname in ("STORE_SUBSCR", "STORE_ATTR") or step.argval in ("append", "extend")
        for step in _instructions(code)
    )


@functools.lru_cache(maxsize=1024)
def _names_read(code: CodeType) -> list[str]:
    """Outer names that the code reads. One that it also writes, like a counter, is its own."""
    steps = list(_instructions(code))
    read, written = (
        {s.argval for s in steps if s.opname in (f"{verb}_GLOBAL", f"{verb}_DEREF")}
        for verb in ("LOAD", "STORE")
    )
    return sorted(read - written - set(code.co_cellvars))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
