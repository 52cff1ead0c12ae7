"""Forward mode: a function and its tangents as one operation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from jaxsplice import _jax
from jaxsplice._errors import Error
from jaxsplice._ops import rules, sharding
from jaxsplice._ops.call import Call
from jaxsplice._ops.function import (
    Function,
    Mask,
    MissingRule,
    Type,
    functions_in,
    jvp_of,
    jvp_p,
    replaced,
    trace,
    zeros,
)
from jaxsplice._ops.items import (
    Axes,
    ItemFunction,
    level_sizes,
    map_items_to,
    only,
    union,
    with_axes,
)


@dataclass(frozen=True)
class Forward:
    """A way to compute a JVP for one item."""

    item: ItemFunction
    jaxpr: Any
    from_twin: bool


@dataclass(frozen=True, repr=False)
class Jvp(Function):
    """Takes the operands and the perturbed ones' tangents; gives the results and their tangents.

    It stays whole until it is known which mode is wanted. Forward mode runs it, so a fused kernel
    runs once. Reverse mode splits it in partial evaluation, and never runs the JVP rule.
    """

    primal: Function
    perturbed: Mask

    primitive = jvp_p

    @property
    def title(self) -> str:
        return self.primal.title

    @property
    def operands(self) -> tuple[Type, ...]:
        return self.primal.operands + only(self.perturbed, self.primal.operands)

    @property
    def results(self) -> tuple[Type, ...]:
        return self.primal.results + only(self.primal.differentiable, self.primal.results)

    @cached_property
    def effects(self) -> frozenset[Any]:
        found = set(self.primal.effects)
        if isinstance(self.forward, Forward):
            found |= self.forward.jaxpr.effects
        reverse = rules.vjp(self.primal, self.perturbed) if isinstance(self.primal, Call) else None
        if reverse is not None:
            first = reverse.forward
            found |= trace(self.title, lambda *xs: first(*xs)[0], self.primal.operands).effects
        return frozenset(found)

    @property
    def twin(self) -> ItemFunction | None:
        twin = self.primal.twin
        return twin and jvp_of(twin, self.perturbed)

    def __repr__(self) -> str:
        return f"jvp({self.primal!r})"

    @cached_property
    def forward(self) -> Forward | str:
        """The function's own rule, or else the twin's, or else why there is neither."""
        own, twin = self.primal.forward_rule(self.perturbed), self.twin
        problem = self.missing("defjvp(rule)")
        if own is not None:
            try:
                jaxpr = trace(self.title, own, self.operands)
                for function in functions_in(jaxpr.eqns):
                    function.check_runnable()
                return Forward(own, jaxpr, from_twin=False)
            except MissingRule as error:
                problem = str(error)
            except Error:
                raise
            except Exception:
                # JAX cannot differentiate something in a rule. A first-order rule's error is a bug.
                if twin is None or isinstance(self.primal, Call):
                    raise
        if twin is None:
            return problem
        count, outputs = len(self.perturbed), len(self.primal.results)

        def item(*operands: Any) -> list[Any]:
            return [*self.primal(*operands[:count]), *twin(*operands)[outputs:]]

        return Forward(item, trace(self.title, item, self.operands), from_twin=True)

    def missing(self, rule: str) -> str:
        """The message for a derivative that needs `rule`."""
        title, primal = self.title, self.primal
        if not isinstance(primal, Call):
            return (
                f"{title} has no rule for a derivative of this order; add {title}.defreference(fn)"
            )
        arguments = only(self.perturbed, [*primal.signature.arguments, None][: len(self.perturbed)])
        names = ", ".join(f"'{argument.name}'" for argument in arguments)
        mode = "forward" if rule.startswith("defjvp") else "reverse"
        known = primal.definition.rules
        if known.jvp or known.vjp:
            return (
                f"{title} has no rule for {mode}-mode derivatives. Add {title}.{rule} or"
                f" {title}.defreference(fn)"
            )
        return (
            f"{title} is differentiated with respect to {names}, but has no rule for that. Add"
            f" {title}.defjvp(rule), defvjp(fwd, bwd), deftranspose(rule) or defreference(fn). If"
            " no derivative is wanted, pass the value through jax.lax.stop_gradient"
        )

    def check_runnable(self) -> Forward:
        if isinstance(self.forward, str):
            raise MissingRule(self.forward)
        return self.forward

    def can_inline(self) -> bool:
        """Whether JAX can take the rule from here, in both modes and to any order."""
        primal, forward = self.primal, self.forward
        assert isinstance(primal, Call)
        known = primal.definition.rules
        if isinstance(forward, str) or known.vjp or (known.jvp and known.jvp.batched):
            return False
        if known.jvp is None:
            return True
        # No result, and no foreign call, may depend on a tangent.
        jaxpr = forward.jaxpr.jaxpr
        tangents = set(jaxpr.invars[len(self.perturbed) :])
        for eqn in jaxpr.eqns:
            foreign = list(functions_in([eqn]))
            if any(isinstance(v, _jax.Var) and v in tangents for v in eqn.invars):
                if foreign:
                    return False
                tangents.update(eqn.outvars)
            elif known.reference and any(function != primal for function in foreign):
                return False  # Higher orders may need the reference in place of that op's rules.
        results = jaxpr.outvars[: len(primal.results)]
        separate = not any(isinstance(v, _jax.Var) and v in tangents for v in results)
        return separate and self._transposes()

    def _transposes(self) -> bool:
        count, outputs = len(self.perturbed), len(self.primal.results)

        def transposed(*primals: Any) -> Any:
            def linear(*tangents: Any) -> list[Any]:
                return list(self.item(*primals, *tangents)[outputs:])

            cotangents = list(map(zeros, self.results[outputs:]))
            return jax.linear_transpose(linear, *self.operands[count:])(cotangents)

        try:
            trace(self.title, transposed, self.primal.operands)
        except Exception:  # Reverse mode will use the reference, or say what is missing.
            return False
        return True

    def item(self, *operands: Any) -> Sequence[Any]:
        return self.check_runnable().item(*operands)

    def result_axes(self, axes: Sequence[Axes]) -> list[Axes]:
        # jacfwd requires that the results are not batched by the tangents alone.
        # A tangent has the levels that its result would, if each operand had its tangent's too.
        own, tangents = axes[: len(self.perturbed)], axes[len(self.perturbed) :]
        moved = map(union, zip(only(self.perturbed, own), tangents, strict=True))
        derivatives = self.primal.result_axes(replaced(own, self.perturbed, list(moved)))
        return self.primal.result_axes(own) + list(only(self.primal.differentiable, derivatives))

    def check_vmap(self, batched: Mask) -> Mask:
        count = len(self.perturbed)
        if any(batched[count:]) and not any(batched[:count]) and _jax.WRITE in self.effects:
            raise Error(f"{self.title} has side effects, so its tangents cannot be batched by vmap")
        return self.primal.check_vmap(batched[:count]) + batched[count:]

    def run(self, axes: Sequence[Axes], operands: Sequence[Any]) -> list[Any]:
        forward, count = self.check_runnable(), len(self.perturbed)
        sizes, want = level_sizes(axes, operands), self.result_axes(axes)
        directions = tuple(not has for has in union(axes[:count]))
        if math.prod(only(directions, sizes)) == 0:
            outputs = len(self.primal.results)
            pairs = zip(want[outputs:], self.results[outputs:], strict=True)
            empty = [jnp.zeros(only(own, sizes) + like.shape, like.dtype) for own, like in pairs]
            return self.primal.bind(axes[:count], operands[:count]) + empty
        if isinstance(self.primal, Call) and not forward.from_twin:
            batched = rules.batched_jvp(self.primal, self.perturbed)
            if batched is not None:
                return self._run_directions(batched, directions, axes, operands)
        return map_items_to(forward.item, axes, operands, want)

    def _run_directions(
        self, rule: ItemFunction, directions: Mask, axes: Sequence[Axes], operands: Sequence[Any]
    ) -> list[Any]:
        """Merges the levels that only tangents have into the rule's one axis of directions."""
        count, outputs = len(self.perturbed), len(self.primal.results)
        sizes, items = level_sizes(axes, operands), tuple(not flag for flag in directions)
        shape = only(directions, sizes)

        def places(own: Axes) -> tuple[tuple[int, ...], range]:
            """Where an array has the levels of directions, and where the rule wants them."""
            start = sum(only(items, own))
            return only(only(own, directions), range(sum(own))), range(start, start + len(shape))

        merged = list(operands[:count])
        for own, tangent in zip(axes[count:], operands[count:], strict=True):
            full = union([own, directions])
            source, goal = places(full)
            tangent = jnp.moveaxis(with_axes(tangent, own, full, sizes), source, goal)
            sides = tangent.shape[: goal.start], tangent.shape[goal.stop :]
            merged.append(tangent.reshape(*sides[0], math.prod(shape), *sides[1]))
        want = self.result_axes(axes)
        kept = [only(items, own) for own in axes]
        aligned = sharding.align(self, kept, merged)  # A reshape forgets how size 1 is sharded.
        results = map_items_to(rule, kept, aligned, [only(items, own) for own in want])
        for index in range(outputs, len(results)):
            source, goal = places(want[index])
            tangent = results[index]
            sides = tangent.shape[: goal.start], tangent.shape[goal.start + 1 :]
            results[index] = jnp.moveaxis(
                tangent.reshape(sides[0] + shape + sides[1]), goal, source
            )
        return results
