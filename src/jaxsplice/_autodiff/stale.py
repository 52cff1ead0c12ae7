"""Warns when a derivative reads an object that has been written to since the forward pass.

A read with a transpose rule has no `fwd` to save what it saw. Reverse mode reads again in the
backward pass, and `jax.linearize` with each tangent, from the object as it is by then.
"""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jax import Array
from jax.extend.core import Effect

from jaxsplice._core.definition import Definition
from jaxsplice._core.function import Function
from jaxsplice._core.levels import Levels
from jaxsplice._core.sums import Cotangents
from jaxsplice._core.types import ArrayType, filled
from jaxsplice._kernels.kernel import Access, unique_key
from jaxsplice._kernels.python import prepare_for_host_calls
from jaxsplice._kernels.writes import WriteCount
from jaxsplice._ops.arguments import prepare
from jaxsplice._ops.call import Call
from jaxsplice._ops.eager import compile_calls
from jaxsplice._ops.pull_back import pull_back
from jaxsplice._order.tap_primitive import Tap
from jaxsplice._signature import Statics

_COUNT = ArrayType((), np.uint32)


def rereads(call: Call) -> bool:
    """Whether this is a read whose derivative may be the same read, transposed."""
    if call.kernel.access is not Access.READ:
        return False
    return bool(call.definition.transposes.get()) and call.definition.vjp.get() is None


def watched(
    call: Call, levels: Sequence[Levels], operands: Sequence[Array], index: int, tangent: Array
) -> Array:
    """The tangent of operand `index`, which now warns if it is used after a later write."""
    (handle,), (shared,) = call.split_operands(operands).handle, call.split_operands(levels).handle
    watch = _Watch(call, call.operands[index])
    (found,) = watch.bind([shared, shared, levels[index]], [_writes(call, handle), handle, tangent])
    return found


@functools.cache
def _counter() -> Definition:
    definition = Definition(WriteCount())
    compile_calls(definition)
    return definition


def _writes(call: Call, handle: Array) -> Array:
    counter, levels, operands = prepare(_counter(), Statics({}), call.receiver, [handle])
    (count,) = counter.bind(levels, operands)
    return count


@functools.cache
def _comparison(title: str) -> Tap:
    def compare(then: np.ndarray, now: np.ndarray) -> None:
        if then != now:
            warnings.warn(
                f"{title}: its object was written to between the forward pass and the derivative,"
                " which reads it again and so may be wrong. Use one object for each state that is"
                f" read, or give {title} a defvjp whose fwd saves what bwd needs",
                RuntimeWarning,
                stacklevel=1,
            )

    prepare_for_host_calls()
    return Tap(title, unique_key(title), compare, value_count=2, after_count=0, writes=False)


@dataclass(frozen=True, repr=False)
class _Watch(Function):
    """Takes a count of writes, a handle and a tangent, which it gives. Its transpose is itself."""

    call: Call
    tangent: ArrayType

    @property
    def title(self) -> str:
        return self.call.title

    @property
    def operands(self) -> tuple[ArrayType, ...]:
        return _COUNT, *self.call.split_operands(self.call.operands).handle, self.tangent

    @property
    def results(self) -> tuple[ArrayType, ...]:
        return (self.tangent,)

    @property
    def effects(self) -> frozenset[Effect]:
        return self.call.effects

    @property
    def x64(self) -> bool:
        return self.call.x64

    def __repr__(self) -> str:
        return f"watch({self.title})"

    def one_item(self, *operands: Array) -> Sequence[Array]:
        then, handle, tangent = operands
        return _comparison(self.title).bind([then, _writes(self.call, handle)], [], [tangent])

    def linear_groups(self) -> Sequence[tuple[int, ...]]:
        return [(2,)]

    def transpose(
        self,
        levels: Sequence[Levels],
        operands: Sequence[Array | None],
        cotangents: Sequence[Array | None],
    ) -> Cotangents:
        def one_item(operands: list[Array | None], cotangents: Cotangents) -> list[Array]:
            then, handle, _ = operands
            return self(*filled([then, handle, *cotangents], self.operands))

        return pull_back(self, one_item, levels, operands, cotangents, chunk=False)
