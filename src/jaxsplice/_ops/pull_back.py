"""Transposes a batch, and adds up the cotangents of the operands that its items share."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Literal, Var, jaxpr_as_fun

from jaxsplice._core import avals
from jaxsplice._core.function import Function, call_p, trace
from jaxsplice._core.levels import Levels, level_sizes, map_items, union, with_levels
from jaxsplice._core.masks import (
    Mask,
    inverted,
    only,
    parts,
    present,
    replaced,
    scattered,
    without_gaps,
)
from jaxsplice._core.spec import Spec
from jaxsplice._core.sums import CHUNK_BYTES, Cotangents, sum_items
from jaxsplice._core.types import ArrayType, type_of
from jaxsplice._jax import rules
from jaxsplice._ops.summed import SummedCall, Summing, size_in_bytes

_WORTH_FUSING = 1 << 20  # Bytes of cotangents. Fewer stay in the cache anyway.


def pull_back(
    function: Function,
    one_item: Callable[[list[Array | None], Cotangents], Sequence[Array | None]],
    levels: Sequence[Levels],
    operands: Sequence[Array | None],
    cotangents: Sequence[Array | None],
    chunk: bool = True,
) -> Cotangents:
    """Transposes a batch, given `one_item(operands, cotangents)`.

    Linear operands are None, as are zero cotangents.
    """
    known, nonzero = present(operands), present(cotangents)
    result_levels = only(function.differentiable, function.result_levels(levels))

    def flat(*arrays: Array) -> Sequence[Array | None]:
        values, given = parts(arrays, sum(known))
        return one_item(scattered(known, values), scattered(nonzero, given))

    linear = only(inverted(known), function.operands)
    return _sum_cotangents(
        function,
        flat,
        only(known, levels) + only(nonzero, result_levels),
        without_gaps(operands) + without_gaps(cotangents),
        only(inverted(known), levels),
        [size_in_bytes(like) if chunk else 0 for like in linear],
    )


def _sum_cotangents(
    origin: Function,
    one_item: Callable[..., Sequence[Array | None]],
    levels: Sequence[Levels],
    operands: Sequence[Array],
    want: Sequence[Levels],
    item_bytes: Sequence[int],
) -> Cotangents:
    """`sum_items`, as one operation if the runtime may be able to do the adding."""
    every, count = union(levels), math.prod(level_sizes(levels, operands))
    summing = Summing(tuple(own != every for own in want), max(own.count(False) for own in want))
    total = count * sum(only(summing.results, item_bytes))
    if (
        isinstance(total, int)
        and total >= _WORTH_FUSING
        and all(every)
        and summing.result_levels(levels) == list(want)
        # If JAX transposes this again, an operand that is still known must tell the batch's size.
        and sum(all(own[-summing.depth :]) for own in levels) >= 2
        and not avals.mesh_of(list(map(jax.typeof, operands))).explicit_axes
    ):
        given: list[Mask] = []

        def nonzero(*item: Array) -> list[Array]:
            found = one_item(*item)
            given.append(present(found))
            return avals.varying_as(without_gaps(found), item)

        types = map(type_of, operands, map(sum, levels))
        jaxpr = trace(origin.title, nonzero, [avals.type_among(each, operands) for each in types])
        summing = Summing(only(given[0], summing.results), summing.depth)
        if _added_at_source(jaxpr, summing) and not jaxpr.effects:
            return scattered(given[0], SummedItems(origin, jaxpr, summing).bind(levels, operands))
    return sum_items(one_item, levels, operands, want, item_bytes)


def _added_at_source(closed: ClosedJaxpr, summing: Summing) -> set[Var]:
    """The results to add up that come straight from one of our Functions, and have no other use."""
    jaxpr = closed.jaxpr
    read = [*jaxpr.outvars, *(each for eqn in jaxpr.eqns for each in eqn.invars)]
    uses = collections.Counter(each for each in read if isinstance(each, Var))
    plain = (e for e in jaxpr.eqns if e.primitive is call_p and not union(e.params["levels"]))
    made = {each for eqn in plain for each in eqn.outvars}
    wanted = (each for each in only(summing.results, jaxpr.outvars) if isinstance(each, Var))
    return {each for each in wanted if each in made and uses[each] == 1}


@dataclass(frozen=True, eq=False, repr=False)
class SummedItems(Function):
    """A jaxpr of one item over a batch, with some results added up. Derivatives see only that."""

    origin: Function
    jaxpr: ClosedJaxpr
    summing: Summing

    @property
    def title(self) -> str:
        return self.origin.title

    @property
    def x64(self) -> bool:
        return self.origin.x64

    @property
    def operands(self) -> tuple[ArrayType, ...]:
        return tuple(ArrayType(each.shape, each.dtype) for each in self.jaxpr.in_avals)

    @property
    def results(self) -> tuple[ArrayType, ...]:
        return tuple(ArrayType(each.shape, each.dtype) for each in self.jaxpr.out_avals)

    def __repr__(self) -> str:
        return f"sum({self.title})"

    def result_levels(self, levels: Sequence[Levels]) -> list[Levels]:
        return self.summing.result_levels(levels)

    def one_item(self, *operands: Array) -> Sequence[Array]:
        return list(jaxpr_as_fun(self.jaxpr)(*operands))

    def expand(self, levels: Sequence[Levels], operands: Sequence[Array]) -> list[Array]:
        return self.summing.in_xla(self.one_item, self.results, levels, operands)

    def expand_final(self, levels: Sequence[Levels], operands: Sequence[Array]) -> list[Array]:
        """Runs an equation at a time over the batch, so that a call can add up its own results."""
        jaxpr, sizes, every = self.jaxpr.jaxpr, level_sizes(levels, operands), union(levels)
        added, shared = _added_at_source(self.jaxpr, self.summing), (False,) * len(sizes)
        if not (added and all(isinstance(size, int) for size in sizes)):
            return self.expand(levels, operands)
        known = dict(zip(jaxpr.invars, zip(operands, levels, strict=True), strict=True))
        known |= {
            var: (x, shared) for var, x in zip(jaxpr.constvars, self.jaxpr.consts, strict=True)
        }

        ends = [*added, *only(inverted(self.summing.results), jaxpr.outvars)]

        def read(atom: Var | Literal) -> tuple[Array, Levels]:
            return known[atom] if isinstance(atom, Var) else (atom.val, shared)

        for eqn in jaxpr.eqns:
            values, own = [read(x)[0] for x in eqn.invars], [read(x)[1] for x in eqn.invars]
            summing = Summing(tuple(each in added for each in eqn.outvars), self.summing.depth)
            if any(summing.results) and union(own) != every:
                return self.expand(levels, operands)
            if any(summing.results):
                results = _added_up(eqn.params["function"], summing, own, values)
                have = summing.result_levels(own)
            else:
                results, have = map_items(functools.partial(rules.apply_equation, eqn), own, values)
                have = [each or shared for each in have]
            kept = [x for x, var in zip(results, eqn.outvars, strict=True) if var not in ends]
            if self._is_chunked(sizes) and any(size_in_bytes(x) > CHUNK_BYTES for x in kept):
                return self.expand(levels, operands)
            known |= zip(eqn.outvars, zip(results, have, strict=True), strict=True)

        def finished(atom: Var | Literal, is_sum: bool) -> Array:
            if isinstance(atom, Var) and atom in added:
                return known[atom][0]
            whole = with_levels(*read(atom), every, sizes)
            return whole.sum(range(len(sizes))[-self.summing.depth :]) if is_sum else whole

        return list(map(finished, jaxpr.outvars, self.summing.results))

    def _is_chunked(self, sizes: Sequence[int]) -> bool:
        """Whether `expand` would keep the size of intermediate values down."""
        summed = only(self.summing.results, self.results)
        return math.prod(sizes) * sum(map(size_in_bytes, summed)) > CHUNK_BYTES

    def transpose(
        self,
        levels: Sequence[Levels],
        operands: Sequence[Array | None],
        cotangents: Sequence[Array | None],
    ) -> Cotangents:
        linear = inverted(present(operands))

        def one_item(values: list[Array | None], cotangents: Cotangents) -> Sequence[Array]:
            def moved(*moving: Array) -> Sequence[Array]:
                return self.one_item(*without_gaps(replaced(values, linear, moving)))

            others = without_gaps(values + cotangents)
            types = [avals.type_among(like, others) for like in only(linear, self.operands)]
            given = avals.filled_among(cotangents, self.results, others)
            return jax.linear_transpose(moved, *types)(given)

        return pull_back(self, one_item, levels, operands, cotangents)


def _added_up(
    function: Function, summing: Summing, levels: Sequence[Levels], operands: Sequence[Array]
) -> list[Array]:
    if not isinstance(function, Spec):
        alone = [()] * len(operands)
        types = [avals.type_among(like, operands) for like in function.operands]
        jaxpr = trace(function.title, lambda *xs: function.expand_final(alone, xs), types)
        return SummedItems(function, jaxpr, summing).expand_final(levels, operands)
    if call := SummedCall.of(function, summing):
        return call.bind(levels, operands)
    return summing.in_xla(function, function.results, levels, operands)
