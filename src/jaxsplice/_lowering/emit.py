"""Lays a batch out as the runtime expects it, and emits the one custom call that runs it."""

import dataclasses
import math
from collections.abc import Sequence

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Effect, Primitive
from jax.extend.mlir import ir

from jaxsplice._core import avals
from jaxsplice._core.levels import BatchLayout, Levels
from jaxsplice._core.spec import Spec
from jaxsplice._core.types import Shape
from jaxsplice._errors import Error
from jaxsplice._jax import mlir, partitioner
from jaxsplice._kernels import handlers
from jaxsplice._kernels.kernel import Target
from jaxsplice._lowering import (
    cuda,
    exported,
    finish,
    folded,
    once,
    per_shard,
    reports,
    stored,
    without_shardy,
)
from jaxsplice._lowering.custom_call import CustomCall

# A call whose platform is known, and whose operands are laid out. It exists only while lowering.
_kernel_p = Primitive("jaxsplice_kernel")
_kernel_p.multiple_results = True


def call_kernel(
    spec: Spec,
    target: Target,
    levels: Sequence[Levels],
    operands: Sequence[Array],
    copies: tuple[str, ...],
    can_fail: bool,
    on_host: bool,
) -> list[Array]:
    """One custom call for the whole batch. The runtime loops, and broadcasts axes of size 1.

    `copies` names the axes of a shard_map along which devices would make the same write.
    `on_host` says that the CPU will run the kernel, as it does a staged one in a GPU program.
    """
    layout = spec.batch_layout(levels, operands)
    # On the CPU the runtime gives a pure function its batch in blocks, and copies only for one.
    in_blocks = on_host and not spec.effects
    call, arrays = describe(spec, target, layout), laid_out(spec, layout, operands, in_blocks)
    shapes = _result_shapes(spec, layout)
    folds = folded.is_needed(call.operand_orders, (each.shape for each in arrays))
    folds = folds or folded.is_needed(call.result_orders, shapes)
    with jax.named_scope(spec.title):
        results = _kernel_p.bind(
            *(folded.fold(call.operand_orders, arrays) if folds else arrays),
            spec=spec,
            target=target,
            layout=layout,
            call=folded.call(call) if folds else call,
            copies=copies,
            can_fail=can_fail,
        )
    if folds:
        results = folded.unfold(call.result_orders, results)
    return [layout.restored(*each) for each in enumerate(results)]


def _result_shapes(spec: Spec, layout: BatchLayout) -> list[Shape]:
    return [layout.result_shape(index) + each.shape for index, each in enumerate(spec.results)]


def laid_out(
    spec: Spec, layout: BatchLayout, operands: Sequence[Array], in_blocks: bool = False
) -> list[Array]:
    """The operands, as the runtime takes them."""
    arguments, handle = spec.split_operands(operands)

    def arranged(index: int, argument: Array) -> Array:
        shape = layout.argument_shape(index, spec.kernel.contiguous and not in_blocks)
        sharding = avals.broadcast_sharding(shape, layout.order, layout.levels, arguments)
        return layout.arranged(index, argument, shape, sharding)

    return [*(arranged(*each) for each in enumerate(arguments)), *handle]


def describe(spec: Spec, target: Target, layout: BatchLayout) -> CustomCall:
    """The custom call for operands that are `laid_out`."""
    signature, attributes = spec.signature, {}
    if signature.takes_batch:
        attributes["loops"] = str(sum(layout.looped))
    if spec.receiver is not None:
        attributes["object"] = spec.receiver.type
    return CustomCall.of(
        spec.title,
        target,
        attributes=attributes,
        aliases={r.in_place: i for i, r in enumerate(signature.results) if r.in_place is not None},
        operand_orders=list(map(layout.memory_order, signature.arguments)),
        result_orders=list(map(layout.memory_order, signature.results)),
        ordered=bool(spec.effects),
    )


@_kernel_p.def_effectful_abstract_eval
def _abstract_eval(
    *operands: ShapedArray, spec: Spec, target: Target, layout: BatchLayout, **lowering: object
) -> tuple[list[ShapedArray], frozenset[Effect]]:
    arguments, handle = spec.split_operands(operands)
    every, none = (True,) * len(layout.sizes), (False,) * len(layout.sizes)
    levels = [every] * len(arguments) + [none] * len(handle)
    results = [
        avals.result_aval(shape, result.dtype, every, levels, operands)
        for shape, result in zip(_result_shapes(spec, layout), spec.results, strict=True)
    ]
    return results, spec.effects


def _lower(
    context: mlir.Context,
    values: Sequence[ir.Value],
    *,
    spec: Spec,
    target: Target,
    layout: BatchLayout,
    call: CustomCall,
    copies: tuple[str, ...],
    can_fail: bool,
) -> list[ir.Value]:
    if context.for_export and not spec.kernel.exportable:
        raise not_exportable(spec.title)
    if target.handler == handlers.CPU and not context.for_export:
        shapes = [
            each.shape for each in spec.split_operands(spec.operands).arguments + spec.results
        ]
        if sizes := spec.kernel.specialise(spec.variant, shapes, math.prod(layout.sizes)):
            call = dataclasses.replace(call, attributes=(*call.attributes, (stored.SIZES, sizes)))
    return emit(context, values, target, call, layout.shape, copies, can_fail)


mlir.define_lowering(_kernel_p, _lower)


def not_exportable(title: str) -> Error:
    return Error(
        f"{title} cannot be exported, because it depends on Python code or objects of this"
        " process. Only ops from js.native and js.load can"
    )


def emit(
    context: mlir.Context,
    values: Sequence[ir.Value],
    target: Target,
    call: CustomCall,
    batch: Shape = (),
    copies: tuple[str, ...] = (),
    can_fail: bool = True,
) -> list[ir.Value]:
    """Emits a kernel's call. On several devices an ordered one runs once, and a pure one on each
    shard of `batch`. If it fails on any device, it fails on all.
    """
    without_shardy.refuse_aborts(context, call.title, call.ordered)
    # The key is resolved when the program is compiled or loaded, which may be after the op is gone.
    if target.registration is not None:
        context.keep_alive(target.registration)
    finish.when_lowered(context, patient=reports.can_be_patient(call.handler))
    if context.for_export:
        exported.expect_exported()
    marks = {
        stored.FAILS: can_fail and context.total_devices > 1 and _can_share_failure(context, call),
        stored.SAFE: context.for_export and not can_fail,
        stored.SHARD: context.automatic_devices < context.total_devices,  # Inside a shard_map.
    }
    told = ((name, "1") for name, holds in marks.items() if holds)
    call = dataclasses.replace(call, attributes=(*call.attributes, *told))
    if call.ordered:
        cuda.note_method(context, call, values)
        results = once.lower(context, values, call, copies)
    else:
        results = per_shard.lower(context, values, call, batch)
    return list(map(context.sharded_as, results, context.results))


def _can_share_failure(context: mlir.Context, call: CustomCall) -> bool:
    if context.automatic_devices == 1:
        return True
    if not context.takes_symbolic_shard_map:  # Sharing adds one, unless XLA is to split the call.
        return context.shard_map_mesh is None and per_shard.is_splittable(context)
    return call.ordered or partitioner.is_available()
