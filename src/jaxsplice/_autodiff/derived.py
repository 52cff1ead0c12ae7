"""The Functions that reverse mode leaves in a program."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from jax import Array

from jaxsplice._autodiff.forward import Jvp
from jaxsplice._core.function import Function
from jaxsplice._core.levels import ItemFunction, Levels, all_with_levels, level_sizes
from jaxsplice._core.masks import inverted, only, parts, present, without_gaps
from jaxsplice._core.sums import Cotangents
from jaxsplice._core.types import ArrayType
from jaxsplice._errors import Error
from jaxsplice._ops.linearity import pull_back

T = TypeVar("T")


class _KnownOperands(NamedTuple, Generic[T]):
    inputs: tuple[T, ...]
    values: tuple[T, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Known(Function):
    """`meaning(*inputs)`, whose values are already computed and follow the inputs as operands.

    Running it costs nothing. It is there so that a higher order can differentiate its meaning.
    """

    name: str
    inputs: tuple[ArrayType, ...]
    values: tuple[ArrayType, ...]
    meaning: ItemFunction
    pure_meaning: ItemFunction | None

    @property
    def title(self) -> str:
        return self.name

    @property
    def operands(self) -> tuple[ArrayType, ...]:
        return self.inputs + self.values

    @property
    def results(self) -> tuple[ArrayType, ...]:
        return self.values

    @property
    def reference(self) -> ItemFunction | None:
        pure = self.pure_meaning
        return pure and (lambda *operands: pure(*self.split_operands(operands).inputs))

    def __repr__(self) -> str:
        return f"known({self.name})"

    def split_operands(self, operands: Sequence[T]) -> _KnownOperands[T]:
        return _KnownOperands(*parts(operands, len(self.inputs)))

    def one_item(self, *operands: Array) -> Sequence[Array]:
        return self.meaning(*self.split_operands(operands).inputs)

    def expand_final(self, levels: Sequence[Levels], operands: Sequence[Array]) -> list[Array]:
        values, have = self.split_operands(operands).values, self.split_operands(levels).values
        sizes = level_sizes(levels, operands)
        return all_with_levels(values, have, self.result_levels(levels), sizes)


class _LinearOperands(NamedTuple, Generic[T]):
    residuals: tuple[T, ...]
    primals: tuple[T, ...]
    tangents: tuple[T, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Function):
    """The part of a JVP that gives its tangents. Transposing it runs `backward`."""

    jvp: Jvp
    residuals: tuple[ArrayType, ...]
    backward: Callable[[Sequence[Array], Cotangents], Sequence[Array | None]]

    @property
    def title(self) -> str:
        return self.jvp.title

    @property
    def operands(self) -> tuple[ArrayType, ...]:
        return self.residuals + self.jvp.operands

    @property
    def results(self) -> tuple[ArrayType, ...]:
        return self.jvp.split_results(self.jvp.results).tangents

    def __repr__(self) -> str:
        return f"linear({self.jvp.primal!r})"

    def split_operands(self, operands: Sequence[T]) -> _LinearOperands[T]:
        return _LinearOperands(*parts(operands, len(self.residuals), len(self.jvp.perturbed)))

    def check_runnable(self) -> None:
        self.jvp.check_runnable()
        if self.jvp.effects:
            raise Error(
                f"{self.title}: jax.linearize would repeat its side effects with each tangent. Use"
                " jax.jvp or jax.vjp"
            )

    def one_item(self, *operands: Array) -> Sequence[Array]:
        return self.expand([()] * len(operands), operands)

    def expand(self, levels: Sequence[Levels], operands: Sequence[Array]) -> list[Array]:
        self.check_runnable()
        jvp, own, given = self.jvp, self.split_operands(levels), self.split_operands(operands)
        inner = own.primals + own.tangents
        tangents = jvp.split_results(jvp.bind(inner, given.primals + given.tangents)).tangents
        have = jvp.split_results(jvp.result_levels(inner)).tangents
        sizes = level_sizes(levels, operands)
        return all_with_levels(tangents, have, self.result_levels(levels), sizes)

    def linear_groups(self) -> Sequence[tuple[int, ...]]:
        return [self.split_operands(range(len(self.operands))).tangents]

    def transpose(
        self,
        levels: Sequence[Levels],
        operands: Sequence[Array | None],
        cotangents: Sequence[Array | None],
    ) -> Cotangents:
        linear = self.split_operands(inverted(present(operands)))
        if any(linear.residuals + linear.primals):
            return super().transpose(levels, operands, cotangents)

        def one_item(values: list[Array | None], cotangents: Cotangents) -> Sequence[Array | None]:
            residuals = without_gaps(self.split_operands(values).residuals)
            return only(linear.tangents, self.backward(residuals, cotangents))

        return pull_back(self, one_item, levels, operands, cotangents, not self.jvp.effects)
