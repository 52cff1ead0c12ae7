"""Runs a call that has effects once in each process, however many devices run the program.

One device of each process makes the call with the whole of its arguments. All devices then take the
results of the first, so an array that JAX treats as replicated really is.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from jaxsplice import _jax
from jaxsplice._errors import Error
from jaxsplice._kernels import handlers
from jaxsplice._ops import partition
from jaxsplice._ops.custom_call import CustomCall

Names = tuple[Any, ...]

# A device that failed by itself would leave the others waiting in a collective, until XLA aborts
# the process. So the call writes its error in a buffer of this size, and every device raises it.
_REPORT_BYTES = 8192


def lower(ctx: Any, values: Sequence[Any], call: CustomCall, copies: Names = ()) -> list[Any]:
    """Inside a shard_map, the call runs once for each index of its axes, except for `copies`."""
    context, devices = ctx.module_context.axis_context, partition.device_count(ctx)
    if devices == 1 and not isinstance(context, mlir.SPMDAxisContext):
        return call.lower(ctx, values)
    mesh = _mesh(context, devices)
    free = tuple(mesh.auto_axes)
    if mesh.size > 1:
        _jax.shield_from_cache(ctx.module_context)
    if free and devices < mesh.size and not _jax.orders_partial_shard_map(devices):
        raise Error(
            f"{call.title} runs in program order, which this version of JAX cannot keep inside a"
            f" shard_map that leaves {free} automatic. Leave out axis_names="
        )
    if devices == 1 and not copies:
        return call.lower(ctx, values)

    def body(*operands: Any) -> list[Any]:
        return _on_one_device(call, free + copies, operands, ctx.avals_out)

    if free:
        whole = PartitionSpec()
        body = jax.shard_map(
            body, mesh=mesh, in_specs=whole, out_specs=whole, axis_names=set(free), check_vma=False
        )
    with jax.sharding.use_abstract_mesh(mesh), _jax.check_vma(False):
        plain = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_in]
        inner = ctx.replace(avals_in=plain)
        results = mlir.lower_fun(body)(inner, *values)
    ctx.set_tokens_out(inner.tokens_out)
    return list(results)


def _mesh(context: Any, free: int) -> Any:
    """The program's devices. The axes that no shard_map holds are automatic."""
    held = frozenset[Any]()
    if isinstance(context, mlir.SPMDAxisContext):
        mesh = context.mesh.abstract_mesh
        # JAX leaves a shard_map out of the program if all of its axes have size 1.
        held = context.manual_axes if free < mesh.size else held
    elif not _jax.concrete_mesh().empty:
        mesh = _jax.concrete_mesh().abstract_mesh  # shard_map is lowered with it in any case.
    else:
        mesh = AbstractMesh((context.num_devices,), ("jaxsplice",))
    kinds = tuple(AxisType.Manual if name in held else AxisType.Auto for name in mesh.axis_names)
    return mesh.update(axis_types=kinds)


def _on_one_device(
    call: CustomCall, axes: Names, operands: Sequence[Any], types: Sequence[Any]
) -> list[Any]:
    # The two sums are also barriers. They order the call against the reads that other devices make
    # inside a shard_map.
    (report,) = _fence(call.title, jnp.zeros(_REPORT_BYTES, jnp.uint8))
    report = jax.lax.psum(report, axes)
    reporting = dataclasses.replace(
        call,
        attributes=(*call.attributes, ("report", "1")),
        aliases=(*call.aliases, (len(operands), len(types))),
    )
    index = jax.lax.axis_index(axes)
    *results, report = jax.lax.cond(
        index == _first_of_process(axes),
        lambda: reporting([*operands, report], [*types, report]),
        lambda: [*(jnp.zeros(like.shape, like.dtype) for like in types), report],
    )
    if jax.process_count() > 1:
        failed = jax.lax.pmin(jnp.where(report[0] != 0, index, np.iinfo(np.int32).max), axes)
        report = jnp.where(index == failed, report, 0)
    results = [_from_first(result, index, axes) for result in results]
    return _fence(call.title, jax.lax.psum(report, axes), *results)[1:]


def _fence(title: str, *arrays: Any) -> list[Any]:
    """Gives the arrays back in program order. The first is a report, which it raises if any."""
    aliases = tuple((index, index) for index in range(len(arrays)))
    return CustomCall(title, handlers.FENCE, aliases=aliases, ordered=True)(arrays, arrays)


def _first_of_process(axes: Names) -> Any:
    if jax.process_count() == 1:
        return 0
    # Lowering is not told which devices will run the program, and XLA would take a constant to be
    # the same on all of them. So each device asks the runtime.
    mine = _process_index()()
    return jnp.argmax(jax.lax.all_gather(mine, axes) == mine)


@functools.cache
def _process_index() -> Any:
    from jaxsplice._host import host

    index = np.int32(jax.process_index())
    return host("process_index() -> i32")(lambda: index)


def _from_first(value: Any, index: Any, axes: Names) -> Any:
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
