"""One table or many shards behind the same calls.

Shapes are static, so a route that loses nothing under skew has room for the whole batch on every
device. Each shard is therefore sent all the ids, and answers for the keys that it owns.
"""

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

import jaxsplice as js
from jaxsplice.embedding._library import Handle, native_table
from jaxsplice.embedding._methods import EACH, READS, WRITES, Room
from jaxsplice.embedding._options import OptionError
from jaxsplice.embedding._settings import Settings
from jaxsplice.embedding._types import HostOrDeviceArray

_T = TypeVar("_T")
_MESSAGE_BYTES = 256  # The room for the JSON of one message in `exchange`.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Unsharded:
    """A table that is one C++ object. Each call goes straight to the method of that name."""

    handle: Handle

    count = 1  # How many shards there are.
    local = (0,)  # Those that this process saves.

    def read(self, method: str, *arrays: ArrayLike) -> jax.Array:
        """Calls one of `READS`, with the ids first."""
        return getattr(self.handle, method)(*arrays)

    def write(self, method: str, *arrays: ArrayLike) -> None:
        """Calls one of `WRITES`."""
        getattr(self.handle, method)(*arrays)

    def each(self, method: str, *arrays: ArrayLike, **statics: int) -> list[Any]:
        """Calls one of `EACH` on every shard, and lists what they return."""
        return [getattr(self.handle, method)(*arrays, **statics)]

    def presize(self, count: np.ndarray) -> None:
        """Allocates room for `count` keys in all, given as two 32-bit words."""
        self.handle.prepare_total(count)
        self.handle.require_room(self.handle.shortage())

    def save(self, paths: np.ndarray) -> np.ndarray:
        """Writes each shard to its path. Gives their errnos, and marks of when each was read."""
        return np.asarray(self.handle.save(paths, True))[:, None]

    def exchange(self, message: Callable[[int], _T]) -> list[_T]:
        """Tells every process `message(shard)`, a little JSON, for each of the `local` shards."""
        return [message(0)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """A table split by key over one axis of a mesh. Its methods are those of `Unsharded`.

    Each call is a `shard_map` in which every device calls its own shard. Devices that differ only
    along the mesh's other axes share a shard.
    """

    handle: Handle
    mesh: Mesh = dataclasses.field(metadata={"static": True})
    axis: str = dataclasses.field(metadata={"static": True})
    bounded: bool = dataclasses.field(metadata={"static": True})  # Whether it has a capacity.

    @property
    def count(self) -> int:
        return self.mesh.shape[self.axis]

    @property
    def local(self) -> tuple[int, ...]:
        firsts = self._firsts(self.mesh.devices)
        return tuple(i for i, d in enumerate(firsts) if d.process_index == jax.process_index())

    def read(self, method: str, *arrays: ArrayLike) -> jax.Array:
        return _read(self, method, arrays)

    def write(self, method: str, *arrays: ArrayLike) -> None:
        _write(self, method, arrays)

    def each(self, method: str, *arrays: ArrayLike, **statics: int) -> list[Any]:
        stacked = _each(self, method, tuple(statics.items()), arrays)
        return [jax.tree.map(lambda x, i=i: _item(x, i), stacked) for i in range(self.count)]

    def presize(self, count: np.ndarray) -> None:
        _presize(self, count)

    def save(self, paths: np.ndarray) -> np.ndarray:
        return np.asarray(_save(self, paths))

    def exchange(self, message: Callable[[int], _T]) -> list[_T]:
        if not self.mesh.is_multi_process:
            return [message(shard) for shard in self.local]
        texts = np.zeros((*self.mesh.devices.shape, _MESSAGE_BYTES), np.uint8)
        for shard in self.local:
            text = json.dumps(message(shard)).encode().ljust(_MESSAGE_BYTES)
            self._firsts(texts)[shard] = list(text)
        split = NamedSharding(self.mesh, P(*self.mesh.axis_names))
        mine = jax.make_array_from_callback(texts.shape, split, texts.__getitem__)
        with jax.set_mesh(self.mesh):
            everyone = jax.jit(_identity, out_shardings=NamedSharding(self.mesh, P()))(mine)
        return [json.loads(text.tobytes()) for text in self._firsts(np.asarray(everyone))]

    def _firsts(self, by_device: np.ndarray) -> np.ndarray:
        """The entries of each shard's first device."""
        index = (slice(None) if name == self.axis else 0 for name in self.mesh.axis_names)
        return by_device[tuple(index)]

    def run(
        self, body: Callable[..., _T], arrays: tuple[ArrayLike, ...], out_specs: P | None = None
    ) -> _T:
        """Runs `body(shard, *arrays)` on every device, with all of each array."""
        if jax.sharding.get_abstract_mesh().manual_axes:
            raise js.Error(
                "a table made with mesh= routes ids itself, so it cannot be used inside shard_map; "
                "call it outside, on the sharded ids"
            )
        if self.mesh.explicit_axes:
            arrays = jax.sharding.reshard(arrays, NamedSharding(self.mesh, P()))
        mapped = jax.shard_map(body, mesh=self.mesh, in_specs=P(), out_specs=out_specs)
        return mapped(self.handle, *arrays)


Shards = Unsharded | Split
"""The C++ objects behind a `Table`."""


def create(settings: Settings, mesh: Mesh | None, axis: str | None) -> Shards:
    """Makes an empty table, with one shard for each position along `axis` if there is a mesh."""
    if mesh is None:
        if axis is not None:
            raise OptionError(f"Table: axis={axis!r} needs mesh=")
        return Unsharded(native_table()(**settings.statics()))
    if not isinstance(mesh, Mesh):
        raise OptionError(f"Table: 'mesh' must be a jax.sharding.Mesh, not {mesh!r}")
    if axis is None and len(mesh.axis_names) == 1:
        (axis,) = mesh.axis_names
    if axis is None or axis not in mesh.axis_names:
        raise OptionError(f"Table: 'axis' must be one of {mesh.axis_names}, not {axis!r}")
    handle = native_table().per_device(mesh, axis, **settings.statics())
    shards = Split(handle, mesh, axis, settings.capacity is not None)
    _number(shards)
    return shards


def _identity(x: jax.Array) -> jax.Array:
    return x


def _item(stacked: jax.Array, index: int) -> HostOrDeviceArray:
    return stacked[index] if isinstance(stacked, jax.core.Tracer) else np.asarray(stacked)[index]


@js.jit
def _number(shards: Split) -> None:
    """Tells each shard its index and the count, which decide the keys that it owns."""
    axis, count = shards.axis, np.int32(shards.count)
    shards.run(lambda shard: shard.become_shard(jax.lax.axis_index(axis), count), ())


@functools.partial(js.jit, static_argnums=1)
def _read(shards: Split, method: str, arrays: tuple[ArrayLike, ...]) -> jax.Array:
    """Sums the shards' answers, each of which is zero for the keys of the others.

    The result is split along its first axis if that is a batch axis and divides evenly.
    """
    traits, ids = READS[method], jnp.asarray(arrays[0])
    id_axes = ids.ndim - 1  # The last axis holds a key's two words.
    batch_axes = id_axes - 1 if traits.takes_bags else id_axes
    scatter = batch_axes > 0 and ids.size > 0 and ids.shape[0] % shards.count == 0

    def body(shard: Handle, *arrays: jax.Array) -> jax.Array:
        _require_same_ids(shards.mesh, arrays[0])
        part = getattr(shard, method)(*arrays)
        summand = part.astype(np.int32) if part.dtype == bool else part
        if scatter:
            return jax.lax.psum_scatter(summand, shards.axis, tiled=True).astype(part.dtype)
        return jax.lax.psum(summand, shards.axis).astype(part.dtype)

    result = shards.run(body, arrays, P(shards.axis) if scatter else P())
    if not shards.mesh.explicit_axes:
        return result
    # With explicit axes the sharding is part of the result's type, so it follows that of the ids.
    spec = tuple(jax.typeof(ids).sharding.spec)[: batch_axes if traits.reduces_bags else id_axes]
    return jax.sharding.reshard(result, NamedSharding(shards.mesh, P(*spec)))


@functools.partial(js.jit, static_argnums=1)
def _write(shards: Split, method: str, arrays: tuple[ArrayLike, ...]) -> None:
    """Reserves room on every shard, writes if all have it, then evicts down to the capacity."""
    traits = WRITES[method]

    def body(shard: Handle, *arrays: jax.Array) -> None:
        if traits.takes_ids:
            _require_same_ids(shards.mesh, arrays[0])
        if traits.room is not Room.NOTHING:
            if traits.room is Room.PENDING_ROWS:
                shard.prepare_step()
            else:
                shard.prepare(arrays[0], backward=traits.room is Room.GRADIENTS)
            _agree_on_room(shard, shards.axis)
        getattr(shard, method)(*arrays)
        if shards.bounded and traits.adds_keys:
            _evict(shard, shards.axis)

    shards.run(body, arrays)


@js.jit
def _presize(shards: Split, count: ArrayLike) -> None:
    def body(shard: Handle, count: jax.Array) -> None:
        shard.prepare_total(count)
        _agree_on_room(shard, shards.axis)

    shards.run(body, (count,))


def _require_same_ids(mesh: Mesh, ids: jax.Array) -> None:
    """Fails the program unless every process passed the same ids, by comparing checksums.

    JAX takes a NumPy array to be equal in every process, and never checks that it is.
    """
    if not mesh.is_multi_process:
        return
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


def _agree_on_room(shard: Handle, axis: str) -> None:
    """Fails on every shard if any of them could not reserve its memory."""
    shard.require_room(jax.lax.psum(shard.shortage(), axis))


def _evict(shard: Handle, axis: str) -> None:
    """Evicts the keys that a single table would, in as many rounds as that takes."""

    def is_over() -> jax.Array:
        return shard.is_over(jax.lax.all_gather(shard.size(), axis))

    def one_round(_: jax.Array) -> jax.Array:
        shard.choose_offer(0)
        shard.evict(jax.lax.all_gather(shard.offer(), axis), 0)
        return is_over()

    jax.lax.while_loop(_identity, one_round, is_over())


@js.jit
def _save(shards: Split, paths: ArrayLike) -> jax.Array:
    others = tuple(name for name in shards.mesh.axis_names if name != shards.axis)

    def body(shard: Handle, paths: jax.Array) -> jax.Array:
        # Only the shard's first device writes its file, though the call runs on all that share it.
        outcome = shard.save(paths, jax.lax.axis_index(others) == 0 if others else True)
        return jax.lax.all_gather(jax.lax.psum(outcome, others), shards.axis, to="invarying")

    return shards.run(body, (paths,), P())


@functools.partial(js.jit, static_argnums=(1, 2))
def _each(
    shards: Split, method: str, statics: tuple[tuple[str, int], ...], arrays: tuple[ArrayLike, ...]
) -> Any:
    """The method's results, each stacked along a new first axis with one entry a shard."""
    # Results go to every device only if they must, as each would hold its own copy of an export.
    gather = shards.mesh.is_multi_process or EACH[method].traced

    def body(shard: Handle, *arrays: jax.Array) -> Any:
        results = getattr(shard, method)(*arrays, **dict(statics))
        if gather:
            return jax.lax.all_gather(results, shards.axis, to="invarying")
        return jax.tree.map(lambda x: x[None], results)

    return shards.run(body, arrays, P() if gather else P(shards.axis))
