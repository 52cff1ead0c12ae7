"""The types of one item's arrays: a shape and a dtype, with no batch axes and no sharding."""

from collections.abc import Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

ArrayType = jax.ShapeDtypeStruct

Shape = tuple[int, ...]
"""Under jax.export a size may be symbolic. It then acts as an int, but is not one."""


class Shaped(Protocol):
    """An array, or the type of one."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...


def is_inexact(value: Shaped) -> bool:
    """Whether values of this type have tangents."""
    return bool(jnp.issubdtype(value.dtype, jnp.inexact))


def type_of(value: Array, batch_axes: int = 0) -> ArrayType:
    aval = jax.typeof(value)
    return ArrayType(aval.shape[batch_axes:], aval.dtype)


def zeros(like: Shaped) -> Array:
    return jnp.zeros(like.shape, like.dtype)


def filled(values: Sequence[Array | None], types: Sequence[Shaped]) -> list[Array]:
    """`values`, with zeros in place of None."""
    return [zeros(like) if v is None else v for v, like in zip(values, types, strict=True)]
