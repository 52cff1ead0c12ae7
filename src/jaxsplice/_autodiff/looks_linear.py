"""Tells from a rule's jaxpr whether it is linear in some inputs.

It follows the inputs through calls and control flow, and asks JAX about any other operation. An op
of ours that has no rule is taken to be linear.
"""

import enum
import functools
import operator
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params, primitives

from jaxsplice._core.function import Function, call_p, functions_in, jvp_p, trace
from jaxsplice._core.levels import ItemFunction
from jaxsplice._core.masks import Mask, only, parts, replaced
from jaxsplice._errors import Error
from jaxsplice._jax import rules
from jaxsplice._ops.call import Call


class _Terms(enum.Flag):
    """What a value may be the sum of. One with neither term is zero."""

    LINEAR = enum.auto()
    OFFSET = enum.auto()  # What is left when the inputs are zero.


_ZERO = _Terms(0)
_Values = tuple[_Terms, ...]
_CUSTOM = (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p)


class _NotLinear(Exception):
    """An operation may do something else to a value that depends on the inputs. It says what."""


_BENDS = "does something to the cotangent that is not linear, such as clipping or comparing it"


def why_not_linear(code: ClosedJaxpr, inputs: Sequence[Var], strictly: bool = False) -> str:
    """What the rule does that keeps it from looking linear, or else nothing.

    Unless `strictly`, this asks only what a transpose needs, which ignores an offset.
    """
    given = tuple(_Terms.LINEAR if each in inputs else _Terms.OFFSET for each in code.jaxpr.invars)
    try:
        results = _Reader(strictly).live_results(code, given)
    except _NotLinear as reason:
        return str(reason)
    adds = strictly and _Terms.OFFSET in _sum(results)
    return "may add a term that does not vanish with the cotangent" if adds else ""


def lacks_rules(function: Function) -> bool:
    if not isinstance(function, Call):
        return False
    own = function.definition
    rules = own.jvp, own.vjp, own.reference, own.transposes, own.automatic
    return not any(each.get() for each in rules)


class _Reader:
    def __init__(self, strictly: bool) -> None:
        self.strictly = strictly
        self.transposes = functools.cache(_transposes)  # A loop's body is read several times.

    def live_results(self, code: ClosedJaxpr, given: _Values) -> _Values:
        return self.results(rules.without_dead_code(code.jaxpr), given, code.consts)

    def results(self, jaxpr: Jaxpr, given: _Values, constants: Sequence[object] = ()) -> _Values:
        known = dict(zip(jaxpr.invars, given, strict=True))
        # In JAX 0.10 a jaxpr does not hold the values of its constants.
        constants = getattr(jaxpr, "consts", constants)
        known.update(zip(jaxpr.constvars, map(_of_constant, constants), strict=False))

        def read(atom: Var | Literal) -> _Terms:
            if isinstance(atom, Literal):
                return _of_constant(atom.val)
            terms = known.get(atom, _Terms.OFFSET)
            if _Terms.LINEAR in terms and not _has(jnp.inexact, atom):
                raise _NotLinear(_BENDS)  # An index or a flag that a kernel finds from the inputs.
            return terms

        for eqn in jaxpr.eqns:
            found = self.equation(eqn, tuple(map(read, eqn.invars)))
            known.update(zip(eqn.outvars, found, strict=True))
        return tuple(map(read, jaxpr.outvars))

    def equation(self, eqn: JaxprEqn, given: _Values) -> _Values:
        if eqn.primitive in (call_p, jvp_p):
            return self.op(eqn.params["function"], given)
        bodies = list(jaxprs_in_params(eqn.params))
        if eqn.primitive in (primitives.device_put_p, jax.lax.optimization_barrier_p):
            return given  # These pass on each array by itself.
        if eqn.primitive is primitives.cond_p:
            branches = [self.results(body, given[1:]) for body in bodies]
            return tuple(map(_sum, zip(*branches, strict=True)))
        if eqn.primitive is primitives.scan_p:
            (body,) = bodies
            scanned = sum(map(_differ_in_rank, eqn.invars, body.invars))
            count = len(body.outvars) - sum(map(_differ_in_rank, eqn.outvars, body.outvars))
            return self.loop(body, *parts(given, len(given) - count - scanned, count))
        if eqn.primitive is primitives.while_p:
            test, body = (eqn.params[name].jaxpr for name in ("cond_jaxpr", "body_jaxpr"))
            count = len(eqn.outvars)
            own, constants, carries = parts(
                given, len(test.invars) - count, len(body.invars) - count
            )
            carries = self.loop(body, constants, carries, ())
            self.results(test, own + carries)
            return carries
        is_custom = eqn.primitive in _CUSTOM and _Terms.LINEAR in _sum(given)
        if is_custom and (self.strictly or any(functions_in([eqn]))):
            # Its rule may say otherwise than its code.
            raise _NotLinear("passes the cotangent through a jax.custom_jvp or custom_vjp")
        if len(bodies) == 1 and _is_called_once(eqn, bodies[0]):
            return self.results(bodies[0], given)
        return (self.operation(eqn, given),) * len(eqn.outvars)

    def loop(self, body: Jaxpr, constants: _Values, carries: _Values, xs: _Values) -> _Values:
        """The body's results, after any number of rounds."""
        while True:
            found, ys = parts(self.results(body, constants + carries + xs), len(carries))
            before, carries = carries, tuple(map(operator.or_, carries, found))
            if carries == before:
                return carries + ys

    def op(self, function: Function, given: _Values) -> _Values:
        moving = tuple(_Terms.LINEAR in each for each in given)
        places, count = set(only(moving, range(len(given)))), len(function.results)
        for group in function.linear_groups():
            if places <= set(group) and (places or not any(given[index] for index in group)):
                return (_sum(given[index] for index in group),) * count
        if not places:
            return (_Terms.OFFSET,) * count
        if lacks_rules(function):
            return (_sum(only(moving, given)),) * count
        if meaning := function.reference if isinstance(function, Call) else function.one_item:
            return self.live_results(_traced(function, meaning), given)
        raise _unproven(function)  # A derivative shows neither an offset nor a step.

    def operation(self, eqn: JaxprEqn, given: _Values) -> _Terms:
        """The terms of all results of an equation that holds no code for us to follow."""
        moving = tuple(_Terms.LINEAR in each for each in given)
        if any(moving):
            if not self.transposes(eqn, moving):
                raise _NotLinear(_BENDS)
            linear = moving
        elif eqn.primitive is primitives.convert_element_type_p:
            return given[0]
        else:  # What is linear in zeros is zero.
            pairs = zip(given, _may_be_terms(eqn), strict=True)
            linear = tuple(terms == _ZERO and may for terms, may in pairs)
            if not (any(linear) and self.transposes(eqn, linear)):
                return _Terms.OFFSET
        # If it is linear in a further operand as well, that one is a term and not a factor.
        added = (
            terms
            for index, (terms, may) in enumerate(zip(given, _may_be_terms(eqn), strict=True))
            if terms == _Terms.OFFSET and may
            if self.transposes(eqn, (*linear[:index], True, *linear[index + 1 :]))
        )
        return _sum([*only(linear, given), *added, _left_untouched(eqn, given)])


