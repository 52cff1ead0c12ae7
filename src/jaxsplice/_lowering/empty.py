"""Mends shard_maps, and the loops around them, that take or give nothing. XLA cannot compile those.

An empty operand crashes the compiler of JAX 0.11. With only tokens, XLA forgets which axes a
shard_map holds, and then fails unless that is all of them. An ordered call, or a sharded table,
puts shard_maps in a program whose author wrote none.
"""

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.extend.mlir.dialects import stablehlo as hlo

from jaxsplice._jax import mlir
from jaxsplice._lowering import modules, scopes
from jaxsplice._lowering.modules import LOOP, Module


def mend(module: Module) -> None:
    for outer in module.around(module.shard_maps):
        if outer.name == LOOP:
            _count_rounds(outer)
    for shard_map in module.shard_maps:
        _give_an_array(module, _make_inside(shard_map))


def _count_rounds(loop: ir.Operation) -> None:
    """Replaces a loop with one that also carries an unused count, which XLA later removes.

    XLA first drops from a loop the arrays that are empty, or that it finds never to change. It
    crashes if that leaves a loop that holds a shard_map and carries nothing.
    """
    number = mlir.tensor_type((), np.uint32)
    test, body = modules.blocks_of(loop)
    _, count = (block.add_argument(number, loop.location) for block in (test, body))
    end = modules.last_of(body)
    with ir.InsertionPoint(end), loop.location:
        modules.widened(end, [hlo.add(count, mlir.constant(np.uint32(1)))])
    with ir.InsertionPoint(loop), loop.location:
        modules.widened(loop, [mlir.constant(np.uint32(0))], [number])


def _make_inside(shard_map: ir.Operation) -> ir.Operation:
    """Replaces a shard_map that takes empty arrays with one whose body makes them."""
    (body,) = modules.blocks_of(shard_map)
    kept = [index for index, each in enumerate(body.arguments) if not _is_empty(each.type)]
    if len(kept) == len(body.arguments):
        return shard_map
    for index in sorted(set(range(len(body.arguments))) - set(kept), reverse=True):
        parameter = body.arguments[index]
        with ir.InsertionPoint.at_block_begin(body), shard_map.location:
            nothing = ir.DenseElementsAttr.get(np.empty(0, np.uint8), type=parameter.type)
            parameter.replace_all_uses_with(hlo.constant(nothing))
        body.erase_argument(index)
    shardings = scopes.shardings_of(shard_map, "in_shardings")
    return modules.rebuilt(
        shard_map,
        [shard_map.operands[index] for index in kept],
        attributes={
            "in_shardings": sdy.TensorShardingPerValueAttr.get([shardings[index] for index in kept])
        },
    )


def _give_an_array(module: Module, shard_map: ir.Operation) -> None:
    """Replaces a shard_map that passes only tokens with one that also gives an unused scalar."""
    values = [*shard_map.operands, *shard_map.results]
    arrays = [each.type for each in values if isinstance(each.type, ir.RankedTensorType)]
    if len(arrays) == len(values) or not all(map(_is_empty, arrays)):
        return
    (body,) = modules.blocks_of(shard_map)
    end = modules.last_of(body)
    with ir.InsertionPoint(end), shard_map.location:
        scalar = hlo.constant(ir.DenseElementsAttr.get(np.zeros((), np.uint8)))
    modules.widened(end, [scalar])
    shardings = scopes.shardings_of(shard_map, "out_shardings")
    whole = scopes.whole(scopes.mesh_of(module, shard_map), [scalar.type])
    modules.widened(
        shard_map,
        results=[scalar.type],
        attributes={"out_shardings": sdy.TensorShardingPerValueAttr.get(shardings + whole)},
    )


def _is_empty(kind: ir.Type) -> bool:
    return isinstance(kind, ir.RankedTensorType) and kind.has_static_shape and 0 in kind.shape
