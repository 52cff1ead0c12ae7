"""Picking some of a function's operands or results, and putting them back."""

import itertools
from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")

Mask = tuple[bool, ...]
"""For each operand or result, whether it is one of those meant."""


def only(mask: Sequence[bool], values: Iterable[T]) -> tuple[T, ...]:
    """The values that are in `mask`."""
    return tuple([value for value, chosen in zip(values, mask, strict=True) if chosen])


def replaced(values: Iterable[T], mask: Sequence[bool], new: Iterable[U]) -> list[T | U]:
    """`values`, with those in `mask` taken in turn from `new`."""
    supply = iter(new)
    return [next(supply) if chosen else value for value, chosen in zip(values, mask, strict=True)]


def scattered(mask: Sequence[bool], values: Iterable[T]) -> list[T | None]:
    """Undoes `only`, with None for what it left out."""
    return replaced([None] * len(mask), mask, values)


def inverted(mask: Sequence[bool]) -> Mask:
    return tuple(not chosen for chosen in mask)


def present(values: Iterable[object]) -> Mask:
    """Which values are not None."""
    return tuple(value is not None for value in values)


def without_gaps(values: Iterable[T | None]) -> list[T]:
    return [value for value in values if value is not None]


def parts(values: Iterable[T], *lengths: int) -> list[tuple[T, ...]]:
    """Consecutive parts of these lengths, and then the rest."""
    supply = iter(values)
    return [*(tuple(itertools.islice(supply, length)) for length in lengths), tuple(supply)]
