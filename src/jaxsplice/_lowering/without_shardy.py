"""What XLA's older partitioner needs of a program. JAX offers it before 0.12."""

from collections.abc import Iterable

from jax.extend.mlir import ir

from jaxsplice._kernels import handlers
from jaxsplice._lowering import modules, stored
from jaxsplice._lowering.modules import Module


def shard_maps_among(operations: Iterable[ir.Operation]) -> list[ir.Operation]:
    """For this partitioner a shard_map is a function."""
    functions = (each for each in operations if each.name == "func.func")
    return [each for each in functions if "shmap_body" in str(each.attributes["sym_name"])]


def mark_ordered_calls(module: Module) -> None:
    """Says of each ordered call in a shard_map that every device makes its own.

    XLA refuses a side effect that has no sharding, and infers none from a token or a constant.
    """
    for function in shard_maps_among(module.around(module.custom_calls)):
        for each in module.within(modules.blocks_of(function)[0]):
            if stored.handler_of(each) in handlers.ALL and modules.has_side_effect(each):
                each.attributes["mhlo.sharding"] = ir.StringAttr.get("{manual}")
