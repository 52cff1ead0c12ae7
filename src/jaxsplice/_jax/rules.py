"""Gives a primitive its rules for vmap and for derivatives.

JAX's tables of rules, and the objects that it hands to them, stay in this module. A rule that is
registered here sees plain arrays, and None for a zero or for an operand that is being transposed.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, Var, set_current_trace

from jaxsplice._jax.features import CHECKPOINT, DERIVATIVES, OPS, ORDER, Feature

_BATCHING = "jax.interpreters.batching"
_AD = "jax.interpreters.ad"
_PARTIAL_EVAL = "jax._src.interpreters.partial_eval"

# The "fancy" table, because JAX skips an ordinary batching rule when no operand is batched.
batchers = OPS.find(f"{_BATCHING}:fancy_primitive_batchers", fallback={})
_bdim_at_front = OPS.find(f"{_BATCHING}:bdim_at_front")
OPS.expect("jax._src.interpreters.batching:AxisData", "size", "explicit_mesh_axis")

_jvps = DERIVATIVES.find(f"{_AD}:primitive_jvps", fallback={})
_transposes = DERIVATIVES.find(f"{_AD}:primitive_transposes", fallback={})
_Zero = DERIVATIVES.find(f"{_AD}:Zero")
_is_linear = DERIVATIVES.find(f"{_AD}:is_undefined_primal")
partial_eval_rules = DERIVATIVES.find(f"{_PARTIAL_EVAL}:custom_partial_eval_rules", fallback={})
DERIVATIVES.expect(f"{_PARTIAL_EVAL}:JaxprTracer", "pval", "is_known")
DERIVATIVES.expect(f"{_PARTIAL_EVAL}:JaxprTrace", "default_process_primitive")

_dead_code_rules = DERIVATIVES.find(f"{_PARTIAL_EVAL}:dce_rules", fallback={})
_default_dead_code_rule = DERIVATIVES.find(f"{_PARTIAL_EVAL}:_default_dce_rule")

# How jax.checkpoint splits each primitive into what is saved and what is computed again.
checkpoint_rules = CHECKPOINT.find(f"{_PARTIAL_EVAL}:partial_eval_jaxpr_custom_rules", fallback={})
CHECKPOINT.expect("jax._src.core:JaxprEqnContext", "manager")

# The primitive that calls a jaxpr was renamed after 0.10.
_call_p = Feature("").find("jax._src.core:eval_jaxpr_p")
if _call_p not in checkpoint_rules:
    _call_p = CHECKPOINT.find("jax._src.core:closed_call_p")

# A jaxpr's effects on references name its own variables, and an equation's name its operands.
_by_position = CHECKPOINT.find("jax._src.core:positional_effects")
_on_operands = CHECKPOINT.find("jax._src.core:resolve_input_effects")

_constants_as_arguments = ORDER.find(f"{_PARTIAL_EVAL}:convert_constvars_jaxpr")
_drop_dead_code = ORDER.find(f"{_PARTIAL_EVAL}:dce_jaxpr")

# All of JAX's high-level primitives, such as custom_root, are parameters of this one.
high_level_p = ORDER.find("jax._src.hijax:call_hi_primitive_p")
# Before 0.12, vmap wraps one in this.
Batched = Feature("").find("jax._src.hijax:VmapOf", fallback=())

Dims = Sequence[int | None]
"""For each array, the axis that a vmap maps, or None."""


@dataclass(frozen=True)
class MappedAxis:
    """The axis of one vmap."""

    _data: Any

    def to_front(self, array: Array, dim: int | None) -> Array:
        """`array` with this axis first. One that lacks it is broadcast."""
        data = self._data
        return _bdim_at_front(array, dim, data.size, mesh_axis=data.explicit_mesh_axis)


def define_batching(
    primitive: Primitive, rule: Callable[..., tuple[Sequence[Array], Dims]]
) -> None:
    """`rule(axis, operands, dims, **params)` gives the results and their dims."""
    batchers[primitive] = lambda data, *args, **params: rule(MappedAxis(data), *args, **params)


def define_jvp(
    primitive: Primitive, rule: Callable[..., tuple[Sequence[Array], Sequence[Array | None]]]
) -> None:
    """`rule(primals, tangents, **params)` gives the results and their tangents."""

    def jvp(
        primals: Sequence[Array], tangents: Sequence[Array], **params: object
    ) -> tuple[Sequence[Array], list[object]]:
        DERIVATIVES.require()
        results, found = rule(primals, _without_zeros(tangents), **params)
        return results, [
            _Zero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent
            for result, tangent in zip(results, found, strict=True)
        ]

    _jvps[primitive] = jvp


def define_transpose(primitive: Primitive, rule: Callable[..., Sequence[Array | None]]) -> None:
    """`rule(cotangents, operands, types, **params)` gives a cotangent for each operand."""

    def transpose(
        cotangents: Sequence[Array], *operands: Array, **params: object
    ) -> Sequence[Array | None]:
        values = [None if _is_linear(operand) else operand for operand in operands]
        types = [each.aval if _is_linear(each) else jax.typeof(each) for each in operands]
        return rule(_without_zeros(cotangents), values, types, **params)

    _transposes[primitive] = transpose


def define_pruning(
    primitive: Primitive, rule: Callable[..., tuple[Sequence[bool], dict[str, object]] | None]
) -> None:
    """`rule(used, **params)` gives which results to keep and new parameters, or None for all."""

    def prune(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
        inputs, eqn = _default_dead_code_rule(used, *rest)
        if eqn is None or all(used) or not (found := rule(tuple(used), **eqn.params)):
            return inputs, eqn
        kept, params = found
        outputs = list(itertools.compress(eqn.outvars, kept))
        return inputs, eqn.replace(outvars=outputs, params=params)

    if _default_dead_code_rule:
        _dead_code_rules[primitive] = prune


def _without_zeros(values: Sequence[Array]) -> list[Array | None]:
    return [None if type(value) is _Zero else value for value in values]


@dataclass(frozen=True)
class PartialEval:
    """One primitive as reverse mode meets it, with some operands known and the rest not yet."""

    _trace: Any
    operands: Sequence[Any]  # JAX's tracers, for known and unknown alike.

    @property
    def unknown(self) -> tuple[bool, ...]:
        return tuple(not each.is_known() for each in self.operands)

    def value(self, known: Any) -> Array:
        return known.pval.get_known()

    def stage(
        self, primitive: Primitive, operands: Sequence[Array], **params: object
    ) -> list[Array]:
        """Binds a primitive whole: now if all its operands are known, and otherwise for later."""
        return list(self._trace.default_process_primitive(primitive, operands, params))

    def staging(self) -> AbstractContextManager[object]:
        """Inside this block, JAX's own functions take unknown values."""
        return set_current_trace(self._trace)


