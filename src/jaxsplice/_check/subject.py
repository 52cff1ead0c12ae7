"""The call under test, and how its values are compared."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxsplice._core.levels import Levels, map_items_to
from jaxsplice._core.types import is_inexact
from jaxsplice._ops.call import Call


def wide(array: ArrayLike) -> np.ndarray:
    return np.asarray(array).astype(complex if np.iscomplexobj(array) else float)


def largest(array: ArrayLike) -> float:
    values = np.abs(wide(array))
    return float(values[np.isfinite(values)].max(initial=0))


class Subject:
    """One call, with the arguments that the user gave."""

    def __init__(self, call: Call, levels: Sequence[Levels], operands: Sequence[ArrayLike]) -> None:
        self.call, self.levels = call, list(levels)
        self.operands = [np.array(operand) for operand in operands]
        self.names = [argument.name for argument in call.signature.arguments]
        self.random = np.random.default_rng(0)
        floats = filter(is_inexact, call.operands + call.results)
        self.epsilon = max((float(jnp.finfo(like.dtype).eps) for like in floats), default=0.0)

    def __call__(self, *operands: Array) -> list[Array]:
        return self.call.bind(self.levels, operands)

    def reference(self, *operands: Array) -> list[Array]:
        assert self.call.reference is not None
        return map_items_to(
            self.call.reference, self.levels, operands, self.call.result_levels(self.levels)
        )

    def run(self, function: Callable[..., object], *operands: ArrayLike) -> Any:
        """Its results, in NumPy. It gets copies, in case a kernel writes to an argument."""
        return jax.tree.map(np.array, function(*(jnp.array(x, copy=True) for x in operands)))

    def varying(self, index: int, value: np.ndarray) -> list[np.ndarray]:
        return [value if i == index else operand for i, operand in enumerate(self.operands)]

    def like(self, array: np.ndarray) -> np.ndarray:
        """Random values of about 1, with few enough bits that small multiples add exactly."""

        def draw() -> np.ndarray:
            shape = np.shape(array)
            return self.random.choice([-1, 1], shape) * self.random.integers(4, 9, shape) / 8

        return np.asarray(draw() + 1j * draw() if np.iscomplexobj(array) else draw(), array.dtype)

    def label(self, index: int) -> str:
        if named := self.call.signature.named_results:
            return f"the result '{named.fields[index]}'"
        return f"result {index}" if len(self.call.results) > 1 else "the result"

    @cached_property
    def platform(self) -> str:
        """Where the op's own code runs. Elsewhere its reference would be checked in its place."""
        call, on_gpu = self.call, jax.default_backend() == "gpu"
        return (
            "cuda" if on_gpu and call.kernel.target(call.variant, call.statics, "cuda") else "cpu"
        )

    @cached_property
    def results(self) -> list[np.ndarray]:
        return list(self.run(self, *self.operands))

    @cached_property
    def rounding(self) -> list[float]:
        """How far each result moves when the arguments move by a rounding error."""
        nudged = [
            (wide(x) * (1 + 4 * self.epsilon * wide(self.like(x.real)))).astype(x.dtype)
            if is_inexact(x)
            else x
            for x in self.operands
        ]
        try:
            moved = self.run(self, *nudged)
        except Exception:  # The function may insist on, say, an exactly symmetric matrix.
            moved = self.results
        with np.errstate(all="ignore"):
            changes = [largest(wide(a) - wide(b)) for a, b in zip(moved, self.results, strict=True)]
        # A jump, as at a threshold, is not rounding.
        return [
            min(c, self.epsilon**0.5 * (1 + largest(r)))
            for c, r in zip(changes, moved, strict=True)
        ]

    def compare(
        self, what: str, actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]
    ) -> Iterator[str]:
        """Compares two computations of the results, which may round differently."""
        for index, (a, b) in enumerate(zip(actual, expected, strict=True)):
            tolerance: float | np.ndarray = 0
            if is_inexact(b):
                scale = np.abs(np.nan_to_num(wide(b), posinf=0, neginf=0)) + 0.1 * largest(b)
                tolerance = (
                    min(10 * self.epsilon ** (2 / 3), 0.05) * scale + 4 * self.rounding[index]
                )
            if found := difference(a, b, tolerance):
                yield f"{what} in {self.label(index)}: {found}"


def difference(actual: ArrayLike, expected: ArrayLike, tolerance: ArrayLike) -> str | None:
    """Describes the worst difference that is over the tolerance."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    with np.errstate(all="ignore"):
        error = np.abs(wide(actual) - wide(expected))
        agree = (actual == expected) | (np.isnan(wide(actual)) & np.isnan(wide(expected)))
        wrong = ~(agree | (is_inexact(expected) & (error <= tolerance)))
    if not wrong.any():
        return None
    worst = np.unravel_index(
        np.where(wrong, np.nan_to_num(error, nan=np.inf), -1).argmax(), wrong.shape
    )
    where = (
        f" at {[int(i) for i in worst]}, and {wrong.sum()} of {wrong.size} differ" if worst else ""
    )
    return f"{actual[worst]} against {expected[worst]}{where}"


def guarded(what: str, test: Iterator[str]) -> Iterator[str]:
    """A rule that raises has failed its test too."""
    try:
        yield from test
    except Exception as error:
        yield f"{what} failed: {type(error).__name__}: {error}"
