"""Handles: the pytrees that stand for resources, and their methods."""

import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn, Self, cast

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxsplice._errors import Error, SignatureError
from jaxsplice._jax import traces
from jaxsplice._kernels.kernel import Kernel
from jaxsplice._ops import placement
from jaxsplice._ops.op import Bound, Op
from jaxsplice._order import queue
from jaxsplice._resources import lifetime, per_device, reachability, savers
from jaxsplice._resources.ids import ID_DTYPE, ID_SHAPE, new_id
from jaxsplice._resources.lifetime import Instance, Record

_BUILT_IN = ("adopt", "close", "per_device", "unwrap")


@dataclass(frozen=True, eq=False)
class HandleType:
    """A handle's static part, and its calls' Receiver. There is one for each class and sizes."""

    cls: type["Handle"]
    sizes: Mapping[str, int]
    type: str
    mesh_axes: per_device.MeshAxes = ()

    def wrap(self, leaf: Array | np.ndarray) -> "Handle":
        handle = object.__new__(self.cls)
        handle._receiver, handle._leaf, handle._record = self, leaf, None
        if isinstance(leaf, np.ndarray) and leaf.shape == ID_SHAPE:
            handle._record = lifetime.find(leaf)
            if handle._record is not None:
                handle._record.hold(leaf)
        return handle

    def __repr__(self) -> str:
        parts = [f"{name}={size}" for name, size in self.sizes.items()]
        return ", ".join(parts + [f"per {name!r}" for name, _ in self.mesh_axes])


class Handle(reachability.Holder):
    """The base of resource classes. An instance is a pytree whose one leaf is its object's id."""

    __slots__ = ("__weakref__", "_leaf", "_receiver", "_record")
    _leaf: Array | np.ndarray  # Inside a tree map, it may be anything.
    _receiver: HandleType
    _record: Record | None  # Known if the leaf is a NumPy array.

    _key: ClassVar[str]
    _size_names: ClassVar[tuple[str, ...]]
    _receivers: ClassVar[dict[object, HandleType]]

    def __init_subclass__(cls, internal: bool = False) -> None:
        if not internal:
            raise Error(
                f"{cls.__name__} cannot inherit from a resource class. Put shared methods in a"
                " plain base class, and apply @js.resource to each class that inherits from it"
            )

    def __new__(cls, /, *args: object, **kwargs: object) -> Self:
        cls._before_making()
        return cls._register(*cls._construct(args, kwargs))

    @classmethod
    def _construct(
        cls, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[Instance, Mapping[str, int]]:
        """A new object, and its sizes."""
        raise NotImplementedError

    @classmethod
    def _before_making(cls) -> None:
        queue.require_top_level(
            f"{cls.__name__}'s constructor", "construct it outside, and fill it with a write"
        )
        lifetime.refuse_if_forked(cls.__name__)
        lifetime.sweep_if_due()

    @classmethod
    def _receiver_for(cls, sizes: Mapping[str, int], axes: per_device.MeshAxes = ()) -> HandleType:
        key = (tuple(sizes.items()), axes)
        return cls._receivers.setdefault(
            key, HandleType(cls, dict(sizes), f"{cls._key}{key}", axes)
        )

    @classmethod
    def _register(cls, instance: Instance, sizes: Mapping[str, int]) -> Self:
        receiver, identity = cls._receiver_for(sizes), new_id()
        _, leaf = lifetime.add(identity, receiver.type, {identity: instance})
        return cast(Self, receiver.wrap(leaf))

    @classmethod
    def per_device(
        cls, mesh: Mesh, axis: str | Sequence[str], /, *args: object, **kwargs: object
    ) -> Self:
        """One handle to a new object for each index of a mesh axis, or of a tuple of axes.

        Close over it or pass it with `P()`. Inside a `jax.shard_map` over that axis, a method runs
        on the object of its own device. The other arguments go to each constructor.

        Example:
            >>> @js.resource
            ... class Total:
            ...     sum = 0.0
            ...     @js.method("(x: f32[n])")
            ...     def add(self, x):
            ...         self.sum += x.sum()
            >>> mesh = jax.sharding.Mesh(jax.devices()[:1], "x")
            >>> totals = Total.per_device(mesh, "x")
            >>> add = jax.shard_map(totals.add, mesh=mesh, in_specs=jax.P("x"), out_specs=None)
            >>> jax.jit(add)(jnp.ones(4))
            >>> print(*[total.sum for total in totals.unwrap()])
            4.0
        """
        cls._before_making()
        title = f"{cls.__name__}.per_device"
        axes = per_device.mesh_axes(title, mesh, axis)
        devices = per_device.local_devices(mesh, axes)
        base = per_device.common_id(mesh)  # First, so no process waits for one that has failed.
        instances, sizes = per_device.construct_all(
            title, devices.values(), lambda: cls._construct(args, kwargs)
        )
        receiver = cls._receiver_for(sizes, axes)
        ids = [placement.id_at(base, index) for index in devices]
        _, leaf = lifetime.add(base, receiver.type, dict(zip(ids, instances, strict=True)))
        return cast(Self, receiver.wrap(leaf))

    def close(self) -> None:
        """Frees the object, after the calls that are queued. Any later use is an error."""
        if self._record is not None and self._record.closed:
            return  # A __del__ may ask this late in the exit, when modules have been emptied.
        title = f"{type(self).__name__}.close"
        queue.require_top_level(title)
        record = self._find_record(title)
        if record is not None and not record.closed:
            queue.wait_for_all_threads()
            lifetime.free(record)

    def unwrap(self) -> Any:
        """Waits for this thread's calls, and gives the Python object behind the handle.

        A handle from `per_device` gives a list of this process's objects, in the order of its axis.
        """
        name = type(self).__name__
        queue.require_top_level(f"{name}.unwrap")
        queue.finish()
        record = self._find_record(f"{name}.unwrap")
        if record is None or record.closed:
            raise _closed(f"{name}.unwrap")
        values = [instance.value for instance in record.instances.values()]
        if values[0] is None:
            raise Error(f"{name} is a C++ object with no Python object to unwrap; call its methods")
        return values if self._receiver.mesh_axes else values[0]

    def _find_record(self, title: str) -> Record | None:
        """None if the object has been freed."""
        _require_id(title, self._leaf)
        return self._record or lifetime.find(self._leaf)

    def _held(self) -> tuple[object, str]:
        return self._leaf, self._receiver.type

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> int:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self._receiver.sizes:
            return self._receiver.sizes[name]
        raise AttributeError(
            f"{type(self).__name__} has no method or size '{name}'. A Python resource's other"
            f" attributes are on the object itself: unwrap().{name}"
        )

    def __copy__(self) -> Self:
        return self

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise Error(
            f"a {type(self).__name__} cannot be pickled or deep-copied, because its state lives"
            " outside JAX. Read the state out with a method, and write it into a new object"
        )

    def __repr__(self) -> str:
        closed = ", closed" if self._record and self._record.closed else ""
        return f"<{type(self).__name__}({self._receiver!r}){closed}>"


class Method(Op):
    """An op whose first argument is an instance."""

    _owner: type[Handle]

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., object]:
        return self if instance is None else types.MethodType(self, instance)

    def _bind(self, args: tuple[object, ...], keywords: Mapping[str, object]) -> Bound:
        instance = args[0] if args else None
        if type(instance) is not self._owner:
            raise SignatureError(
                f"{self.__qualname__}: the first argument must be an instance of this"
                f" {self._owner.__name__} class, not {type(instance).__name__}"
            )
        leaf, record = instance._leaf, instance._record
        if record is None:
            _require_id(self.__qualname__, leaf)
        elif record.closed:
            raise _closed(self.__qualname__)
        elif not traces.at_top_level():
            record.escaped = True
        statics, _, args, _ = Op._bind(self, args[1:], keywords)
        return statics, instance._receiver, args, (leaf,)


