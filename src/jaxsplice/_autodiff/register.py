"""The primitives' rules for JAX's autodiff: JVP, partial evaluation and transposition."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jaxsplice._autodiff import reverse, stale
from jaxsplice._autodiff.derived import Pullback
from jaxsplice._autodiff.forward import Jvp
from jaxsplice._core import avals
from jaxsplice._core.function import (
    Function,
    MissingRule,
    call_p,
    jvp_of,
    jvp_p,
    under_its_settings,
)
from jaxsplice._core.levels import Levels, map_items_to
from jaxsplice._core.masks import Mask, inverted, only, present, replaced, scattered, without_gaps
from jaxsplice._core.types import is_inexact, zeros
from jaxsplice._jax import deferred, rules
from jaxsplice._ops import linearity
from jaxsplice._ops.call import Call


@under_its_settings
def _jvp(
    primals: Sequence[Array],
    tangents: Sequence[Array | None],
    *,
    function: Function,
    levels: tuple[Levels, ...],
) -> tuple[Sequence[Array], list[Array | None]]:
    perturbed = tuple(
        tangent is not None and is_inexact(like)
        for tangent, like in zip(tangents, function.operands, strict=True)
    )
    # A method's results may depend on what an earlier write received, so it always needs a rule.
    is_method = isinstance(function, Call) and function.receiver is not None
    if not any(perturbed) or not (any(function.differentiable) or is_method):
        return function.bind(levels, primals), [None for _ in function.results]
    jvp, both = Jvp.of(function, perturbed), levels + only(perturbed, levels)
    operands = [*primals, *without_gaps(only(perturbed, tangents))]
    found = _differentiate(jvp, both, operands)
    values = jvp.as_results(both, operands, found)
    results, derivatives = jvp.split_results(values)
    return without_gaps(results), scattered(function.differentiable, derivatives)


def _differentiate(
    jvp: Jvp, levels: tuple[Levels, ...], operands: list[Array]
) -> Sequence[Array | None]:
    """The results of `jvp`, bound whole or in terms of other operations. None is a zero tangent."""
    function = jvp.primal
    if isinstance(function, Call):
        if function.definition.vjp.get() is None:
            jvp.check_runnable()
        return jvp.expand(levels, operands) if jvp.can_inline else jvp.bind(levels, operands)
    own = jvp.split_operands(levels).primals
    if isinstance(function, Jvp) and not any(function.split_operands(jvp.perturbed).primals):
        return _along_tangents(jvp, function, own, operands)
    product_rule = linearity.jvp(function, jvp.perturbed)
    if product_rule is not None:
        one_item = jvp.flattened(product_rule)
        return map_items_to(one_item, levels, operands, jvp.result_levels(levels))
    if function.reference is not None:
        return jvp.bind(levels, operands)
    try:
        if isinstance(function, Pullback):
            one_item = jvp.flattened(function.forward_rule(jvp.perturbed))
            return map_items_to(one_item, levels, operands, jvp.result_levels(levels))
        expanded = jvp_of(lambda *xs: function.expand(own, xs), jvp.perturbed)
        return jvp.flattened(expanded)(*operands)
    except MissingRule as error:
        if error.title == jvp.title:
            raise
        raise MissingRule(
            f"{error}. It is called by a rule of {jvp.title}, which a higher-order derivative"
            f" differentiates; {jvp.title}.defreference(fn) would also do",
            error.title,
        ) from None


def _along_tangents(
    outer: Jvp, inner: Jvp, levels: Sequence[Levels], operands: Sequence[Array]
) -> list[Array | None]:
    """Differentiates a JVP in its tangents alone, as in `jvp(lambda t: jvp(f, x, t), t, dt)`.

    A JVP is linear in its tangents, so the answer is the same JVP at `dt`. No second-order rule is
    needed, and `f(x)` does not move.
    """
    point, dt = outer.split_operands(operands)
    x, t = inner.split_operands(point)
    moved = replaced(map(jnp.zeros_like, t), inner.split_operands(outer.perturbed).tangents, dt)
    derivatives = inner.split_results(inner.bind(levels, [*x, *moved])).tangents
    return [*inner.bind(levels, point), *(None for _ in derivatives), *derivatives]


def _splits(jvp: Jvp, unknown: Mask) -> bool:
    """Whether this is reverse mode's case: the primals are known, and some tangent is not."""
    primals, tangents = jvp.split_operands(unknown)
    return any(tangents) and not any(primals)


@under_its_settings
def _partial_eval(
    step: rules.PartialEval, *, function: Jvp, levels: tuple[Levels, ...]
) -> list[Array]:
    if not _splits(function, step.unknown):
        return step.stage(jvp_p, step.operands, function=function, levels=levels)
    primals, tangents = function.split_operands(step.operands)
    done = reverse.forward_pass(function, levels, list(map(step.value, primals)))
    found = step.stage(call_p, [*done.saved, *tangents], function=done.linear, levels=done.levels)
    with step.staging():
        return done.results + reverse.narrowed(function, levels, step.operands, found)


@under_its_settings
def _under_checkpoint(
    operands: Sequence[Array], unknown: Mask, *, function: Jvp, levels: tuple[Levels, ...]
) -> list[Array]:
    if not _splits(function, unknown):
        return function.expand(levels, operands)
    primals, tangents = function.split_operands(operands)
    done = reverse.forward_pass(function, levels, primals)
    found = call_p.bind(*done.saved, *tangents, function=done.linear, levels=done.levels)
    return done.results + reverse.narrowed(function, levels, operands, found)


@under_its_settings
def _transpose(
    cotangents: Sequence[Array | None],
    operands: Sequence[Array | None],
    types: Sequence[ShapedArray],
    *,
    function: Function,
    levels: tuple[Levels, ...],
) -> list[Array | None]:
    linear, given = inverted(present(operands)), only(function.differentiable, cotangents)
    if not any(present(given)):
        return [None for _ in operands]
    if isinstance(function, Jvp) and _splits(function, linear):
        found = _transpose_jvp(function, levels, operands, types, cotangents)
    else:
        found = function.transpose(levels, operands, given)
    pairs = zip(found, only(linear, types), strict=True)
    return scattered(linear, [None if c is None else avals.conform(c, aval) for c, aval in pairs])


def _transpose_jvp(
    jvp: Jvp,
    levels: Sequence[Levels],
    operands: Sequence[Array | None],
    types: Sequence[ShapedArray],
    cotangents: Sequence[Array | None],
) -> Sequence[Array | None]:
    """Transposes a JVP that was never split, by having JAX split it first."""
    linear = inverted(present(operands))

    def tangents(*moving: Array) -> tuple[Array, ...]:
        values = without_gaps(replaced(operands, linear, moving))
        return jvp.split_results(jvp.bind(levels, values)).tangents

    pairs = list(zip(cotangents, jvp.result_avals(levels, types), strict=True))
    given = tuple(
        avals.conform(zeros(aval), aval) if cotangent is None else cotangent
        for cotangent, aval in jvp.split_results(pairs).tangents
    )
    return jax.linear_transpose(tangents, *only(linear, types))(given)


for _primitive in (call_p, jvp_p):
    rules.define_jvp(_primitive, _jvp)
    rules.define_transpose(_primitive, _transpose)
rules.define_partial_eval(jvp_p, _partial_eval)
rules.define_checkpoint(jvp_p, _under_checkpoint)
deferred.define_guards(call_p, stale.guard_of)
