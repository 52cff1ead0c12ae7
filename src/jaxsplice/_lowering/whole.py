"""Runs code on every device with the whole of its arguments, in a shard_map of our own."""

from collections.abc import Callable, Sequence

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from jaxsplice._jax import meshes, mlir, partitioner


def lower(
    context: mlir.Context, values: Sequence[ir.Value], body: Callable[..., list[Array]]
) -> list[ir.Value]:
    """Emits `body` where a shard_map holds every axis of `mesh_of(context)`."""
    mesh = mesh_of(context)
    if free := set(mesh.auto_axes):
        whole = PartitionSpec()
        body = jax.shard_map(
            body, mesh=mesh, in_specs=whole, out_specs=whole, axis_names=free, check_vma=False
        )
        values = list(map(_set_apart, values))
    with jax.sharding.use_abstract_mesh(mesh), meshes.untracked_varying_axes():
        plain = [ShapedArray(aval.shape, aval.dtype) for aval in context.operands]
        return context.with_types(plain, context.results).lower(body, values)


def _set_apart(value: ir.Value) -> ir.Value:
    """The same array, for a shard_map to gather.

    Given the array itself, XLA would compute it whole on each device, and all that follows from it.
    """
    if not partitioner.is_shardy():
        return value
    neither = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 0)
    return sdy.propagation_barrier(value, neither)


def mesh_of(context: mlir.Context) -> AbstractMesh:
    """The program's devices. The axes that no shard_map holds are automatic."""
    mesh, held = context.shard_map_mesh, frozenset[str]()
    if mesh is not None:
        # JAX leaves a shard_map out of the program if all of its axes have size 1.
        held = context.manual_axes if context.automatic_devices < mesh.size else held
    elif not meshes.concrete_mesh().empty:
        mesh = meshes.concrete_mesh().abstract_mesh  # shard_map is lowered with it in any case.
    else:
        mesh = AbstractMesh((context.total_devices,), ("jaxsplice",))
    kinds = tuple(AxisType.Manual if name in held else AxisType.Auto for name in mesh.axis_names)
    return mesh.update(axis_types=kinds)
