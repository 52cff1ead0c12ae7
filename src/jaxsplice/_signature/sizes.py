"""Size expressions, such as `n // 2 + 1`."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

Operations = Mapping[str, Callable[[int, int], int]]
"""How each operation of a formula is computed. Symbolic sizes need their own `min` and `max`."""

OPERATIONS: Operations = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "min": min,
    "max": max,
}


@dataclass(frozen=True)
class Formula:
    """One operation on two sizes: `n + 1` is `Formula("+", "n", 1)`."""

    operation: str  # A key of OPERATIONS.
    left: "Size"
    right: "Size"


Size = int | str | Formula
"""A fixed size, a named size, or a formula."""


def names_in(size: Size) -> Iterator[str]:
    if isinstance(size, str):
        yield size
    elif isinstance(size, Formula):
        yield from names_in(size.left)
        yield from names_in(size.right)


def evaluate(size: Size, known: Mapping[str, int], operations: Operations = OPERATIONS) -> int:
    """The size's value. Known sizes may be symbolic, given `operations` that accept them."""
    if isinstance(size, Formula):
        left, right = (evaluate(side, known, operations) for side in (size.left, size.right))
        return operations[size.operation](left, right)
    return known[size] if isinstance(size, str) else size
