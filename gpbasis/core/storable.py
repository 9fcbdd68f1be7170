"""The classes, beside components and solutions, that a saved file may name."""

from typing import TypeVar

C = TypeVar("C", bound=type)

STORABLE: list[type] = []


def storable(cls: C) -> C:
    STORABLE.append(cls)
    return cls
