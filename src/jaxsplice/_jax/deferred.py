"""Tells us of each equation that JAX puts off, because some of its operands are not known yet.

Reverse mode and `jax.linearize` do that with whatever is applied to a tangent, by anyone's rule.
They split a program in two ways: by partial evaluation, and under `jax.checkpoint` by its own.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var
from jax.extend.core.primitives import linear_solve_p

from jaxsplice._errors import Error
from jaxsplice._jax import rules
from jaxsplice._jax.effects import ORDERED, calls_in
from jaxsplice._jax.features import ORDER, Feature

_partial_eval = ORDER.find("jax._src.interpreters.partial_eval:")
_split_checkpoint = ORDER.find(
    "jax._src.interpreters.partial_eval:_partial_eval_jaxpr_custom_cached"
)
_UsersVmapRule = ORDER.find("jax._src.custom_batching:ClosedRule")
# Only in versions where lax.custom_root is a high-level primitive.
_Root = Feature("").find("jax._src.lax.control_flow.solves:CustomRoot", fallback=())
_CustomJvp = Feature("").find("jax._src.hijax:CustomJVPTraced", fallback=())
_linearizations = _Root and ORDER.find("jax._src.interpreters.ad:primitive_linearizations")
_jvps = _Root and ORDER.find("jax._src.interpreters.ad:primitive_jvps")
_linearize_by_jvp = _Root and ORDER.find("jax._src.interpreters.ad:fallback_linearize_rule")


Apply = Callable[[Sequence[Array]], Sequence[Array]]


class Guard(Protocol):
    """What is added to an equation that is put off."""

    def note(self) -> Array:
        """Runs where the equation would have."""

    def around(
        self, note: Array, apply: Apply, operands: Sequence[Array], unknown: Sequence[bool]
    ) -> Sequence[Array]:
        """Runs where the equation does, which `apply` binds, and gives its results."""


@dataclass(frozen=True)
class Deferred:
    """An equation, without its operands."""

    primitive: Primitive
    params: Mapping[str, Any]

    @property
    def code(self) -> list[Jaxpr | ClosedJaxpr]:
        """The jaxprs that it holds."""
        values = (each if isinstance(each, tuple) else (each,) for each in self.params.values())
        return [each for some in values for each in some if isinstance(each, Jaxpr | ClosedJaxpr)]


def constants_in(code: Jaxpr | ClosedJaxpr) -> Iterator[Array]:
    """What a jaxpr closes over, at any depth."""
    yield from getattr(code, "consts", ())
    for eqn in code.eqns:
        yield from (each.val for each in eqn.invars if isinstance(each, Literal))
        for inner in Deferred(eqn.primitive, eqn.params).code:
            yield from constants_in(inner)


FindGuard = Callable[[Deferred], Guard | None]
_finders: dict[Primitive, FindGuard] = {}


def define_guards(primitive: Primitive, find: FindGuard) -> None:
    """Has `find` see our primitive and, after `patch_deferral`, those of JAX's that hold code."""
    _finders[primitive] = find
    rules.define_partial_eval(primitive, functools.partial(_stage, primitive))


def patch_deferral() -> None:
    ORDER.require()
    rules.define_partial_eval(linear_solve_p, functools.partial(_stage, linear_solve_p))

    # A rule for a primitive cannot leave an equation to JAX. So only those that have a guard get a
    # rule, by being disguised.
    def split(jaxpr: Jaxpr, *args: object) -> object:
        eqns = list(map(_disguised, jaxpr.eqns))
        if any(each.primitive is _guarded_p for each in eqns):
            jaxpr = jaxpr.replace(eqns=eqns)
        return _split_checkpoint(jaxpr, *args)

    _partial_eval._partial_eval_jaxpr_custom_cached = split
    rules.checkpoint_rules[_guarded_p] = _stage_in_checkpoint
    if _Root:
        _patch_high_level()


