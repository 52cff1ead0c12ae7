"""The one idea behind the primitives: a function of one item, which knows its derivatives."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ParamSpec, TypeVar, cast

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Effect, Jaxpr, JaxprEqn, Primitive, Var, jaxprs_in_params
from jax.extend.mlir import ir

from jaxsplice._core import avals
from jaxsplice._core.levels import ItemFunction, Levels, level_sizes, map_items_to, union
from jaxsplice._core.masks import Mask, only, replaced, without_gaps
from jaxsplice._core.types import ArrayType, is_inexact, type_of
from jaxsplice._errors import Error
from jaxsplice._jax import mlir

MaybeArray = TypeVar("MaybeArray", Array, Array | None)
P = ParamSpec("P")
R = TypeVar("R")

call_p = Primitive("jaxsplice")
# A JVP has a primitive of its own, because partial evaluation splits it.
jvp_p = Primitive("jaxsplice_jvp")

Emit = Callable[[ItemFunction], Sequence[ir.Value]]
"""Lowers a JAX function of the operands, in the place of the primitive."""

Forward = Callable[[Sequence[Array], Sequence[Array]], tuple[Sequence[Array], Sequence[Array]]]
"""A JVP for one item.

It takes the operands, and the tangents of the perturbed ones. It gives the results, and the
tangents of the differentiable ones.
"""


@dataclass(frozen=True)
class Reverse:
    """A VJP for one item.

    `forward(*operands)` gives the results and a pytree of residuals.
    `backward(residuals, cotangents)` takes a cotangent for each differentiable result, and gives
    one for each perturbed operand. Either may be None, for zero.
    """

    forward: Callable[..., tuple[Sequence[Array], object]]
    backward: Callable[[Any, Sequence[Array | None]], Sequence[Array | None]]


class MissingRule(Error):
    """A derivative that was asked for has no rule. `title` names the op that lacks it."""

    def __init__(self, message: str, title: str = "") -> None:
        super().__init__(message)
        self.title = title


class Function:
    """A call of an op, or something derived from one, such as its JVP or its transpose.

    The primitives take a Function and the levels of each operand as their parameters. Batching only
    records a level; `expand` applies them when the program is lowered, so derivatives never meet a
    batching strategy. A subclass whose operands have several roles splits them by name.
    """

    primitive = call_p

    @property
    def title(self) -> str:
        """The name of the op that this comes from."""
        raise NotImplementedError

    @property
    def operands(self) -> tuple[ArrayType, ...]:
        raise NotImplementedError

    @property
    def results(self) -> tuple[ArrayType, ...]:
        raise NotImplementedError

    @property
    def effects(self) -> frozenset[Effect]:
        return frozenset()

    @property
    def x64(self) -> bool:
        """Whether 64-bit types were enabled where the op was called."""
        raise NotImplementedError

    def as_when_called(self) -> contextlib.AbstractContextManager[object]:
        """Rules are traced later than the call, perhaps after a `with jax.enable_x64` has ended."""
        same = self.x64 == jax.enable_x64.value
        return contextlib.nullcontext() if same else jax.enable_x64(self.x64)

    @property
    def reference(self) -> ItemFunction | None:
        """The same function in pure JAX, derived from the op's `defreference`."""
        return None

    def note_use_of_reference(self) -> None:
        """Called when a derivative is taken from `reference`, for want of a rule."""
        return None

    @cached_property
    def differentiable(self) -> Mask:
        """Which results have tangents."""
        return tuple(map(is_inexact, self.results))

    def __call__(self, *operands: Array) -> list[Array]:
        """Binds one item. Being callable also makes JAX's caches hold a Function weakly."""
        return self.bind([()] * len(operands), operands)

    def bind(self, levels: Sequence[Levels], operands: Sequence[Array]) -> list[Array]:
        """Binds a batch, under whatever trace is active."""
        used = union(levels)
        compact = tuple(only(used, own) for own in levels)
        operands = avals.align(self.title, compact, operands)
        return list(self.primitive.bind(*operands, function=self, levels=compact))

    def one_item(self, *operands: Array) -> Sequence[Array]:
        """The results for one item, in terms of other operations."""
        raise NotImplementedError

    def expand(self, levels: Sequence[Levels], operands: Sequence[Array]) -> list[Array]:
        """The results for a batch, in terms of other operations."""
        return map_items_to(self.one_item, levels, operands, self.result_levels(levels))

    def expand_final(self, levels: Sequence[Levels], operands: Sequence[Array]) -> list[Array]:
        """`expand`, where no derivative will be taken."""
        return self.expand(levels, operands)

    def lower(
        self, context: mlir.Context, levels: Sequence[Levels], emit: Emit
    ) -> Sequence[ir.Value]:
        return emit(lambda *operands: self.expand_final(levels, operands))

    def run_eagerly(self, levels: tuple[Levels, ...], operands: Sequence[Array]) -> list[Array]:
        """Computes the results, outside any trace."""
        return self.expand_final(levels, operands)

    def check_runnable(self) -> None:
        """Raises if the function can be transposed or split, but not run."""

    def result_levels(self, levels: Sequence[Levels]) -> list[Levels]:
        return [union(levels)] * len(self.results)

    def result_avals(
        self, levels: Sequence[Levels], operands: Sequence[ShapedArray]
    ) -> list[ShapedArray]:
        """The types of a batch's results, given those of its aligned operands."""
        sizes = level_sizes(levels, operands)
        return [
            avals.result_aval(only(own, sizes) + like.shape, like.dtype, own, levels, operands)
            for like, own in zip(self.results, self.result_levels(levels), strict=True)
        ]

    def as_results(
        self, levels: Sequence[Levels], operands: Sequence[Array], values: Sequence[MaybeArray]
    ) -> list[MaybeArray]:
        """`values`, cast to the mesh types that `bind` would give them."""
        types = list(map(jax.typeof, operands))
        if avals.mesh_of(types).empty:
            return list(values)
        pairs = zip(values, self.result_avals(levels, types), strict=True)
        return [value if value is None else avals.conform(value, aval) for value, aval in pairs]

    def check_vmap(self, batched: Mask) -> Mask:
        """Refuses a vmap, or says which operands must have its axis."""
        return batched

    def pruned(self, used: Mask) -> "tuple[Function, Mask] | None":
        """A cheaper function that has the `used` results, and which results that has."""
        return None

    def linear_groups(self) -> Sequence[tuple[int, ...]]:
        """Sets of operands, in each of which the function is jointly linear."""
        return ()

    def forward_rule(self, perturbed: Mask) -> Forward | None:
        """The function's own JVP, which does not come from the reference."""
        return jvp_of(self.one_item, perturbed)

    def reverse_rule(self, perturbed: Mask) -> Reverse | None:
        """The function's own VJP, which does not come from the reference."""
        return vjp_of(self.one_item, perturbed)

    def transpose(
        self,
        levels: Sequence[Levels],
        operands: Sequence[Array | None],
        cotangents: Sequence[Array | None],
    ) -> list[Array | None]:
        """The cotangents of the operands that are None, given the differentiable results'."""
        message = f"{self.title}: {self!r} is not linear, so it cannot be transposed"
        raise MissingRule(message, self.title)


