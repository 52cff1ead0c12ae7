"""Has a shard_map around an ordered call hold the axes of size 1 too.

XLA takes a side effect only where every mesh axis is held, and `once.py` asks for a shard_map over
those that the user's leave out. But JAX and XLA both drop one whose axes all have size 1.
"""

from collections.abc import Collection, Iterable

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from jaxsplice._lowering import modules
from jaxsplice._lowering.modules import Module, blocks_of
from jaxsplice._lowering.scopes import Scope

_CONSTRAINTS = ("sdy.sharding_constraint", "sdy.reshard")


def hold(module: Module, calls: Iterable[ir.Operation]) -> None:
    _hold_among(module, module.around(filter(modules.has_side_effect, calls)), Scope())


def _hold_among(module: Module, around: Collection[ir.Operation], outer: Scope) -> None:
    for shard_map, scope in outer.outermost(module, around):
        contents = list(module.within(blocks_of(shard_map)[0]))
        if len(scope.copies[0]) > 1:
            _hold_among(module, [each for each in contents if each in around], scope)
        elif scope.free:
            axes = [ir.StringAttr.get(name) for name, _ in scope.sizes if name not in outer.held]
            shard_map.attributes["manual_axes"] = sdy.ManualAxesAttr.get(axes)
            _drop_shardings(contents)


def _drop_shardings(operations: Iterable[ir.Operation]) -> None:
    """They may not name an axis that is held, and mean nothing where the rest have size 1."""
    for operation in operations:
        if operation.name in _CONSTRAINTS:
            modules.replace(operation, list(operation.operands))
        elif "sdy.sharding" in operation.attributes:
            del operation.attributes["sdy.sharding"]
