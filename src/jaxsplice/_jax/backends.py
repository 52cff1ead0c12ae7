"""What JAX's backends hold."""

from typing import Protocol

import jax

from jaxsplice._jax.features import ORDER

_CLIENT = "jax._src.lib:xla_client.Client"
ORDER.expect(_CLIENT, "live_arrays")
# The public function would start the backends, and takes a lock that a forked child may not get.
_bridge = ORDER.find("jax._src.xla_bridge:")
ORDER.find("jax._src.xla_bridge:_backends")


class Backend(Protocol):
    def live_arrays(self) -> list[jax.Array]: ...


def started() -> list[Backend]:
    """The backends that JAX has started."""
    return [] if ORDER.lacks else list(_bridge._backends.values())


def live_arrays() -> list[jax.Array]:
    """The arrays of every backend. `jax.live_arrays` gives those of only one."""
    return [array for backend in started() for array in backend.live_arrays()]
