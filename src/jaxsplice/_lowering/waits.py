"""Lets a tap wait for sharded arrays without gathering them.

Each device marks its own shard as computed, and the tap waits for the marks. Its `through` arrays
then wait, shard by shard, for a mark that the tap gives back.
"""

from collections.abc import Sequence

import numpy as np
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from jaxsplice._jax import mlir
from jaxsplice._kernels import handlers
from jaxsplice._lowering import per_shard, without_shardy
from jaxsplice._lowering.custom_call import CustomCall

Typed = tuple[ir.Value, ShapedArray]


def mark_type(rank: int = 0) -> ShapedArray:
    """A mark is an empty report, as a fence takes. This one is shared along `rank` axes."""
    return ShapedArray((1,) * (rank + 1), np.uint8)


def mark_after(context: mlir.Context, title: str, arrays: Sequence[Typed]) -> ir.Value:
    """A mark that is ready once every shard of these arrays is."""
    without_shardy.refuse_aborts(context, title, ordered=True)
    mark = mlir.constant(np.zeros(1, np.uint8))
    for value, aval in arrays:
        mark = _reshaped(_fence(context, title, mark, value, aval, gives_array=False), 0)
    return mark


def after_mark(
    context: mlir.Context, title: str, mark: ir.Value, arrays: Sequence[Typed]
) -> list[ir.Value]:
    """The same arrays, but none of their shards is ready before `mark` is."""
    return [
        context.sharded_as(_fence(context, title, mark, value, aval, gives_array=True), aval)
        for value, aval in arrays
    ]


def _fence(
    context: mlir.Context,
    title: str,
    mark: ir.Value,
    value: ir.Value,
    aval: ShapedArray,
    gives_array: bool,
) -> ir.Value:
    """Waits for both the mark and the array on each device, and gives one of them back."""
    types = mark_type(aval.ndim), aval
    step = context.with_types(types, [types[gives_array]])
    call = CustomCall(f"wait({title})", handlers.FENCE, aliases=((int(gives_array), 0),))
    (found,) = per_shard.lower(step, [_reshaped(mark, aval.ndim), value], call, aval.shape)
    return found


def _reshaped(mark: ir.Value, rank: int) -> ir.Value:
    return stablehlo.reshape(mlir.tensor_type(mark_type(rank).shape, np.uint8), mark)
