"""The primitives' own rules: types, evaluation, batching and lowering. Each asks the Function."""

from collections.abc import Sequence

from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Effect
from jax.extend.mlir import ir

from jaxsplice._core.function import Function, call_p, jvp_p, under_its_settings
from jaxsplice._core.levels import ItemFunction, Levels
from jaxsplice._core.masks import Mask, present
from jaxsplice._jax import mlir, rehearsals, rules


def _abstract_eval(
    *operands: ShapedArray, function: Function, levels: tuple[Levels, ...]
) -> tuple[list[ShapedArray], frozenset[Effect]]:
    return function.result_avals(levels, operands), function.effects


@under_its_settings
def _evaluate(*operands: Array, function: Function, levels: tuple[Levels, ...]) -> list[Array]:
    rehearsals.check_linen_trial(function.effects)
    return function.as_results(levels, operands, function.run_eagerly(levels, operands))


@under_its_settings
def _batch(
    axis: rules.MappedAxis,
    operands: Sequence[Array],
    dims: rules.Dims,
    *,
    function: Function,
    levels: tuple[Levels, ...],
) -> tuple[list[Array], rules.Dims]:
    """Makes the vmap's axis the outermost level."""
    batched = function.check_vmap(present(dims))
    operands = [
        axis.to_front(operand, dim) if has else operand
        for operand, dim, has in zip(operands, dims, batched, strict=True)
    ]
    deeper = [(has, *own) for has, own in zip(batched, levels, strict=True)]
    results = function.bind(deeper, operands)
    return results, [0 if own and own[0] else None for own in function.result_levels(deeper)]


@under_its_settings
def _lower(
    context: mlir.Context,
    values: Sequence[ir.Value],
    *,
    function: Function,
    levels: tuple[Levels, ...],
) -> Sequence[ir.Value]:
    def emit(body: ItemFunction) -> Sequence[ir.Value]:
        return context.lower(lambda *xs: function.as_results(levels, xs, body(*xs)), values)

    return function.lower(context, levels, emit)


def _prune(
    used: Mask, *, function: Function, levels: tuple[Levels, ...]
) -> tuple[Mask, dict[str, object]] | None:
    found = function.pruned(used)
    return found and (found[1], {"function": found[0], "levels": levels})


rules.define_pruning(call_p, _prune)
for _primitive in (call_p, jvp_p):
    _primitive.multiple_results = True
    _primitive.def_effectful_abstract_eval(_abstract_eval)
    _primitive.def_impl(_evaluate)
    rules.define_batching(_primitive, _batch)
    mlir.define_lowering(_primitive, _lower, platforms=("cpu", "cuda"))
