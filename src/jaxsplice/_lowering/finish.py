"""What is done to a program that has our calls, once all of it is lowered."""

import functools

from jax.extend.mlir import ir

from jaxsplice._errors import Error
from jaxsplice._jax import partitioner
from jaxsplice._jax.mlir import Context, HostCallbacks
from jaxsplice._lowering import (
    closed_over,
    cuda,
    empty,
    stored,
    together,
    unit_axes,
    without_shardy,
)
from jaxsplice._lowering.modules import Module, annotation, has_side_effect

# XLA compiles the computations of these into its own loops, and aborts if one has a custom call.
_ON_SCALARS = {
    "stablehlo.scatter": "a scatter, such as .at[].apply",
    "stablehlo.reduce": "lax.reduce",
    "stablehlo.reduce_window": "lax.reduce_window",
    "stablehlo.select_and_scatter": "select_and_scatter",
    "stablehlo.sort": "a sort",
    "stablehlo.map": "an elementwise map",
    "stablehlo.all_reduce": "a collective",
    "stablehlo.reduce_scatter": "a collective",
}


def when_lowered(context: Context, *, patient: bool) -> None:
    """Has `finish` run on the program that is being lowered."""
    context.when_lowered(
        functools.partial(
            finish,
            only_for_cpu=context.is_only_for_cpu,
            must_match=closed_over.would_hang(context),
            outermost=not (context.for_export or context.is_one_shard),
            patient=patient,
            shards=context.total_devices if context.is_one_shard else 0,
            functions=context.host_callbacks,
        )
    )


def finish(
    lowered: ir.Module,
    *,
    only_for_cpu: bool = True,
    must_match: bool = False,
    outermost: bool = False,
    patient: bool = False,
    shards: int = 0,
    functions: HostCallbacks | None = None,
) -> None:
    """`outermost` is for `cuda.inform_launchers`, and the last three for `share_failures`.

    With `must_match`, other processes run the program too, and theirs must be equal to it.
    """
    if must_match:
        closed_over.refuse(lowered)
    module = Module(lowered)
    calls = list(filter(stored.calls_kernel, module.custom_calls))
    for outer, call in [*zip(calls, calls, strict=True), *module.around(calls).items()]:
        if not only_for_cpu and annotation(outer, "_xla_compute_type") == "host":
            raise Error(
                f"{stored.attributes(call)['op']} cannot be called under"
                ' compute_on("device_host"), where XLA runs only its own operations. Call it'
                " outside: a CPU kernel or Python function runs on the host there too"
            )
        if outer.name in _ON_SCALARS:
            raise Error(
                f"{stored.attributes(call)['op']} cannot be called inside the computation of"
                f" {_ON_SCALARS[outer.name]}, where XLA runs only its own operations. Call it on"
                " whole arrays instead: write x.at[i].set(f(x[i])) for x.at[i].apply(f) with"
                " distinct indices, and reduce with lax.scan or lax.associative_scan"
            )
    ordered_on_shards = bool(module.shard_maps) and any(map(has_side_effect, calls))
    empty.mend(module)
    if not only_for_cpu:
        cuda.inform_launchers(module, outermost)
    together.share_failures(module, patient, shards, functions or [])
    if ordered_on_shards:
        unit_axes.hide(module)
    if not partitioner.is_shardy():
        without_shardy.mark_ordered_calls(Module(lowered))
