"""Keeps mesh axes of size 1 from counting as free around an ordered call.

XLA takes a side effect only where a shard_map holds every axis, and `once.py` asks for one. But
shard_maps over axes of size 1 are dropped, and XLA restates all meshes in the axes of one, whose
axes of size 1 are then held by nobody. It chooses the first of those with the most larger axes, so
each mesh gets a forerunner that has only those.
"""

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from jaxsplice._lowering import modules
from jaxsplice._lowering.modules import Module


def hide(module: Module) -> None:
    (body,) = modules.blocks_of(module.operation)
    for operation in modules.operations_of(body):
        if operation.name != "sdy.mesh":
            continue
        mesh = sdy.MeshAttr(operation.attributes["mesh"])
        larger = [axis for axis in mesh.axes if sdy.MeshAxisAttr(axis).size > 1]
        if 0 < len(larger) < len(mesh.axes):
            forerunner = sdy.MeshOp(
                "larger_axes", sdy.MeshAttr.get(larger, mesh.device_ids), ip=False
            )
            ir.InsertionPoint.at_block_begin(body).insert(forerunner)
            module.symbols.insert(forerunner)  # This makes its name unique.
