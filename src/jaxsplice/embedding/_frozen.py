"""A table's rows as plain arrays, read by plain JAX."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxsplice.embedding._keys import Keys, as_keys
from jaxsplice.embedding._types import FloatsLike, HostOrDeviceArray, IdsLike


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Frozen:
    """What `Table.freeze` gives: `keys` in ascending order, and their `rows`."""

    keys: Keys
    rows: jax.Array
    _key_dtype: str = dataclasses.field(metadata={"static": True})

    @classmethod
    def _of(cls, keys: np.ndarray, rows: np.ndarray) -> "Frozen":
        """From the results of `Table.export`."""
        on_device = jax.device_put(as_keys("Table.freeze", keys))
        return cls(on_device, jax.device_put(rows), keys.dtype.name)

    def lookup(
        self, ids: IdsLike, *, pool: str | None = None, weights: FloatsLike | None = None
    ) -> jax.Array:
        """As `Table.lookup`, but a key that has no row gives zeros."""
        return _rows(self.keys, self.rows, as_keys("frozen.lookup", ids, self._key_dtype))


@jax.jit
def _rows(keys: Keys, rows: jax.Array, ids: Keys) -> jax.Array:
    """The row of each id, by binary search."""
    count = keys.shape[0]
    if count == 0:
        return jnp.zeros_like(ids.low, rows.dtype)[..., None] + rows.sum(axis=0)
    # An exported program may leave the number of keys open.
    halvings = 31 if jax.export.is_symbolic_dim(count) else (count - 1).bit_length()

    def at(index: jax.Array) -> Keys:
        return Keys(_take(keys.low, index), _take(keys.high, index))

    def halve(step: jax.Array, last: jax.Array) -> jax.Array:
        """Finds one more bit of the position of the last key that is not above the id."""
        trial = last + (np.int32(1) << (halvings - 1 - step)).astype(np.int32)
        return jnp.where((trial < count) & (at(trial) <= ids), trial, last)

    # This is zero, and is sharded and batched as the ids are.
    first = (ids.low & 0).astype(np.int32)
    last = jax.lax.fori_loop(0, halvings, halve, first)
    return jnp.where((at(last) == ids)[..., None], _take(rows, last), 0)


def _take(array: HostOrDeviceArray, index: jax.Array) -> jax.Array:
    """`array[index]`, sharded as `index` is."""
    sharding = jax.typeof(index).sharding
    return (
        jnp.asarray(array)
        .at[index]
        .get(mode="clip", out_sharding=sharding if sharding.mesh.explicit_axes else None)
    )
