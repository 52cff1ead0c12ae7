"""Column-major arrays whose symbolic sizes may turn out to be zero.

XLA aborts if it is asked for two layouts of an empty array. So such a call asks for none: each of
its arrays is folded, keeping its shape while its elements move to where the kernel looks for them.
"""

import dataclasses
import json
from collections.abc import Iterable, Sequence

import jax
import numpy as np
from jax import Array

from jaxsplice._core.types import Shape
from jaxsplice._jax.mlir import AxisOrder, padded
from jaxsplice._lowering import stored
from jaxsplice._lowering.custom_call import CustomCall


def is_needed(orders: Sequence[AxisOrder], shapes: Iterable[Shape]) -> bool:
    pairs = zip(orders, shapes, strict=False)
    return any(_may_be_zero(size) for order, shape in pairs if order for size in shape)


def _may_be_zero(size: int) -> bool:
    try:
        return not isinstance(size, int) and not size >= 1
    except jax.errors.InconclusiveDimensionOperation:
        return True


def call(usual: CustomCall) -> CustomCall:
    """The call on folded arrays. It records their orders, which `js.relink` checks."""
    orders = json.dumps([usual.operand_orders, usual.result_orders])
    attributes = (*usual.attributes, (stored.FOLDED, orders))
    return dataclasses.replace(usual, attributes=attributes, operand_orders=(), result_orders=())


def fold(orders: Sequence[AxisOrder], arrays: Sequence[Array]) -> list[Array]:
    pairs = zip(padded(orders, len(arrays)), arrays, strict=True)
    return [jax.lax.reshape(x, x.shape, order[::-1]) if order else x for order, x in pairs]


def unfold(orders: Sequence[AxisOrder], arrays: Sequence[Array]) -> list[Array]:
    def one(major_first: Sequence[int], array: Array) -> Array:
        in_memory = jax.lax.reshape(array, [array.shape[axis] for axis in major_first])
        return in_memory.transpose(*np.argsort(major_first))

    return [one(order[::-1], x) if order else x for order, x in zip(orders, arrays, strict=True)]
