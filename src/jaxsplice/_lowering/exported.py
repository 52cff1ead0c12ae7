"""Readies the calls of an exported program for the place where another program calls it.

It may have been exported for one device and now run on several, or stand where XLA cannot run it.
"""

from collections.abc import Sequence

from jax.export import Exported
from jax.extend.mlir import ir

from jaxsplice._errors import Error
from jaxsplice._jax import exported_calls, mlir
from jaxsplice._lowering import finish, modules, stored, without_shardy


def expect_exported() -> None:
    """Called wherever a process shows that it may run exported programs."""
    exported_calls.patch(_adopt)


def _adopt(context: mlir.Context, program: Exported, functions: Sequence[ir.Operation]) -> None:
    calls = [each for function in functions for each in modules.custom_calls_in(function)]
    if not (calls := list(filter(stored.calls_kernel, calls))):
        return
    finish.when_lowered(context, patient=context.is_only_for_cpu)
    if context.total_devices == 1:
        return
    if any(map(modules.has_side_effect, calls)):
        context.shield_from_cache()
    for call in calls:
        told = stored.attributes(call)
        if program.nr_devices == 1:
            _refuse_on_several_devices(context, told["op"], modules.has_side_effect(call))
        if stored.SAFE not in told and stored.REPORT not in told:
            told[stored.FAILS] = "1"
        if context.automatic_devices < context.total_devices:
            told[stored.SHARD] = "1"
        stored.rewrite(call, told)


def _refuse_on_several_devices(context: mlir.Context, title: str, ordered: bool) -> None:
    without_shardy.refuse_aborts(context, title, ordered)
    if ordered and context.automatic_devices > 1:
        raise Error(
            f"{title} has no results, so it must run once, but its program was exported for one"
            f" device and is called on {context.automatic_devices}. Export it with arguments that"
            " are on those devices, or call it inside a shard_map over all of the mesh's axes"
        )
