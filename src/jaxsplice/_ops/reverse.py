"""Reverse mode: splits a JVP into a forward pass and a linear map that transposes to `bwd`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxsplice._errors import Error
from jaxsplice._ops import sharding
from jaxsplice._ops.call import Call
from jaxsplice._ops.forward import Forward, Jvp
from jaxsplice._ops.function import (
    Function,
    Mask,
    MissingRule,
    Reverse,
    Type,
    filled,
    functions_in,
    replaced,
    trace,
    type_of,
    vjp_of,
)
from jaxsplice._ops.items import Axes, ItemFunction, level_sizes, map_items, only, union, with_axes
from jaxsplice._ops.linearity import pull_back


def split(
    jvp: Jvp, axes: Sequence[Axes], primals: Sequence[Any]
) -> tuple[list[Any], "Linear", list[Axes], list[Any]]:
    """Runs the forward pass.

    Gives the results, and the linear map with its levels and the operands before its tangents.
    """
    reverse, primal = _choose(jvp), jvp.primal
    count, outputs = len(primals), len(primal.results)
    rebuild: list[Callable[[Sequence[Any]], Any]] = []

    def forward(*operands: Any) -> list[Any]:
        results, residuals = reverse.forward(*operands)
        leaves, tree = jax.tree.flatten(residuals)
        arrays = tuple(isinstance(leaf, jax.Array | np.ndarray) for leaf in leaves)
        static = replaced(leaves, arrays, [None] * sum(arrays))
        rebuild.append(lambda values: tree.unflatten(replaced(static, arrays, values)))
        return [*results, *only(arrays, leaves)]

    values, have = map_items(forward, axes[:count], primals)
    sizes, want = level_sizes(axes[:count], primals), primal.result_axes(axes[:count])
    results = [with_axes(*each, sizes) for each in zip(values, have, want, strict=False)]
    results = sharding.as_results(primal, axes[:count], primals, results)
    residuals, residual_axes = values[outputs:], have[outputs:]
    types = tuple(map(type_of, residuals, map(sum, residual_axes)))
    linear = Linear(jvp, types, lambda values, cts: reverse.backward(rebuild[0](values), cts))
    return results, linear, [*residual_axes, *axes], [*residuals, *primals]


def narrowed(
    jvp: Jvp, axes: Sequence[Axes], operands: Sequence[Any], tangents: Sequence[Any]
) -> list[Any]:
    """The linear map's results, which have every level, with only those that the JVP's have.

    They differ from the second order on. As JAX's own slice, this transposes to a cotangent in one
    lane, where sharing it would count it in all.
    """
    sizes, want = level_sizes(axes, operands), jvp.result_axes(axes)[len(jvp.primal.results) :]
    return [with_axes(t, union(axes), own, sizes) for t, own in zip(tangents, want, strict=True)]


def _choose(jvp: Jvp) -> Reverse:
    primal, perturbed = jvp.primal, jvp.perturbed
    own, twin = primal.reverse_rule(perturbed), primal.twin
    problem = jvp.missing("defvjp(fwd, bwd)")
    if own is not None and isinstance(primal, Call):
        _trace_both(jvp, own)
    else:
        if own is None and isinstance(jvp.forward, Forward) and not jvp.forward.from_twin:
            own = vjp_of(_as_custom_jvp(jvp), perturbed)
        try:
            if own is not None:
                _trace_both(jvp, own)
        except Exception as error:  # JAX has many ways to say that it cannot transpose something.
            own = None
            cause = str(error).partition("\n")[0] or type(error).__name__
            problem += f". Its existing rules cannot be transposed: {cause}"
    if own is not None:
        return own if twin is None or jvp.effects else _with_fallback(jvp, own, twin)
    if twin is not None:
        fallback = vjp_of(twin, perturbed)
        return Reverse(lambda *xs: (primal(*xs), fallback.forward(*xs)[1]), fallback.backward)

    # jax.linearize needs no transpose, so the error waits until one is asked for.
    def refuse(residuals: Any, cotangents: Sequence[Any]) -> Any:
        raise MissingRule(problem)

    return Reverse(lambda *xs: (primal(*xs), ()), refuse)


def _trace_both(jvp: Jvp, reverse: Reverse) -> None:
    primal, count = jvp.primal, len(jvp.perturbed)

    def both(*operands: Any) -> Any:
        return reverse.backward(reverse.forward(*operands[:count])[1], operands[count:])

    cotangents = only(primal.differentiable, primal.results)
    for function in functions_in(trace(jvp.title, both, primal.operands + cotangents).eqns):
        function.check_runnable()


def _as_custom_jvp(jvp: Jvp) -> ItemFunction:
    """The primal function with only its JVP rule, for JAX to linearize and transpose."""
    primal, outputs = jvp.primal, len(jvp.primal.results)

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        values = jvp.item(*primals, *only(jvp.perturbed, tangents))
        none = [jax.custom_derivatives.zero_from_primal(v, True) for v in values[:outputs]]
        return list(values[:outputs]), replaced(none, primal.differentiable, values[outputs:])

    function = jax.custom_jvp(lambda *operands: primal(*operands))
    function.defjvp(rule, symbolic_zeros=True)
    return function


def _with_fallback(jvp: Jvp, own: Reverse, twin: ItemFunction) -> Reverse:
    """`own`, such that higher orders use the twin where they cannot differentiate the rules.

    Nothing can be known of the residuals' derivatives, so they are treated as a cache, and each
    half is differentiated as a function of the primals.
    """
    primal, perturbed, count = jvp.primal, jvp.perturbed, len(jvp.perturbed)
    stop = jax.lax.stop_gradient

    def forward(*primals: Any) -> tuple[list[Any], Any]:
        results, residuals = own.forward(*stop(primals))
        known = Known(jvp.title, primal.operands, primal.results, primal, None)
        return known(*primals, *results), (primals, residuals)

    def backward(saved: Any, cotangents: Sequence[Any]) -> list[Any]:
        primals, residuals = saved
        present = tuple(cotangent is not None for cotangent in cotangents)
        types = only(perturbed, primal.operands)

        def composed(reverse: Reverse) -> ItemFunction:
            def pulled(*xs: Any) -> list[Any]:
                residuals = reverse.forward(*xs[:count])[1]
                return filled(
                    reverse.backward(residuals, replaced(gaps, present, xs[count:])), types
                )

            return pulled

        gaps, given = [None] * len(present), only(present, cotangents)
        operands = primal.operands + tuple(map(type_of, given))
        known = Known(jvp.title, operands, types, composed(own), composed(vjp_of(twin, perturbed)))
        return known(*primals, *given, *filled(own.backward(residuals, stop(cotangents)), types))

    return Reverse(forward, backward)


@dataclass(frozen=True, eq=False, repr=False)
class Known(Function):
    """`meaning(*inputs)`, whose values are already computed and follow the inputs as operands."""

    name: str
    inputs: tuple[Type, ...]
    values: tuple[Type, ...]
    meaning: ItemFunction
    pure_meaning: ItemFunction | None

    @property
    def title(self) -> str:
        return self.name

    @property
    def operands(self) -> tuple[Type, ...]:
        return self.inputs + self.values

    @property
    def results(self) -> tuple[Type, ...]:
        return self.values

    @property
    def twin(self) -> ItemFunction | None:
        pure = self.pure_meaning
        return pure and (lambda *operands: pure(*operands[: len(self.inputs)]))

    def __repr__(self) -> str:
        return f"known({self.name})"

    def item(self, *operands: Any) -> Sequence[Any]:
        return self.meaning(*operands[: len(self.inputs)])

    def compute(self, axes: Sequence[Axes], operands: Sequence[Any]) -> list[Any]:
        sizes, count = level_sizes(axes, operands), len(self.inputs)
        values = zip(operands[count:], axes[count:], self.result_axes(axes), strict=True)
        return [with_axes(*each, sizes) for each in values]


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Function):
    """Takes residuals, then the operands of a JVP; gives its tangents."""

    jvp: Jvp
    residuals: tuple[Type, ...]
    backward: Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]

    @property
    def title(self) -> str:
        return self.jvp.title

    @property
    def operands(self) -> tuple[Type, ...]:
        return self.residuals + self.jvp.operands

    @property
    def results(self) -> tuple[Type, ...]:
        return self.jvp.results[len(self.jvp.primal.results) :]

    def __repr__(self) -> str:
        return f"linear({self.jvp.primal!r})"

    def check_runnable(self) -> None:
        self.jvp.check_runnable()
        if self.jvp.effects:
            raise Error(
                f"{self.title}: jax.linearize would repeat its side effects with each tangent. Use"
                " jax.jvp or jax.vjp"
            )

    def item(self, *operands: Any) -> Sequence[Any]:
        return self.run([()] * len(operands), operands)

    def run(self, axes: Sequence[Axes], operands: Sequence[Any]) -> list[Any]:
        self.check_runnable()
        skip, outputs = len(self.residuals), len(self.jvp.primal.results)
        tangents = self.jvp.bind(axes[skip:], operands[skip:])[outputs:]
        sizes, have = level_sizes(axes, operands), self.jvp.result_axes(axes[skip:])[outputs:]
        values = zip(tangents, have, self.result_axes(axes), strict=True)
        return [with_axes(*each, sizes) for each in values]

    def linear_groups(self) -> Sequence[tuple[int, ...]]:
        return [tuple(range(len(self.residuals) + len(self.jvp.perturbed), len(self.operands)))]

    def transpose(
        self, axes: Sequence[Axes], operands: Sequence[Any], linear: Mask, cotangents: Sequence[Any]
    ) -> list[Any]:
        tangents = len(self.residuals) + len(self.jvp.perturbed)
        if any(linear[:tangents]):
            return super().transpose(axes, operands, linear, cotangents)

        def item(values: list[Any], cotangents: list[Any]) -> Sequence[Any]:
            return only(linear[tangents:], self.backward(values[: len(self.residuals)], cotangents))

        return pull_back(self, item, axes, operands, linear, cotangents, not self.jvp.effects)
