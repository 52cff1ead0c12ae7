"""What XLA's older partitioner needs of a program. JAX offers it before 0.12."""

from collections.abc import Iterable

from jax.extend.mlir import ir

from jaxsplice._errors import Error
from jaxsplice._jax import mlir, partitioner
from jaxsplice._kernels import handlers
from jaxsplice._lowering import modules, stored
from jaxsplice._lowering.modules import Module


def refuse_aborts(context: mlir.Context, title: str, ordered: bool) -> None:
    """Raises for a call on which this partitioner would end the process."""
    if partitioner.is_shardy() or context.automatic_devices == 1:
        return
    if context.automatic_devices < context.total_devices:
        raise Error(
            f"{title} is in a shard_map that leaves some axes automatic, where XLA's older"
            " partitioner aborts on it. Leave out axis_names=, or set jax_use_shardy_partitioner"
        )
    arrays = [*context.operands, *context.results]
    explicit = any(each.sharding.mesh.explicit_axes for each in arrays)
    if ordered and explicit and any(0 in each.shape for each in arrays):
        raise Error(
            f"{title} has an empty array on a mesh with explicit axes, where XLA's older"
            " partitioner aborts on it. Set jax_use_shardy_partitioner"
        )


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
