"""Tells whether weakly typed integers fit a type, since converting them would wrap in silence."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplice._jax import traces
from jaxsplice._signature import Signature

_EVERY = range(-(2**63), 2**64)


@functools.cache
def integers_of(dtype: np.dtype) -> range | None:
    """The integers that a type holds, or comes near without overflow. None is for `bool`."""
    if dtype.kind in "iu":
        return range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
    if dtype.kind == "b":
        return None
    most = int(jnp.finfo(dtype).max)
    return range(-most, most + 1)


def common_integers(signature: Signature, index: int) -> range:
    """The integers that fit an argument in every variant."""
    argument = signature.arguments[index]
    found = [integers_of(signature.dtype(argument, v).value) for v in signature.variants()]
    return overlap(*filter(None, found))


def overlap(*ranges: range) -> range:
    every = [_EVERY, *ranges]
    return range(max(each.start for each in every), min(each.stop for each in every))


def is_narrow(allowed: range) -> bool:
    """Whether some weak integer may lie outside."""
    return allowed.start > -(2**63) or allowed.stop < 2**63


def weak_integer_outside(value: object, allowed: range | None) -> int | None:
    """A value outside `allowed`, if `value` is a concrete, weakly typed integer and has one."""
    value = traces.all_lanes(value)
    if allowed is None or isinstance(value, jax.core.Tracer):
        return None
    if isinstance(value, int):
        return None if int(value) in allowed else int(value)
    if not (isinstance(value, Array | np.ndarray) and getattr(value, "weak_type", False)):
        return None
    own = integers_of(value.dtype) if value.dtype.kind in "iu" else None
    if own is None or overlap(own, allowed) == own or value.size == 0:
        return None
    parts = (
        [each.data for each in value.addressable_shards] if isinstance(value, Array) else [value]
    )
    ends = (int(end(np.asarray(part))) for part in parts for end in (np.min, np.max))
    return next((end for end in ends if end not in allowed), None)
