"""Lets a tap wait for sharded arrays without gathering them.

Each device marks its own shard as computed, and the tap waits for the marks. Its `through` arrays
then wait, shard by shard, for a mark that the tap gives back.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from jaxsplice._jax import lower_with_sharding_in_types, stablehlo
from jaxsplice._kernels import handlers
from jaxsplice._ops import partition
from jaxsplice._ops.custom_call import CustomCall

Emit = Callable[[Any, Sequence[Any], Mapping[int, int]], list[Any]]  # (ctx, values, aliases)


def lower(ctx: Any, values: Sequence[Any], title: str, sent: int, emit: Emit) -> list[Any]:
    """The first `sent` operands go to the host. The last ones are also the results."""
    count = len(ctx.avals_out)

    def fence(mark: Any, value: Any, aval: Any, gives_value: bool) -> Any:
        small = _mark_type(aval.ndim)
        result = aval if gives_value else small
        inner = ctx.replace(avals_in=[small, aval], avals_out=[result])
        call = CustomCall(f"wait({title})", handlers.FENCE, aliases=((int(gives_value), 0),))
        operands = [_reshaped(mark, aval.ndim), value]
        (found,) = partition.lower(inner, operands, call, aval.shape)
        return lower_with_sharding_in_types(ctx, found, aval) if gives_value else found

    waited = list(zip(values, ctx.avals_in, strict=True))[sent:]
    mark = mlir.ir_constant(np.zeros(1, np.uint8))
    for value, aval in waited:
        mark = _reshaped(fence(mark, value, aval, False), 0)
    inner = ctx.replace(avals_in=[*ctx.avals_in[:sent], _mark_type(0)], avals_out=[_mark_type(0)])
    (mark,) = emit(inner, [*values[:sent], mark], {sent: 0})
    ctx.set_tokens_out(inner.tokens_out)
    return [fence(mark, value, aval, True) for value, aval in waited[len(waited) - count :]]


def _mark_type(rank: int) -> Any:
    """An empty report, as a fence takes, shared along `rank` axes."""
    return jax.core.ShapedArray((1,) * (rank + 1), np.uint8)


def _reshaped(mark: Any, rank: int) -> Any:
    like = mlir.ir.RankedTensorType.get(_mark_type(rank).shape, mark.type.element_type)
    return stablehlo.reshape(like, mark)
