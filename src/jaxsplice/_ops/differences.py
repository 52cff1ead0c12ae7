"""The rules of `def_finite_differences`: first derivatives by central differences."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from jaxsplice._core import avals
from jaxsplice._core.automatic import Automatic, Rules
from jaxsplice._core.definition import Definition
from jaxsplice._core.function import Function, MissingRule, Reverse
from jaxsplice._core.levels import Levels
from jaxsplice._core.masks import Mask, only, replaced, without_gaps
from jaxsplice._core.sums import CHUNK_BYTES, Cotangents
from jaxsplice._core.types import ArrayType, type_of
from jaxsplice._errors import SignatureError
from jaxsplice._kernels.kernel import Access
from jaxsplice._ops.call import Call
from jaxsplice._ops.eager import compile_calls
from jaxsplice._ops.pull_back import pull_back
from jaxsplice._ops.summed import size_in_bytes


class Differences(Automatic[Call]):
    name = "the rule from def_finite_differences"
    is_exact = False

    def __init__(self, of: Definition, step: float | None) -> None:
        title = of.kernel.signature.title
        if of.kernel.access is Access.WRITE or not of.kernel.signature.results:
            raise SignatureError(
                f"{title} has side effects, which finite differences would repeat. Give it"
                f" {title}.defjvp(rule) or {title}.defvjp(fwd, bwd)"
            )
        is_number = isinstance(step, numbers.Real) and not isinstance(step, bool)
        if step is not None and not (is_number and 0 < step < math.inf):
            raise SignatureError(f"{title}: step= takes a positive number or None, not {step!r}")
        self.step = step and float(step)
        # The op as it is called at the nearby points. Differences of differences would be noise.
        self._nearby = Definition(of.kernel)
        self._nearby.vmap, self._nearby.reference = of.vmap, of.reference
        self._nearby.value_class = of.value_class
        self._nearby.automatic.set(_NoSecondOrder())
        compile_calls(self._nearby)

    def refusal(self, call: Call, perturbed: Mask) -> str:
        return ""

    def rules(self, call: Call, perturbed: Mask) -> Rules:
        nearby = dataclasses.replace(call, definition=self._nearby, uid=self._nearby.uid)
        own = _Differencing(call, nearby, perturbed, self.step)
        return Rules(own.jvp, Reverse(own.with_jacobian, own.pull_back))


class _NoSecondOrder(Automatic[Call]):
    """Stops every derivative of the calls at nearby points, even one by their reference.

    A higher order then differentiates the op's reference itself. The formulas here would not do,
    as they treat a zero tangent apart, and so have no true derivative there.
    """

    name = Differences.name

    def refusal(self, call: Call, perturbed: Mask) -> str:
        return ""  # A refusal would pass the call on to its reference.

    def rules(self, call: Call, perturbed: Mask) -> NoReturn:
        raise MissingRule(
            f"{call.title} has finite differences, which give only first derivatives. For a higher"
            f" order add {call.title}.defjvp(rule) or {call.title}.defreference(fn)",
            call.title,
        )


@dataclasses.dataclass(frozen=True, repr=False)
class _Product(Function):
    """`matrix @ vector`, in which zero times NaN is zero, since a result that is unused may be NaN.

    It is linear in the vector. JAX could not tell that from the formula.
    """

    call: Call
    matrix: ArrayType

    @property
    def title(self) -> str:
        return self.call.title

    @property
    def x64(self) -> bool:
        return self.call.x64

    @property
    def operands(self) -> tuple[ArrayType, ...]:
        return self.matrix, ArrayType(self.matrix.shape[1:], self.matrix.dtype)

    @property
    def results(self) -> tuple[ArrayType, ...]:
        return (ArrayType(self.matrix.shape[:1], self.matrix.dtype),)

    def __repr__(self) -> str:
        return f"product({self.title})"

    def one_item(self, *operands: Array) -> Sequence[Array]:
        matrix, vector = operands
        return [jnp.sum(jnp.where(vector == 0, 0, matrix) * vector, axis=1)]

    def linear_groups(self) -> Sequence[tuple[int, ...]]:
        return [(1,)]

    def transpose(
        self,
        levels: Sequence[Levels],
        operands: Sequence[Array | None],
        cotangents: Sequence[Array | None],
    ) -> Cotangents:
        def one_item(values: list[Array | None], cotangents: Cotangents) -> Sequence[Array]:
            matrix, vector = without_gaps(values + cotangents)
            return _Product(self.call, type_of(matrix.T))(matrix.T, vector)

        return pull_back(self, one_item, levels, operands, cotangents)


@dataclasses.dataclass(frozen=True)
class _Differencing:
    """The rules of one call. They see its moving operands as one real vector."""

    call: Call
    nearby: Call
    perturbed: Mask
    step: float | None

    @property
    def _moving(self) -> Sequence[ArrayType]:
        return only(self.perturbed, self.call.operands)

    @property
    def _outputs(self) -> Sequence[ArrayType]:
        return only(self.call.differentiable, self.call.results)

    def _steps(self, x: Array, *, together: bool) -> Array:
        """How far each input moves. Those that move `together` go by the coarsest type of all."""
        if self.step is not None:
            return jnp.full_like(x, self.step)

        def own(like: ArrayType) -> Array:
            rounded = (*(self._moving if together else [like]), *self._outputs)
            eps = max(float(jnp.finfo(each.dtype).eps) for each in rounded)
            return jnp.full(math.prod(like.shape) * (1 + _is_complex(like)), eps, x.dtype)

        return jnp.cbrt(_joined(list(map(own, self._moving)))) * jnp.maximum(jnp.abs(x), 1)

    def _slope(self, operands: Sequence[Array], x: Array, shift: Array) -> Array:
        """Half the change in the results from `x - shift` to `x + shift`."""

        def at(point: Array) -> tuple[Array, Array]:
            moved = _split(point, self._moving)
            results = self.nearby(*replaced(operands, self.perturbed, moved))
            return _joined(only(self.call.differentiable, results)), _joined(moved)

        values, points = jax.vmap(at)(jnp.stack([x + shift, x - shift]))
        # The points were rounded. If that made them one, the slope is NaN and not 0.
        unit = shift / jnp.max(jnp.abs(shift), initial=0)
        moved = jnp.where(shift == 0, 0, points[0] - points[1])  # Another input may be infinite.
        stretch = jnp.sum(moved * unit) / jnp.sum(shift * unit)
        return (values[0] - values[1]) / stretch

    def jvp(
        self, operands: Sequence[Array], tangents: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        x, direction = _joined(only(self.perturbed, operands)), _joined(tangents)
        steps = self._steps(x, together=True)
        length = jnp.max(jnp.abs(direction) / steps, initial=0)  # In steps.
        shift = jnp.where(jnp.isfinite(length) & (length > 0), direction / length, 0)
        slope = jnp.where(length == 0, 0, self._slope(operands, x, shift) * length)
        return self.call(*operands), _split(slope, self._outputs)

    def with_jacobian(self, *operands: Array) -> tuple[list[Array], Array | None]:
        """The forward pass makes every call, since a method's object may change after it."""
        x = _joined(only(self.perturbed, operands))
        steps = self._steps(x, together=False)

        def column(index: Array) -> Array:
            shift = jnp.where(jnp.arange(x.size) == index, steps, 0)
            return self._slope(operands, x, shift) / steps[index]

        cost = 2 * sum(map(size_in_bytes, (*self._moving, *self.call.results)))
        if not isinstance(cost, int) or cost * x.size <= CHUNK_BYTES:
            columns = jax.vmap(column)(jnp.arange(x.size)) if x.size != 0 else None
        else:
            columns = jax.lax.map(column, jnp.arange(x.size), batch_size=CHUNK_BYTES // cost or 1)
        return self.call(*operands), columns

    def pull_back(
        self, columns: Array | None, cotangents: Sequence[Array | None]
    ) -> Sequence[Array | None]:
        if columns is None:
            return [None] * len(self._moving)
        # JAX pairs a cotangent with a tangent without conjugating either.
        given = avals.filled_among(cotangents, self._outputs, [columns])
        weights = _joined([jnp.conj(each) for each in given])
        matrix = columns.astype(jnp.promote_types(columns.dtype, weights.dtype))
        (gradient,) = _Product(self.call, type_of(matrix))(matrix, weights.astype(matrix.dtype))
        return [jnp.conj(each) for each in _split(gradient, self._moving)]


def _is_complex(like: ArrayType | Array) -> bool:
    return like.dtype.kind == "c"


def _joined(arrays: Sequence[Array]) -> Array:
    """One vector of all the real parts and imaginary parts, in float32 at least."""
    arrays = list(map(jnp.asarray, arrays))
    reals = [part for a in arrays for part in ((a.real, a.imag) if _is_complex(a) else (a,))]
    dtype = jnp.float64 if any(each.dtype == jnp.float64 for each in reals) else jnp.float32
    vectors = [each.astype(dtype).ravel() for each in reals]
    mesh = avals.mesh_of(list(map(jax.typeof, vectors)))
    if mesh.explicit_axes:  # vmap cannot join a sharded batch with a constant that has no mesh.
        vectors = jax.sharding.reshard(vectors, jax.NamedSharding(mesh, jax.P()))
    return jnp.concatenate(vectors)


def _split(vector: Array, types: Sequence[ArrayType]) -> list[Array]:
    """Undoes `_joined`."""
    arrays, start = [], 0
    for like in types:
        size, count = math.prod(like.shape), 1 + _is_complex(like)
        found = [vector[start + k * size : start + (k + 1) * size] for k in range(count)]
        whole = jax.lax.complex(*found) if count == 2 else found[0]
        arrays.append(whole.astype(like.dtype).reshape(like.shape))
        start += count * size
    return arrays
