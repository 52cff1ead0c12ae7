"""Patches that keep JAX's derivatives from moving, repeating or dropping ordered calls.

Left alone, JAX runs a while_loop twice, and jax.checkpoint hoists calls out of a scan. Some
versions of checkpoint repeat or drop a call. Code without our effect keeps JAX's own rules.
"""

from collections.abc import Callable, Sequence, Set
from itertools import compress
from typing import Any, NoReturn

import jax
from jax import Array
from jax.extend.core import Effect, Jaxpr, JaxprEqn, Primitive, Var, jaxpr_as_fun, jaxprs_in_params
from jax.lax import scan_p, while_p

from jaxsplice._errors import Error
from jaxsplice._jax import rehearsals, rules
from jaxsplice._jax.effects import ORDERED, calls_in
from jaxsplice._jax.features import ORDER
from jaxsplice._jax.rules import Policy

# Splits a jaxpr into its known and unknown parts.
_split_jaxpr = ORDER.find("jax._src.interpreters.partial_eval:partial_eval_jaxpr_nounits")


_dead_code_rules = ORDER.find("jax._src.interpreters.partial_eval:dce_rules")
_checkpoint_p = ORDER.find("jax._src.ad_checkpoint:remat_p")
_NewCheckpoint = ORDER.find("jax._src.ad_checkpoint:RematTraced")
_checkpoints = ORDER.find("jax._src.ad_checkpoint:")
_prune_replay = ORDER.find("jax._src.ad_checkpoint:dce")
_custom_vmap_p = ORDER.find("jax._src.custom_batching:custom_vmap_p")
_optimize_remat_p = ORDER.find("jax._src.custom_derivatives:remat_opt_p")
_jvps = ORDER.find("jax.interpreters.ad:primitive_jvps")


def patch_derivatives() -> None:
    ORDER.require()
    _patch_checkpoint(scan_p, _split_scan)
    _patch_checkpoint(while_p, lambda policy, unknown, eqn: _refuse_while(eqn.effects))
    _patch_references()
    _patch_while()
    _patch_unused(_checkpoint_p)
    _patch_unused(rules.high_level_p)
    _patch_new_checkpoint()
    _patch_without_results(_custom_vmap_p, "call")
    _patch_without_results(_optimize_remat_p, "fwd_jaxpr")


def _patch_unused(primitive: Primitive) -> None:
    """Keeps an equation whose results are unused, if it has ordered calls.

    JAX 0.10 drops a checkpoint that uses no array, and 0.11 a high-level primitive such as
    custom_root, whatever effects they have.
    """
    own = _dead_code_rules[primitive]

    def rule(*args: Any) -> tuple[Sequence[bool], JaxprEqn | None]:
        eqn, (used, kept) = args[-1], own(*args)
        if kept is None and ORDERED in eqn.effects:
            return [True] * len(eqn.invars), eqn
        return used, kept

    _dead_code_rules[primitive] = rule


def _patch_new_checkpoint() -> None:
    """The checkpoint of `jax_remat3` computes everything again, so ours use the earlier one."""
    own = _NewCheckpoint.__call__

    def call(checkpoint: Any, *operands: Array) -> Sequence[Array]:
        if ORDERED not in checkpoint.jaxpr.effects:
            return own(checkpoint, *operands)
        return _checkpoint_p.bind(
            *operands,
            jaxpr=checkpoint.jaxpr.jaxpr,
            prevent_cse=getattr(checkpoint, "prevent_cse", True),
            differentiated=False,
            policy=checkpoint.policy,
        )

    def prune(replay: jax.stages.Traced, *args: object) -> object:
        """A call that only a rule makes first shows here, when it is too late to change course."""
        if ORDERED in replay.jaxpr.effects:
            raise Error(
                f"{calls_in(replay.jaxpr.effects)} is called by the derivative rule of a function"
                " that itself calls no resource or tap. With jax_remat3, jax.checkpoint would run"
                " that rule again. Make the call in the function too, or turn that flag off"
            )
        return _prune_replay(replay, *args)

    _NewCheckpoint.__call__, _checkpoints.dce = call, prune


def _patch_without_results(primitive: Primitive, code: str) -> None:
    """Leaves out of a derivative a primitive whose parameter `code` makes calls and gives nothing.

    JAX's own JVP takes the tangents too, so it would be put off until the backward pass.
    """
    own = _jvps[primitive]

    def rule(primals: Sequence[Array], tangents: Sequence[Array], **params: Any) -> object:
        if params[code].out_avals or ORDERED not in params[code].effects:
            return own(primals, tangents, **params)
        return primitive.bind(*primals, **params), []

    _jvps[primitive] = rule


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


def _patch_references() -> None:
    """Makes a checkpoint a plain call, if one of its loops has ordered calls and a reference.

    That loop is not run again, so the code around it would find the reference without its writes.
    """
    own = _checkpoint_p.bind

    def bind(*operands: Array, jaxpr: Jaxpr, **params: Any) -> Sequence[Array]:
        if _has_ordered_loop_with_reference(jaxpr):
            return jax.core.eval_jaxpr(jaxpr, (), *operands)
        return own(*operands, jaxpr=jaxpr, **params)

    _checkpoint_p.bind = bind


def _has_ordered_loop_with_reference(jaxpr: Jaxpr) -> bool:
    def has(eqn: JaxprEqn) -> bool:
        if eqn.primitive in (scan_p, while_p) and any(
            isinstance(each.aval, jax.ref.AbstractRef) for each in eqn.invars
        ):
            return True
        return any(map(_has_ordered_loop_with_reference, jaxprs_in_params(eqn.params)))

    return ORDERED in jaxpr.effects and any(has(e) for e in jaxpr.eqns if ORDERED in e.effects)


def _patch_while() -> None:
    own = rules.partial_eval_rules[while_p]

    def rule(trace: object, *tracers: Array, **params: Any) -> object:
        effects = params["cond_jaxpr"].effects | params["body_jaxpr"].effects
        step = rules.PartialEval(trace, tracers)
        if ORDERED not in effects or len(set(step.unknown)) <= 1:
            return own(trace, *tracers, **params)
        if trace not in rehearsals.linen_trials():
            _refuse_while(effects)
        return step.stage(while_p, tracers, **params)  # A trial throws away what it puts off.

    rules.partial_eval_rules[while_p] = rule


def _refuse_while(effects: Set[Effect]) -> NoReturn:
    linen = ". Flax's nn.scan would run it twice too, unless check_constancy_invariants=False"
    raise Error(
        f"{calls_in(effects)}: a while_loop that calls a resource or a tap cannot be linearized or"
        " differentiated in reverse, because JAX would run it twice. Use lax.scan, or pass the"
        f" loop's inputs through jax.lax.stop_gradient{linen if rehearsals.linen_trials() else ''}"
    )
