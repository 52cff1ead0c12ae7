"""Ragged bags of ids."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jaxsplice as js
from jaxsplice.embedding._types import HostOrDeviceArray, IdsLike

_MOST = 2**31 - 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Bags:
    """Bags of different lengths, as a pytree: bag `b` is `ids[offsets[b]:offsets[b + 1]]`.

    Both have one axis, and `offsets` has one more entry than there are bags. Ids that are in no bag
    are padding, so `ids` can have the same length in every batch.

    Example:
        >>> table = js.embedding.Table(1)
        >>> table.insert([1, 2, 3], [[1.0], [2.0], [3.0]])
        >>> bags = js.embedding.Bags([1, 2, 3, 0, 0], offsets=[0, 2, 2, 3])
        >>> table.lookup(bags, pool="mean").tolist()
        [[1.5], [0.0], [3.0]]
    """

    __module__ = "jaxsplice.embedding"
    ids: IdsLike
    offsets: IdsLike


def checked_offsets(caller: str, offsets: IdsLike, shape: tuple[int, ...]) -> HostOrDeviceArray:
    """The offsets into ids of `shape`, as int32. The table checks their values when it runs."""
    on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(offsets))
    array = jnp.asarray(offsets) if on_device else np.asarray(offsets)
    if len(shape) != 1 or array.ndim != 1 or not array.size:
        raise js.SignatureError(
            f"{caller}: Bags takes ids with one axis, and offsets with one more entry than there "
            f"are bags, but their shapes are {shape} and {array.shape}"
        )
    if not jnp.issubdtype(array.dtype, np.integer):
        raise js.SignatureError(
            f"{caller}: the offsets of Bags must be integers, not {array.dtype}"
        )
    if not np.can_cast(array.dtype, np.int32):  # What is out of range must stay so.
        array = array.clip(0 if array.dtype.kind == "u" else -_MOST, _MOST)
    return array if array.dtype == np.int32 else array.astype(np.int32)
