"""What JAX's backends hold: their arrays and their compiled programs."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from jax import Array, Device
from jax.extend.mlir import ir
from jax.stages import Lowered

from jaxsplice._jax.features import ORDER

ORDER.expect("jax._src.lib:xla_client.Client", "live_arrays", "live_executables")
ORDER.expect("jax._src.lib:xla_client.LoadedExecutable", "hlo_modules", "keep_alive")
ORDER.expect("jax.stages:Lowered", "_lowering")
# The public function would start the backends, and takes a lock that a forked child may not get.
_bridge = ORDER.find("jax._src.xla_bridge:")
ORDER.find("jax._src.xla_bridge:_backends")
release_transferred: Callable[[], None] = ORDER.find("jax._src.lib:_jax.collect_garbage")
"""Lets go of the NumPy arrays that have been copied to a GPU, which JAX otherwise does later."""


class _Module(Protocol):
    def as_serialized_hlo_module_proto(self) -> bytes: ...


class Executable(Protocol):
    def hlo_modules(self) -> Sequence[_Module]: ...
    def keep_alive(self, value: object, /) -> None: ...


class Lowering(Protocol):
    def stablehlo(self) -> ir.Module: ...


class Backend(Protocol):
    def local_devices(self) -> list[Device]: ...
    def live_arrays(self) -> list[Array]: ...
    def live_executables(self) -> list[Executable]: ...


ours: list[Backend] = []
"""Those that `nested.py` has started, of which JAX keeps no list."""


def started() -> list[Backend]:
    """The backends that JAX has started, and our own."""
    return [] if ORDER.lacks else [*_bridge._backends.values(), *ours]


def local_devices() -> list[Device]:
    """This process's devices, on every backend that has started."""
    return [device for backend in started() for device in backend.local_devices()]


def live_arrays() -> list[Array]:
    """The arrays of every backend. `jax.live_arrays` gives those of only one."""
    return [array for backend in started() for array in backend.live_arrays()]


def live_executables() -> list[Executable]:
    return [program for backend in started() for program in backend.live_executables()]


def lowering_of(program: Lowered) -> Lowering | None:
    """What holds the program's text, and can be a weak key. None while it is being constructed."""
    return getattr(program, "_lowering", None)


def serialized(program: Executable) -> bytes:
    """A compiled program's HLO, constants included, in the wire format of protocol buffers."""
    return b"".join(module.as_serialized_hlo_module_proto() for module in program.hlo_modules())


def is_deleted(array: Any) -> bool:
    """Whether a JAX array was donated or deleted."""
    return bool(array.is_deleted())


def is_pending(array: Any) -> bool:
    """Whether reading a JAX array would wait for the program that computes it."""
    return not array.is_deleted() and not array.is_ready()
