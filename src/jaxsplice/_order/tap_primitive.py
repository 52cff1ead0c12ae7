"""The primitive behind `js.tap`, and its rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.experimental import multihost_utils
from jax.extend.core import Effect, Primitive
from jax.extend.mlir import ir

from jaxsplice import _runtime
from jaxsplice._core.masks import parts
from jaxsplice._errors import Error, SignatureError
from jaxsplice._jax import dispatch, effects, mlir, rehearsals, rules
from jaxsplice._kernels import cuda, python
from jaxsplice._kernels.kernel import Access, Target
from jaxsplice._kernels.views import Describer
from jaxsplice._lowering import waits
from jaxsplice._lowering.custom_call import CustomCall
from jaxsplice._lowering.emit import emit, not_exportable
from jaxsplice._order import queue

T = TypeVar("T")

_tap_p = Primitive("jaxsplice_tap")
_tap_p.multiple_results = True


class _Operands(NamedTuple, Generic[T]):
    values: tuple[T, ...]  # These go to the host.
    after: tuple[T, ...]  # These are only waited for.
    through: tuple[T, ...]  # These are waited for, and are the results.


@dataclass(frozen=True, eq=False, repr=False)
class Tap:
    """One use of `js.tap`."""

    title: str
    key: str
    function: Callable[..., object]  # Takes the values as a flat list of NumPy arrays.
    value_count: int
    after_count: int
    writes: bool = True  # False for a check of our own, which may run more often than it is called.

    def __call__(self, *values: np.ndarray) -> None:
        """Fires. Being callable also makes JAX's caches hold a tap weakly."""
        self.function(*values)

    def __repr__(self) -> str:
        return self.title

    @property
    def effects(self) -> frozenset[Effect]:
        return effects.of_call(self.title, writes=self.writes)

    def split_operands(self, operands: Sequence[T]) -> _Operands[T]:
        return _Operands(*parts(operands, self.value_count, self.after_count))

    def bind(
        self, values: Sequence[Array], after: Sequence[Array], through: Sequence[Array]
    ) -> list[Array]:
        return list(_tap_p.bind(*values, *after, *through, tap=self))


@_tap_p.def_impl
def _fire(*operands: Array, tap: Tap) -> Sequence[Array]:
    values, _, through = tap.split_operands(operands)
    if dispatch.rerun.active:  # It has fired, and jax_debug_nans is only looking for a NaN's cause.
        return through
    rehearsals.check_linen_trial(tap.effects)
    queue.finish()
    jax.block_until_ready(operands)
    tap(*map(_on_host, values))
    return through


def _on_host(array: Array) -> np.ndarray:
    """A copy. An array that other processes hold parts of is gathered, as it is under jit."""
    if getattr(array, "is_fully_addressable", True):
        return np.array(array)
    return np.array(multihost_utils.process_allgather(array, tiled=True))


@_tap_p.def_effectful_abstract_eval
def _abstract_eval(
    *operands: ShapedArray, tap: Tap
) -> tuple[Sequence[ShapedArray], frozenset[Effect]]:
    for each in operands:
        if getattr(each, "is_high", False):  # As an unreduced array is, from JAX 0.12.
            raise SignatureError(
                f"{tap.title}: JAX cannot pass a value of type {each} to the host. If it is"
                " unreduced, sum it first: with jax.reshard, or inside shard_map with jax.lax.psum"
            )
    return tap.split_operands(operands).through, tap.effects


def _batch(
    axis: rules.MappedAxis, operands: Sequence[Array], dims: rules.Dims, *, tap: Tap
) -> tuple[list[Array], rules.Dims]:
    (values, after, through), own = tap.split_operands(operands), tap.split_operands(dims)
    stacked = [
        value if dim is None else jax.numpy.moveaxis(value, dim, 0)
        for value, dim in zip(values, own.values, strict=True)
    ]
    return tap.bind(stacked, after, through), own.through


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array | None], *, tap: Tap
) -> tuple[list[Array], Sequence[Array | None]]:
    return tap.bind(*tap.split_operands(primals)), tap.split_operands(tangents).through


def _transpose(
    cotangents: Sequence[Array | None],
    operands: Sequence[Array | None],
    types: Sequence[ShapedArray],
    *,
    tap: Tap,
) -> list[Array | None]:
    values, after, through = tap.split_operands(operands)
    passed = [c if x is None else None for c, x in zip(cotangents, through, strict=True)]
    return [*(None for _ in values + after), *passed]


def _target(tap: Tap, types: Sequence[ShapedArray]) -> Target:
    """The tap as a host kernel whose one item is the whole of each value."""
    arguments = [_runtime.ArraySpec(core_rank=t.ndim, itemsize=t.dtype.itemsize) for t in types]
    return python.register(
        tap.key,
        repr([(each.ndim, each.dtype.name) for each in types]),
        tap.function,
        _runtime.Layout(arguments=arguments, results=[], access=Access.NONE),
        dtypes=[each.dtype for each in types],
        fortran=[False for _ in types],
        statics={},
        checker=Describer(),
        options=python.HostOptions(copy=True),  # The function may keep its arguments.
    )


def _lower(context: mlir.Context, operands: Sequence[ir.Value], *, tap: Tap) -> list[ir.Value]:
    if context.platform not in ("cpu", "cuda"):
        raise Error(f"{tap.title}: taps run only on the CPU and on CUDA. Use jax.debug.callback")
    if context.for_export:
        raise not_exportable(tap.title)
    values, after, through = tap.split_operands(list(zip(operands, context.operands, strict=True)))
    target = _target(tap, [aval for _, aval in values])
    if context.platform == "cuda":
        target = cuda.in_gpu_program(target)

    def call(read: Sequence[waits.Typed], passed: Sequence[waits.Typed]) -> list[ir.Value]:
        # A read-only operand orders the tap after it; aliasing it to a result makes its users wait.
        aliases = {len(read) + index: index for index in range(len(passed))}
        given = [*read, *passed]
        step = context.with_types([aval for _, aval in given], [aval for _, aval in passed])
        ordered = CustomCall.of(tap.title, target, aliases=aliases, ordered=True)
        return emit(step, [value for value, _ in given], target, ordered)

    if context.automatic_devices == 1 or not (after or through):
        return call(values + after, through)
    (mark,) = call(
        values, [(waits.mark_after(context, tap.title, after + through), waits.mark_type())]
    )
    return waits.after_mark(context, tap.title, mark, through)


rules.define_batching(_tap_p, _batch)
rules.define_jvp(_tap_p, _jvp)
rules.define_transpose(_tap_p, _transpose)
mlir.define_lowering(_tap_p, _lower, platforms=("cpu", "cuda"))
