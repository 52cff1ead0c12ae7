"""Patches that keep JAX's derivatives of loops from moving or repeating ordered calls.

Left alone, JAX hoists loop-invariant calls out of a scan, effects and all, so that three writes
become one. It also runs a while_loop twice. Loops without our effect keep JAX's own rules.
"""

import inspect
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NoReturn

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, Var, jaxpr_as_fun
from jax.lax import scan_p, while_p

from jaxsplice._errors import Error
from jaxsplice._jax import rules
from jaxsplice._jax.effects import ORDERED
from jaxsplice._jax.features import ORDER
from jaxsplice._jax.rules import Policy

_loops = ORDER.find("jax._src.lax.control_flow.loops:")
_hoist = ORDER.find("jax._src.lax.control_flow.loops:_scan_known_hoisting")
# Splits a jaxpr into its known and unknown parts.
_split_jaxpr = ORDER.find("jax._src.interpreters.partial_eval:partial_eval_jaxpr_nounits")


def patch_loops() -> None:
    ORDER.require()
    _patch_hoisting()
    _patch_checkpoint(scan_p, _split_scan)
    _patch_checkpoint(while_p, _refuse_while)
    _patch_while()


def _patch_hoisting() -> None:
    known = (["num_res"], ["num_ures", "num_sres"])
    if list(inspect.signature(_hoist).parameters)[2:] not in known:
        raise TypeError("what it takes and returns may have changed")

    def hoist(body: ClosedJaxpr, constants: Sequence[Array], residuals: int, *rest: int) -> object:
        if ORDERED in body.effects:
            return body, constants, [False] * residuals, []
        return _hoist(body, constants, residuals, *rest)

    _loops._scan_known_hoisting = hoist


def _patch_checkpoint(
    loop: Primitive, split: Callable[[Policy, Sequence[bool], JaxprEqn], object]
) -> None:
    own = rules.checkpoint_rules[loop]

    def rule(
        policy: Policy, unknown: Sequence[bool], instantiated: Sequence[bool], eqn: JaxprEqn
    ) -> object:
        if ORDERED not in eqn.effects:
            return own(policy, unknown, instantiated, eqn)
        if any(unknown):
            return split(policy, unknown, eqn)
        saved = [False] * len(eqn.outvars)
        return eqn, None, saved, saved, []

    rules.checkpoint_rules[loop] = rule


def _split_scan(policy: Policy, unknown: Sequence[bool], eqn: JaxprEqn) -> object:
    """Moves the checkpoint from around the scan to its body, which redoes no ordered call."""
    body = eqn.params["jaxpr"]
    with eqn.ctx.manager:
        step = jax.checkpoint(lambda *xs: jaxpr_as_fun(body)(*xs), policy=policy)
        params = {**eqn.params, "jaxpr": jax.make_jaxpr(step)(*body.in_avals)}
        scan = rules.trace_like(eqn, lambda *xs: scan_p.bind(*xs, **params))
        first, second, late, types = _split_jaxpr(scan, list(unknown), False)
    residuals = [Var(aval) for aval in types]
    known_inputs = list(compress(eqn.invars, [not flag for flag in unknown]))
    early_outputs = list(compress(eqn.outvars, [not flag for flag in late]))
    forward = rules.call_eqn(eqn, first, known_inputs, early_outputs + residuals)
    backward = rules.call_eqn(
        eqn, second, [*residuals, *compress(eqn.invars, unknown)], list(compress(eqn.outvars, late))
    )
    return forward, backward, late, late, residuals


def _patch_while() -> None:
    own = rules.partial_eval_rules[while_p]

    def rule(trace: object, *tracers: Array, **params: Any) -> object:
        effects = params["cond_jaxpr"].effects | params["body_jaxpr"].effects
        if ORDERED in effects and len(set(rules.PartialEval(trace, tracers).unknown)) > 1:
            _refuse_while()
        return own(trace, *tracers, **params)

    rules.partial_eval_rules[while_p] = rule


def _refuse_while(*_: object) -> NoReturn:
    raise Error(
        "a while_loop that calls a resource or a tap cannot be linearized or differentiated in"
        " reverse, because JAX would run it twice. Use lax.scan, or pass the loop's inputs through"
        " jax.lax.stop_gradient"
    )
