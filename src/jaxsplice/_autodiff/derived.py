"""The Functions that reverse mode leaves in a program."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Var

from jaxsplice._autodiff.forward import Jvp
from jaxsplice._autodiff.looks_linear import lacks_rules, why_not_linear
from jaxsplice._core import avals
from jaxsplice._core.definition import VjpRule
from jaxsplice._core.function import (
    Forward,
    Function,
    Reverse,
    functions_fed_by,
    jvp_of,
    trace,
    vjp_of,
)
from jaxsplice._core.levels import ItemFunction, Levels, all_with_levels, level_sizes, map_items_to
from jaxsplice._core.masks import (
    Mask,
    inverted,
    only,
    parts,
    present,
    scattered,
    without_gaps,
)
from jaxsplice._core.sums import Cotangents
from jaxsplice._core.types import ArrayType, filled
from jaxsplice._errors import Error
from jaxsplice._ops.call import Call
from jaxsplice._ops.pull_back import pull_back

T = TypeVar("T")


class _KnownOperands(NamedTuple, Generic[T]):
    inputs: tuple[T, ...]
    values: tuple[T, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Known(Function):
    """`meaning(*inputs)`, whose values are already computed and follow the inputs as operands.

    Running it costs nothing. It is there so that a higher order can differentiate its meaning.
    """

    meaning: Function

    @property
    def title(self) -> str:
        return self.meaning.title

    @property
    def operands(self) -> tuple[ArrayType, ...]:
        return self.meaning.operands + self.meaning.results

    @property
    def results(self) -> tuple[ArrayType, ...]:
        return self.meaning.results

    @property
    def x64(self) -> bool:
        return self.meaning.x64

    def __repr__(self) -> str:
        return f"known({self.title})"

    def split_operands(self, operands: Sequence[T]) -> _KnownOperands[T]:
        return _KnownOperands(*parts(operands, len(self.meaning.operands)))

    def one_item(self, *operands: Array) -> Sequence[Array]:
        return self.meaning(*self.split_operands(operands).inputs)

    def expand_final(self, levels: Sequence[Levels], operands: Sequence[Array]) -> list[Array]:
        values, have = self.split_operands(operands).values, self.split_operands(levels).values
        sizes = level_sizes(levels, operands)
        return all_with_levels(values, have, self.result_levels(levels), sizes)


class _LinearOperands(NamedTuple, Generic[T]):
    residuals: tuple[T, ...]
    primals: tuple[T, ...]
    tangents: tuple[T, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Function):
    """The part of a JVP that gives its tangents. Transposing it runs `backward`."""

    jvp: Jvp
    residuals: tuple[ArrayType, ...]
    backward: Callable[[Sequence[Array], Cotangents], Sequence[Array | None]]
    # The VJP that `backward` is half of, if the residuals are a cache with no derivatives.
    cached: Reverse | None

    @property
    def x64(self) -> bool:
        return self.jvp.x64

    @property
    def title(self) -> str:
        return self.jvp.title

    @cached_property
    def operands(self) -> tuple[ArrayType, ...]:
        return self.residuals + self.jvp.operands

    @cached_property
    def results(self) -> tuple[ArrayType, ...]:
        return self.jvp.split_results(self.jvp.results).tangents

    @property
    def users_rule(self) -> VjpRule | None:
        """What `backward` runs, unless it is derived."""
        primal = self.jvp.primal
        return primal.definition.vjp.get() if isinstance(primal, Call) else None

    def __repr__(self) -> str:
        return f"linear({self.jvp.primal!r})"

    def split_operands(self, operands: Sequence[T]) -> _LinearOperands[T]:
        return _LinearOperands(*parts(operands, len(self.residuals), len(self.jvp.perturbed)))

    def check_runnable(self) -> None:
        self.jvp.check_runnable()
        if self.jvp.effects:
            raise Error(
                f"{self.title}: jax.linearize would repeat its side effects with each tangent. Use"
                " jax.jvp or jax.vjp"
            )

    def one_item(self, *operands: Array) -> Sequence[Array]:
        return self.expand([()] * len(operands), operands)

    def expand(self, levels: Sequence[Levels], operands: Sequence[Array]) -> list[Array]:
        self.check_runnable()
        jvp, own, given = self.jvp, self.split_operands(levels), self.split_operands(operands)
        inner = own.primals + own.tangents
        tangents = jvp.split_results(jvp.bind(inner, given.primals + given.tangents)).tangents
        have = jvp.split_results(jvp.result_levels(inner)).tangents
        sizes = level_sizes(levels, operands)
        return all_with_levels(tangents, have, self.result_levels(levels), sizes)

    def linear_groups(self) -> Sequence[tuple[int, ...]]:
        return [self.split_operands(range(len(self.operands))).tangents]

    def transpose(
        self,
        levels: Sequence[Levels],
        operands: Sequence[Array | None],
        cotangents: Sequence[Array | None],
    ) -> Cotangents:
        linear = self.split_operands(inverted(present(operands)))
        if any(linear.residuals + linear.primals):
            return super().transpose(levels, operands, cotangents)

        def one_item(values: list[Array | None], cotangents: Cotangents) -> Sequence[Array | None]:
            residuals, primals, _ = map(without_gaps, self.split_operands(values))
            return only(linear.tangents, self._pulled_back(residuals, primals, cotangents))

        return pull_back(self, one_item, levels, operands, cotangents, not self.jvp.effects)

    def _pulled_back(
        self, residuals: Sequence[Array], primals: Sequence[Array], cotangents: Cotangents
    ) -> Sequence[Array | None]:
        """`backward`, as one operation unless JAX can differentiate it as it stands."""
        nonzero, given = present(cotangents), without_gaps(cotangents)
        if self.jvp.effects:
            return self.backward(residuals, cotangents)
        types = tuple(map(jax.typeof, residuals)), tuple(map(jax.typeof, given))
        if (nonzero, types) not in self._pullbacks:
            self._pullbacks[nonzero, types] = self._as_pullback(nonzero, *types)
        if (pullback := self._pullbacks[nonzero, types]) is None:
            return self.backward(residuals, cotangents)
        return scattered(pullback.gives, pullback(*residuals, *primals, *given))

    @cached_property
    def _pullbacks(self) -> "dict[Hashable, Pullback | None]":
        return {}

    def _as_pullback(
        self, nonzero: Mask, residuals: Sequence[ShapedArray], given: Sequence[ShapedArray]
    ) -> "Pullback | None":
        found: list[Mask] = []

        def backward(residuals: Sequence[Array], given: Sequence[Array]) -> list[Array]:
            results = self.backward(residuals, scattered(nonzero, given))
            found.append(present(results))
            return without_gaps(results)

        jaxpr = trace(self.title, backward, (residuals, given))
        _, inputs = parts(jaxpr.jaxpr.invars, len(residuals))
        opaque = any(map(lacks_rules, functions_fed_by(jaxpr.jaxpr, inputs)))
        if jaxpr.effects or not (opaque or self.cached):
            return None
        # A cotangent that is zero here need not have a zero derivative in the reference.
        gives = (True,) * len(found[0]) if self.cached else found[0]
        if not all(nonzero):
            jaxpr = self._of_all_cotangents(nonzero, residuals, given)
        return Pullback(self, nonzero, gives, jaxpr)

    def _of_all_cotangents(
        self, nonzero: Mask, residuals: Sequence[ShapedArray], given: Sequence[ShapedArray]
    ) -> ClosedJaxpr:
        def every(*given: Array) -> list[Array]:
            return avals.filled_among(scattered(nonzero, given), self.results, given)

        def of_some(residuals: Sequence[Array], cotangents: Sequence[Array]) -> object:
            return self.backward(residuals, scattered(nonzero, only(nonzero, cotangents)))

        types = residuals, jax.make_jaxpr(every)(*given).out_avals
        sees_zeros = self.users_rule is not None and self.users_rule.symbolic_zeros
        return trace(self.title, of_some if sees_zeros else self.backward, types)


class _PullbackOperands(NamedTuple, Generic[T]):
    residuals: tuple[T, ...]
    primals: tuple[T, ...]
    cotangents: tuple[T, ...]


@dataclass(frozen=True, repr=False)
class Pullback(Function):
    """The transpose of a `Linear`. Running it runs `backward`, and transposing it gives that back.

    `backward` is differentiated as written where it can be, since it may clip or scale. Otherwise
    it is taken to be linear in its cotangents, and then the ops that it calls need no rule.
    """

    linear: Linear
    takes: Mask  # The cotangents that are not zero, among those of the differentiable results.
    gives: Mask  # Likewise, among those of the perturbed operands.
    # `backward`, of the residuals and all cotangents. A zero among those would pass for a constant.
    traced: ClosedJaxpr = field(compare=False)

    @property
    def title(self) -> str:
        return self.linear.title

    @cached_property
    def operands(self) -> tuple[ArrayType, ...]:
        residuals, primals, _ = self.linear.split_operands(self.linear.operands)
        return residuals + primals + only(self.takes, self.linear.results)

    @cached_property
    def results(self) -> tuple[ArrayType, ...]:
        return only(self.gives, self.linear.split_operands(self.linear.operands).tangents)

    @property
    def x64(self) -> bool:
        return self.linear.x64

    @property
    def reference(self) -> ItemFunction | None:
        jvp = self.linear.jvp
        if self.linear.cached is None or jvp.primal.reference is None:
            return None
        reverse = vjp_of(jvp.primal.reference, jvp.perturbed)
        return lambda *operands: self._from_primals(reverse, operands)

    def note_use_of_reference(self) -> None:
        self.linear.jvp.note_use_of_reference()  # It may be the pullback of another.
        if self.linear.users_rule is not None and (doubt := self._doubt):
            warnings.warn(
                f"a higher derivative of {self.title} uses its reference, which is right only if"
                f" its bwd rule is the true derivative. But that rule {doubt}. To have it"
                " differentiated as written, give rules to the ops that fwd and bwd call",
                RuntimeWarning,
                stacklevel=1,
            )

    def __repr__(self) -> str:
        return f"pullback({self.linear.jvp.primal!r})"

    def split_operands(self, operands: Sequence[T]) -> _PullbackOperands[T]:
        return _PullbackOperands(*self.linear.split_operands(operands))

    def one_item(self, *operands: Array) -> Sequence[Array]:
        cached = self.linear.cached
        return self._from_primals(cached, operands) if cached else self._from_residuals(*operands)

    def expand_final(self, levels: Sequence[Levels], operands: Sequence[Array]) -> list[Array]:
        return map_items_to(self._from_residuals, levels, operands, self.result_levels(levels))

    def _from_residuals(self, *operands: Array) -> list[Array]:
        residuals, _, cotangents = self.split_operands(operands)
        found = self.linear.backward(residuals, scattered(self.takes, cotangents))
        return avals.varying_as(filled(only(self.gives, found), self.results), operands)

    def _from_primals(self, reverse: Reverse, operands: Sequence[Array]) -> list[Array]:
        _, primals, cotangents = self.split_operands(operands)
        found = reverse.backward(reverse.forward(*primals)[1], scattered(self.takes, cotangents))
        return avals.varying_as(filled(only(self.gives, found), self.results), operands)

    def _leans_on_linearity(self, perturbed: Mask) -> bool:
        """Whether cotangents move through an op that lacks a rule, and nothing nonlinear shows."""
        if not any(self.split_operands(perturbed).cotangents):
            return False
        fed = functions_fed_by(self.traced.jaxpr, only(self.takes, self._inputs))
        return any(map(lacks_rules, fed)) and not self._doubt

    @property
    def _inputs(self) -> Sequence[Var]:
        """The cotangents that `traced` takes."""
        return parts(self.traced.jaxpr.invars, len(self.linear.residuals))[1]

    @property
    def _doubt(self) -> str:
        return why_not_linear(self.traced, self._inputs, strictly=True)

    def forward_rule(self, perturbed: Mask) -> Forward:
        residuals, primals, cotangents = self.split_operands(perturbed)
        if not self._leans_on_linearity(perturbed):
            return jvp_of(self.one_item, perturbed)
        others = residuals + primals + (False,) * len(cotangents)

        def forward(
            operands: Sequence[Array], tangents: Sequence[Array]
        ) -> tuple[Sequence[Array], Sequence[Array]]:
            at, moves = self.split_operands(operands), scattered(perturbed, tangents)
            along = filled(self.split_operands(moves).cotangents, at.cotangents)
            direct = self(*at.residuals, *at.primals, *along)
            if not any(others):
                return self(*operands), direct
            results, rest = jvp_of(self, others)(operands, without_gaps(only(others, moves)))
            return results, [a + b for a, b in zip(direct, rest, strict=True)]

        return forward

    def reverse_rule(self, perturbed: Mask) -> Reverse | None:
        # With none, reverse mode transposes the forward rule.
        leans = self._leans_on_linearity(perturbed)
        return None if leans else super().reverse_rule(perturbed)

    def transpose(
        self,
        levels: Sequence[Levels],
        operands: Sequence[Array | None],
        cotangents: Sequence[Array | None],
    ) -> Cotangents:
        linear = inverted(present(operands))
        wanted = self.split_operands(linear)
        if any(wanted.residuals + wanted.primals):
            return super().transpose(levels, operands, cotangents)
        if doubt := why_not_linear(
            self.traced, only(wanted.cotangents, only(self.takes, self._inputs))
        ):
            raise Error(
                f"the pullback of {self.title} cannot be transposed, because its bwd rule {doubt}."
                " Differentiate the pullback with jax.vjp instead"
            )

        def one_item(values: list[Array | None], tangents: Cotangents) -> Sequence[Array | None]:
            point = avals.filled_among(values, self.operands, without_gaps(values + tangents))
            if not self._leans_on_linearity(linear) or self.linear.jvp.way is None:
                reverse = vjp_of(self._from_residuals, linear)
                return reverse.backward(reverse.forward(*point)[1], tangents)
            at, types = self.split_operands(point), self.linear.split_operands(self.linear.operands)
            along = filled(scattered(self.gives, tangents), types.tangents)
            pushed = self.linear(*at.residuals, *at.primals, *along)
            return only(wanted.cotangents, only(self.takes, pushed))

        return pull_back(self, one_item, levels, operands, cotangents)
