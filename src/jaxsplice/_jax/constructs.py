"""Patches that have an ordered call run once inside any construct, or else refuse it by name.

Under vmap, a cond or a while_loop whose lanes differ runs its code for every lane. And a primitive
that holds code may fail to pass on that code's effects, after which JAX is free to drop it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, NoReturn

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Effect, Jaxpr, JaxprEqn, jaxpr_as_fun
from jax.extend.core.primitives import cond_p, linear_solve_p, while_p

from jaxsplice._errors import Error
from jaxsplice._jax import meshes, rehearsals, rules
from jaxsplice._jax.effects import ORDERED, calls_in, foreign, writes_in
from jaxsplice._jax.features import ORDER, Feature

_FRAME = "jax._src.interpreters.partial_eval:JaxprStackFrame"
_Frame = ORDER.find(_FRAME)
ORDER.expect(_FRAME, "add_eqn")
# The base of JAX's high-level primitives, which keep their parameters in an object.
_HighPrimitive = ORDER.find("jax._src.ad_checkpoint:RematTraced.__base__")
_CustomVjp = Feature("").find("jax._src.hijax:CustomVJPTraced", fallback=())
_OptRemat = Feature("").find("jax._src.hijax:OptRemat", fallback=())
_batch_jaxpr = ORDER.find("jax._src.interpreters.batching:batch_jaxpr2")
_lax = ORDER.find("jax._src.lax.lax:")
_COMBINER_TRACERS = {
    name: ORDER.find(f"jax._src.lax.lax:{name}")
    for name in ("_reduction_jaxpr", "_variadic_reduction_jaxpr")
}
_mlir = ORDER.find("jax._src.interpreters.mlir:")
_lower_jaxpr = ORDER.find("jax._src.interpreters.mlir:jaxpr_subcomp")

# Primitives that may hold ordered calls and yet have no effect. A linear solve also holds the code
# of its derivatives, which it does not run itself.
EXEMPT = {linear_solve_p}


def patch_constructs() -> None:
    ORDER.require()
    _patch_tracing()
    if rules.Batched:
        _patch_forgetful(rules.Batched, lambda batched: batched.prim.effects)
    if jax.__version_info__ < (0, 11):
        _patch_forgetful(_CustomVjp, lambda custom: custom.traced.jaxpr.effects)
        _patch_forgetful(_OptRemat, lambda custom: custom.traced_fwd.jaxpr.effects)
    _patch_combiners()
    _patch_lowering()
    _patch_batched_cond()
    _patch_batched_while()
    _patch_checked_while()
    rehearsals.patch_linen_trial()


def _patch_tracing() -> None:
    """Checks each equation as it is traced. By lowering, one with unused results is gone."""
    add = _Frame.add_eqn

    def add_checked(frame: object, eqn: JaxprEqn) -> None:
        if ORDERED in eqn.effects:
            if primitive := rehearsals.pure_primitive():
                _refuse_dropped(eqn.effects, f"the primitive '{primitive}'")
            rehearsals.check_linen_trial(eqn.effects, frame)
            # Only vmap makes a loop whose predicate has lanes.
            if eqn.primitive is while_p and eqn.params["cond_jaxpr"].out_avals[0].shape:
                _refuse_writes(eqn.effects, "while_loop", "Use lax.scan with a fixed length")
        elif eqn.primitive not in EXEMPT and (held := _effects_in(eqn.params.values())):
            _refuse_dropped(held, f"the primitive '{eqn.primitive}'")
        add(frame, eqn)

    _Frame.add_eqn = add_checked


def _effects_in(params: Iterable[object]) -> Set[Effect]:
    """The effects of the first jaxpr among these parameters that has ordered calls."""
    for value in params:
        found: Set[Effect] = frozenset()
        if isinstance(value, Jaxpr | ClosedJaxpr):
            found = value.effects
        elif isinstance(value, tuple):
            found = _effects_in(value)
        elif isinstance(value, _HighPrimitive):
            found = _effects_in(getattr(value, "params", {}).values())
        if ORDERED in found:
            return found
    return frozenset()


def _patch_forgetful(kind: Any, held: Callable[[Any], Set[Effect]]) -> None:
    """Has a high-level primitive declare the effects that it holds, if they include ours.

    Before JAX 0.12 a batched one declares none, and before 0.11 nor do those of `jax_custom_vjp3`.
    """
    own = kind.__init__

    def init(primitive: Any, *args: object, **kwargs: object) -> None:
        own(primitive, *args, **kwargs)
        if ORDERED not in primitive.effects and ORDERED in held(primitive):
            primitive.effects = frozenset(held(primitive))

    kind.__init__ = init


def _patch_combiners() -> None:
    """Checks a reduction's function before any rule can run it, as often as that rule likes."""

    def checked(trace: Callable[..., tuple[Jaxpr, object]]) -> Callable[..., object]:
        def trace_checked(*args: object, **kwargs: object) -> object:
            jaxpr, rest = trace(*args, **kwargs)
            if ORDERED in jaxpr.effects:
                raise Error(
                    f"{calls_in(jaxpr.effects)} cannot be called inside the computation of a"
                    " reduction or of .at[].apply, where XLA runs only its own operations. Call it"
                    " on whole arrays instead, or reduce with lax.scan"
                )
            return jaxpr, rest

        return trace_checked

    for name, trace in _COMBINER_TRACERS.items():
        setattr(_lax, name, checked(trace))


