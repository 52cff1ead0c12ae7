"""The C++ objects behind a table: one, or one for each shard, behind the same calls."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

import jaxsplice as js
from jaxsplice.embedding._library import Handle, library
from jaxsplice.embedding._options import OptionError
from jaxsplice.embedding._settings import Settings
from jaxsplice.embedding._types import HostOrDeviceArray

_T = TypeVar("_T")
_Meshed = TypeVar("_Meshed", bound="_HasMesh")
_Rest = ParamSpec("_Rest")
_MESSAGE_BYTES = 256  # The room for the JSON of one message in `exchange`.
# The methods whose results a user's program may compute with, on any device.
_TRACED = ("size", "step_count", "version", "every_lane", "embed")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Unsharded:
    """A table that is one C++ object. Each call goes straight to the method of that name."""

    handle: Handle

    count = 1  # How many shards there are.
    local = (0,)  # Those that this process saves.

    def each(self, method: str, *arrays: ArrayLike, **statics: int) -> list[Any]:
        """Calls a method on every shard with the same arguments, and lists what they return."""
        return [getattr(self.handle, method)(*arrays, **statics)]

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

    def each(self, method: str, *arrays: ArrayLike, **statics: int) -> list[Any]:
        stacked = _each(self, method, tuple(statics.items()), arrays)
        return [jax.tree.map(lambda x, i=i: _item(x, i), stacked) for i in range(self.count)]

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
        return self.on_devices(body, (self.handle, *arrays), (P(),) * (len(arrays) + 1), out_specs)

    def on_devices(
        self,
        body: Callable[..., _T],
        arguments: tuple[object, ...],
        in_specs: tuple[object, ...],
        out_specs: object,
    ) -> _T:
        """Runs `body` as a shard_map over the mesh, however its arguments are sharded now."""
        if jax.sharding.get_abstract_mesh().manual_axes:
            raise js.Error(
                "a table made with mesh= routes ids itself, so it cannot be used inside shard_map; "
                "call it outside, on the sharded ids"
            )
        if self.mesh.explicit_axes:
            arguments = jax.tree.map(self._reshard, in_specs, arguments)
        mapped = jax.shard_map(body, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs)
        return mapped(*arguments)

    def _reshard(self, spec: P, arrays: object) -> object:
        explicit = spec if self.axis in self.mesh.explicit_axes else P()
        return jax.sharding.reshard(arrays, NamedSharding(self.mesh, explicit))


Shards = Unsharded | Split
"""The C++ objects behind a `Table`."""


def create(settings: Settings, mesh: Mesh | None, axis: str | None) -> Shards:
    """Makes an empty table, with one shard for each position along `axis` if there is a mesh."""
    if mesh is None:
        if axis is not None:
            raise OptionError(f"Table: axis={axis!r} needs mesh=")
        return Unsharded(library().Table(**settings.statics()))
    if not isinstance(mesh, Mesh):
        raise OptionError(f"Table: 'mesh' must be a jax.sharding.Mesh, not {mesh!r}")
    if axis is None and len(mesh.axis_names) == 1:
        (axis,) = mesh.axis_names
    if axis is None or axis not in mesh.axis_names:
        raise OptionError(f"Table: 'axis' must be one of {mesh.axis_names}, not {axis!r}")
    handle = library().Table.per_device(mesh, axis, **settings.statics())
    shards = Split(handle, mesh, axis, settings.capacity is not None)
    _number(shards)
    return shards


class _HasMesh(Protocol):
    @property
    def mesh(self) -> Mesh: ...


def under_own_mesh(
    function: Callable[Concatenate[_Meshed, _Rest], _T],
) -> Callable[Concatenate[_Meshed, _Rest], _T]:
    """Makes an eager call run under its first argument's mesh, whichever one the caller has set."""

    @functools.wraps(function)
    def call(owner: _Meshed, /, *arguments: _Rest.args, **keywords: _Rest.kwargs) -> _T:
        with contextlib.ExitStack() as stack:
            if not jax.sharding.get_abstract_mesh().empty:
                # Under a transformation JAX refuses, and the mesh stays that of the whole program.
                with contextlib.suppress(ValueError):
                    stack.enter_context(jax.set_mesh(owner.mesh))
            return function(owner, *arguments, **keywords)

    return call


def _identity(x: jax.Array) -> jax.Array:
    return x


def _item(stacked: jax.Array, index: int) -> HostOrDeviceArray:
    return stacked[index] if isinstance(stacked, jax.core.Tracer) else np.asarray(stacked)[index]


@under_own_mesh
@js.jit
def _number(shards: Split) -> None:
    """Tells each shard its index and the count, which decide the keys that it owns."""
    axis, count = shards.axis, np.int32(shards.count)
    shards.run(lambda shard: shard.become_shard(jax.lax.axis_index(axis), count), ())


@under_own_mesh
@js.jit
def _save(shards: Split, paths: ArrayLike) -> jax.Array:
    others = tuple(name for name in shards.mesh.axis_names if name != shards.axis)

    def body(shard: Handle, paths: jax.Array) -> jax.Array:
        # Only the shard's first device writes its file, though the call runs on all that share it.
        outcome = shard.save(paths, jax.lax.axis_index(others) == 0 if others else True)
        return jax.lax.all_gather(jax.lax.psum(outcome, others), shards.axis, to="invarying")

    return shards.run(body, (paths,), P())


@under_own_mesh
@functools.partial(js.jit, static_argnums=(1, 2))
def _each(
    shards: Split, method: str, statics: tuple[tuple[str, int], ...], arrays: tuple[ArrayLike, ...]
) -> Any:
    """The method's results, each stacked along a new first axis with one entry a shard."""
    # Results go to every device only if they must, as each would hold its own copy of an export.
    gather = shards.mesh.is_multi_process or method in _TRACED

    def body(shard: Handle, *arrays: jax.Array) -> Any:
        results = getattr(shard, method)(*arrays, **dict(statics))
        if gather:
            return jax.lax.all_gather(results, shards.axis, to="invarying")
        return jax.tree.map(lambda x: x[None], results)

    return shards.run(body, arrays, P() if gather else P(shards.axis))
