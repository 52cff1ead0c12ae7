"""The one idea behind the primitives: a function of one item, which knows its derivatives."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxsplice import _jax
from jaxsplice._errors import Error
from jaxsplice._ops import sharding
from jaxsplice._ops.items import Axes, ItemFunction, map_items_to, only, union

Type = jax.ShapeDtypeStruct
Mask = tuple[bool, ...]
Emit = Callable[[ItemFunction], Any]  # Lowers a JAX function of the operands.

call_p = _jax.Primitive("jaxsplice")
# A JVP has a primitive of its own, because partial evaluation splits it.
jvp_p = _jax.Primitive("jaxsplice_jvp")


class MissingRule(Error):
    """A derivative that was asked for has no rule."""


@dataclass(frozen=True)
class Reverse:
    """`forward(*primals)` gives the results and a pytree of residuals.

    `backward(residuals, cotangents)` takes a cotangent for each differentiable result, and gives
    one for each perturbed operand. Either may be None, for zero.
    """

    forward: Callable[..., tuple[Sequence[Any], Any]]
    backward: Callable[[Any, Sequence[Any]], Sequence[Any]]


class Function:
    """A call of an op, or something derived from one, on flat lists of arrays.

    The primitives take a Function and the levels of each operand as their parameters. Batching only
    records a level; `run` applies them when the program is lowered, so derivatives never meet a
    batching strategy. Being callable also makes JAX's caches hold a Function weakly.
    """

    primitive = call_p

    @property
    def title(self) -> str:
        """The name of the op that this comes from."""
        raise NotImplementedError

    @property
    def operands(self) -> tuple[Type, ...]:
        raise NotImplementedError

    @property
    def results(self) -> tuple[Type, ...]:
        raise NotImplementedError

    @property
    def effects(self) -> frozenset[Any]:
        return frozenset()

    @property
    def twin(self) -> ItemFunction | None:
        """The same function in pure JAX, derived from the op's reference."""
        return None

    @property
    def differentiable(self) -> Mask:
        """Which results have tangents."""
        return tuple(map(is_inexact, self.results))

    def __call__(self, *operands: Any) -> list[Any]:
        return self.bind([()] * len(operands), operands)

    def bind(self, axes: Sequence[Axes], operands: Sequence[Any]) -> list[Any]:
        used = union(axes)
        compact = tuple(only(used, own) for own in axes)
        operands = sharding.align(self, compact, operands)
        return list(self.primitive.bind(*operands, op=self, axes=compact))

    def item(self, *operands: Any) -> Sequence[Any]:
        """The results for one item, in terms of other operations."""
        raise NotImplementedError

    def run(self, axes: Sequence[Axes], operands: Sequence[Any]) -> list[Any]:
        """The results for a batch, in terms of other operations."""
        return map_items_to(self.item, axes, operands, self.result_axes(axes))

    def compute(self, axes: Sequence[Axes], operands: Sequence[Any]) -> list[Any]:
        """`run`, where no derivative will be taken."""
        return self.run(axes, operands)

    def check_runnable(self) -> Any:
        """Raises if the function can be transposed or split, but not run."""

    def lower(self, platform: str, axes: Sequence[Axes], emit: Emit) -> Any:
        return emit(lambda *operands: self.compute(axes, operands))

    def evaluate(self, axes: tuple[Axes, ...], operands: Sequence[Any]) -> list[Any]:
        """Runs outside any trace."""
        return self.compute(axes, operands)

    def result_axes(self, axes: Sequence[Axes]) -> list[Axes]:
        return [union(axes)] * len(self.results)

    def check_vmap(self, batched: Mask) -> Mask:
        """Refuses a vmap, or says which operands must have its axis."""
        return batched

    def linear_groups(self) -> Sequence[tuple[int, ...]]:
        """Sets of operands, in each of which the function is jointly linear."""
        return ()

    def forward_rule(self, perturbed: Mask) -> ItemFunction | None:
        """A JVP for one item, without the twin.

        It takes the operands, then the tangents of the perturbed ones. It gives the results, then
        the tangents of the differentiable ones.
        """
        return jvp_of(self.item, perturbed)

    def reverse_rule(self, perturbed: Mask) -> Reverse | None:
        """A VJP for one item, without the twin."""
        return vjp_of(self.item, perturbed)

    def transpose(
        self, axes: Sequence[Axes], operands: Sequence[Any], linear: Mask, cotangents: Sequence[Any]
    ) -> list[Any]:
        """The cotangents of the `linear` operands, given those of the differentiable results."""
        raise MissingRule(f"{self.title}: {self!r} is not linear, so it cannot be transposed")


def is_inexact(value: Any) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.inexact))


def type_of(value: Any, levels: int = 0) -> Type:
    aval = jax.typeof(value)
    return Type(aval.shape[levels:], aval.dtype)


def zeros(like: Type) -> Any:
    return jnp.zeros(like.shape, like.dtype)


def filled(values: Sequence[Any], types: Sequence[Type]) -> list[Any]:
    """`values`, with zeros in place of None."""
    return [zeros(like) if v is None else v for v, like in zip(values, types, strict=True)]


def replaced(values: Sequence[Any], mask: Mask, new: Sequence[Any]) -> list[Any]:
    """`values`, with those in `mask` taken in turn from `new`."""
    supply = iter(new)
    return [next(supply) if chosen else value for value, chosen in zip(values, mask, strict=True)]


def jvp_of(function: ItemFunction, perturbed: Mask) -> ItemFunction:
    def forward(*operands: Any) -> list[Any]:
        primals, tangents = operands[: len(perturbed)], operands[len(perturbed) :]
        results, derivatives = jax.jvp(
            lambda *moving: list(function(*replaced(primals, perturbed, moving))),
            only(perturbed, primals),
            tangents,
        )
        return [*results, *only(tuple(map(is_inexact, results)), derivatives)]

    return forward


def vjp_of(function: ItemFunction, perturbed: Mask) -> Reverse:
    def forward(*primals: Any) -> tuple[list[Any], Any]:
        def split(*moving: Any) -> tuple[tuple[Any, ...], list[Any]]:
            results = list(function(*replaced(primals, perturbed, moving)))
            return only(tuple(is_inexact(jax.typeof(r)) for r in results), results), results

        outputs, pullback, results = jax.vjp(split, *only(perturbed, primals), has_aux=True)
        return results, (pullback, [type_of(output) for output in outputs])

    def backward(residuals: Any, cotangents: Sequence[Any]) -> Sequence[Any]:
        pullback, types = residuals
        return pullback(tuple(filled(cotangents, types)))

    return Reverse(forward, backward)


def trace(title: str, function: Callable[..., Any], types: Sequence[Type]) -> Any:
    """The jaxpr of a rule. Rules are traced again later, when any tracer they hold is stale."""
    jaxpr = jax.make_jaxpr(lambda *operands: function(*operands))(*types)
    if any(isinstance(constant, jax.core.Tracer) for constant in jaxpr.consts):
        raise Error(
            f"{title}: a rule closes over a traced value. Pass that value as an argument of the op,"
            " or define the rule outside jit, grad and vmap"
        )
    return jaxpr


def functions_in(eqns: Sequence[Any]) -> Iterator[Function]:
    """Every Function that these equations bind, at any depth."""
    for eqn in eqns:
        if eqn.primitive in (call_p, jvp_p):
            yield eqn.params["op"]
        for jaxpr in _jax.jaxprs_in_params(eqn.params):
            yield from functions_in(jaxpr.eqns)