def _patch_lowering() -> None:
    """Catches a primitive whose code is hidden from tracing, and a shard_map that XLA fails on."""

    def lower(
        context: object, jaxpr: Jaxpr, names: object, tokens: Any, *args: object, **options: object
    ) -> object:
        if ORDERED in jaxpr.effects and ORDERED not in tokens.effects():
            place = f" ({names})" if str(names) else ""
            _refuse_dropped(jaxpr.effects, f"another library's primitive{place}")
        if ORDERED in jaxpr.effects and (free := meshes.axes_that_lose_order(context)):
            raise Error(
                f"{calls_in(jaxpr.effects)} runs in program order, which this version of JAX cannot"
                f" keep inside a shard_map that leaves {free} automatic. Leave out axis_names="
            )
        return _lower_jaxpr(context, jaxpr, names, tokens, *args, **options)

    _mlir.jaxpr_subcomp = lower


def _refuse_dropped(effects: Set[Effect], construct: str) -> NoReturn:
    raise Error(
        f"{calls_in(effects)} must run once and in program order, but is inside {construct}, which"
        " does not pass on effects. Call it outside and pass its result in, or use a stateless op"
        " there, from js.host or js.native"
    )


def _refuse_writes(effects: Set[Effect], construct: str, cure: str) -> None:
    if names := writes_in(effects):
        raise _WriteInLanes(
            f"{names} is inside a {construct} whose predicate differs between the lanes of a vmap,"
            f" so it would also run for the lanes that are off. {cure}, or make the predicate the"
            " same for all lanes, or use lax.map in place of vmap"
        )


class _WriteInLanes(Error, NotImplementedError):
    """JAX refuses its own callbacks in a batched cond with a NotImplementedError."""


def _patch_batched_cond() -> None:
    own = rules.batchers[cond_p]

    def rule(axis: object, operands: Sequence[Array], dims: rules.Dims, **params: Any) -> object:
        index_dim, *_ = dims
        effects = {each for branch in params["branches"] for each in branch.effects}
        if index_dim is None or "branches_platforms" in params or ORDERED not in effects:
            return own(axis, operands, dims, **params)
        _refuse_writes(effects, "cond", "Call it outside the cond")
        if foreign(effects):
            return own(axis, operands, dims, **params)
        batched, result_dims = _batch_jaxpr(_as_selection(params["branches"]), axis, tuple(dims))
        return jaxpr_as_fun(batched)(*operands), result_dims

    rules.batchers[cond_p] = rule


def _as_selection(branches: Sequence[ClosedJaxpr]) -> ClosedJaxpr:
    """A cond that runs every branch. JAX's own would batch every operand, even a handle."""

    def only_if(chosen: Array, operand: Array) -> Array:
        """Keeps a NaN in the derivative of a branch that is not chosen from spreading."""
        if not jax.dtypes.issubdtype(operand.dtype, np.inexact):
            return operand
        return jax.lax.select(chosen, operand, jax.lax.stop_gradient(operand))

    def selection(index: Array, operands: list[Array]) -> list[Array]:
        results = [
            jaxpr_as_fun(branch)(*(only_if(index == i, each) for each in operands))
            for i, branch in enumerate(branches)
        ]
        return [jax.lax.select_n(index, *choices) for choices in zip(*results, strict=True)]

    return jax.make_jaxpr(selection)(np.int32(0), branches[0].in_avals)


def _patch_batched_while() -> None:
    """If a batched predicate has an ordered call, JAX's lowering lets finished lanes run on."""
    own = rules.batchers[while_p]

    def rule(axis: object, operands: Sequence[Array], dims: rules.Dims, **params: Any) -> object:
        if ORDERED not in params["cond_jaxpr"].effects:
            return own(axis, operands, dims, **params)
        batched, result_dims = _batch_jaxpr(_with_carried_predicate(params), axis, tuple(dims))
        return jaxpr_as_fun(batched)(*operands), result_dims

    rules.batchers[while_p] = rule


def _patch_checked_while() -> None:
    """`checkify` runs a loop's predicate twice for each test: once more to find its errors."""
    checks = ORDER.find("jax._src.checkify:error_checks")
    check_jaxpr = ORDER.find("jax._src.checkify:checkify_jaxpr")
    ORDER.require()
    own = checks[while_p]

    def rule(*args: object, **params: Any) -> object:
        cond = params["cond_jaxpr"]
        if ORDERED not in cond.effects:
            return own(*args, **params)
        count = len(cond.in_avals) + params["body_nconsts"]
        *context, error, enabled = args[: len(args) - count]  # JAX 0.10 passes no context.
        operands = args[len(args) - count :]
        return check_jaxpr(*context, _with_carried_predicate(params), enabled, error, *operands)

    checks[while_p] = rule


def _with_carried_predicate(params: Mapping[str, Any]) -> ClosedJaxpr:
    """The same loop, but its body computes the predicate and carries it to the next test."""
    cond, body = params["cond_jaxpr"], params["body_jaxpr"]
    cond_types = cond.in_avals[: params["cond_nconsts"]]
    body_types = body.in_avals[: params["body_nconsts"]]

    def loop(for_cond: list[Array], for_body: list[Array], start: list[Array]) -> list[Array]:
        def tested(carry: list[Array]) -> tuple[Array, list[Array]]:
            (goes_on,) = jaxpr_as_fun(cond)(*for_cond, *carry)
            return goes_on, list(carry)

        def step(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            return tested(jaxpr_as_fun(body)(*for_body, *state[1]))

        return jax.lax.while_loop(lambda state: state[0], step, tested(start))[1]

    return jax.make_jaxpr(loop)(cond_types, body_types, body.in_avals[len(body_types) :])
