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
_LIBRARIES = ("equinox", "gpbasis", "jax", "numpy", "numpyro", "scipy")


def captured_state(obj: Any, seen: frozenset[int] = frozenset()) -> tuple[Hashable, ...]:
    """A key that changes with the numbers, arrays and functions that `obj` refers to."""
    parts = () if id(obj) in seen else _references(obj)
    return tuple(_state(part, seen | {id(obj)}) for part in parts)


def _state(obj: Any, seen: frozenset[int]) -> Hashable:
    if isinstance(obj, _VALUES):
        return repr(obj)
    if isinstance(obj, np.ndarray):
        return obj.shape, hashlib.sha1(obj.tobytes()).digest()
    return Identity(obj), captured_state(obj, seen)


class Identity:
    """Keeps its object alive, so that no other can take its `id`."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.obj is other.obj

    def __hash__(self) -> int:
        return id(self.obj)


def _references(obj: Any) -> list[Any]:
    if isinstance(obj, tuple):
        return list(obj)
    if isinstance(obj, functools.partial):
        return [obj.func, *obj.args, *obj.keywords.values()]
    if isinstance(obj, MethodType):
        return [obj.__func__, obj.__self__]
    if dataclasses.is_dataclass(obj) and not isinstance(obj, type):
        return [getattr(obj, field.name, None) for field in dataclasses.fields(obj)]
    if not isinstance(obj, FunctionType) or str(obj.__module__).split(".")[0] in _LIBRARIES:
        return []
    scope = collections.ChainMap({}, obj.__globals__)
    for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
        # A cell is empty until the enclosing function binds its name.
        with contextlib.suppress(ValueError):
            scope[name] = cell.cell_contents
    return [scope.get(name) for name in _names_read(obj.__code__)]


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