def define_partial_eval(primitive: Primitive, rule: Callable[..., Sequence[Array]]) -> None:
    """`rule(partial_eval, **params)` gives the results."""
    partial_eval_rules[primitive] = lambda trace, *tracers, **params: rule(
        PartialEval(trace, tracers), **params
    )


Policy = Callable[..., bool]
"""What jax.checkpoint asks whether to save a primitive's results."""


def define_checkpoint(primitive: Primitive, expand: Callable[..., Sequence[Array]]) -> None:
    """Has jax.checkpoint split `expand(operands, unknown, **params)` in the primitive's place."""

    def rule(
        policy: Policy, unknown: Sequence[bool], instantiated: Sequence[bool], eqn: JaxprEqn
    ) -> object:
        CHECKPOINT.require()
        jaxpr = trace_like(eqn, lambda *operands: expand(operands, tuple(unknown), **eqn.params))
        call = call_eqn(eqn, jaxpr, eqn.invars, eqn.outvars)
        return checkpoint_rules[_call_p](policy, unknown, instantiated, call)

    checkpoint_rules[primitive] = rule


def trace_like(eqn: JaxprEqn, function: Callable[..., Sequence[Array]]) -> ClosedJaxpr:
    """The jaxpr of a function of an equation's operands, under the settings that made it."""
    with eqn.ctx.manager:
        return jax.make_jaxpr(function)(*(var.aval for var in eqn.invars))


def call_eqn(
    like: JaxprEqn, jaxpr: ClosedJaxpr, inputs: Sequence[jax.core.Atom], outputs: Sequence[Var]
) -> JaxprEqn:
    """An equation that calls a closed jaxpr."""
    CHECKPOINT.require()
    return like.replace(
        invars=list(inputs),
        outvars=list(outputs),
        primitive=_call_p,
        params={"call_jaxpr": jaxpr},
        effects=_on_operands(_by_position(jaxpr), inputs),
    )


def opened(closed: ClosedJaxpr) -> tuple[Jaxpr, list[Array]]:
    """A jaxpr that takes as arguments those constants of `closed` that it uses, and the constants.

    jit does not count an unused argument when it chooses devices, so neither must we.
    """
    outputs = [True] * len(closed.out_avals)
    jaxpr, used = _drop_dead_code(_constants_as_arguments(closed.jaxpr), outputs)
    return jaxpr, list(itertools.compress(closed.consts, used))


def without_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    """A jaxpr with the same parameters, that computes only what its results need."""
    live: Jaxpr = _drop_dead_code(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]
    return live


def apply_equation(eqn: JaxprEqn, *operands: Array) -> Sequence[Array]:
    """Binds an equation's primitive again, with other operands."""
    with eqn.ctx.manager:
        found = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(found) if eqn.primitive.multiple_results else [found]


def declare_low(primitive: Primitive) -> None:
    """Says that the primitive itself expands any of JAX's high-level primitives that it holds."""
    primitive.is_high = lambda *avals, **params: False  # type: ignore[method-assign]


def is_plain_array(aval: object) -> bool:
    """Whether a type is that of an array, and not of a reference or a high-level value."""
    return isinstance(aval, jax.core.ShapedArray) and not getattr(aval, "is_high", False)
