"""Host ops through JAX's own callback, on platforms where the runtime has no handler."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxsplice._kernels.views import Checker
from jaxsplice._ops.items import Axes, level_sizes, only, union

if TYPE_CHECKING:
    from jaxsplice._ops.call import Call


def call_back(call: "Call", axes: Sequence[Axes], operands: Sequence[Any]) -> list[Any]:
    """One callback for the whole batch. The function sees what the runtime would show it."""
    signature, sizes = call.signature, level_sizes(axes, operands)
    shared = [
        own for own, array in zip(axes, signature.arguments, strict=True) if not array.takes_batch
    ]
    looped = union(shared, len(sizes)) if signature.takes_batch else (True,) * len(sizes)
    types = [jax.ShapeDtypeStruct(sizes + result.shape, result.dtype) for result in call.results]

    def run(*given: Any) -> list[np.ndarray]:
        arrays = [
            np.expand_dims(np.asarray(array), tuple(i for i, has in enumerate(own) if not has))
            for array, own in zip(given, axes, strict=True)
        ]
        results = [np.empty(like.shape, like.dtype) for like in types]
        for position in np.ndindex(*only(looped, sizes)) if all(sizes) else ():
            place = iter(position)
            where = [next(place) if loops else None for loops in looped]
            _call_once(call, where, arrays, results)
        return results

    return list(jax.pure_callback(run, types, *operands))


def _call_once(
    call: "Call", where: Sequence[int | None], arrays: Sequence[Any], results: Sequence[Any]
) -> None:
    """`where` has an index for each level that is looped over."""
    signature = call.signature
    kernel: Any = call.kernel

    def part(array: np.ndarray, whole: bool) -> np.ndarray:
        index = [
            min(at, size - 1) if at is not None else slice(None) if whole else 0
            for at, size in zip(where, array.shape, strict=False)
        ]
        return array[(*index, ...)]

    def in_order(array: np.ndarray, rank: int, fortran: bool) -> np.ndarray:
        if not fortran:
            return np.array(array, order="C")
        core = range(array.ndim - rank, array.ndim)
        return np.moveaxis(np.moveaxis(array, core, core[::-1]).copy(), core, core[::-1])

    targets = [part(result, signature.takes_batch) for result in results]
    pairs = zip(targets, signature.results, strict=True)
    outs = tuple(in_order(target, declared.rank, declared.fortran) for target, declared in pairs)
    arguments = []
    for array, declared in zip(arrays, signature.arguments, strict=True):
        arguments.append(
            in_order(part(array, declared.takes_batch), declared.rank, declared.fortran)
        )
        arguments[-1].flags.writeable = kernel.copy
    for out, declared in zip(outs, signature.results, strict=True):
        if declared.in_place is not None:
            out[...] = arguments[declared.in_place]
            arguments[declared.in_place] = out
    keywords: dict[str, Any] = dict(call.statics)
    if kernel.out:
        keywords["out"] = outs if signature.returns_tuple else outs[0]
    returned = kernel.function(*arguments, **keywords)
    Checker(signature, kernel.out).store(returned, outs)
    for target, out in zip(targets, outs, strict=True):
        target[...] = out
