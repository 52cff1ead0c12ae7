"""Divides a batch among the devices of a sharded table, so that each serves some of the bags."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jaxsplice as js
from jaxsplice.embedding._exchange import Part
from jaxsplice.embedding._feature import Feature
from jaxsplice.embedding._layout import is_explicit
from jaxsplice.embedding._shards import Split


@dataclasses.dataclass(frozen=True)
class Division:
    """How one feature is divided. Each device takes an equal run of its bags.

    Ids and rows are sharded along their first axis where that is the same division. Otherwise, as
    for the ids of ragged bags, every device has the whole array and picks its own bags from it.
    """

    mesh: jax.sharding.Mesh
    axis: str
    bag_shape: tuple[int, ...]
    id_shape: tuple[int, ...]
    splits_rows: bool
    splits_ids: bool
    compares_ids: bool  # Between processes, for which each device needs them all.

    @classmethod
    def of(cls, table: Split, feature: Feature) -> "Division":
        shape, words = feature.bag_shape, feature.words
        rows = bool(shape) and feature.bags > 0 and shape[0] % table.count == 0
        ids = rows and feature.offsets is None and feature.length > 0
        compares = table.mesh.is_multi_process and not is_explicit(words)
        return cls(table.mesh, table.axis, shape, words.shape[:-1], rows, ids, compares)

    @property
    def rows_spec(self) -> P:
        return P(self.axis) if self.splits_rows else P()

    @property
    def ids_spec(self) -> P:
        """That of an array with one number for each id."""
        return P(self.axis) if self.splits_ids else P()

    def specs(self, feature: Feature) -> Feature:
        """The feature with a spec in place of each array."""
        specs = jax.tree.map(lambda _: P(), feature)
        words = P() if self.compares_ids else self.ids_spec
        weights = None if feature.weights is None else self.ids_spec
        return dataclasses.replace(specs, words=words, weights=weights)  # type: ignore[arg-type]

    # The rest is for use inside the shard_map.

    def part(self, feature: Feature) -> Part:
        index, size = jax.lax.axis_index(self.axis), self._size
        if self.compares_ids:
            _require_same_ids(self.mesh, jnp.asarray(feature.words))
        if self.compares_ids and self.splits_ids:
            count = self.id_shape[0] // self._devices
            words = jax.lax.dynamic_slice_in_dim(feature.words, index * count, count)
            feature = dataclasses.replace(feature, words=words)
        length, bags = feature.length, feature.bag_of_each_id()
        if not self.splits_ids:
            bags = jnp.where(bags // max(size, 1) == index, bags - index * size, -1)
        weights = np.ones((), np.float32) if feature.weights is None else feature.weights.ravel()
        return Part(
            words=jnp.reshape(feature.words, (length, 2)),
            bags=bags,
            weights=jnp.broadcast_to(weights, (length,)),
            first=index * (length if self.splits_ids else 0),
            size=size,
            length=math.prod(self.id_shape),
        )

    def own_rows(self, rows: jax.Array) -> jax.Array:
        """One row for each of this device's bags, from an array sharded by `rows_spec`."""
        flat, size = rows.reshape(math.prod(rows.shape[:-1]), rows.shape[-1]), self._size
        if self.splits_rows:
            return flat
        padded = jnp.pad(flat, ((0, size * self._devices - len(flat)), (0, 0)))
        return jax.lax.dynamic_slice_in_dim(padded, jax.lax.axis_index(self.axis) * size, size)

    def joined_rows(self, own: jax.Array) -> jax.Array:
        """The inverse of `own_rows`."""
        shape, width = self.bag_shape, own.shape[-1]
        if self.splits_rows:
            return own.reshape(shape[0] // self._devices, *shape[1:], width)
        if not own.size:
            return jnp.zeros((*shape, width), own.dtype)
        everyone = jax.lax.all_gather(own, self.axis, tiled=True, to="invarying")
        return everyone[: math.prod(shape)].reshape(*shape, width)

    def joined_ids(self, own: jax.Array) -> jax.Array:
        """An array sharded by `ids_spec`, from numbers that are zero for others' ids."""
        if self.splits_ids:
            return own.reshape(-1, *self.id_shape[1:])
        return jax.lax.psum(own, self.axis).reshape(self.id_shape)

    @property
    def _devices(self) -> int:
        return self.mesh.shape[self.axis]

    @property
    def _size(self) -> int:
        return -(-math.prod(self.bag_shape) // self._devices)


def _require_same_ids(mesh: jax.sharding.Mesh, ids: jax.Array) -> None:
    """Fails the program unless every process passed the same ids, by comparing checksums.

    JAX takes a NumPy array to be equal in every process, and never checks that it is.
    """
    words = ids.ravel() ^ (ids.ravel() >> 15)
    checksum = (
        words * ((2 * jax.lax.iota(np.uint32, words.size) + 1) * np.uint32(0x9E3779B1))
    ).sum(dtype=np.uint32)
    # Each device adds its index, which is taken off after the gather. XLA would otherwise assume
    # that all have the same value.
    mine = checksum + jax.lax.axis_index(mesh.axis_names).astype(np.uint32)
    js.tap(
        _refuse_unequal,
        jax.lax.all_gather(mine, mesh.axis_names) - np.arange(mesh.size, dtype=np.uint32),
    )


def _refuse_unequal(checksums: np.ndarray) -> None:
    if (checksums != checksums[..., :1]).any():
        raise js.Error(
            "the processes passed different ids to a sharded table. Pass the same global array in"
            " each, or build one with jax.make_array_from_process_local_data"
        )
