"""Forward mode: a function and its tangents as one operation."""

import copy
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Effect, Var

from jaxsplice._core import avals
from jaxsplice._core.function import (
    Forward,
    Function,
    MissingRule,
    functions_in,
    jvp_of,
    jvp_p,
    trace,
)
from jaxsplice._core.levels import (
    ItemFunction,
    Levels,
    level_sizes,
    map_items_to,
    union,
    with_levels,
)
from jaxsplice._core.masks import Mask, inverted, only, parts, replaced
from jaxsplice._core.types import ArrayType, zeros
from jaxsplice._errors import Error
from jaxsplice._jax import effects
from jaxsplice._kernels.kernel import Access
from jaxsplice._ops.call import Call

T = TypeVar("T")


class Dual(NamedTuple, Generic[T]):
    """A JVP's operands or results: all of the function's own, and then some of their tangents."""

    primals: tuple[T, ...]
    tangents: tuple[T, ...]


@dataclass(frozen=True)
class Way:
    """A way to compute a JVP for one item, which is known to run."""

    one_item: ItemFunction
    jaxpr: ClosedJaxpr
    from_reference: bool


@dataclass(frozen=True, repr=False)
class Jvp(Function):
    """Takes the operands and the perturbed ones' tangents; gives the results and their tangents.

    It stays whole until it is known which mode is wanted. Forward mode runs it, so a fused kernel
    runs once. Reverse mode splits it in partial evaluation, and never runs the JVP rule.
    """

    primal: Function
    perturbed: Mask

    primitive = jvp_p

    @classmethod
    def of(cls, primal: Function, perturbed: Mask) -> "Jvp":
        """Equal calls share one, and so what it has found out about their rules."""
        new = cls(primal, perturbed)
        return new.remembered("jvp", lambda: new)

    def remembered(self, key: Hashable, find: Callable[[], T]) -> T:
        """What `find` gives, or gave for an equal JVP of a call."""
        primal = self.primal
        return (
            primal.definition.remembered((self, key), find) if isinstance(primal, Call) else find()
        )

    @property
    def title(self) -> str:
        return self.primal.title

    @cached_property
    def operands(self) -> tuple[ArrayType, ...]:
        return self.primal.operands + only(self.perturbed, self.primal.operands)

    @cached_property
    def results(self) -> tuple[ArrayType, ...]:
        return self.primal.results + only(self.primal.differentiable, self.primal.results)

    @property
    def x64(self) -> bool:
        return self.primal.x64

    def split_operands(self, operands: Sequence[T]) -> Dual[T]:
        return Dual(*parts(operands, len(self.perturbed)))

    def split_results(self, results: Sequence[T]) -> Dual[T]:
        return Dual(*parts(results, len(self.primal.results)))

    def flattened(self, forward: Forward) -> ItemFunction:
        """A JVP of the primal function, on this one's flat operands and results."""

        def one_item(*operands: Array) -> list[Array]:
            results, tangents = forward(*self.split_operands(operands))
            return [*results, *tangents]

        return one_item

    @cached_property
    def effects(self) -> frozenset[Effect]:
        found = set(self.primal.effects)
        if self.way is not None:
            found |= self.way.jaxpr.effects
        if isinstance(self.primal, Call) and (reverse := self.primal.reverse_rule(self.perturbed)):
            first = reverse.forward
            found |= trace(self.title, lambda *xs: first(*xs)[0], self.primal.operands).effects
        return frozenset(found)

    @property
    def reference(self) -> ItemFunction | None:
        reference = self.primal.reference
        return reference and self.flattened(jvp_of(reference, self.perturbed))

    def note_use_of_reference(self) -> None:
        self.primal.note_use_of_reference()

    def __repr__(self) -> str:
        return f"jvp({self.primal!r})"

    @property
    def way(self) -> Way | None:
        """The function's own rule, or else the reference's, if there is either."""
        try:
            return self._require_way()
        except MissingRule:
            return None

    def check_runnable(self) -> None:
        self._require_way()

    def _require_way(self) -> Way:
        if isinstance(self._search, MissingRule):
            raise copy.copy(self._search)
        return self._search

    @cached_property
    def _search(self) -> Way | MissingRule:
        """What `_find_way` gives or raises. An error is copied, as its frames hold tracers."""
        try:
            return self._find_way()
        except MissingRule as error:
            return copy.copy(error)

    def _find_way(self) -> Way:
        own, reference = self.primal.forward_rule(self.perturbed), self.reference
        try:
            if own is not None:
                jaxpr = trace(self.title, self.flattened(own), self.operands)
                for function in functions_in(jaxpr.eqns):
                    function.check_runnable()
                return Way(self.flattened(own), jaxpr, from_reference=False)
        except MissingRule:
            if reference is None:
                raise
        except Error:
            raise
        except Exception:
            # JAX cannot differentiate something in a rule. A first-order rule's error is a bug.
            if reference is None or isinstance(self.primal, Call):
                raise
        if reference is None:
            raise MissingRule(self.missing("defjvp(rule)", "forward"), self.title)

        def one_item(*operands: Array) -> list[Array]:
            results = self.primal(*self.split_operands(operands).primals)
            return [*results, *self.split_results(reference(*operands)).tangents]

        return Way(one_item, trace(self.title, one_item, self.operands), from_reference=True)

    def missing(self, rule: str, mode: str) -> str:
        """The message for a derivative that needs `rule`."""
        title, primal = self.title, self.primal
        if not isinstance(primal, Call):
            return (
                f"{title} has no rule for a derivative of this order; add {title}.defreference(fn)"
            )
        automatic = primal.definition.automatic.get()
        if automatic and (refusal := automatic.refusal(primal, self.perturbed)):
            return refusal
        if primal.definition.jvp.get() or primal.definition.vjp.get():
            return (
                f"{title} has no rule for {mode}-mode derivatives. Add {title}.{rule} or"
                f" {title}.defreference(fn)"
            )
        moving = only(primal.split_operands(self.perturbed).arguments, primal.signature.arguments)
        names = ", ".join(f"'{argument.name}'" for argument in moving)
        return (
            f"{title} is differentiated with respect to {names}, but has no rule for that. Add"
            f" {title}.defjvp(rule), defvjp(fwd, bwd), deftranspose(rule) or defreference(fn)."
            f" {_without_rules(primal)}If no derivative is wanted, pass the value through"
            " jax.lax.stop_gradient"
        )

    @cached_property
    def can_inline(self) -> bool:
        """Whether JAX can take the rule from here, in both modes and to any order."""
        primal, way = self.primal, self.way
        assert isinstance(primal, Call)
        rule, has_reference = primal.definition.jvp.get(), primal.reference is not None
        if way is None or primal.definition.vjp.get() or (rule and rule.batched):
            return False
        if rule is None and (way.from_reference or primal.written_jvp(self.perturbed)):
            return True
        # No result, and no foreign call, may depend on a tangent.
        jaxpr = way.jaxpr.jaxpr
        tangents = set(self.split_operands(jaxpr.invars).tangents)
        for eqn in jaxpr.eqns:
            foreign = list(functions_in([eqn]))
            if any(isinstance(v, Var) and v in tangents for v in eqn.invars):
                if foreign:
                    return False
                tangents.update(eqn.outvars)
            elif has_reference and any(function != primal for function in foreign):
                return False  # Higher orders may need the reference in place of that op's rules.
        results = self.split_results(jaxpr.outvars).primals
        separate = not any(isinstance(v, Var) and v in tangents for v in results)
        return separate and self._transposes()

    def _transposes(self) -> bool:
        def transposed(*primals: Array) -> Sequence[Array]:
            def linear(*tangents: Array) -> tuple[Array, ...]:
                return self.split_results(self.one_item(*primals, *tangents)).tangents

            cotangents = tuple(map(zeros, self.split_results(self.results).tangents))
            tangents = self.split_operands(self.operands).tangents
            return jax.linear_transpose(linear, *tangents)(cotangents)

        try:
            trace(self.title, transposed, self.primal.operands)
        except Exception:  # Reverse mode will use the reference, or say what is missing.
            return False
        return True

    def one_item(self, *operands: Array) -> Sequence[Array]:
        way = self._require_way()
        if way.from_reference:
            self.note_use_of_reference()
        return way.one_item(*operands)

    def result_levels(self, levels: Sequence[Levels]) -> list[Levels]:
        # jacfwd requires that the results are not batched by the tangents alone.
        # A tangent has the levels that its result would, if each operand had its tangent's too.
        own, tangents = self.split_operands(levels)
        moved = map(union, zip(only(self.perturbed, own), tangents, strict=True))
        derivatives = self.primal.result_levels(replaced(own, self.perturbed, moved))
        return [*self.primal.result_levels(own), *only(self.primal.differentiable, derivatives)]

    def check_vmap(self, batched: Mask) -> Mask:
        primals, tangents = self.split_operands(batched)
        if any(tangents) and not any(primals) and effects.writes_in(self.effects):
            raise Error(f"{self.title} has side effects, so its tangents cannot be batched by vmap")
        return self.primal.check_vmap(primals) + tangents

    def expand(self, levels: Sequence[Levels], operands: Sequence[Array]) -> list[Array]:
        way, own = self._require_way(), self.split_operands(levels).primals
        sizes, want = level_sizes(levels, operands), self.result_levels(levels)
        directions = inverted(union(own))
        if math.prod(only(directions, sizes)) == 0:
            pairs = self.split_results(list(zip(want, self.results, strict=True))).tangents
            empty = [jnp.zeros(only(has, sizes) + like.shape, like.dtype) for has, like in pairs]
            return self.primal.bind(own, self.split_operands(operands).primals) + empty
        if isinstance(self.primal, Call) and not way.from_reference:
            batched = self.primal.directions_rule(self.perturbed)
            if batched is not None:
                return self._in_all_directions(batched, directions, levels, operands)
        return map_items_to(self.one_item, levels, operands, want)

    def _in_all_directions(
        self, rule: Forward, directions: Levels, levels: Sequence[Levels], operands: Sequence[Array]
    ) -> list[Array]:
        """Merges the levels that only tangents have into the rule's one axis of directions."""
        sizes, items = level_sizes(levels, operands), inverted(directions)
        shape = only(directions, sizes)

        def places(own: Levels) -> tuple[tuple[int, ...], range]:
            """Where an array has the levels of directions, and where the rule wants them."""
            start = sum(only(items, own))
            return only(only(own, directions), range(sum(own))), range(start, start + len(shape))

        def merged(own: Levels, tangent: Array) -> Array:
            full = union([own, directions])
            source, goal = places(full)
            tangent = jnp.moveaxis(with_levels(tangent, own, full, sizes), source, goal)
            batch, _, core = parts(tangent.shape, goal.start, len(shape))
            return tangent.reshape(*batch, math.prod(shape), *core)

        def separated(own: Levels, tangent: Array) -> Array:
            source, goal = places(own)
            batch, _, core = parts(tangent.shape, goal.start, 1)
            return jnp.moveaxis(tangent.reshape(batch + shape + core), goal, source)

        primals, tangents = self.split_operands(operands)
        given = [*primals, *map(merged, self.split_operands(levels).tangents, tangents)]
        kept, want = [only(items, own) for own in levels], self.result_levels(levels)
        aligned = avals.align(self.title, kept, given)  # A reshape forgets how size 1 is sharded.
        found = map_items_to(self.flattened(rule), kept, aligned, [only(items, w) for w in want])
        results, derivatives = self.split_results(found)
        return [*results, *map(separated, self.split_results(want).tangents, derivatives)]


def _without_rules(call: Call) -> str:
    """A sentence on the derivatives that an op can get with no rule, if there are any."""
    if call.kernel.access is Access.WRITE:
        return ""
    differences = f"{call.title}.def_finite_differences()"
    if call.signature.owner is not None:
        return f"To write none, call {differences}. "
    return (
        f"To write none, call {differences}, or for C++ source give js.native derive=True"
        ' (templates) or derive="enzyme" (any code whose source it sees). '
    )
