"""A patch that keeps ordered calls inside a scan that is differentiated.

JAX moves whatever does not depend on the iteration out of such a loop, effects and all, so three
writes would become one. While it does that, each ordered call is disguised as a primitive that
always stays. So the pure work around it is hoisted as usual.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.extend.core.primitives import jit_p

from jaxsplice._jax import effects, rules
from jaxsplice._jax.features import ORDER

_loops = ORDER.find("jax._src.lax.control_flow.loops:")
_HOISTS = jax.__version_info__ < (0, 12, 2)  # Later versions move nothing out of a scan.
_hoist = _HOISTS and ORDER.find("jax._src.lax.control_flow.loops:_scan_known_hoisting")
ORDER.expect("jax._src.interpreters.partial_eval:JaxprTrace", "instantiate_const", "new_const")
# The effects of references, which name an operand by a position that the disguise would change.
_TIED_TO_OPERANDS = (
    ORDER.find("jax._src.effects:JaxprInputEffect"),
    ORDER.find("jax._src.core:InternalMutableArrayEffect"),
)


def patch_hoisting() -> None:
    ORDER.require()
    if not _HOISTS:
        return
    known = (["num_res"], ["num_ures", "num_sres"])
    if list(inspect.signature(_hoist).parameters)[2:] not in known:
        raise TypeError("what it takes and returns may have changed")

    def hoist(body: ClosedJaxpr, constants: Sequence[Array], residuals: int, *rest: int) -> object:
        if effects.ORDERED not in body.effects:
            return _hoist(body, constants, residuals, *rest)
        if any(isinstance(each, _TIED_TO_OPERANDS) for each in body.effects):
            return body, constants, [False] * residuals, []
        inside, *outside = _hoist(_rewritten(body, _pinned), constants, residuals, *rest)
        return _rewritten(inside, _unpinned), *outside

    _loops._scan_known_hoisting = hoist
    rules.partial_eval_rules[_pinned_p] = _stay


def _rewritten(closed: ClosedJaxpr, change: Callable[[JaxprEqn], JaxprEqn]) -> ClosedJaxpr:
    """Changes each equation that has effects. It splits a jit that has ours, as JAX can."""

    def visit(eqn: JaxprEqn) -> JaxprEqn:
        if not eqn.effects:
            return eqn
        if eqn.primitive is not jit_p or effects.ORDERED not in eqn.effects:
            return change(eqn)
        return eqn.replace(params={**eqn.params, "jaxpr": _rewritten(eqn.params["jaxpr"], change)})

    return ClosedJaxpr(closed.jaxpr.replace(eqns=list(map(visit, closed.eqns))), closed.consts)


@dataclass(frozen=True, eq=False)
class _Pinned:
    eqn: JaxprEqn


_pinned_p = Primitive("jaxsplice_pinned")
_pinned_p.multiple_results = True
# Our tokens keep it even if its own effects would not, as an unordered callback's would not.
_pinned_p.def_effectful_abstract_eval(
    lambda *_, pinned: ([v.aval for v in pinned.eqn.outvars], pinned.eqn.effects | effects.TOKENS)
)


def _is_high(*_: object, pinned: _Pinned) -> bool:
    """JAX expands high-level primitives, such as custom_root, only in code that admits to them."""
    eqn = pinned.eqn
    return eqn.primitive.is_high(*(each.aval for each in eqn.invars), **eqn.params)


_pinned_p.is_high = _is_high  # type: ignore[method-assign]


def _pinned(eqn: JaxprEqn) -> JaxprEqn:
    return eqn.replace(primitive=_pinned_p, params={"pinned": _Pinned(eqn)})


def _stay(trace: Any, *operands: Array, pinned: _Pinned) -> Sequence[Array]:
    """Adds an operand that is not known yet, since JAX runs at once a primitive that has none."""
    anchor = trace.instantiate_const(trace.new_const(np.False_))
    return rules.PartialEval(trace, operands).stage(_pinned_p, [anchor, *operands], pinned=pinned)


def _unpinned(eqn: JaxprEqn) -> JaxprEqn:
    if eqn.primitive is not _pinned_p:  # A guard that was added meanwhile: see `deferred`.
        return eqn
    original, (_anchor, *operands) = eqn.params["pinned"].eqn, eqn.invars
    return original.replace(invars=operands, outvars=eqn.outvars)
