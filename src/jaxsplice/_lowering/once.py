"""Runs a call that has effects once in each process, however many devices run the program.

One device of each process makes the call with the whole of its arguments. All devices then take the
results of the first, so an array that JAX treats as replicated really is. If the call fails,
`together.py` makes the other devices fail too.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.export import is_symbolic_dim
from jax.extend.mlir import ir

from jaxsplice._errors import Error
from jaxsplice._jax import mlir
from jaxsplice._kernels import cuda, handlers
from jaxsplice._kernels.kernel import Target
from jaxsplice._kernels.python import HostKernel
from jaxsplice._lowering import stored, whole
from jaxsplice._lowering.custom_call import CustomCall
from jaxsplice._signature import Statics, parse

Names = tuple[str, ...]
"""Axes of a mesh."""


def lower(
    context: mlir.Context, values: Sequence[ir.Value], call: CustomCall, copies: Names = ()
) -> list[ir.Value]:
    """Inside a shard_map, the call runs once for each index of its axes, except for `copies`."""
    devices = context.automatic_devices
    if devices == 1 and context.shard_map_mesh is None:
        return call.lower(context, values)
    if context.lacks_mesh_devices:
        raise Error(
            f"{call.title} is in a shard_map or pmap over {context.total_devices} devices, but JAX"
            " does not compile this program for them, since it uses no array that is there. Give"
            " it a mapped argument, or call the shard_map inside `with jax.set_mesh(mesh):`"
        )
    sizes = (size for each in context.operands for size in each.shape)
    if devices > 1 and not mlir.FILLS_SIZES_IN_SHARD_MAP and any(map(is_symbolic_dim, sizes)):
        raise Error(
            f"{call.title} has no results, and an array of symbolic size on several devices, which"
            " needs JAX 0.12. Upgrade JAX, or export it with fixed sizes"
        )
    mesh = whole.mesh_of(context)
    free = tuple(mesh.auto_axes)
    if mesh.size > 1:
        context.shield_from_cache()
    if devices == 1 and not copies:
        return call.lower(context, values)

    def body(*operands: Array) -> list[Array]:
        # Outside a shard_map, devices that share the call's status at once wait for it anyway.
        waited_for = stored.FAILS in dict(call.attributes) and context.shard_map_mesh is None
        return _on_one_device(call, free + copies, operands, context.results, waited_for)

    return whole.lower(context, values, body)


def _on_one_device(
    call: CustomCall,
    axes: Names,
    operands: Sequence[Array],
    types: Sequence[ShapedArray],
    waited_for: bool,
) -> list[Array]:
    # The barriers order the call against the reads that other devices make inside a shard_map.
    _barrier(call.title, axes)
    index = jax.lax.axis_index(axes)
    results = jax.lax.cond(
        index == _first_of_process(call, axes),
        lambda: call(operands, types),
        lambda: [jnp.zeros(like.shape, like.dtype) for like in types],
    )
    if not waited_for:
        _barrier(call.title, axes)
    return [_from_first(result, index, axes) for result in results]


def _barrier(title: str, axes: Names) -> None:
    """No device makes a later ordered call until all have made their earlier ones."""
    (mark,) = _fence(title, jnp.zeros(1, jnp.uint8))
    _fence(title, jax.lax.psum(mark, axes))


def _fence(title: str, *arrays: Array) -> list[Array]:
    """Gives the arrays back in program order. The first is a mark: an empty report."""
    aliases = tuple((index, index) for index in range(len(arrays)))
    return CustomCall(title, handlers.FENCE, aliases=aliases, ordered=True)(arrays, arrays)


def _first_of_process(call: CustomCall, axes: Names) -> Array | int:
    """The index of the device that makes the call for this one's process."""
    if jax.process_count() == 1:
        return 0
    # Lowering is not told which devices will run the program, and XLA would take a constant to be
    # the same on all of them. So each device asks the runtime.
    target = (
        _process_index() if call.handler == handlers.CPU else cuda.in_gpu_program(_process_index())
    )
    (mine,) = CustomCall.of("process_index", target)([], [ShapedArray((), np.int32)])
    return jnp.argmax(jax.lax.all_gather(mine, axes) == mine)


@functools.cache
def _process_index() -> Target:
    index = np.int32(jax.process_index())
    target = HostKernel(parse("process_index() -> i32"), lambda: index).target(
        (), Statics({}), "cpu"
    )
    assert target is not None
    return target


def _from_first(value: Array, index: Array, axes: Names) -> Array:
    """The first device's value, bit for bit: a sum of floats would lose -0 and subnormals."""
    if jnp.iscomplexobj(value):
        return jax.lax.complex(*(_from_first(x, index, axes) for x in (value.real, value.imag)))
    if value.dtype == bool:
        return _from_first(value.astype(jnp.uint8), index, axes).astype(bool)
    size = value.dtype.itemsize
    bits = jax.lax.bitcast_convert_type(value, f"uint{8 * size}")
    wide = bits.astype(jnp.uint32) if size == 2 else bits  # NCCL has no 16-bit integers.
    total = jax.lax.psum(jnp.where(index == 0, wide, 0), axes)
    return jax.lax.bitcast_convert_type(total.astype(bits.dtype), value.dtype)