def _patch_high_level() -> None:
    """Linearizes two high-level primitives by splitting their JVP, if they have ordered calls.

    custom_root's own rule hides what it puts off. In JAX 0.11, that of `jax_custom_jvp3` runs the
    user's rule only in the backward pass, and nothing shows before then what that rule calls.
    """
    own = _linearizations[rules.high_level_p]
    # JAX's general rule cannot pass on a parameter named `_prim`, so this has it by another name.
    root_p = Primitive("jaxsplice_root")
    root_p.multiple_results = True
    _jvps[root_p] = lambda *args, root: _jvps[rules.high_level_p](*args, _prim=root)

    def rule(*args: object, _prim: Any) -> object:
        inner = _prim
        while isinstance(inner, rules.Batched):
            inner = inner.prim
        repeats = isinstance(inner, _CustomJvp) and (
            ORDERED in inner.effects or jax.__version_info__ < (0, 12)
        )
        if repeats or (isinstance(inner, _Root) and _has_ordered_calls(inner)):
            return _linearize_by_jvp(root_p, *args, root=_prim)
        return own(*args, _prim=_prim)

    _linearizations[rules.high_level_p] = rule


def _has_ordered_calls(root: Any) -> bool:
    _, guess, _, constants = root.in_avals
    tangents = jax.tree.map(lambda each: each.to_tangent_aval(), guess)
    solve = jax.make_jaxpr(root.tangent_solve)(constants, guess, tangents)
    return ORDERED in root.effects or ORDERED in solve.effects


def _guard_of(equation: Deferred) -> Guard | None:
    return next(filter(None, (find(equation) for find in _finders.values())), None)


def _stage(primitive: Primitive, step: rules.PartialEval, /, **params: object) -> list[Array]:
    def apply(operands: Sequence[Array]) -> list[Array]:
        return step.stage(primitive, operands, **params)

    if any(step.unknown) and (guard := _guard_of(Deferred(primitive, params))):
        with step.staging():
            return list(guard.around(guard.note(), apply, step.operands, step.unknown))
    return apply(step.operands)


_guarded_p = Primitive("jaxsplice_guarded")


def _disguised(eqn: JaxprEqn) -> JaxprEqn:
    may_read = eqn.primitive in _finders or ORDERED in eqn.effects
    if not may_read or eqn.primitive in rules.checkpoint_rules:
        return eqn
    guard = _guard_of(Deferred(eqn.primitive, eqn.params))
    if guard or _is_fused(eqn):
        return eqn.replace(primitive=_guarded_p, params={"eqn": eqn, "guard": guard})
    return eqn


def _is_fused(eqn: JaxprEqn) -> bool:
    """Whether it may be a JVP that gives results and tangents in one inseparable step."""
    if eqn.primitive.name == "custom_vmap_call":
        return not isinstance(eqn.params["rule"], _UsersVmapRule)
    return eqn.primitive.name in ("run_state", "remat_opt")


def _stage_in_checkpoint(
    policy: rules.Policy, unknown: Sequence[bool], instantiated: Sequence[bool], disguise: JaxprEqn
) -> object:
    eqn, guard = disguise.params["eqn"], disguise.params["guard"]
    late = [any(unknown)] * len(eqn.outvars)
    if not any(unknown):
        return eqn, None, late, late, []
    if _is_fused(eqn):
        raise Error(
            f"{calls_in(eqn.effects)} is inside the primitive '{eqn.primitive}', which JAX cannot"
            " linearize or differentiate in reverse. Put a jax.custom_vjp around that, or pass its"
            " arguments through jax.lax.stop_gradient"
        )

    def checked(note: Array, *operands: Array) -> Sequence[Array]:
        return guard.around(note, lambda xs: rules.apply_equation(eqn, *xs), operands, unknown)

    with eqn.ctx.manager:
        first = jax.make_jaxpr(lambda: guard.note())()
        note = Var(*first.out_avals)
        second = jax.make_jaxpr(checked)(note.aval, *(each.aval for each in eqn.invars))
    pairs = zip(eqn.invars, instantiated, strict=True)
    saved = [each for each, has in pairs if isinstance(each, Var) and not has]
    forward = rules.call_eqn(eqn, first, [], [note])
    backward = rules.call_eqn(eqn, second, [note, *eqn.invars], eqn.outvars)
    return forward, backward, late, late, [note, *saved]
