"""Lays a batch out as the runtime expects it, and emits the custom call."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax.interpreters import mlir

from jaxsplice import _jax
from jaxsplice._errors import Error
from jaxsplice._jax import lower_with_sharding_in_types
from jaxsplice._kernels.kernel import Target
from jaxsplice._ops import once, partition, placement, sharding
from jaxsplice._ops.custom_call import CustomCall
from jaxsplice._ops.items import Axes, level_sizes, only, union
from jaxsplice._signature import ArraySpec

if TYPE_CHECKING:
    from jaxsplice._ops.call import Call

_kernel_p = _jax.Primitive("jaxsplice_kernel")
_kernel_p.multiple_results = True


def call_kernel(
    call: "Call", target: Target, axes: Sequence[Axes], operands: Sequence[Any]
) -> list[Any]:
    """One custom call for the whole batch. The runtime loops, and broadcasts axes of size 1."""
    signature = call.signature
    count = len(signature.arguments)
    sizes = level_sizes(axes, operands)
    # With `...`, the levels of a shared argument come first: each of its values is one call.
    shared = [
        own for own, array in zip(axes, signature.arguments, strict=False) if not array.takes_batch
    ]
    looped = union(shared, len(sizes))
    order = sorted(range(len(sizes)), key=lambda level: not looped[level])
    in_place = {result.in_place for result in signature.results}

    def laid_out(index: int) -> Any:
        own, operand = axes[index], operands[index]
        flat = signature.arguments[index].takes_batch and call.kernel.contiguous
        batch = [
            sizes[level] if own[level] or index in in_place or (flat and not looped[level]) else 1
            for level in order
        ]
        present = [order.index(level) for level in only(own, range(len(own)))]
        core = range(len(present), operand.ndim)
        if present != sorted(present):
            operand = operand.transpose(
                *sorted(range(len(present)), key=present.__getitem__), *core
            )
        shape = (*batch, *operand.shape[len(present) :])
        if len(shape) == operand.ndim:
            return operand
        return jax.lax.broadcast_in_dim(
            operand,
            shape,
            [*sorted(present), *range(len(batch), len(shape))],
            out_sharding=sharding.broadcast_sharding(shape, order, axes, operands),
        )

    with jax.named_scope(call.title):
        results = _kernel_p.bind(
            *map(laid_out, range(count)),
            *([placement.local_id(call.receiver, operands[count])] if call.receiver else []),
            call=call,
            target=target,
            batch=tuple(sizes[level] for level in order),
            loops=sum(looped),
        )
    if order == sorted(order):
        return list(results)
    back = [order.index(level) for level in range(len(order))]
    return [result.transpose(*back, *range(len(back), result.ndim)) for result in results]


@_kernel_p.def_effectful_abstract_eval
def _abstract_eval(
    *avals: Any, call: "Call", target: Target, batch: tuple[Any, ...], loops: int
) -> tuple[list[Any], Any]:
    every, count = (True,) * len(batch), len(call.signature.arguments)
    axes = [every] * count + [(False,) * len(batch)] * (len(avals) - count)
    results = [
        sharding.result_type(batch + result.shape, result.dtype, every, axes, avals)
        for result in call.results
    ]
    return results, call.effects


def _lower(
    ctx: Any, *values: Any, call: "Call", target: Target, batch: tuple[Any, ...], loops: int
) -> Any:
    signature = call.signature
    if ctx.module_context.lowering_parameters.for_export and not call.kernel.exportable:
        raise not_exportable(call.title)
    attributes = {"loops": str(loops)} if signature.takes_batch else {}
    if call.receiver is not None:
        attributes["object"] = call.receiver.type
        call.receiver.lowered(ctx)

    aliases = {r.in_place: i for i, r in enumerate(signature.results) if r.in_place is not None}
    return emit(
        ctx,
        values,
        call.title,
        target,
        ordered=bool(call.effects),
        attributes=attributes,
        aliases=aliases,
        operand_layouts=[memory_order(array, len(batch)) for array in signature.arguments],
        result_layouts=[memory_order(array, len(batch)) for array in signature.results],
        batch=batch,
        copies=placement.copies(call),
    )


mlir.register_lowering(_kernel_p, _lower)


def memory_order(array: ArraySpec, batch_rank: int) -> tuple[int, ...] | None:
    """The axes from minor to major, unless the array is row-major."""
    core = range(batch_rank, batch_rank + array.rank)
    return (*core, *reversed(range(batch_rank))) if array.fortran else None


def not_exportable(title: str) -> Error:
    return Error(
        f"{title} cannot be exported, because it depends on Python code or objects of this"
        " process. Only ops from js.native and js.load can"
    )


def emit(
    ctx: Any,
    values: Sequence[Any],
    title: str,
    target: Target,
    *,
    ordered: bool,
    attributes: Mapping[str, str] | None = None,
    aliases: Mapping[int, int] | None = None,
    operand_layouts: Sequence[Any] = (),
    result_layouts: Sequence[Any] = (),
    batch: tuple[Any, ...] = (),
    copies: tuple[Any, ...] = (),
) -> list[Any]:
    """The custom call itself. Operands and results past the given layouts are row-major.

    On several devices, an ordered call runs once, and a pure one on each shard of `batch`.
    """
    # The key is resolved when the program is compiled or loaded, which may be after the op is gone.
    if target.registration is not None:
        ctx.module_context.add_keepalive(target.registration)
    named = {"key": target.key, "statics": target.statics, **(attributes or {})}
    call = CustomCall(
        title,
        target.handler,
        tuple((name, value) for name, value in named.items() if value),
        tuple((aliases or {}).items()),
        tuple(operand_layouts),
        tuple(result_layouts),
        ordered,
    )
    if ordered:
        results = once.lower(ctx, values, call, copies)
    else:
        results = partition.lower(ctx, values, call, batch)
    pairs = zip(results, ctx.avals_out, strict=True)
    return [lower_with_sharding_in_types(ctx, result, aval) for result, aval in pairs]
