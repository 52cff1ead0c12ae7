"""Tells from a rule's jaxpr whether it is linear in some inputs. Our own ops are taken to be."""

from collections.abc import Sequence, Set

import jax
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.extend.core.primitives import device_put_p, scan_p

from jaxsplice._core.function import functions_in
from jaxsplice._core.masks import Mask, only, parts, replaced
from jaxsplice._jax import rules


def looks_linear(jaxpr: Jaxpr, inputs: Sequence[Var]) -> bool:
    """Whether JAX can transpose each of its own operations between these inputs and the results."""
    jaxpr = rules.without_dead_code(jaxpr)
    reached = _reached(jaxpr, inputs)
    for eqn in jaxpr.eqns:
        fed = _among(eqn.invars, reached)
        # A linear solve transposes as a whole, though the solver inside it is not linear.
        if any(fed) and not (_is_linear_inside(eqn, fed) or _transposes(eqn, fed)):
            return False
    return True


def _reached(jaxpr: Jaxpr, inputs: Sequence[Var]) -> set[Var]:
    reached = set(inputs)
    for eqn in jaxpr.eqns:
        fed = _among(eqn.invars, reached)
        if eqn.primitive is device_put_p:  # It moves each array by itself.
            reached.update(only(fed, eqn.outvars))
        elif any(fed):
            reached.update(eqn.outvars)
    return reached


def _among(atoms: Sequence[object], reached: Set[Var]) -> Mask:
    return tuple(isinstance(each, Var) and each in reached for each in atoms)


def _is_linear_inside(eqn: JaxprEqn, fed: Mask) -> bool:
    bodies = list(jaxprs_in_params(eqn.params))
    if eqn.primitive is scan_p:
        fed = _fed_in_any_step(eqn, bodies[0], fed)
    for body in bodies:  # Its parameters are the equation's last operands.
        pairs = zip(body.invars[::-1], fed[::-1], strict=False)
        if not looks_linear(body, [each for each, is_fed in pairs if is_fed]):
            return False
    return bool(bodies) or any(functions_in([eqn]))


def _fed_in_any_step(scan: JaxprEqn, body: Jaxpr, fed: Mask) -> Mask:
    """`fed`, and the carries that those operands reach in a later step."""
    scanned = sum(map(_is_stacked, scan.invars, body.invars))
    count = len(body.outvars) - sum(map(_is_stacked, scan.outvars, body.outvars))
    constants, carries, xs = parts(fed, len(fed) - count - scanned, count)
    for _ in range(count):
        reached = _reached(body, only(constants + carries + xs, body.invars))
        found = _among(body.outvars, reached)
        carries = tuple(a or b for a, b in zip(carries, found, strict=False))
    return constants + carries + xs


def _is_stacked(outside: Var | Literal, inside: Var | Literal) -> bool:
    return getattr(outside.aval, "ndim", 0) != getattr(inside.aval, "ndim", 0)


def _transposes(eqn: JaxprEqn, linear: Mask) -> bool:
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
