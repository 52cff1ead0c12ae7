"""Reverse mode: splits a JVP into a forward pass and a linear map that transposes to `bwd`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import jax
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from jaxsplice._autodiff.derived import Known, Linear
from jaxsplice._autodiff.forward import Jvp
from jaxsplice._core.function import MissingRule, Reverse, functions_in, trace, vjp_of
from jaxsplice._core.levels import (
    ItemFunction,
    Levels,
    all_with_levels,
    level_sizes,
    map_items,
    union,
)
from jaxsplice._core.masks import Mask, inverted, only, parts, replaced, scattered
from jaxsplice._core.types import type_of
from jaxsplice._errors import Error
from jaxsplice._ops.call import Call

_CONTAINERS = (tuple, list, dict, type(None))


@dataclass(frozen=True)
class ForwardPass:
    """What is known of a JVP before its tangents are."""

    results: list[Array]
    linear: Linear
    levels: tuple[Levels, ...]  # Those of all the linear map's operands.
    saved: list[Array]  # Its operands before the tangents.


@dataclass(frozen=True)
class _Residuals:
    """What a `fwd` rule saved, less its arrays."""

    tree: PyTreeDef
    arrays: Mask  # Which leaves they were.
    others: tuple[object, ...]

    def filled(self, values: Sequence[Array]) -> object:
        return self.tree.unflatten(
            replaced(scattered(self.arrays, values), inverted(self.arrays), self.others)
        )

    @property
    def is_plain(self) -> bool:
        """Whether it is only arrays in Python's containers, and so safe to compare."""

        def is_builtin(tree: PyTreeDef) -> bool:
            node = tree.node_data()
            return node is None or (
                node[0] in _CONTAINERS and all(map(is_builtin, tree.children()))
            )

        return not self.others and is_builtin(self.tree)


def forward_pass(jvp: Jvp, levels: Sequence[Levels], primals: Sequence[Array]) -> ForwardPass:
    reverse, cached = jvp.remembered("reverse", lambda: _choose(jvp))
    primal, own = jvp.primal, jvp.split_operands(levels).primals
    forms: list[_Residuals] = []

    def forward(*operands: Array) -> list[Array]:
        results, residuals = reverse.forward(*operands)
        leaves, tree = jax.tree.flatten(residuals)
        arrays = tuple(isinstance(leaf, Array | np.ndarray) for leaf in leaves)
        forms.append(_Residuals(tree, arrays, only(inverted(arrays), leaves)))
        return [*results, *only(arrays, leaves)]

    values, found = map_items(forward, own, primals)
    outputs, residuals = parts(values, len(primal.results))
    have, residual_levels = parts(found, len(primal.results))
    results = all_with_levels(outputs, have, primal.result_levels(own), level_sizes(own, primals))
    types = tuple(map(type_of, residuals, map(sum, residual_levels)))
    (form,) = forms
    linear = Linear(jvp, types, lambda xs, cts: reverse.backward(form.filled(xs), cts), cached)
    return ForwardPass(
        primal.as_results(own, primals, results),
        # Calls that share a linear map have `bwd` checked and lowered once.
        jvp.remembered((form, types), lambda: linear) if form.is_plain else linear,
        (*residual_levels, *levels),
        [*residuals, *primals],
    )


def narrowed(
    jvp: Jvp, levels: Sequence[Levels], operands: Sequence[Array], tangents: Sequence[Array]
) -> list[Array]:
    """The linear map's results, which have every level, with only those that the JVP's have.

    They differ from the second order on. As JAX's own slice, this transposes to a cotangent in one
    lane, where sharing it would count it in all.
    """
    want = jvp.split_results(jvp.result_levels(levels)).tangents
    have = [union(levels)] * len(want)
    return all_with_levels(tangents, have, want, level_sizes(levels, operands))


def _choose(jvp: Jvp) -> tuple[Reverse, Reverse | None]:
    """The first that works of: the VJP rule, the JVP rule transposed, an automatic VJP, and the
    reference's VJP.

    Where a reference backs up one of the others, this also gives the VJP that is backed up.
    """
    primal, perturbed = jvp.primal, jvp.perturbed
    own, reference = primal.reverse_rule(perturbed), primal.reference
    problem = jvp.missing("defvjp(fwd, bwd)", "reverse")
    if own is not None and isinstance(primal, Call):
        rule = primal.definition.vjp.get()
        try:
            _trace_both(jvp, own)
        except Exception as error:
            # A rule may insist that a cotangent is zero. Its transpose will tell whether it is.
            may_insist = rule and rule.symbolic_zeros and sum(primal.differentiable) > 1
            if isinstance(error, Error) or not may_insist:
                raise
    else:
        if own is None and jvp.way is not None and not jvp.way.from_reference:
            own = vjp_of(_as_custom_jvp(jvp), perturbed)
        try:
            if own is not None:
                _trace_both(jvp, own)
        except Exception as error:  # JAX has many ways to say that it cannot transpose something.
            own = None
            cause = str(error).partition("\n")[0] or type(error).__name__
            problem += f". Its existing rules cannot be transposed: {cause}"
    if own is None and isinstance(primal, Call) and (rules := primal.automatic_rules(perturbed)):
        own = rules.reverse
    if own is not None:
        return (own, None) if reference is None or jvp.effects else (_as_cache(jvp, own), own)
    if reference is not None:
        primal.note_use_of_reference()
        fallback = vjp_of(reference, perturbed)
        return Reverse(lambda *xs: (primal(*xs), fallback.forward(*xs)[1]), fallback.backward), None

    # jax.linearize needs no transpose, so the error waits until one is asked for.
    def refuse(residuals: object, cotangents: Sequence[Array | None]) -> NoReturn:
        raise MissingRule(problem, jvp.title)

    return Reverse(lambda *xs: (primal(*xs), ()), refuse), None


def _trace_both(jvp: Jvp, reverse: Reverse) -> None:
    """Raises now what the two halves would raise when they are lowered."""

    def both(primals: Sequence[Array], cotangents: Sequence[Array]) -> object:
        return reverse.backward(reverse.forward(*primals)[1], cotangents)

    types = jvp.primal.operands, jvp.split_results(jvp.results).tangents
    for function in functions_in(trace(jvp.title, both, types).eqns):
        function.check_runnable()


def _as_custom_jvp(jvp: Jvp) -> ItemFunction:
    """The primal function with only its JVP rule, for JAX to linearize and transpose."""
    primal = jvp.primal

    def rule(
        primals: Sequence[Array], tangents: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        values = jvp.one_item(*primals, *only(jvp.perturbed, tangents))
        results, derivatives = jvp.split_results(values)
        none = [jax.custom_derivatives.zero_from_primal(each, True) for each in results]
        return list(results), replaced(none, primal.differentiable, derivatives)

    function = jax.custom_jvp(lambda *operands: primal(*operands))
    function.defjvp(rule, symbolic_zeros=True)
    return function


def _as_cache(jvp: Jvp, own: Reverse) -> Reverse:
    """`own`, such that higher orders use the reference where they cannot differentiate the rules.

    Nothing can be known of the residuals' derivatives, so they are treated as a cache. `Known` and
    `Pullback` differentiate each half as a function of the primals.
    """

    def forward(*primals: Array) -> tuple[list[Array], object]:
        results, residuals = own.forward(*jax.lax.stop_gradient(primals))
        return Known(jvp.primal)(*primals, *results), residuals

    return Reverse(forward, own.backward)