def jvp_of(function: ItemFunction, perturbed: Mask) -> Forward:
    """JAX's own JVP of a function."""

    def forward(
        primals: Sequence[Array], tangents: Sequence[Array]
    ) -> tuple[Sequence[Array], Sequence[Array]]:
        results, derivatives = jax.jvp(
            lambda *moving: list(function(*replaced(primals, perturbed, moving))),
            only(perturbed, primals),
            tuple(tangents),
        )
        return results, only(list(map(is_inexact, results)), derivatives)

    return forward


def vjp_of(function: ItemFunction, perturbed: Mask) -> Reverse:
    """JAX's own VJP of a function."""

    def forward(*primals: Array) -> tuple[list[Array], object]:
        def split(*moving: Array) -> tuple[tuple[Array, ...], list[Array]]:
            results = avals.varying_as(function(*replaced(primals, perturbed, moving)), primals)
            return only([is_inexact(jax.typeof(r)) for r in results], results), results

        outputs, pullback, results = jax.vjp(split, *only(perturbed, primals), has_aux=True)
        return results, (pullback, [type_of(output) for output in outputs])

    def backward(
        residuals: tuple[ItemFunction, Sequence[ArrayType]], cotangents: Sequence[Array | None]
    ) -> Sequence[Array]:
        pullback, types = residuals
        return pullback(tuple(avals.filled_among(cotangents, types, without_gaps(cotangents))))

    return Reverse(forward, backward)


def under_its_settings(rule: Callable[P, R]) -> Callable[P, R]:
    """Makes a primitive's rule run under the settings of its `function` parameter."""

    def wrapped(*args: P.args, **params: P.kwargs) -> R:
        with cast(Function, params["function"]).as_when_called():
            return rule(*args, **params)

    return wrapped


def trace(title: str, function: Callable[..., object], types: Sequence[object]) -> ClosedJaxpr:
    """The jaxpr of a rule. Rules are traced again later, when any tracer they hold is stale."""
    jaxpr = jax.make_jaxpr(lambda *operands: function(*operands))(*types)
    if any(isinstance(constant, jax.core.Tracer) for constant in jaxpr.consts):
        raise Error(
            f"{title}: a rule closes over a traced value. Pass that value as an argument of the op,"
            " or define the rule outside jit, grad and vmap"
        )
    return jaxpr


def functions_fed_by(jaxpr: Jaxpr, inputs: Sequence[Var]) -> Iterator[Function]:
    """The Functions in the equations that depend on some of a jaxpr's inputs."""
    reached = set(inputs)
    for eqn in jaxpr.eqns:
        if any(isinstance(each, Var) and each in reached for each in eqn.invars):
            reached.update(eqn.outvars)
            yield from functions_in([eqn])


def functions_in(eqns: Sequence[JaxprEqn]) -> Iterator[Function]:
    """Every Function that these equations bind, at any depth."""
    for eqn in eqns:
        if eqn.primitive in (call_p, jvp_p):
            yield eqn.params["function"]
        for jaxpr in jaxprs_in_params(eqn.params):
            yield from functions_in(jaxpr.eqns)