def _flatten(handle: Handle) -> tuple[tuple[object], HandleType]:
    if handle._record is not None:
        handle._record.escaped = True
    return (handle._leaf,), handle._receiver


def _flatten_with_keys(handle: Handle) -> tuple[list[tuple[object, object]], HandleType]:
    (leaf,), receiver = _flatten(handle)
    return [(savers.leaf_key(), leaf)], receiver


def _require_id(title: str, leaf: Array | np.ndarray) -> None:
    if getattr(leaf, "shape", None) != ID_SHAPE or leaf.dtype != ID_DTYPE:
        raise Error(
            f"{title}: the handle was batched or altered, as by tree.map; its leaf is an id that"
            " must be passed on unchanged"
        )


def _closed(title: str) -> Error:
    lifetime.refuse_if_forked(title)
    return Error(f"{title}: the object is closed")


def handle_class(
    base: type[Handle], name: str, key: str, kernels: Iterable[Kernel], **attributes: object
) -> type[Handle]:
    """A resource class with a method for each kernel. `key` tells it from all other classes."""
    methods = {kernel.signature.name: Method(kernel) for kernel in kernels}
    for method in methods:
        if method in _BUILT_IN or hasattr(base, method) or method in attributes:
            raise SignatureError(
                f"{name}.{method}: '{method}' is built into every resource; give the method another"
                " name"
            )
    sizes = (size for method in methods.values() for size in method._signature.size_names)
    attributes |= {"_key": key, "_size_names": tuple(dict.fromkeys(sizes)), "_receivers": {}}
    cls = type(name, (base,), {"__slots__": (), **attributes, **methods}, internal=True)
    for each in methods.values():
        each._owner = cls
    jax.tree_util.register_pytree_with_keys(
        cls,
        _flatten_with_keys,
        lambda receiver, leaves: receiver.wrap(*leaves),
        _flatten,
    )
    return cls
