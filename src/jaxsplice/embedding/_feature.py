"""One array of ids to read, with its bags and weights, checked and in one form."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

import jaxsplice as js
from jaxsplice.embedding._bags import Bags, checked_offsets
from jaxsplice.embedding._keys import to_words
from jaxsplice.embedding._layout import whole
from jaxsplice.embedding._library import library
from jaxsplice.embedding._options import floats
from jaxsplice.embedding._types import FloatsLike, HostOrDeviceArray, IdsLike

POOLS = ("sum", "mean", "sqrtn")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Feature:
    """Ids in bags, each of which gives the weighted sum of its rows. Unpooled, an id is a bag."""

    words: HostOrDeviceArray
    offsets: HostOrDeviceArray | None = None  # Without them, a pooled bag is the last axis.
    weights: HostOrDeviceArray | None = None  # In the shape of the ids.
    default: HostOrDeviceArray | None = None  # The row of a key that has none.
    # The same ids, if they came as traced int32. A call that takes these need not make the words.
    narrow: HostOrDeviceArray | None = dataclasses.field(default=None, kw_only=True)
    pool: str | None = dataclasses.field(default=None, metadata={"static": True})
    dim: int = dataclasses.field(default=0, metadata={"static": True})
    table: int = dataclasses.field(default=0, metadata={"static": True})  # Among those of the call.

    @property
    def length(self) -> int:
        """How many ids it has."""
        return self.words.size // 2

    @property
    def bag_shape(self) -> tuple[int, ...]:
        if self.offsets is not None:
            return (len(self.offsets) - 1,)
        return self.words.shape[: -2 if self.pool else -1]

    @property
    def bags(self) -> int:
        return math.prod(self.bag_shape)

    def bag_of_each_id(self) -> jax.Array:
        """For the ids in one flat list. It is -1 for an id that is in no bag."""
        if self.offsets is not None:
            return library().bags_of(self.offsets, length=self.length)
        return jax.lax.iota(np.int32, self.length) // max(self.length // max(self.bags, 1), 1)


def feature(
    caller: str,
    ids: IdsLike | Bags,
    pool: str | None,
    weights: FloatsLike | None,
    default: FloatsLike | None,
    *,
    dim: int,
    key_dtype: str,
    table: int = 0,
) -> Feature:
    """Checks the arguments of a read."""
    check_pool(caller, pool)
    plain = ids.ids if isinstance(ids, Bags) else ids
    words = to_words(caller, plain, key_dtype)
    narrow = plain if isinstance(plain, jax.core.Tracer) and plain.dtype == np.int32 else None
    shape, offsets = words.shape[:-1], None
    if pool and not shape:
        raise js.SignatureError(f"{caller}: pool= needs ids with at least one axis, got one key")
    factors = None if weights is None else _broadcast(caller, "weights", weights, shape, "'ids'")
    row = None if default is None else _broadcast(caller, "default", default, (dim,), "a row")
    if isinstance(ids, Bags):
        offsets = whole(checked_offsets(caller, ids.offsets, shape))
        if factors is not None or not pool:
            inside = library().bags_of(offsets, length=shape[0]) >= 0
            factors = jnp.where(inside, np.float32(1) if factors is None else factors, 0)
    return Feature(words, offsets if pool else None, factors, row, pool, dim, table, narrow=narrow)


def check_pool(caller: str, pool: object) -> None:
    if pool is not None and not (isinstance(pool, str) and pool in POOLS):
        raise js.SignatureError(
            f"{caller}: 'pool' must be 'sqrtn', 'sum', 'mean' or None, not {pool!r}"
        )


def normalised(feature: Feature, sums: jax.Array) -> jax.Array:
    """Turns each bag's weighted sum into its mean or its sqrtn, which is zero for an empty bag."""
    if feature.pool in (None, "sum"):
        return sums
    total = _divisor(feature)
    total = jnp.expand_dims(total, range(total.ndim, sums.ndim))
    return jnp.where(total == 0, 0, sums / jnp.where(total == 0, 1, total))


def _divisor(feature: Feature) -> jax.Array:
    """For each bag, the sum of its weights, or for sqrtn their norm."""
    if feature.weights is None:
        length = feature.words.shape[-2] if feature.offsets is None else jnp.diff(feature.offsets)
        count = jnp.asarray(length, np.float32)
        return count if feature.pool == "mean" else count**0.5
    weights = jnp.asarray(feature.weights)
    if feature.pool == "mean":
        return _summed(feature, weights)
    # In this unit, no square that matters overflows or underflows.
    unit = jax.lax.stop_gradient(_summed(feature, abs(weights)))
    unit = jnp.where(unit == 0, 1, unit)
    if feature.offsets is None:
        relative = weights / unit[..., None]
    else:
        relative = jnp.asarray(whole(weights)) / jnp.append(unit, 1)[feature.bag_of_each_id()]
    squares = _summed(feature, jnp.square(relative))
    return jnp.where(squares == 0, 0, unit * jnp.where(squares == 0, 1, squares) ** 0.5)


def _summed(feature: Feature, values: jax.Array) -> jax.Array:
    """One value for each id, added up for each bag."""
    if feature.offsets is None:
        return values.sum(axis=-1)
    return jax.ops.segment_sum(whole(values), feature.bag_of_each_id(), feature.bags)


def _broadcast(
    caller: str, name: str, values: FloatsLike, shape: tuple[int, ...], what: str
) -> jax.Array:
    array = floats(caller, name, values)
    try:
        return jnp.broadcast_to(array, shape)
    except (TypeError, ValueError):
        raise js.SignatureError(
            f"{caller}: '{name}' has shape {array.shape}, but {what} has shape {shape}"
        ) from None