def _left_untouched(eqn: JaxprEqn, given: _Values) -> _Terms:
    """The terms of entries that no index reaches, which JAX transposes as if they were zero."""
    if eqn.primitive is primitives.scatter_mul_p:
        return given[0]
    fill = eqn.params["fill_value"] if eqn.primitive is primitives.gather_p else None
    return _ZERO if fill is None or np.isnan(fill) else _of_constant(fill)  # A NaN will be seen.


def _traced(op: Function, meaning: ItemFunction) -> ClosedJaxpr:
    try:
        return trace(op.title, meaning, op.operands)
    except Error as error:
        raise _unproven(op) from error


def _unproven(op: Function) -> _NotLinear:
    return _NotLinear(
        f"passes the cotangent to {op.title}, whose rules do not show that it is linear in that, as"
        f" {op.title}.deftranspose(rule, wrt=...) would"
    )


def _of_constant(value: object) -> _Terms:
    """One that is on a device is not fetched."""
    if isinstance(value, np.ndarray | np.generic | int | float | complex) and not np.any(value):
        return _ZERO
    return _Terms.OFFSET


def _sum(values: Iterable[_Terms]) -> _Terms:
    return functools.reduce(operator.or_, values, _ZERO)


def _may_be_terms(eqn: JaxprEqn) -> Mask:
    """Which operands are numbers of the results' kind, and not indices or predicates."""
    kind = jnp.inexact if any(_has(jnp.inexact, each) for each in eqn.outvars) else jnp.integer
    gives = any(_has(kind, each) for each in eqn.outvars)
    return tuple(gives and _has(kind, each) for each in eqn.invars)


def _has(kind: type, atom: Var | Literal) -> bool:
    return jnp.issubdtype(getattr(atom.aval, "dtype", bool), kind)


def _is_called_once(eqn: JaxprEqn, body: Jaxpr) -> bool:
    """Whether the equation is a call. A reduction or a scatter runs its body on many scalars."""
    outside, inside = [*eqn.invars, *eqn.outvars], [*body.invars, *body.outvars]
    alike = len(eqn.invars) == len(body.invars) and len(outside) == len(inside)
    return alike and not any(map(_differ_in_rank, outside, inside))


def _differ_in_rank(outside: Var | Literal, inside: Var | Literal) -> bool:
    return getattr(outside.aval, "ndim", 0) != getattr(inside.aval, "ndim", 0)


def _transposes(eqn: JaxprEqn, linear: Mask) -> bool:
    if eqn.primitive is primitives.scatter_p and any(x.eqns for x in jaxprs_in_params(eqn.params)):
        return False  # JAX would transpose `.at[].apply` as if it were `.at[].set`.

    def transposed(*operands: Array) -> object:
        def apply(*moving: Array) -> object:
            return rules.apply_equation(eqn, *replaced(operands, linear, moving))

        moving = only(linear, operands)
        return jax.linear_transpose(apply, *moving)(apply(*moving))

    try:
        jax.make_jaxpr(transposed)(*(each.aval for each in eqn.invars))
    except Exception:  # JAX has many ways to say that it cannot transpose something.
        return False
    return True
