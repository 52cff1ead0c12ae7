"""The runtime's entry points, registered with XLA by name. Nothing here starts a backend."""

import jax

from jaxsplice import _runtime

CPU = "jaxsplice"
CUDA = "jaxsplice_cuda"
CUDA_CAPTURABLE = "jaxsplice_cuda_capturable"  # XLA may put it in a command buffer.
FENCE = "jaxsplice_fence"  # Orders calls between devices; see `_lowering/once.py`.
SHARDED = "jaxsplice_sharded"  # Has no handler: `_lowering/per_shard.py` replaces it.

ALL = (CPU, CUDA, CUDA_CAPTURABLE, FENCE, SHARDED)

jax.ffi.register_ffi_type(
    "jaxsplice.site", {"type_id": _runtime.site_type_id, "type_info": _runtime.site_type_info}
)
jax.ffi.register_ffi_target(
    CPU, {"instantiate": _runtime.instantiate_cpu, "execute": _runtime.execute_cpu}
)
jax.ffi.register_ffi_target(FENCE, _runtime.fence_cpu)
# JAX also accepts "cuda", but what is registered under that name never reaches the plugin.
jax.ffi.register_ffi_target(CUDA, _runtime.execute_cuda, platform="CUDA")
jax.ffi.register_ffi_target(CUDA_CAPTURABLE, _runtime.execute_cuda_capturable, platform="CUDA")
jax.ffi.register_ffi_target(FENCE, _runtime.fence_cuda, platform="CUDA")


def export_checks() -> tuple[jax.export.DisabledSafetyCheck, ...]:
    """The `disabled_checks` that let `jax.export` accept native ops.

    The exported program holds each op's name and its library's key, but not the code. It runs in
    any process that has loaded the same library, with `js.native` or `js.load`.

    Example:
        >>> lib = js.native("void twice(float x, float& y) { y = 2 * x; }", "twice(x: f32) -> f32")
        >>> export = jax.export.export(jax.jit(lib.twice), disabled_checks=js.export_checks())
        >>> print(export(jnp.ones(2)).call(jnp.ones(2)))
        [2. 2.]
    """
    return tuple(map(jax.export.DisabledSafetyCheck.custom_call, ALL))
