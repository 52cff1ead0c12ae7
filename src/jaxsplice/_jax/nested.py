"""Lets a host function run JAX code while its own program waits for it.

On that program's device the code could wait for ever: a device admits only so many programs, which
may all be queued behind the caller, and its threads may all be inside host functions. So each
running call borrows a device of its own, whose client shares no thread or queue with any other.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxsplice._jax import backends
from jaxsplice._jax.features import NESTED

Swap = Callable[[object], object]
"""Installs one of JAX's thread-local settings, and returns the old one."""

Settings = tuple[tuple[Swap, object], ...]
Pool = tuple[Swap, list[object], Callable[[], object]]

_make_client = NESTED.find("jax._src.lib:xla_client.make_cpu_client")
_swap_device = NESTED.find("jax:default_device.swap_local")
_swap_x64 = NESTED.find("jax:enable_x64.swap_local")
_MESH_HOME = "jax._src.config" if jax.__version_info__ < (0, 11) else "jax._src.mesh"
_meshes = [
    NESTED.find(f"{_MESH_HOME}:{name}")
    for name in ("device_context", "abstract_mesh_context_manager")
]
_unset = NESTED.find("jax._src.config:config_ext.unset")  # What a new thread has for a setting.
_movers = NESTED.find("jax._src.interpreters.pxla:shard_arg_handlers")
_Concrete = NESTED.find("jax._src.array:ArrayImpl")
_jit = NESTED.find("jax._src.pjit:")
_shortcut = NESTED.find("jax._src.pjit:_get_fastpath_data")

_spare: list[object] = []
_lock = threading.Lock()


def settings(x64: bool) -> Settings:
    """A program may run on its caller's thread or on another, and the function must not notice."""
    NESTED.require()
    return (_swap_x64, x64), *((mesh.swap_local, _unset) for mesh in _meshes)


def device_pool() -> Pool:
    """How the runtime sets the default device, the devices that are free, and how to make one."""
    NESTED.require()
    return _swap_device, _spare, _new_device


def _new_device() -> jax.Device:
    client = _make_client(asynchronous=False, num_devices=1)
    with _lock:
        if not backends.ours:
            _patch_moves()
        backends.ours.append(client)
    return client.local_devices()[0]


def _client_of(sharding: jax.sharding.Sharding) -> object:
    device: Any = next(iter(sharding.device_set))
    return device.client


def _patch_moves() -> None:
    """Has an array that the function closes over reach a borrowed device as a NumPy view.

    jaxlib would copy it on a thread of the array's own client, and none may be free. jit's shortcut
    in C++ always copies, so calls that move such an array are denied it.
    """
    move, moved = _movers[_Concrete], threading.local()

    def through_host(
        array: jax.Array, sharding: jax.sharding.Sharding, *options: object
    ) -> jax.Array:
        client = _client_of(sharding)
        if client not in backends.ours or _client_of(array.sharding) is client:
            return array
        moved.lately = True
        return _movers[np.ndarray]([np.asarray(array)], [sharding], *([o] for o in options))[0]

    def move_all(arrays: Sequence[jax.Array], *others: Sequence[object]) -> object:
        if getattr(jax.default_device.value, "client", None) in backends.ours:
            arrays = list(map(through_host, arrays, *others))
        return move(arrays, *others)

    @functools.wraps(
        _shortcut
    )  # cloudpickle reaches it from any jitted function, and needs a name.
    def shortcut(*args: object, **kwargs: object) -> object:
        return None if vars(moved).pop("lately", False) else _shortcut(*args, **kwargs)

    _movers[_Concrete], _jit._get_fastpath_data = move_all, shortcut
