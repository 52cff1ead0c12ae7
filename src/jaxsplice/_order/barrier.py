"""Empty programs, whose end shows that earlier work on the same devices has ended."""

import functools

import jax
import numpy as np

from jaxsplice._jax.dispatch import Mark

Devices = tuple[jax.Device, ...]


def barrier(devices: Devices) -> Mark:
    """An array that is ready once all that this thread has started on `devices` has ended."""
    own = tuple(each for each in devices if each.process_index == jax.process_index())
    with jax.disable_jit(False):  # JAX refuses a compiled program otherwise.
        return _compiled(own)()


def wait_for_every_device() -> None:
    """Waits for all work that has been queued on a GPU, where threads share one stream."""
    jax.block_until_ready([barrier((device,)) for device in jax.local_devices()])


@functools.cache
def _compiled(devices: Devices) -> jax.stages.Compiled:
    mesh = jax.sharding.Mesh(np.array(devices), "devices")
    program = jax.jit(lambda: np.False_, out_shardings=jax.NamedSharding(mesh, jax.P()))
    with jax.set_mesh(mesh), jax.disable_jit(False):  # Whatever the caller has set.
        return program.lower().compile()
